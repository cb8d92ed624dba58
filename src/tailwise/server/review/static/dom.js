// Helpers that the page's modules share. Text is only ever set as text, never as markup.

export const NO_LABEL = "<none>";
export const EXCLUDE = "<exclude>";

export const getElement = (id) => document.getElementById(id);

export function createElement(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

export function formatLabel(label) {
  return label === NO_LABEL ? "no label" : label.replaceAll(";", " + ");
}

export function formatPercent(fraction, digits = 0) {
  return `${(100 * fraction).toFixed(digits)}%`;
}

export function getFileName(path) {
  return path.split(/[\\/]/).pop();
}

export function getPictureUrl(id, isLarge = false) {
  return `/api/images/${id}/picture${isLarge ? "?large=true" : ""}`;
}

export async function requestJson(url, method = "GET", body = undefined) {
  let response;
  try {
    response = await fetch(url, { method, headers: { "content-type": "application/json" }, body: JSON.stringify(body) });
  } catch {
    throw new Error("The server does not answer. Is `tailwise review` still running?");
  }
  const content = await response.json().catch(() => null);
  if (!response.ok) {
    throw new Error(typeof content?.detail === "string" ? content.detail : `The server answered ${response.status}.`);
  }
  return content;
}
