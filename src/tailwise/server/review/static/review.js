// The review page: its state, its commands and keys, and the rendering of both.

import { askForClass, showScores } from "./dialogs.js";
import { EXCLUDE, NO_LABEL, createElement, formatLabel, formatPercent, getElement, getFileName, getPictureUrl, requestJson } from "./dom.js";
import { VirtualGrid } from "./grid.js";

const CHOICE_COUNT = 9;
const POLL_INTERVAL_MS = 700;
const DETAIL_DELAY_MS = 80; // A held arrow key must not start a forward pass for each image that it passes.
const QUEUE_NAMES = ["suggestions", "errors", "labelled", "decided"];

// An image's `decision` is null if it has none, "" if it is skipped, and else a cell of the corrections file.
const state = {
  run: null,
  status: null,
  images: new Map(),
  classCounts: new Map(),
  queueName: null,
  items: [],
  cursor: 0,
  anchor: 0,
  draft: null, // Multi-label: the labels that are switched on, once the reviewer has changed one.
  showsHeatmap: true,
  undoStack: [],
  pendingSaveCount: 0,
};
const grid = new VirtualGrid(getElement("grid"), createTile, updateTile);
let saveQueue = Promise.resolve();
let detailTimer;

const getCurrentImage = () => state.items[state.cursor];
const getSelection = () => state.items.slice(Math.min(state.anchor, state.cursor), Math.max(state.anchor, state.cursor) + 1);
const isLabel = (decision) => Boolean(decision) && decision !== EXCLUDE;
const getProposedLabel = (image) => (isLabel(image.decision) ? image.decision : image.suggested);
const joinLabels = (names) => [...names].join(";") || NO_LABEL;

function splitLabel(label) {
  if (!isLabel(label) || label === NO_LABEL) return [];
  return state.run.is_multilabel ? label.split(";") : [label];
}

// Lists

async function loadImages() {
  await saveQueue;
  const { images, columns, ...run } = await requestJson("/api/images");
  state.run = run;
  state.classCounts = new Map(run.classes);
  for (const row of images) {
    const values = Object.fromEntries(columns.map((name, index) => [name, row[index]]));
    const known = state.images.get(values.id);
    // A decision that was made during the request is newer than the server's.
    const image = known ? Object.assign(known, values, { decision: known.decision, detail: null, detailRequest: null }) : values;
    state.images.set(image.id, image);
    registerClasses(image.decision);
  }
  const runName = getFileName(run.run);
  document.title = `Review ${runName}`;
  Object.assign(getElement("run-name"), { textContent: runName, title: run.run });
  getElement("saved").title = run.corrections;
  renderClassFilter();
  showQueue(state.queueName ?? (run.has_inputs ? "suggestions" : "errors"), getCurrentImage());
}

function registerClasses(label) {
  const names = splitLabel(label).filter((name) => !state.classCounts.has(name));
  for (const name of names) state.classCounts.set(name, 0);
  return names.length > 0;
}

function listQueue(name) {
  if (name === "decided") return [...state.images.values()].filter((image) => image.decision !== null);
  return state.run.queues[name].map((id) => state.images.get(id));
}

function showQueue(name, selectedImage = null) {
  const className = getElement("class-filter").value;
  const hasClass = (image) =>
    [image.label, image.suggested, image.decision].some((label) => splitLabel(label).includes(className)) ||
    image.reason.endsWith(`: ${className}`);
  state.queueName = name;
  state.items = className ? listQueue(name).filter(hasClass) : listQueue(name);
  grid.setItems(state.items);
  const index = state.items.indexOf(selectedImage);
  moveCursor(index >= 0 ? index : state.items.findIndex((image) => image.decision === null));
}

function moveCursor(index, extendsSelection = false) {
  state.cursor = Math.max(0, Math.min(index, state.items.length - 1));
  if (!extendsSelection) state.anchor = state.cursor;
  state.draft = null;
  renderPage();
  grid.scrollToIndex(state.cursor);
  const image = getCurrentImage();
  clearTimeout(detailTimer);
  if (image) detailTimer = setTimeout(() => loadDetail(image).then(renderHeatmap).catch(showError), DETAIL_DELAY_MS);
}

