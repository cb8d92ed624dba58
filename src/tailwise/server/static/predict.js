// Class and file names are set through textContent alone, so they are never parsed as HTML.
const MAX_PROBABILITY_ROWS = 12;
const MAX_RESULT_COUNT = 50;
const getElement = (id) => document.getElementById(id);
const createElement = (tag, properties) => Object.assign(document.createElement(tag), properties);
let lastRequest = Promise.resolve();

async function fetchJson(path, options) {
  const token = getElement("token").value.trim();
  const response = await fetch(path, { ...options, headers: token ? { Authorization: `Bearer ${token}` } : {} });
  if (response.status === 401) throw new Error("Enter the server's token above, and choose the image again.");
  if (!response.ok) throw new Error((await response.json().catch(() => ({}))).detail ?? `HTTP ${response.status}`);
  return response.json();
}

async function showHealth() {
  const { classes, drift } = await fetchJson("health");
  if (!classes) getElement("token-field").hidden = false;
  getElement("model").textContent = classes ? `A model of ${classes.length} classes.` : "This server needs a token.";
  getElement("drift").hidden = !drift?.detected;
  getElement("drift").textContent = `Drift in the latest images. ${drift?.reason}`;
}

function showMessage(article, className, text) {
  Object.assign(article.querySelector(".message"), { className: `message ${className}`, textContent: text });
}

function showEntry(article, entry) {
  const labels = entry.labels ?? [entry.label];
  article.querySelector("h2").textContent = labels.join(", ") || "No label";
  if (entry.review) showMessage(article, "warning", `Marked for review: ${entry.review_reason}.`);
  const probabilities = Object.entries(entry.probabilities).sort((left, right) => right[1] - left[1]);
  for (const [index, [name, probability]] of probabilities.entries()) {
    if (index >= MAX_PROBABILITY_ROWS && !labels.includes(name)) continue;
    const row = article.querySelector("table").insertRow();
    row.append(createElement("th", { scope: "row", textContent: name }));
    row.insertCell().append(createElement("progress", { value: probability, ariaHidden: "true" }));
    row.insertCell().textContent = `${(100 * probability).toFixed(1)}%`;
  }
  for (const [name, src] of Object.entries(entry.heatmaps)) {
    const figure = createElement("figure");
    figure.append(createElement("img", { src, alt: `Heat map of ${name}` }));
    figure.append(createElement("figcaption", { textContent: `Evidence for ${name}: brighter is stronger.` }));
    article.querySelector(".heatmaps").append(figure);
  }
}

async function predictFile(article, file) {
  const body = new FormData();
  body.append("file", file);
  try {
    const [entry] = await fetchJson("predict?heatmaps=true", { method: "POST", body });
    if (entry.error) throw new Error(`The file cannot be read: ${entry.error}.`);
    showEntry(article, entry);
    await showHealth();
  } catch (error) {
    article.querySelector("h2").textContent = "No result";
    showMessage(article, "error", error.message);
  }
}

function addFiles(files) {
  const articles = [...files].map((file) => {
    const article = getElement("result").content.firstElementChild.cloneNode(true);
    article.querySelector(".filename").textContent = file.name;
    // One request at a time, so that the page never fills the server's queue.
    lastRequest = lastRequest.then(() => predictFile(article, file));
    return article;
  });
  const results = getElement("results");
  results.replaceChildren(...articles, ...[...results.children].slice(0, MAX_RESULT_COUNT));
}

getElement("files").addEventListener("change", ({ target }) => {
  addFiles(target.files);
  target.value = "";
});
getElement("token").addEventListener("change", showHealth);
document.addEventListener("paste", (event) => addFiles(event.clipboardData.files));
for (const type of ["dragover", "dragleave", "drop"]) {
  document.addEventListener(type, (event) => {
    event.preventDefault();
    document.body.classList.toggle("dragging", type === "dragover");
    if (type === "drop") addFiles(event.dataTransfer.files);
  });
}
showHealth();
