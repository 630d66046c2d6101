// The views that show many images at once. Tiles stay where they are while the model learns, until the user moves on.

import { byId, count, imageAddress, make, percent, setText } from "./dom.js";
import { ask, connection } from "./server.js";

const PAGE_SIZE = 48;
const HOW = "Arrows move, Space selects, and a class's key labels.";
const VIEWS = {
  guesses: ["Guesses", `Correct the wrong ones, then confirm the rest. ${HOW}`, "No guesses for this class yet. The model needs labels of two classes."],
  labels: ["Labeled", `The newest first. ${HOW}`, "Nothing has a label yet."],
  suspects: ["Suspect labels", `The model disagrees with these. It may well be the one that is wrong. ${HOW}`, "No label is suspect."],
  outliers: ["Unlike any class", `These may need a new class, or none. ${HOW}`, "Nothing to show until two classes have labels."],
};
const STATUSES = { skipped: "Skipped", none_of_these: "None of these" };

let name = "guesses";
let offset = 0;
let cards = [];
let selected = new Set();
let cursor = 0;

export const grid = {
  guess: () => undefined,

  open(view) {
    name = view;
    const classes = connection.state.classes.map((each) => new Option(each.name, each.name));
    const chosen = byId("grid-class").value;
    byId("grid-class").replaceChildren(...(name === "labels" ? [new Option("All classes", "")] : []), ...classes);
    if (name === "guesses" && classes.some((option) => option.value === chosen)) byId("grid-class").value = chosen;
    byId("grid-class").hidden = !classes.length || !["guesses", "labels"].includes(name);
    cards = [];
    byId("tiles").replaceChildren();
    return load(0, true);
  },

  // Applies a change to the selected cards, or else to the one under the cursor.
  take(change) {
    const taken = selected.size ? [...selected] : cards.slice(cursor, cursor + 1);
    const before = taken.map((card) => ({ ...card }));
    taken.forEach((card) => Object.assign(card, { label: "", status: "", ...change, isDone: true }));
    selected = new Set();
    show();
    return before;
  },

  putBack(before) {
    for (const card of cards) Object.assign(card, before.find((other) => other.image === card.image));
    show();
  },

  refresh() {
    if (!cards.length) load(offset, false);
  },

  // Selects the guesses that the user has left alone, and returns the class that they were shown under.
  takeTheRest() {
    const rest = untouched();
    if (rest.length) selected = new Set(rest);
    return rest[0]?.shownUnder;
  },

  reload: () => load(offset, true),
};

async function load(from, focuses) {
  const asked = { name, class: byId("grid-class").value, offset: from };
  const answer = await ask("view", asked).catch(() => null);
  if (!answer || asked.name !== name) return;
  if (from && !answer.cards.length) return load(0, focuses);
  offset = from;
  cards = answer.cards.map((card) => ({ ...card, isDone: false, shownUnder: asked.class }));
  selected = new Set();
  cursor = 0;
  const [title, hint, empty] = VIEWS[name];
  const range = cards.length ? `: ${count(from + 1)} to ${count(from + cards.length)} of ${count(answer.total)}` : "";
  setText(byId("grid-title"), title + range);
  setText(byId("grid-hint"), hint);
  setText(byId("no-tiles"), empty);
  byId("no-tiles").hidden = cards.length > 0;
  byId("tiles").hidden = !cards.length;
  byId("previous").hidden = !from;
  byId("further").hidden = from + cards.length >= answer.total;
  byId("tiles").replaceChildren(...cards.map(tileOf));
  show();
  if (focuses) byId("tiles").firstChild?.focus();
}

function tileOf(card, index) {
  const picture = make("img", { src: imageAddress(card, "small"), alt: card.name, loading: "lazy" });
  const tile = make("div", { className: "tile", role: "option", title: card.name }, picture, make("p"));
  tile.dataset.image = card.image;
  tile.onfocus = () => moveTo(index);
  tile.onclick = () => toggle(card);
  return tile;
}

function captionOf(card) {
  if (card.status) return STATUSES[card.status];
  if (card.label) return card.guess && !card.isDone ? `${card.label}, or ${card.guess}?` : card.label;
  return card.guess ? `${card.guess}? ${percent(card.confidence)}` : "No guess";
}

function show() {
  [...byId("tiles").children].forEach((tile, index) => {
    tile.tabIndex = index === cursor ? 0 : -1;
    tile.ariaSelected = selected.has(cards[index]);
    tile.classList.toggle("done", cards[index].isDone);
    setText(tile.lastChild, captionOf(cards[index]));
  });
  const rest = untouched().length;
  byId("confirm").hidden = !rest;
  setText(byId("confirm"), `Confirm ${rest} as ${cards[0]?.shownUnder}`);
}

function untouched() {
  return name === "guesses" ? cards.filter((card) => !card.isDone && !selected.has(card)) : [];
}

function moveTo(index) {
  cursor = Math.max(0, Math.min(cards.length - 1, index));
  show();
}

function toggle(card) {
  if (!selected.delete(card)) selected.add(card);
  show();
}

byId("tiles").addEventListener("keydown", (event) => {
  const columns = getComputedStyle(byId("tiles")).gridTemplateColumns.split(" ").length;
  const step = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -columns, ArrowDown: columns }[event.key];
  if (step) {
    moveTo(cursor + step);
    byId("tiles").children[cursor].focus();
  } else if (event.key === " ") {
    toggle(cards[cursor]);
  } else {
    return;
  }
  event.preventDefault();
});
byId("grid-class").onchange = () => load(0, false);
byId("previous").onclick = () => load(Math.max(0, offset - PAGE_SIZE), true);
// A guess that has been labeled has left its list, and the rest have moved up.
byId("further").onclick = () => load(offset + cards.filter((card) => name === "labels" || !card.isDone).length, true);