async function loadDetail(image) {
  image.detailRequest ??= requestJson(`/api/images/${image.id}`);
  try {
    image.detail = await image.detailRequest;
  } catch (error) {
    image.detailRequest = null;
    throw error;
  }
  if (image === getCurrentImage()) renderDetail();
}

// Decisions

// Shows the change at once, and saves it after all earlier ones. If that fails, the page returns to what is on disk.
function saveDecisions(decisions) {
  const previous = new Map([...decisions.keys()].map((image) => [image, image.decision]));
  for (const [image, decision] of decisions) {
    if (!("savedDecision" in image)) image.savedDecision = image.decision;
    image.decision = decision;
    if (registerClasses(decision)) renderClassFilter();
  }
  const body = Object.fromEntries([...decisions].map(([image, decision]) => [image.id, decision]));
  state.pendingSaveCount += 1;
  saveQueue = saveQueue.then(async () => {
    try {
      await requestJson("/api/decisions", "POST", body);
      for (const [image, decision] of decisions) image.savedDecision = decision;
    } catch (error) {
      for (const [image, decision] of decisions) if (image.decision === decision) image.decision = image.savedDecision;
      state.undoStack = state.undoStack.filter((entry) => entry !== previous);
      showMessage("");
      showError(new Error(`A decision was not saved. ${error.message}`));
    }
    state.pendingSaveCount -= 1;
    renderPage();
  });
  return previous;
}

function decideImages(images, getDecision) {
  if (!images.length) return;
  const decisions = new Map(images.map((image) => [image, getDecision(image)]));
  const decision = decisions.get(images[0]);
  getElement("error").hidden = true;
  state.undoStack.push(saveDecisions(decisions));
  showMessage(images.length > 1 ? `${images.length.toLocaleString()} images changed` : `${getFileName(images[0].path)}: ${describeDecision(decision)}`);
  const last = Math.max(state.anchor, state.cursor);
  const next = state.items.findIndex((image, index) => index > last && image.decision === null);
  moveCursor(decision === null ? state.cursor : next >= 0 ? next : last + 1);
}

function chooseClass(name, isToggle = true) {
  if (!name || !getCurrentImage()) return;
  if (!state.run.is_multilabel) return decideImages(getSelection(), () => name);
  state.draft ??= new Set(splitLabel(getProposedLabel(getCurrentImage())));
  if (!(isToggle && state.draft.delete(name))) state.draft.add(name);
  if (registerClasses(name)) renderClassFilter();
  renderDetail();
}

// With few classes each keeps its key. With many, the keys go to the image's most probable ones.
function listChoices(image) {
  if (state.classCounts.size <= CHOICE_COUNT) return [...state.classCounts.keys()];
  const byProbability = (image.detail?.probabilities ?? []).toSorted((first, second) => second[1] - first[1]);
  const required = [...splitLabel(getProposedLabel(image)), ...splitLabel(image.label)];
  const names = [...new Set([...required, ...byProbability.map(([name]) => name)])].slice(0, Math.max(CHOICE_COUNT, required.length));
  return [...new Set([...names, ...(state.draft ?? [])])];
}

