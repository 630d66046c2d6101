// The views that show many images at once. Tiles stay where they are while the model learns, until the user moves on.

import { isDeliberate, startLooking } from "./attention.js";
import { byId, count, setText, showText } from "./dom.js";
import { remark } from "./messages.js";
import { ask, connection, save } from "./server.js";
import { tiles } from "./tiles.js";

const PAGE_SIZE = 48;
const VIEWS = {
  guesses: ["Guesses", "Tick the wrong ones, and give them a class. Confirm takes the others that you have seen."],
  labels: ["Labeled", "The newest first. Tick images to give them another class."],
  suspects: ["Suspect labels", "The model disagrees, and may be wrong. Tick an image and give it a class, even the same one."],
  outliers: ["Unlike any class", "Tick these and give them a class, a new one, or none."],
};

const menu = byId("grid-class");
let name = "guesses";
let page = { offset: 0, ofClass: "", saw: 0 }; // what the tiles were loaded for
let loads = 0;

export const grid = {
  guess: () => undefined,

  open(view) {
    name = view;
    fillMenu();
    if (name === "labels") menu.value = "";
    startOver();
  },

  close() {
    loads += 1;
    tiles.replace([]);
  },

  // `change` is a label or a mark, for the tiles that the user has chosen.
  apply(change, event) {
    if (!isDeliberate(event)) return;
    const cards = tiles.chosen(event);
    if (cards.length) applyTo(cards, change);
    else remark("Tick an image first.");
  },

  confirm(event) {
    const cards = confirmable();
    if (!cards.length || !isDeliberate(event)) return;
    applyTo(cards, { kind: "label", label: page.ofClass });
    load(page.offset, { scrollsUp: true });
  },

  // With nothing ticked, a click on a class shows that class.
  chooseClass(label, event) {
    if (menu.hidden || event.type !== "click" || tiles.chosen(event).length) return this.apply({ kind: "label", label }, event);
    if (!isDeliberate(event)) return;
    menu.value = name === "labels" && menu.value === label ? "" : label;
    startOver();
  },

  // Undo and renaming change tiles that the user has not touched.
  reload() {
    return fillMenu() ? startOver() : load(page.offset);
  },

  refresh() {
    if (fillMenu()) return startOver();
    return tiles.cards.length ? ask("state") : load(0, { scrollsUp: true });
  },
};

async function applyTo(cards, change) {
  const ticked = cards.filter((card) => tiles.ticked.delete(card.image));
  for (const card of cards) Object.assign(card, { label: change.label ?? "", status: change.status ?? "", isDone: true });
  startLooking();
  tiles.show();
  const view = name;
  const { refusal } = await save({ ...change, images: cards.map((card) => card.image), saw: page.saw, view });
  if (!refusal || view !== name || byId("grid").hidden) return;
  ticked.forEach((card) => tiles.ticked.add(card.image));
  load(page.offset);
}

function confirmable() {
  return name === "guesses" ? tiles.cards.filter((card) => card.isSeen && !card.isDone && !tiles.ticked.has(card.image)) : [];
}

// Keeps the menu up to date with the classes. Returns whether it now names another class than it did.
function fillMenu() {
  const chosen = menu.value;
  const values = [...(name === "labels" ? [""] : []), ...connection.state.classes.map((each) => each.name)];
  menu.hidden = !connection.state.classes.length || !["guesses", "labels"].includes(name);
  if (JSON.stringify(values) === JSON.stringify([...menu.options].map((option) => option.value))) return false;
  menu.replaceChildren(...values.map((value) => new Option(value || "All classes", value, false, value === chosen)));
  return !menu.hidden && menu.value !== chosen;
}

function startOver() {
  tiles.ticked.clear();
  tiles.replace([]);
  showPage({ total: 0, empty: "Loading…" });
  return load(0, { scrollsUp: true });
}

async function load(offset, { scrollsUp = false } = {}) {
  const number = (loads += 1);
  const ofClass = menu.value;
  const answer = await ask("view", { name, class: ofClass, offset });
  if (number !== loads) return;
  if (connection.unsaved) return load(offset, { scrollsUp }); // these cards lack a change that the tiles show
  if (offset && !answer.cards.length) return load(0, { scrollsUp: true });
  page = { offset, ofClass, saw: answer.state.revision };
  tiles.replace(answer.cards);
  showPage(answer);
  if (!scrollsUp) return;
  byId("tiles").scrollTop = 0;
  if (!document.activeElement.matches("input, dialog *")) tiles.focus();
}

function showPage({ total, empty }) {
  const [title, hint] = VIEWS[name];
  const last = page.offset + tiles.cards.length;
  setText(byId("grid-title"), total ? `${title}: ${count(page.offset + 1)} to ${count(last)} of ${count(total)}` : title);
  setText(byId("grid-hint"), total ? hint : "");
  showText(byId("no-tiles"), total ? "" : empty);
  byId("previous").disabled = !total || !page.offset;
  byId("further").disabled = !total || last >= total;
}

tiles.onChange = () => {
  const seen = confirmable().length;
  byId("confirm").hidden = name !== "guesses" || menu.hidden;
  byId("confirm").disabled = !seen;
  setText(byId("confirm"), seen ? `Confirm ${seen}` : "Confirm");
};
menu.onchange = startOver;
byId("previous").onclick = () => load(Math.max(0, page.offset - PAGE_SIZE), { scrollsUp: true });
// An image that has been answered has left its list, and the rest have moved up.
byId("further").onclick = () => {
  const stillListed = tiles.cards.filter((card) => name === "labels" || !card.isDone);
  load(page.offset + stillListed.length, { scrollsUp: true });
};
