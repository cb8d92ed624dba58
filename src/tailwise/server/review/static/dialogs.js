// The dialog that searches for a class or names a new one, and the table of scores after retraining.

import { EXCLUDE, NO_LABEL, createElement, formatPercent, getElement } from "./dom.js";

const MAX_MATCH_COUNT = 12;

// Resolves to a class name, or to null if the dialog is dismissed. `classCounts` maps each name to its image count.
export function askForClass(title, classCounts, prefersNew) {
  const [dialog, search, list] = ["class-dialog", "class-search", "class-matches"].map(getElement);
  const { promise, resolve } = Promise.withResolvers();
  let matches = [];
  let activeIndex = 0;

  function chooseClass(name) {
    resolve(name);
    search.blur(); // Otherwise it keeps the focus until the next frame, and takes a quick second Enter.
    dialog.close();
  }

  function renderMatches() {
    const text = search.value.trim().normalize();
    const query = text.toLowerCase();
    const findQuery = (name) => (name.toLowerCase() === query ? -0.5 : name.toLowerCase().indexOf(query));
    matches = [...classCounts.keys()].filter((name) => findQuery(name) !== -1);
    matches = matches.sort((first, second) => findQuery(first) - findQuery(second)).slice(0, MAX_MATCH_COUNT);
    const isNew = text && !text.includes(";") && ![NO_LABEL, EXCLUDE, matches[0]?.toLowerCase()].includes(query);
    if (isNew) matches = prefersNew ? [text, ...matches] : [...matches, text];
    activeIndex = Math.max(0, Math.min(activeIndex, matches.length - 1));
    list.replaceChildren(
      ...matches.map((name, index) =>
        createElement(
          "button",
          { className: "choice", ariaPressed: index === activeIndex, tabIndex: -1, onclick: () => chooseClass(name) },
          createElement("span", { className: "line" }, name),
          createElement("span", { className: "muted" }, classCounts.get(name) ? `${classCounts.get(name).toLocaleString()} images` : "new class"),
        ),
      ),
    );
  }

  search.value = "";
  search.oninput = () => {
    activeIndex = 0;
    renderMatches();
  };
  search.onkeydown = (event) => {
    if (event.isComposing || !["Enter", "ArrowDown", "ArrowUp"].includes(event.key)) return;
    event.preventDefault();
    event.stopPropagation();
    if (event.key !== "Enter") activeIndex += event.key === "ArrowDown" ? 1 : -1;
    else if (matches.length && (search.value.trim() || !prefersNew)) chooseClass(matches[activeIndex]);
    renderMatches();
  };
  // The event of the previous use can arrive after the dialog has opened again.
  dialog.onclose = () => dialog.open || resolve(null);
  getElement("class-title").textContent = title;
  renderMatches();
  dialog.showModal();
  return promise;
}

export function showScores(result) {
  const createParagraph = (text, className = "") => createElement("p", { className }, text);
  getElement("scores").replaceChildren(
    createElement("p", {}, createElement("strong", {}, result.verdict)),
    createParagraph(result.basis ?? ""),
    createScoreTable("Score", result.scores),
    createScoreTable(`By class: ${result.class_metric}`, result.classes),
    ...result.notes.map((note) => createParagraph(note, "muted")),
    createParagraph(`The new run is in ${result.run}`),
  );
  getElement("scores-dialog").showModal();
}

function createScoreTable(title, entries) {
  const formatPoints = (value) => `${value < 0 ? "−" : "+"}${Math.abs(100 * value).toFixed(1)}`;
  const createRow = (tag, cells, className = "") =>
    createElement("tr", { className }, ...cells.map((cell) => createElement(tag, {}, cell)));
  const rows = entries.map(({ name, first, second, difference, interval, within_noise: isNoise }) => {
    const verdict = isNoise ? "within noise" : difference > 0 ? "better" : "worse";
    const change = `${formatPoints(difference)} [${interval.map(formatPoints).join(", ")}]`;
    return createRow("td", [name, formatPercent(first, 1), formatPercent(second, 1), change, verdict], isNoise ? "" : verdict);
  });
  const header = createRow("th", [title, "Before", "After", "Change [95%]", ""]);
  return createElement("table", { hidden: !rows.length }, header, ...rows);
}