const commands = {
  accept: () => decideImages(getSelection(), (image) => (state.draft ? joinLabels(state.draft) : getProposedLabel(image))),
  keep: () => decideImages(getSelection().filter((image) => image.label !== null), (image) => image.label),
  skip: () => decideImages(getSelection(), () => ""),
  exclude: () => decideImages(getSelection(), () => EXCLUDE),
  withdraw: () => decideImages(getSelection().filter((image) => image.decision !== null), () => null),
  relabel: async () => chooseClass(await askForClass("Choose a class", state.classCounts, false)),
  addClass: async () => chooseClass(await askForClass("Name the new class", state.classCounts, true), false),
  undo() {
    const decisions = state.undoStack.pop();
    if (!decisions) return showMessage("Nothing to undo");
    saveDecisions(decisions);
    const [image] = decisions.keys();
    showMessage(`Undone: ${decisions.size > 1 ? `${decisions.size.toLocaleString()} images` : getFileName(image.path)}`);
    moveCursor(state.items.includes(image) ? state.items.indexOf(image) : state.cursor);
  },
  toggleLargeView() {
    document.body.classList.toggle("large");
    grid.scrollToIndex(state.cursor);
  },
  toggleHeatmap() {
    state.showsHeatmap = !state.showsHeatmap;
    renderHeatmap();
  },
  showNextQueue: () => showQueue(QUEUE_NAMES[(QUEUE_NAMES.indexOf(state.queueName) + 1) % QUEUE_NAMES.length]),
  openFilter() {
    getElement("class-filter").focus();
    getElement("class-filter").showPicker?.();
  },
  showHelp: () => getElement("help-dialog").showModal(),
  showScores: () => showScores(state.status.retraining),
  async retrain() {
    await saveQueue;
    const problem = state.run.retraining_problem;
    if (problem) throw new Error(`${problem} Train it again with --corrections ${state.run.corrections}`);
    getElement("error").hidden = true;
    await requestJson("/api/retraining", "POST");
    state.status = { ...state.status, retraining: { status: "running", stage: "Starting", fraction: null } };
    renderStatus();
  },
  stopRetraining: () => requestJson("/api/retraining", "DELETE"),
};

const COMMANDS_BY_KEY = {
  enter: "accept", a: "accept", k: "keep", s: "skip", x: "exclude", r: "relabel", n: "addClass", u: "undo",
  backspace: "withdraw", delete: "withdraw", " ": "toggleLargeView", h: "toggleHeatmap", t: "showNextQueue",
  f: "openFilter", "?": "showHelp",
};

async function runCommand(name) {
  try {
    await commands[name]();
  } catch (error) {
    showError(error);
  }
}

function handleKey(event) {
  const key = event.key.toLowerCase();
  const activatesButton = event.target.matches("button") && ["enter", " "].includes(key);
  if (!state.run || document.querySelector("dialog[open]") || activatesButton || event.altKey) return;
  if (event.target.matches("select")) return key === "escape" && getElement("grid").focus();
  const [row, page, all] = [grid.columnCount, grid.itemsPerPage, state.items.length];
  const step = { arrowleft: -1, arrowright: 1, arrowup: -row, arrowdown: row, pageup: -page, pagedown: page, home: -all, end: all }[key];
  if (event.ctrlKey || event.metaKey) {
    if (key !== "z" || event.shiftKey) return;
    runCommand("undo");
  } else if (step !== undefined) moveCursor(state.cursor + step, event.shiftKey);
  else if (event.repeat && key !== "tab") {
    // A held key must not decide images that nobody has seen.
  } else if (/^[1-9]$/.test(key)) chooseClass(getCurrentImage() && listChoices(getCurrentImage())[key - 1]);
  else if (key === "escape") {
    document.body.classList.remove("large");
    moveCursor(state.cursor);
  } else if (Object.hasOwn(COMMANDS_BY_KEY, key)) runCommand(COMMANDS_BY_KEY[key]);
  else return;
  event.preventDefault();
}

function handleClick(event) {
  const { command, queue, index, choice } = event.target.closest("button, .tile")?.dataset ?? {};
  if (!(command ?? queue ?? index ?? choice)) return;
  // After a mouse click, Enter must accept the next image, not press the same button again.
  if (event.detail) document.activeElement.blur();
  if (command) runCommand(command);
  else if (queue) showQueue(queue);
  else if (choice) chooseClass(choice);
  else moveCursor(Number(index), event.shiftKey);
}

// Rendering

function showMessage(text) {
  getElement("message").textContent = text;
}

function showError(error) {
  Object.assign(getElement("error"), { textContent: error.message, hidden: false });
}

function describeDecision(decision) {
  if (decision === null) return "undecided";
  return isLabel(decision) ? `✓ ${formatLabel(decision)}` : decision ? "✕ excluded" : "skipped";
}

function createTile(image) {
  const createLine = () => createElement("span", { className: "line" });
  const picture = createElement("img", { src: getPictureUrl(image.id), alt: getFileName(image.path), draggable: false });
  const tile = createElement("div", { className: "tile", role: "option", id: `tile-${image.id}` }, picture, createLine(), createLine());
  tile.ondblclick = commands.toggleLargeView;
  return tile;
}

