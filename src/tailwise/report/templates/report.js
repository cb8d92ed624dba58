const { classes, images, decisions, labelErrors, maxCount, noClass } = JSON.parse(
  document.getElementById("data").textContent,
);

const formatPercent = (fraction) => `${Math.round(100 * fraction)}%`;
const formatDataUrl = (jpeg) => `data:image/jpeg;base64,${jpeg}`;

// Names are only ever set as text, never as markup.
function createFigure({ name, jpeg }, lines, overlay) {
  const figure = document.createElement("figure");
  figure.title = name;
  if (jpeg) {
    const picture = figure.appendChild(new Image());
    picture.src = formatDataUrl(jpeg);
    picture.alt = name;
    picture.addEventListener("click", () => figure.classList.toggle("enlarged"));
    if (overlay) {
      picture.className = "heatmap";
      picture.style.setProperty("--overlay", `url(${formatDataUrl(overlay)})`);
    }
  }
  const caption = figure.appendChild(document.createElement("figcaption"));
  caption.textContent = lines.join("\n");
  caption.appendChild(document.createElement("small")).textContent = name.split(/[\\/]/).pop();
  return figure;
}

function createDecisionFigure({ image, label, predicted, confidence, overlay }) {
  const lines =
    predicted === noClass
      ? [`${classes[label]}: ${formatPercent(1 - confidence)}`]
      : [`${classes[predicted]}: ${formatPercent(confidence)}`];
  if (label !== predicted && label !== noClass && predicted !== noClass) {
    lines.splice(0, 1, `Labelled ${classes[label]}`, `Model: ${lines[0]}`);
  }
  return createFigure(images[image], lines, overlay);
}

function createLabelErrorFigure(error) {
  return createFigure(error, [
    error.given ? `Labelled ${error.given}` : "No label",
    `Model: ${error.predicted || "no label"}`,
    `Label error: ${error.probability < 0.01 ? "< 1%" : formatPercent(error.probability)}`,
  ]);
}

function fillGallery(gallery, figures) {
  gallery?.replaceChildren(...(figures.length ? figures : ["There were none."]));
}

function selectCell(element) {
  const [label, predicted] = [element.dataset.label, element.dataset.predicted].map(Number);
  const shown = decisions.filter((decision) => decision.label === label && decision.predicted === predicted);
  return { label, predicted, shown: shown.slice(0, Number(element.dataset.count ?? maxCount)) };
}

function describeCell(label, predicted) {
  if (predicted === noClass) return `${classes[label]}, missed`;
  if (label === noClass) return `${classes[predicted]}, false alarms`;
  return `${classes[label]}, predicted ${classes[predicted]}`;
}

const mistakes = decisions.filter(({ label, predicted }) => label !== predicted);
// Maps are spread over the kinds of mistake, so one of the most confident may have none.
const leadingCount = mistakes.some(({ overlay }) => overlay) ? 12 : maxCount;
const examples = decisions.filter(({ label, predicted, overlay }) => overlay && label === predicted);
fillGallery(
  document.getElementById("confident-mistakes"),
  mistakes.filter(({ overlay }, index) => overlay || index < leadingCount).map(createDecisionFigure),
);
fillGallery(
  document.getElementById("examples"),
  examples.toSorted((first, second) => first.label - second.label).map(createDecisionFigure),
);
fillGallery(document.getElementById("mistakes"), labelErrors.map(createLabelErrorFigure));
for (const gallery of document.querySelectorAll(".gallery[data-label]")) {
  fillGallery(gallery, selectCell(gallery).shown.map(createDecisionFigure));
}

const dialog = document.getElementById("cell");
for (const button of document.querySelectorAll("button[data-label]")) {
  button.addEventListener("click", () => {
    const { label, predicted, shown } = selectCell(button);
    dialog.querySelector("h3").textContent =
      `${describeCell(label, predicted)}: ${shown.length} of ${button.dataset.images} images`;
    fillGallery(dialog.querySelector(".gallery"), shown.map(createDecisionFigure));
    dialog.showModal();
  });
}
dialog.addEventListener("click", (event) => event.target === dialog && dialog.close());
