// Shows the server's state: the classes, the model, whether all is saved, and the end.

import { byId, count, make, percent, setText } from "./dom.js";
import { connection } from "./server.js";

export const CLASS_KEYS = [..."1234567890abcdefghijklmopqrtuvwy"]; // without n, s, x and z
const STILL_CHANGING = 0.03;

let shownClasses = "";
let dismissed = 0;

export function showState(guess, onLabel, onRename) {
  const { state, isGone, unsaved, refusal } = connection;
  const hasEnded = Boolean(state?.finished || state?.is_fitting);
  const gone = "The server is gone, so nothing more can be saved. Run the same command again, and open its new address.";
  const error = hasEnded ? "" : isGone ? `${gone} ${refusal}` : refusal || state?.error || "";
  byId("error").hidden = !error;
  setText(byId("error"), error);
  if (!state) return;
  const saved = `${count(state.labeled)} ${state.labeled === 1 ? "label" : "labels"} saved`;
  setText(byId("saved"), unsaved ? "Saving…" : saved);
  byId("saved").title = state.file;
  byId("notice").hidden = state.notices.length <= dismissed;
  setText(byId("notice").firstChild, state.notices.at(-1) ?? "");
  byId("suspect-count").hidden = !state.suspects;
  setText(byId("suspect-count"), count(state.suspects));
  byId("finish").disabled = state.classes.filter((each) => each.count).length < 2;
  showClasses(state.classes, guess, onLabel, onRename);
  showModel(state);
  showEnding(state);
}

function showClasses(classes, guess, onLabel, onRename) {
  const names = classes.map((each) => each.name);
  if (JSON.stringify(names) !== shownClasses) {
    shownClasses = JSON.stringify(names); // rows are made anew only now, or the focus would be lost at every label
    const rows = names.map((name, index) => {
      const key = make("kbd", {}, CLASS_KEYS[index] ?? "");
      const label = make("button", { className: "class", title: name }, key, make("span", {}, name), make("small"));
      const rename = make("button", { className: "rename", ariaLabel: `Rename or merge ${name}`, title: "Rename or merge" }, "✎");
      label.onclick = () => onLabel(name);
      rename.onclick = () => onRename(name);
      return make("li", {}, label, rename);
    });
    byId("classes").replaceChildren(...rows);
    byId("names").replaceChildren(...names.map((name) => new Option(name)));
  }
  document.querySelectorAll(".class").forEach((button, index) => {
    setText(button.lastChild, count(classes[index].count));
    button.classList.toggle("guessed", names[index] === guess);
  });
}

function showModel({ accuracy, changed_share: changed, learned_from: learned, images, encoded, labeled }) {
  byId("interval").hidden = !accuracy;
  if (accuracy) {
    const [low, high] = accuracy.interval;
    byId("accuracy").replaceChildren(make("b", {}, percent(accuracy.top1)), `right (${percent(low)} to ${percent(high)})`);
    Object.assign(byId("interval").firstChild.style, { left: percent(low), width: percent(high - low) });
    byId("interval").lastChild.style.left = percent(accuracy.top1);
    setText(byId("accuracy-note"), `With its 95% interval, on the ${count(accuracy.examples)} images drawn at random.`);
  } else {
    setText(byId("accuracy"), learned ? `It has learned from ${count(learned)} labels.` : "It starts once two classes have a label.");
    setText(byId("accuracy-note"), "Every third image is drawn at random. Five of those give a first accuracy.");
  }
  let trend = learned ? "More labels still help." : "";
  if (changed !== null) {
    trend = changed > STILL_CHANGING ? trend : "More labels add little now.";
    trend += ` The last third of them changed ${percent(changed)} of its guesses.`;
  }
  setText(byId("trend"), trend);
  const looked = encoded < images ? ` The model has looked at ${count(encoded)} so far.` : "";
  setText(byId("progress"), `${count(labeled)} of ${count(images)} images have a label.${looked}`);
  Object.assign(byId("encoding"), { max: images, value: encoded, hidden: encoded >= images });
}

function showEnding({ finished, is_fitting: isFitting, labeled, images, encoded, error }) {
  const waiting = encoded < images ? ` It must first look at ${count(images - encoded)} more images.` : "";
  let title = "Finish and fit";
  let note = error || `This fits a model to your ${count(labeled)} labels, and ends the session.${waiting}`;
  if (finished) [title, note] = ["The model is ready", `It is in ${finished.workdir}. This page can be closed.`];
  else if (isFitting && connection.isGone) [title, note] = ["The command has ended", "The terminal shows the result."];
  else if (isFitting) [title, note] = ["Fitting…", "The terminal shows the progress."];
  setText(byId("ending-title"), title);
  setText(byId("ending-note"), note);
  byId("fitting").hidden = !isFitting || connection.isGone;
  byId("ending").querySelector(".buttons").hidden = isFitting || Boolean(finished);
  byId("verdict").hidden = byId("commands").hidden = !finished;
  setText(byId("verdict"), finished?.verdict ?? "");
  setText(byId("commands"), finished?.commands.join("\n") ?? "");
  if ((finished || isFitting) && !byId("ending").open) byId("ending").showModal();
}

byId("notice").lastChild.onclick = () => {
  dismissed = connection.state.notices.length;
  connection.onChange();
};
