// The labelling section of the report. Names reach the page through textContent only.
"use strict";

const element = (id) => document.getElementById(id);
const { key, classes, questions, earlier } = JSON.parse(element("task").textContent);
const [search, list] = [element("search"), element("choices")];
const tiles = [...document.querySelectorAll(".tile")];

const answers = questions.map(() => null); // class numbers
let current = 0; // the question in the picker
let listed = []; // the classes in the list
let active = -1; // the place in the list that Enter picks
let kept = true; // whether the browser keeps the answers
let unsaved = false;

// Keeping the answers. Each has an entry of its own, so that two tabs cannot overwrite each other's work.

const entry = (at) => `sfda-labels/${key}/${at}`;

function withStorage(action) {
  try {
    if (kept) action(localStorage);
  } catch {
    kept = false;
    element("not-kept").hidden = false;
  }
}

function recall() {
  withStorage((storage) => answers.forEach((_, at) => (answers[at] = JSON.parse(storage.getItem(entry(at))))));
}

function answer(number) {
  answers[current] = number;
  unsaved = true;
  withStorage((storage) => storage.setItem(entry(current), JSON.stringify(number)));
  element("saved").textContent = "";
}

// Finding a class. Case, accents and separators do not matter.

const fold = (text) => text.normalize("NFKD").replace(/\p{M}/gu, "").toLowerCase().replace(/[\s_-]+/g, " ").trim();
const folded = classes.map(({ name }) => fold(name));
const { compare } = new Intl.Collator(undefined, { numeric: true });
const alphabetical = [...classes.keys()].sort((one, other) => compare(classes[one].name, classes[other].name));

function matches(typed) {
  const query = fold(typed);
  const words = query.split(" ");
  const bestFirst = [
    (number) => classes[number].name === typed,
    (number) => folded[number] === query,
    (number) => folded[number].startsWith(query),
    (number) => words.every((word) => ` ${folded[number]}`.includes(` ${word}`)),
    (number) => words.every((word) => folded[number].includes(word)),
  ];
  return bestFirst.flatMap((fits) => alphabetical.filter(fits));
}

// Drawing.

const options = classes.map(({ name }, number) => {
  const option = document.createElement("li");
  option.id = `class-${number}`;
  option.setAttribute("role", "option");
  option.appendChild(document.createElement("bdi")).textContent = name;
  // The second click of a double click would label the next image unseen.
  option.addEventListener("click", (event) => event.detail > 1 || pick(number));
  return option;
});

function drawList() {
  const { guesses } = questions[current];
  const typed = search.value.trim();
  listed = [...new Set(typed ? matches(typed) : [...guesses, ...alphabetical])];
  options.forEach((option, number) => option.classList.toggle("guess", guesses.includes(number)));
  highlight(-1);
  list.replaceChildren();
  for (const number of listed) list.append(options[number]);
  list.scrollTop = 0;
  if (typed && listed.length) highlight(0); // Enter alone never accepts a guess
}

function highlight(place) {
  list.querySelector("[aria-selected]")?.removeAttribute("aria-selected");
  search.removeAttribute("aria-activedescendant");
  active = place;
  const option = options[listed[place]];
  if (!option) return;
  option.setAttribute("aria-selected", "true");
  search.setAttribute("aria-activedescendant", option.id);
  option.scrollIntoView({ block: "nearest" });
}

function drawAnswers() {
  const nameAt = (at) => classes[answers[at]]?.name ?? "no label";
  tiles.forEach((tile, at) => {
    tile.querySelector("bdi").textContent = nameAt(at);
    tile.classList.toggle("done", answers[at] !== null);
    tile.setAttribute("aria-current", at === current);
  });
  for (const bar of document.querySelectorAll("progress[data-use]")) {
    bar.value = answers.filter((number, at) => number !== null && questions[at].use === bar.dataset.use).length;
    bar.nextElementSibling.textContent = `${bar.value} of ${bar.max}`;
  }
  element("answer").textContent = nameAt(current);
  element("picker").classList.toggle("done", answers[current] !== null);
}

function show(at) {
  current = Math.max(0, Math.min(at, questions.length - 1));
  const { src, alt } = tiles[current].querySelector("img");
  Object.assign(element("image"), { src, alt });
  element("path").textContent = element("path").title = alt;
  element("place").textContent = tiles[current].dataset.place;
  search.value = "";
  drawList();
  drawAnswers();
}

// Acting.

function pick(number) {
  answer(number);
  element("picked").textContent = classes[number].name;
  if (current === questions.length - 1) element("save").focus();
  show(current + 1);
}

function clear() {
  answer(null);
  element("picked").textContent = "";
  show(current);
}

// Not on a touch screen, where the keyboard would cover the list.
function readyToType() {
  if (!matchMedia("(pointer: coarse)").matches) search.focus({ preventScroll: true });
}

function visit(at) {
  show(at);
  element("picker").scrollIntoView({ block: "nearest" });
  readyToType();
}

function save() {
  const quoted = (cell) => (/[",\r\n]/.test(cell) ? `"${cell.replaceAll('"', '""')}"` : cell);
  const asked = questions.map(({ cell, use }, at) => [cell, classes[answers[at]]?.cell ?? "", use]);
  const lines = [["path", "class", "use"], ...asked, ...earlier].map((row) => `${row.map(quoted).join(",")}\r\n`);
  const href = URL.createObjectURL(new Blob(lines, { type: "text/csv;charset=utf-8" }));
  Object.assign(document.createElement("a"), { href, download: "to_label.csv" }).click();
  element("csv").value = lines.join(""); // some viewers block downloads
  unsaved = false;
  const count = answers.filter((number) => number !== null).length;
  element("saved").textContent = `Sent to your downloads, with ${count} of ${questions.length} labelled.`;
}

const moves = { back: () => show(current - 1), skip: () => show(current + 1), clear };
const keys = {
  ArrowDown: () => highlight(Math.min(active + 1, listed.length - 1)),
  ArrowUp: () => highlight(Math.max(active - 1, 0)),
  Enter: () => active in listed && pick(listed[active]),
  Escape: () => show(current),
};
const keysWithoutText = { ...keys, ArrowLeft: moves.back, ArrowRight: moves.skip, Delete: clear };

search.addEventListener("input", drawList);
search.addEventListener("keydown", (event) => {
  const action = (search.value ? keys : keysWithoutText)[event.key];
  if (!action || event.isComposing || event.altKey || event.ctrlKey || event.metaKey) return;
  event.preventDefault();
  action();
});

element("picker").addEventListener("mousedown", (event) => {
  if (!event.target.closest("li, button")) return;
  event.preventDefault(); // it would take the focus from the search box
  readyToType();
});
addEventListener("hashchange", () => location.hash === "#labelling" && readyToType());
for (const [id, move] of Object.entries(moves)) element(id).addEventListener("click", move);
tiles.forEach((tile, at) => tile.addEventListener("click", () => visit(at)));
element("save").addEventListener("click", save);
addEventListener("storage", () => (recall(), drawAnswers()));
addEventListener("beforeunload", (event) => unsaved && !kept && event.preventDefault());

recall();
element("labelling").classList.add("live");
show(answers.indexOf(null));
