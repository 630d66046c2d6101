// A page of tiles. It knows which of them the user has seen, which are ticked, and where the keyboard's cursor is.

import { isRepeatedClick } from "./attention.js";
import { byId, make, percent, setText } from "./dom.js";
import { imageAddress } from "./server.js";

const SEEN_MILLISECONDS = 600; // longer than a double click
const SEEN_SHARE = 0.6; // of a picture's area
const STATUSES = { skipped: "Skipped", none_of_these: "None of these" };

const list = byId("tiles");
const observer = new IntersectionObserver(onScrolled, { threshold: SEEN_SHARE });
let cursor = 0;
let hasCursor = false; // only an arrow or Tab shows it, so that no key applies to a tile that nobody chose

export const tiles = {
  onChange() {},
  cards: [], // each with `isSeen`, and with `isDone` once it has been answered here
  ticked: new Set(), // images. It outlasts a page, so that a guess that was ticked as wrong is never confirmed

  replace(cards) {
    const hadFocus = list.contains(document.activeElement);
    this.cards = cards.map((card) => ({ ...card, isSeen: false, isDone: false }));
    cursor = 0;
    hasCursor = false;
    observer.disconnect();
    list.hidden = !cards.length;
    list.replaceChildren(...this.cards.map(tileOf));
    if (hadFocus) this.focus();
    this.show();
  },

  focus() {
    list.children[cursor]?.focus({ preventScroll: true });
  },

  // The ticked cards, or else for a key the one under the cursor.
  chosen(event) {
    const ticked = this.cards.filter((card) => card.isSeen && this.ticked.has(card.image));
    return ticked.length || !hasCursor || event.type === "click" ? ticked : [this.cards[cursor]];
  },

  // Returns whether it used the key.
  onKey({ key }) {
    if (!this.cards.length) return false;
    const columns = getComputedStyle(list).gridTemplateColumns.split(" ").length;
    const step = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -columns, ArrowDown: columns }[key];
    if (!step && key !== " ") return false;
    if (hasCursor && step) cursor = Math.max(0, Math.min(this.cards.length - 1, cursor + step));
    else if (hasCursor) toggle(this.cards[cursor]);
    hasCursor = true;
    list.children[cursor].focus();
    this.show();
    return true;
  },

  show() {
    this.cards.forEach((card, index) => {
      const tile = list.children[index];
      tile.tabIndex = index === cursor ? 0 : -1;
      tile.ariaSelected = this.ticked.has(card.image);
      tile.classList.toggle("cursor", hasCursor && index === cursor);
      tile.classList.toggle("done", card.isDone);
      setText(tile.lastChild, captionOf(card));
    });
    this.onChange();
  },
};

function tileOf(card, index) {
  const picture = make("img", { src: imageAddress(card, "small"), alt: card.name, loading: "lazy" });
  const tile = make("div", { className: "tile", role: "option", title: card.name }, picture, make("p"));
  picture.card = card;
  picture.onload = () => tiles.cards[index] === card && observer.observe(picture);
  tile.onclick = (event) => {
    if (isRepeatedClick(event)) return;
    cursor = index;
    hasCursor = false;
    toggle(card);
    tiles.show();
  };
  return tile;
}

function onScrolled(entries) {
  for (const { target, intersectionRatio } of entries) {
    clearTimeout(target.timer);
    if (intersectionRatio < SEEN_SHARE) continue;
    target.timer = setTimeout(() => {
      target.card.isSeen = true;
      tiles.onChange();
    }, SEEN_MILLISECONDS);
  }
}

function toggle(card) {
  if (tiles.ticked.delete(card.image)) return;
  tiles.ticked.add(card.image);
  card.isSeen = true;
}

function captionOf(card) {
  if (card.label && card.guess && !card.isDone) return `${card.label}, or ${card.guess}?`;
  if (card.label) return card.label;
  if (card.status) return STATUSES[card.status];
  if (card.guess) return `${card.guess}? ${percent(card.confidence)}`;
  return card.is_random ? "Guess hidden" : "No guess";
}

list.addEventListener("keyup", (event) => {
  if (event.key !== "Tab") return;
  hasCursor = true;
  tiles.show();
});
list.addEventListener("focusout", (event) => {
  if (list.contains(event.relatedTarget) || !hasCursor) return;
  hasCursor = false;
  tiles.show();
});
