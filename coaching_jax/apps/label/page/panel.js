// The side panel: the classes, and how well the model does.

import { byId, count, counted, make, percent, setText } from "./dom.js";

export const CLASS_KEYS = [..."1234567890abcdefghijklmopqrtuvwy"]; // without n, s, x and z
const STILL_CHANGING = 0.03;

let shownClasses = "";

export function showClasses(classes, guess, onChoose, onEdit) {
  const keysAndNames = JSON.stringify(classes.map(({ key, name }) => [key, name]));
  if (keysAndNames !== shownClasses) {
    shownClasses = keysAndNames; // rows are made anew only now, or the focus would be lost at every label
    const rows = classes.map(({ key, name }) => {
      const choose = make("button", { className: "class" }, make("kbd", {}, CLASS_KEYS[key] ?? ""), make("span", {}, name), make("small"));
      const edit = make("button", { className: "rename", ariaLabel: `Rename, merge or remove ${name}`, title: "Rename, merge or remove" }, "✎");
      choose.onclick = (event) => onChoose(name, event);
      edit.onclick = () => onEdit(name);
      return make("li", {}, choose, edit);
    });
    byId("classes").replaceChildren(...rows);
  }
  document.querySelectorAll(".class").forEach((button, index) => {
    setText(button.lastChild, count(classes[index].count));
    button.classList.toggle("guessed", classes[index].name === guess);
  });
}

export function showModel({ accuracy, changed_share: changed, learned_from: learned, no_model: noModel, images, encoded, labeled }) {
  byId("interval").hidden = !accuracy;
  if (accuracy) {
    const [low, high] = accuracy.interval;
    byId("accuracy").replaceChildren(make("b", {}, percent(accuracy.top1)), `right (${percent(low)} to ${percent(high)})`);
    Object.assign(byId("interval").firstChild.style, { left: percent(low), width: percent(high - low) });
    byId("interval").lastChild.style.left = percent(accuracy.top1);
    setText(byId("accuracy-note"), `With its 95% interval, on the ${count(accuracy.examples)} images drawn at random.`);
  } else {
    setText(byId("accuracy"), noModel || `It has learned from ${counted(learned, "label")}.`);
    setText(byId("accuracy-note"), "At least every third image is drawn at random. Five of those give a first accuracy.");
  }
  const trend = changed > STILL_CHANGING ? "More labels still help." : "More labels add little now.";
  setText(byId("trend"), changed === null ? "" : `${trend} The last third of them changed ${percent(changed)} of its guesses.`);
  const looked = encoded < images ? ` The model has looked at ${count(encoded)} so far.` : "";
  setText(byId("progress"), `${count(labeled)} of ${count(images)} images have a label.${looked}`);
  Object.assign(byId("encoding"), { max: images, value: encoded, hidden: encoded >= images });
}