function updateTile(tile, image, index) {
  const { label, suggested, decision } = image;
  const [, title, subtitle] = tile.children;
  const proposal = label === null ? `${formatLabel(suggested)}?` : [...new Set([label, suggested])].map(formatLabel).join(" → ");
  title.textContent = decision === null ? proposal : describeDecision(decision);
  subtitle.textContent = image.reason || getFileName(image.path);
  tile.title = `${proposal}\n${image.reason}\n${image.path}`;
  tile.dataset.state = decision === null ? "open" : isLabel(decision) ? "labelled" : decision ? "excluded" : "skipped";
  tile.ariaSelected = index >= Math.min(state.anchor, state.cursor) && index <= Math.max(state.anchor, state.cursor);
}

function renderClassFilter() {
  const filter = getElement("class-filter");
  const selected = state.classCounts.has(filter.value) ? filter.value : "";
  const options = [...state.classCounts].map(([name, count]) => new Option(`${name} (${count ? count.toLocaleString() : "new"})`, name));
  filter.replaceChildren(new Option("All classes", ""), ...options);
  filter.value = selected;
}

function renderPage() {
  const decidedCount = listQueue("decided").length;
  for (const button of document.querySelectorAll("[data-queue]")) {
    const name = button.dataset.queue;
    button.ariaCurrent = name === state.queueName;
    button.lastElementChild.textContent = (state.run.queues[name]?.length ?? decidedCount).toLocaleString();
  }
  getElement("undo").disabled = !state.undoStack.length;
  getElement("saved").textContent = state.pendingSaveCount ? "Saving…" : `${decidedCount.toLocaleString()} saved in ${getFileName(state.run.corrections)}`;
  getElement("grid").setAttribute("aria-activedescendant", `tile-${getCurrentImage()?.id}`);
  renderStatus();
  renderDetail();
  grid.renderTiles();
}

function describeEmptyList() {
  if (state.queueName === "suggestions") {
    if (!state.run.has_inputs) return "For suggestions, name your unlabelled images: tailwise review RUN DIRECTORY";
    if (state.status.scan.status !== "done") return "The unlabelled images are being ranked. The other lists are ready.";
  }
  if (getElement("class-filter").value) return "No image in this list has that class.";
  return {
    suggestions: "Every one of these images is already in the run, or cannot be read.",
    errors: "The model agrees with every label.",
    labelled: "This run lists no labelled images.",
    decided: "Nothing is decided yet.",
  }[state.queueName];
}

function renderStatus() {
  const { scan, retraining } = state.status;
  const [isRetraining, isScanning] = [retraining, scan].map(({ status }) => status === "running");
  const [text, progress] = getElement("activity").children;
  const fraction = isRetraining ? retraining.fraction : isScanning && scan.done < scan.total ? scan.done / scan.total : null;
  getElement("activity").hidden = !isRetraining && !isScanning;
  getElement("stop").hidden = !isRetraining;
  getElement("retrain").disabled = isRetraining;
  getElement("show-scores").hidden = retraining.status !== "done";
  if (isRetraining) text.textContent = `Retraining: ${retraining.stage}`;
  else if (isScanning) text.textContent = `Ranking images: ${scan.done.toLocaleString()} of ${scan.total.toLocaleString()}`;
  if (fraction === null) progress.removeAttribute("value");
  else progress.value = fraction;
  Object.assign(getElement("empty"), { hidden: state.items.length > 0, textContent: describeEmptyList() });
}

