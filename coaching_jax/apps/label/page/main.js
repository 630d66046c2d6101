// What each key and button does.

import { startLooking } from "./attention.js";
import { editClass, showEnding } from "./dialogs.js";
import { byId, count, showText } from "./dom.js";
import { grid } from "./grid.js";
import { remark, showMessages, showOutcome } from "./messages.js";
import { CLASS_KEYS, showClasses, showModel } from "./panel.js";
import { queue } from "./queue.js";
import { ask, canSave, connection, save, undo } from "./server.js";
import { tiles } from "./tiles.js";

const POLL_MILLISECONDS = 700;
const KEYS_OF_CONTROLS = { button: [" ", "Enter"], select: [" ", "Enter", "ArrowUp", "ArrowDown"] };
const tabs = [...document.querySelectorAll("nav button")];
const newClass = byId("new-class");

let viewName = "label";
const view = () => (viewName === "label" ? queue : grid);
const ifCanSave = (action) => (...values) => canSave() && action(...values);

const skip = ifCanSave((event) => view().apply({ kind: "mark", status: "skipped" }, event));
const markNone = ifCanSave((event) => view().apply({ kind: "mark", status: "none_of_these" }, event));
const confirm = ifCanSave((event) => view().confirm(event));
const chooseClass = ifCanSave((name, event) => view().chooseClass(name, event));
const takeBack = ifCanSave(async () => {
  if (!connection.state.undo && !connection.unsaved) remark("This tab has nothing to undo.");
  else reloadView(await undo());
});

function reloadView(answer) {
  if (answer.state) view().reload(answer); // a refusal too may mean that the view is out of date
}

function open(name) {
  view().close();
  viewName = name;
  tabs.forEach((tab) => (tab.ariaCurrent = tab.dataset.view === name ? "page" : null));
  byId("queue").hidden = name !== "label";
  byId("grid").hidden = name === "label";
  view().open(name);
}

function show() {
  const { state, unsaved } = connection;
  showMessages();
  if (!state) return;
  byId("undo").disabled = !state.undo && !unsaved;
  byId("undo").title = state.undo ? `Take back ${state.undo.description}` : "";
  byId("finish").disabled = state.classes.filter((each) => each.count).length < 2;
  showText(byId("suspect-count"), state.suspects ? count(state.suspects) : "");
  showClasses(state.classes, view().guess(), chooseClass, (name) => editClass(name, reloadView));
  showModel(state);
  showEnding();
}

// Caps Lock changes nothing. On a keyboard without Latin letters, a key counts by its place.
function keyOf({ key, code }) {
  if (key.length > 1) return key;
  return /\p{Letter}/u.test(key) && !/[a-z]/i.test(key) ? code.replace(/^(Key|Digit)/, "").toLowerCase() : key.toLowerCase();
}

function onKey(event) {
  if (!connection.state || event.target.closest("input") || document.querySelector("dialog[open]")) return;
  const key = keyOf(event);
  const isShortcut = event.ctrlKey || event.metaKey || event.altKey;
  const isUndo = key === "z" && !event.altKey && !(isShortcut && event.shiftKey);
  const isBracket = "[]".includes(key) && (event.altKey || !isShortcut); // some keyboards need Alt for one
  if (isShortcut && !isUndo && !isBracket) return;
  if (KEYS_OF_CONTROLS[event.target.localName]?.includes(key)) return;
  if (view() === grid && tiles.onKey(event)) return event.preventDefault();

  const index = tabs.findIndex((tab) => tab.dataset.view === viewName);
  const chosen = connection.state.classes.find((each) => CLASS_KEYS[each.key] === key);
  const actions = {
    s: skip,
    x: markNone,
    z: takeBack,
    n: () => newClass.focus(),
    "[": () => open(tabs.at(index - 1).dataset.view),
    "]": () => open(tabs[(index + 1) % tabs.length].dataset.view),
    Enter: confirm,
  };
  const act = chosen ? () => chooseClass(chosen.name, event) : actions[key];
  if (!act) return;
  event.preventDefault();
  if (!event.repeat) act(event);
}

// The field keeps the focus, so that the next name is not taken for keys.
function addClass(event) {
  event.preventDefault();
  const name = newClass.value.trim();
  if (name && canSave()) {
    save({ kind: "add", name, saw: connection.state.revision });
    newClass.value = "";
  }
  newClass.focus();
}

async function poll() {
  await view().refresh().catch(console.error);
  if (!connection.state.finished) setTimeout(poll, POLL_MILLISECONDS);
}

connection.onChange = queue.onChange = show;
connection.onOutcome = showOutcome;
tabs.forEach((tab) => (tab.onclick = () => connection.state && open(tab.dataset.view)));
byId("skip").onclick = skip;
byId("none").onclick = markNone;
byId("undo").onclick = takeBack;
byId("confirm").onclick = confirm;
byId("add").onsubmit = addClass;
newClass.onkeydown = (event) => {
  const isDone = event.key === "Escape" || (event.key === "Enter" && !newClass.value.trim());
  if (!isDone || event.isComposing) return;
  event.preventDefault();
  newClass.blur();
  if (event.key === "Enter") startLooking(); // one more must not accept the guess
};
newClass.onfocus = () => (newClass.placeholder = "A name, or Esc to label");
newClass.onblur = () => (newClass.placeholder = "New class");
document.addEventListener("keydown", onKey);
// After a click, Enter must confirm the guess, and not press that button again.
document.addEventListener("click", (event) => event.detail && event.target.closest("button")?.blur(), { capture: true });
addEventListener("beforeunload", (event) => connection.unsaved && event.preventDefault());

history.replaceState(null, "", "/"); // the cookie has the token now
await ask("state");
open("label");
poll();
