// What each key and button does.

import { byId, setText } from "./dom.js";
import { grid } from "./grid.js";
import { CLASS_KEYS, showState } from "./panel.js";
import { queue } from "./queue.js";
import { ask, connection, save } from "./server.js";

const POLL_MILLISECONDS = 700;
const tabs = [...document.querySelectorAll("nav button")];
const undoStack = []; // functions, the latest last

let viewName = "label";
const view = () => (viewName === "label" ? queue : grid);
const quietly = (promise) => promise.catch(() => {}); // the page's header shows the failure

function open(name) {
  viewName = name;
  tabs.forEach((tab) => (tab.ariaCurrent = tab.dataset.view === name ? "page" : null));
  byId("queue").hidden = name !== "label";
  byId("grid").hidden = name === "label";
  view().open(name);
}

// `change` is a label or a status, for whichever images the view has at hand.
function apply(change) {
  if (connection.isGone) return;
  const from = view();
  const cards = from.take(change);
  if (!cards.length) return;
  const saved = save("labels", { changes: cards.map(({ image, label }) => ({ image, was: from === queue ? "" : label, ...change })) });
  const undo = async () => {
    await save("labels", { changes: (await saved).undo });
    from.putBack(cards);
    if (view() === grid) grid.reload();
  };
  undoStack.push(undo);
  saved.then(
    () => from.refresh(),
    () => {
      undoStack.splice(undoStack.indexOf(undo), 1);
      from.putBack(cards);
    },
  );
  connection.onChange();
}

function confirm() {
  const label = view() === queue ? queue.guess() : grid.takeTheRest();
  if (!label) return;
  apply({ label });
  if (view() === grid) grid.reload();
}

function undo() {
  if (undoStack.length && !connection.isGone) quietly(undoStack.pop()());
}

function startRenaming(old) {
  const dialog = byId("renaming");
  const input = dialog.querySelector("input");
  setText(byId("renaming-title"), `Rename ${old}`);
  input.value = old;
  dialog.querySelector("form").onsubmit = (event) => {
    event.preventDefault();
    dialog.close();
    quietly(rename(old, input.value));
  };
  dialog.showModal();
  input.select();
}

async function rename(old, wanted) {
  const classesBefore = connection.state.classes.length;
  const answer = await save("rename", { old, new: wanted });
  const wasMerged = answer.state.classes.length < classesBefore;
  undoStack.push(async () => {
    await (wasMerged ? save("labels", { changes: answer.undo }) : save("rename", { old: answer.name, new: old }));
    open(viewName);
  });
  open(viewName);
}

function onKey(event) {
  const isTyping = event.target.closest("input, select") || document.querySelector("dialog[open]");
  const isUndo = event.key === "z" && !event.altKey;
  if (isTyping || !connection.state || event.repeat) return;
  if ((event.ctrlKey || event.metaKey) && !event.altKey && !isUndo) return;
  const index = tabs.findIndex((tab) => tab.dataset.view === viewName);
  const chosen = connection.state.classes[CLASS_KEYS.indexOf(event.key)];
  const actions = {
    s: () => apply({ status: "skipped" }),
    x: () => apply({ status: "none_of_these" }),
    z: undo,
    n: () => byId("new-class").focus(),
    "[": () => open(tabs.at(index - 1).dataset.view),
    "]": () => open(tabs[(index + 1) % tabs.length].dataset.view),
    Enter: event.target.closest("button") ? undefined : confirm,
  };
  const act = chosen ? () => apply({ label: chosen.name }) : actions[event.key];
  if (!act || (event.altKey && !"[]".includes(event.key))) return; // some keyboards need Alt for a bracket
  event.preventDefault();
  act();
}

async function poll() {
  if (view() === queue && connection.state) await queue.refresh();
  else await quietly(ask("state"));
  if (view() === grid) grid.refresh();
  if (!connection.state?.finished) setTimeout(poll, POLL_MILLISECONDS);
}

connection.onChange = queue.onChange = () => {
  byId("undo").disabled = !undoStack.length;
  showState(view().guess(), (label) => apply({ label }), startRenaming);
};
tabs.forEach((tab) => (tab.onclick = () => connection.state && open(tab.dataset.view)));
byId("skip").onclick = () => apply({ status: "skipped" });
byId("none").onclick = () => apply({ status: "none_of_these" });
byId("undo").onclick = undo;
byId("confirm").onclick = confirm;
byId("finish").onclick = () => byId("ending").showModal();
byId("fit").onclick = () => save("finish", {}).catch(() => byId("ending").close());
byId("add").onsubmit = (event) => {
  event.preventDefault();
  quietly(save("classes", { name: byId("new-class").value }));
  byId("new-class").value = "";
  byId("new-class").blur();
};
byId("new-class").addEventListener("keydown", (event) => event.key === "Escape" && event.target.blur());
document.querySelectorAll(".cancel").forEach((button) => (button.onclick = () => button.closest("dialog").close()));
document.addEventListener("keydown", onKey);
// After a click, Enter must confirm the guess, and not press that button again.
document.addEventListener("click", (event) => event.detail && event.target.closest("header button, aside button")?.blur());
addEventListener("beforeunload", (event) => connection.unsaved && event.preventDefault());

history.replaceState(null, "", "/"); // the cookie has the token now
await quietly(ask("state"));
open("label");
poll();