function renderDetail() {
  const image = getCurrentImage();
  getElement("detail").hidden = !image;
  if (!image) return document.body.classList.remove("large");
  const url = getPictureUrl(image.id, true);
  if (getElement("picture").getAttribute("src") !== url) {
    // A new element, since an old one shows the previous image until the next has loaded.
    getElement("picture").replaceWith(createElement("img", { id: "picture", src: url, alt: "The selected image" }));
    getElement("heatmap").removeAttribute("src");
    getElement("heatmap-caption").textContent = "Heat map";
  }
  Object.assign(getElement("path"), { textContent: `${getFileName(image.path)} ${image.box}`, title: image.path });
  const selectionSize = Math.abs(state.cursor - state.anchor) + 1;
  const facts = [
    `${(state.cursor + 1).toLocaleString()} of ${state.items.length.toLocaleString()}`,
    image.label === null ? "unlabelled" : `labelled ${formatLabel(image.label)}`,
    image.reason,
    image.decision !== null && describeDecision(image.decision),
  ];
  getElement("summary").textContent = facts.filter(Boolean).join(" · ");
  const proposed = state.draft ? joinLabels(state.draft) : getProposedLabel(image);
  const subject = selectionSize > 1 && !state.draft ? "suggestions" : formatLabel(proposed);
  const suffix = selectionSize > 1 ? ` for ${selectionSize.toLocaleString()} images` : "";
  getElement("accept").firstChild.textContent = `Accept ${subject}${suffix}`;
  getElement("keep").firstChild.textContent = selectionSize > 1 ? "Keep labels" : `Keep ${formatLabel(image.label ?? "")}`;
  getElement("keep").hidden = image.label === null || (selectionSize === 1 && image.label === proposed);
  renderChoices(image, splitLabel(proposed));
  renderNeighbors(image);
}

function renderChoices(image, activeNames) {
  const probabilities = new Map(image.detail?.probabilities);
  const buttons = listChoices(image).map((name, index) => {
    const isActive = activeNames.includes(name);
    const button = createElement(
      "button",
      { className: "choice", ariaPressed: isActive, title: name, tabIndex: -1 },
      createElement("kbd", { hidden: index >= CHOICE_COUNT }, index + 1),
      createElement("span", { className: "line" }, state.run.is_multilabel ? `${isActive ? "☑" : "☐"} ${name}` : name),
      createElement("span", { className: "muted" }, probabilities.has(name) ? formatPercent(probabilities.get(name)) : ""),
    );
    button.dataset.choice = name;
    button.style.setProperty("--fill", formatPercent(probabilities.get(name) ?? 0));
    return button;
  });
  getElement("choices").replaceChildren(...buttons);
}

function renderNeighbors(image) {
  const figures = (image.detail?.neighbors ?? []).map(({ id, label, path }) =>
    createElement(
      "figure",
      { title: `${formatLabel(label)}\n${path}` },
      createElement("img", { src: getPictureUrl(id), alt: getFileName(path) }),
      createElement("figcaption", {}, formatLabel(label)),
    ),
  );
  const note = createElement("p", { className: "muted" }, "This run is from before version 0.6. Train it again to see them.");
  getElement("neighbors").replaceChildren(...(state.run.has_training_outputs ? figures : [note]));
}

function renderHeatmap() {
  const image = getCurrentImage();
  getElement("heatmap-figure").hidden = !state.showsHeatmap;
  if (!state.showsHeatmap || !image?.detail?.probabilities.length) return;
  const probabilities = image.detail.probabilities.toSorted((first, second) => second[1] - first[1]);
  const [name] = probabilities.find(([each]) => splitLabel(image.suggested).includes(each)) ?? probabilities[0];
  getElement("heatmap").src = `/api/images/${image.id}/heatmap?${new URLSearchParams({ label: name, run: state.run.run })}`;
  getElement("heatmap-caption").textContent = `Heat map of ${name}`;
}

// Start-up

async function pollStatus() {
  try {
    const previous = state.status;
    const { version, scan, retraining } = (state.status = await requestJson("/api/status"));
    if (version !== state.run?.version) await loadImages();
    renderStatus();
    if (scan.status === "failed" && previous?.scan.status !== "failed") showError(new Error(`Ranking failed. ${scan.error}`));
    if (previous?.retraining.status === "running") {
      if (retraining.status === "failed") showError(new Error(`Retraining failed. ${retraining.error}`));
      if (retraining.status === "done") showScores(retraining);
    }
  } catch (error) {
    showError(error);
  }
  setTimeout(pollStatus, POLL_INTERVAL_MS);
}

document.addEventListener("keydown", handleKey);
document.addEventListener("click", handleClick);
getElement("class-filter").addEventListener("change", (event) => {
  event.target.blur();
  showQueue(state.queueName);
});
window.addEventListener("beforeunload", (event) => state.pendingSaveCount && event.preventDefault());
pollStatus();
