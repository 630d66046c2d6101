// The view "Label": one image at a time. The next few are loaded already, so a key never waits for the server.

import { byId, imageAddress, make, percent, setText } from "./dom.js";
import { ask, connection } from "./server.js";

const KEPT = 2; // cards that stay in their place when newer suggestions arrive
const LOADED_AHEAD = 4;

let cards = [];
let answered = new Set(); // since the last request for cards was sent
let loading = [];
let isAsking = false;
let hasAsked = false;

export const queue = {
  onChange() {},
  guess: () => cards[0]?.guess,

  open() {
    cards = []; // a grid may have labeled them
    hasAsked = false;
    show();
    this.refresh();
  },

  // Removes and returns the card that a key applies to.
  take() {
    const taken = cards.splice(0, 1);
    taken.forEach((card) => answered.add(card.image));
    show();
    return taken;
  },

  putBack(taken) {
    const images = new Set(taken.map((card) => card.image));
    images.forEach((image) => answered.delete(image));
    cards = [...taken, ...cards.filter((card) => !images.has(card.image))];
    show();
  },

  async refresh() {
    if (isAsking) return;
    isAsking = true;
    try {
      merge(await ask("next", request));
    } catch {
      // The page's header shows the failure, and the next refresh tries again.
    } finally {
      isAsking = false;
    }
  },
};

function request() {
  const held = cards.slice(0, KEPT).map((card) => card.image);
  const taken = [...held, ...answered];
  answered = new Set();
  return { held, taken, turn: (connection.state?.turn ?? 0) + held.length };
}

function merge(answer) {
  // The image on the screen stays, and so does its guess: the user may be pressing a key for it.
  const newer = [...answer.held, ...answer.cards];
  const hasGuess = (card) => connection.state.classes.some((each) => each.name === card.guess);
  const renewed = (card) => (hasGuess(card) ? card : (newer.find((other) => other.image === card.image) ?? card));
  const shown = cards.slice(0, 1).map(renewed);
  const isOpen = (card) => !card.label && !card.status && !answered.has(card.image) && card.image !== shown[0]?.image;
  cards = [...shown, ...newer.filter(isOpen)];
  hasAsked = true;
  show();
}

function show() {
  const [card] = cards;
  const picture = byId("picture");
  picture.hidden = !card;
  byId("nothing").hidden = Boolean(card);
  const isDone = hasAsked && !answered.size;
  setText(byId("nothing"), isDone ? "No image is left to label. Finish and fit, or look over your labels." : "Loading…");
  setText(byId("name"), card?.name ?? "");
  if (card && picture.dataset.image !== String(card.image)) {
    // A new element, so that the last image is never shown under this one's name.
    const next = make("img", { id: "picture", src: imageAddress(card, "large"), alt: card.name });
    next.dataset.image = card.image;
    next.onerror = () => (next.alt = `${card.name} cannot be shown. Skip it.`);
    picture.replaceWith(next);
  }
  loading = cards.slice(1, 1 + LOADED_AHEAD).map((later) => make("img", { src: imageAddress(later, "large") }));
  showGuess(card);
  queue.onChange();
}

function showGuess(card) {
  let parts = [];
  if (card?.guess && !card.label) {
    const confidence = make("span", { className: "muted" }, ` ${percent(card.confidence)} sure `);
    parts = ["The model guesses ", make("b", {}, card.guess), confidence, make("kbd", {}, "Enter")];
  } else if (card && !connection.state.classes.length) {
    parts = ["What is this? Press ", make("kbd", {}, "n"), " to name your first class."];
  } else if (card) {
    parts = [card.is_random ? "Drawn at random to measure the model, so its guess is hidden." : "No guess yet."];
  }
  const line = make("p", {}, ...parts);
  if (line.textContent !== byId("guess").textContent) byId("guess").replaceChildren(...line.childNodes);
}
