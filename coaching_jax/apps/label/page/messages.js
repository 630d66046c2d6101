// What the page says of its changes and of the server. An error is true now, and a notice tells what has happened.

import { byId, counted, make, setText, showText } from "./dom.js";
import { connection } from "./server.js";

const READ_MILLISECONDS = 5000;
const MAX_NOTICES = 3;

const dismissed = new Set(); // the server's notices by their index, and its warnings by their text
let refusal = null;
let remarkTimer;
let shownNotices = "";

// For a few seconds, says what a key did, or why it did nothing.
export function remark(text) {
  setText(byId("remark"), text);
  clearTimeout(remarkTimer);
  remarkTimer = setTimeout(() => setText(byId("remark"), ""), READ_MILLISECONDS);
}

export function showOutcome(change, outcome) {
  if (outcome.refusal) {
    const what = { undo: "Nothing was undone.", finish: "The fit did not start." }[change.kind] ?? "A change was not saved.";
    refusal = { text: `${what} ${outcome.refusal}`, at: performance.now() };
    remark("");
    return;
  }
  remark(change.kind === "finish" ? "" : `${change.kind === "undo" ? "Took back" : "Saved"} ${outcome.description}.`);
  const outdated = refusal;
  if (outdated) setTimeout(() => dismiss(outdated), outdated.at + READ_MILLISECONDS - performance.now());
}

export function showMessages() {
  const { state, unsaved } = connection;
  const hasEnded = Boolean(state?.finished || state?.is_fitting);
  showText(byId("error"), hasEnded ? "" : troubleInWords() || (state?.error ?? ""));
  if (!state) return;
  const waiting = connection.trouble ? `${counted(unsaved, "change")} waiting` : "Saving…";
  setText(byId("saved"), unsaved ? waiting : `${counted(state.saved, "label")} saved`);
  byId("saved").title = state.file;

  const events = state.notices.map((text, index) => [index, text]).slice(-MAX_NOTICES);
  const notices = [...state.warnings.map((text) => [text, text]), ...events].filter(([key]) => !dismissed.has(key));
  if (refusal) notices.push([refusal, refusal.text]);
  if (JSON.stringify(notices) === shownNotices) return;
  shownNotices = JSON.stringify(notices);
  byId("notices").replaceChildren(...notices.map(noticeOf));
}

function troubleInWords() {
  const { trouble, unsaved, advice } = connection;
  const changes = `your last ${unsaved === 1 ? "change" : counted(unsaved, "change")}`;
  const unknown = unsaved ? ` It has not confirmed ${changes}.` : "";
  if (trouble === "slow") return `The server is not answering.${unsaved ? ` Keep this tab open, and it will save ${changes} when it does.` : ""}`;
  if (trouble === "replaced") return `This tab's session has ended.${unsaved ? ` Check ${changes}.` : ""} ${advice}`;
  if (trouble) return `The server cannot be reached.${unknown} If the command has ended, run it again and open its new address.`;
  return "";
}

function noticeOf([key, text]) {
  const button = make("button", { onclick: () => dismiss(key) }, "Dismiss");
  return make("p", { className: key === refusal ? "refusal" : "" }, make("span", {}, text), button);
}

function dismiss(key) {
  if (key === refusal) refusal = null;
  else dismissed.add(key);
  showMessages();
}
