// The two dialogs: one changes a class, and one starts the fit and shows its result.

import { isRepeatedClick, startLooking } from "./attention.js";
import { byId, count, counted, setText, showText } from "./dom.js";
import { canSave, connection, save } from "./server.js";

let hasFitStarted = false; // since the dialog was opened. An earlier attempt's error may no longer be true

// `onSaved` is called with the answer. The change saw the classes as they were when the dialog opened.
export function editClass(name, onSaved) {
  const { classes, revision: saw } = connection.state;
  const dialog = byId("renaming");
  const input = dialog.querySelector("input");
  const others = classes.filter((each) => each.name !== name);
  const labels = classes.find((each) => each.name === name).count;
  const submit = (change) => {
    dialog.close();
    startLooking(); // a second Enter must not accept the guess behind the dialog
    if (change.new !== name && canSave()) save({ ...change, name, saw }).then(onSaved);
  };
  setText(byId("renaming-title"), `${name}, with ${counted(labels, "label")}`);
  byId("names").replaceChildren(...others.map((each) => new Option(each.name)));
  input.value = name;
  input.oninput = () => {
    const isOther = others.some((each) => each.name.toLowerCase() === input.value.trim().toLowerCase());
    setText(byId("rename"), isOther ? "Merge" : "Rename");
  };
  input.oninput();
  byId("remove").hidden = labels > 0;
  byId("remove").onclick = () => submit({ kind: "remove" });
  dialog.querySelector("form").onsubmit = (event) => {
    event.preventDefault();
    submit({ kind: "rename", new: input.value });
  };
  dialog.showModal();
  input.select();
}

export function showEnding() {
  const { finished, is_fitting: isFitting, fit_error: error, saved, images, encoded } = connection.state;
  const isGone = !canSave();
  hasFitStarted ||= isFitting;
  const waiting = encoded < images ? ` It must first look at ${count(images - encoded)} more images.` : "";
  let title = "Finish and fit";
  let note = `This fits a model to your ${counted(saved, "label")}, and ends the session.${waiting}`;
  if (finished) [title, note] = ["The model is ready", `It is in ${finished.workdir}. This page can be closed.`];
  else if (isGone) [title, note] = ["The server cannot be reached", "If the command has ended, the terminal shows its result."];
  else if (isFitting) [title, note] = ["Fitting…", "The terminal shows the progress."];
  else if (hasFitStarted && error) [title, note] = ["The fit failed", error];
  setText(byId("ending-title"), title);
  setText(byId("ending-note"), note);
  byId("fitting").hidden = !isFitting || isGone;
  byId("ending").querySelector(".buttons").hidden = isFitting || Boolean(finished);
  byId("fit").disabled = isGone;
  setText(byId("fit"), hasFitStarted ? "Try again" : "Fit");
  showText(byId("verdict"), finished?.verdict ?? "");
  showText(byId("commands"), finished?.commands.join("\n") ?? "");
  if ((finished || isFitting) && !byId("ending").open) byId("ending").showModal();
}

byId("finish").onclick = () => {
  hasFitStarted = false;
  showEnding();
  byId("ending").showModal();
};
byId("fit").onclick = async (event) => {
  if (isRepeatedClick(event)) return;
  const { refusal } = await save({ kind: "finish" });
  hasFitStarted = !refusal;
  if (refusal) byId("ending").close();
  showEnding();
};
for (const button of document.querySelectorAll(".cancel")) {
  button.onclick = () => {
    button.closest("dialog").close();
    startLooking();
  };
}
