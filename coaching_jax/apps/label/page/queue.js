// The view "Label": one image at a time. The next few are loaded already, so a key never waits for the server.

import { isDeliberate, startLooking } from "./attention.js";
import { byId, make, percent, setText, showText } from "./dom.js";
import { remark } from "./messages.js";
import { ask, connection, imageAddress, save } from "./server.js";

const KEPT = 2; // cards that stay in their place when newer suggestions arrive
const LOADED_AHEAD = 4;
const RETRY_MILLISECONDS = 3000; // an image may have failed only because the server was out of reach

let cards = []; // each with the revision that it `saw`
const unsaved = new Set();
let whyEmpty = "";
let loading = [];
let isOpen = false;
let isAsking = false;

export const queue = {
  onChange() {},
  guess: () => (connection.state?.classes.some((each) => each.name === cards[0]?.guess) ? cards[0].guess : undefined),

  open() {
    isOpen = true;
    show();
    this.refresh();
  },

  close() {
    isOpen = false;
    cards = []; // a grid may label them
    whyEmpty = "";
    ask("leave");
  },

  // `change` is a label or a mark, for the image on the screen.
  async apply(change, event) {
    const [card] = cards;
    const picture = byId("picture");
    if (!card) return;
    if (!picture.dataset.hasAppeared) return remark("Ignored: this image has not loaded yet.");
    if (!isDeliberate(event)) return remark("Ignored: this image had only just appeared.");
    if (!picture.naturalWidth && change.kind === "label") return remark("This image cannot be shown. Skip it.");
    cards.shift();
    unsaved.add(card.image);
    whyEmpty = "";
    show();
    const { refusal } = await save({ ...change, images: [card.image], saw: card.saw, view: "label" });
    unsaved.delete(card.image);
    if (refusal) await putBackIfOpen(card);
    this.refresh();
  },

  confirm(event) {
    if (this.guess()) this.apply({ kind: "label", label: this.guess() }, event);
  },

  chooseClass(label, event) {
    this.apply({ kind: "label", label }, event);
  },

  // An undo's answer has the card that is unanswered again.
  reload({ card, state }) {
    if (card) putBack({ ...card, saw: state.revision });
    this.refresh();
  },

  async refresh() {
    if (isAsking) return;
    isAsking = true;
    const held = () => cards.slice(0, KEPT).map((card) => card.image);
    const answer = await ask("next", () => ({ held: held(), unsaved: [...unsaved] })).finally(() => (isAsking = false));
    if (isOpen) merge(answer);
  },
};

// After a refusal, the image comes again unless it was answered elsewhere.
async function putBackIfOpen(card) {
  const answer = await ask("next", () => ({ held: [card.image], unsaved: [...unsaved] }));
  if (isOpen && answer.cards[0]?.image === card.image) putBack({ ...card, saw: answer.state.revision });
}

function putBack(card) {
  cards = [card, ...cards.filter((other) => other.image !== card.image)];
  show();
}

function merge(answer) {
  const newer = answer.cards.filter((card) => !unsaved.has(card.image)).map((card) => ({ ...card, saw: answer.state.revision }));
  // The image on the screen stays, and so does its guess: the user may be pressing a key for it.
  let [shown] = cards;
  const again = newer.find((card) => card.image === shown?.image);
  if (again) shown = queue.guess() ? { ...shown, saw: again.saw } : again;
  cards = shown ? [shown, ...newer.filter((card) => card !== again)] : newer;
  whyEmpty = answer.cards.length ? "" : answer.empty;
  show();
}

function show() {
  const [card] = cards;
  showText(byId("nothing"), card ? "" : whyEmpty || "Waiting for the next image…");
  setText(byId("name"), card?.name ?? "");
  if (byId("picture").dataset.image !== String(card?.image)) byId("picture").replaceWith(pictureOf(card));
  loading = cards.slice(1, 1 + LOADED_AHEAD).map((later) => make("img", { src: imageAddress(later, "large") }));
  showGuess(card);
  queue.onChange();
}

// A new element, so that the last image is never shown under this one's name.
function pictureOf(card) {
  const picture = make("img", { id: "picture", alt: card?.name ?? "", hidden: !card });
  picture.dataset.image = card?.image;
  picture.onload = () => {
    picture.alt = card.name;
    picture.dataset.hasAppeared = true;
    startLooking();
  };
  picture.onerror = () => {
    if (!picture.dataset.hasAppeared) startLooking();
    picture.alt = `${card.name} cannot be shown. Skip it.`;
    picture.dataset.hasAppeared = true;
    setTimeout(() => picture.isConnected && (picture.src = imageAddress(card, "large")), RETRY_MILLISECONDS);
  };
  if (card) picture.src = imageAddress(card, "large");
  return picture;
}

function showGuess(card) {
  let parts = [];
  if (queue.guess()) {
    const confidence = make("span", { className: "muted" }, ` ${percent(card.confidence)} sure `);
    parts = ["The model guesses ", make("b", {}, card.guess), confidence, make("kbd", {}, "Enter")];
  } else if (card && !connection.state.classes.length) {
    parts = ["What is this? Name your first class. ", make("kbd", {}, "n")];
  } else if (card) {
    parts = [card.is_random ? "Drawn at random to measure the model, so its guess is hidden." : "No guess yet."];
  }
  const line = make("p", {}, ...parts);
  if (line.textContent !== byId("guess").textContent) byId("guess").replaceChildren(...line.childNodes);
}
