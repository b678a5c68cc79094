// DOM, formatting and scheduling helpers that all panels share.

const SVG_NAMESPACE = "http://www.w3.org/2000/svg";

/** Each arrow key's [dx, dy]. */
export const ARROW_DIRECTIONS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };

export const $ = (selector, root = document) => root.querySelector(selector);

/**
 * Create an element. A `tag` such as "svg:path" is in the SVG namespace. Functions in `attributes`
 * become event handlers, and strings in `children` become text nodes.
 */
export function createElement(tag, attributes = {}, ...children) {
  const element = tag.startsWith("svg:")
    ? document.createElementNS(SVG_NAMESPACE, tag.slice("svg:".length))
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element[name] = value;
    else element.setAttribute(name, value);
  }
  element.append(...children);
  return element;
}

/** Set `element`'s text only if it differs, so that a screen reader does not announce it again. */
export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

export const formatCount = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
export const formatPercent = (fraction, decimals = 1) => `${(100 * fraction).toFixed(decimals)}%`;
export const clamp = (value, minimum, maximum) => Math.max(minimum, Math.min(value, maximum));
export const sleep = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));

export function decodeBase64(base64) {
  const binary = atob(base64);
  return new Uint8Array(binary.length).map((_, index) => binary.charCodeAt(index));
}

export function showError(message) {
  $("#error-banner").hidden = !message;
  setText($("#error-banner p"), message);
}

export const clearError = () => showError("");

const loadingMessages = [];

/** Show `message` with a spinner until `promise` settles. The oldest pending message is shown. */
export async function showLoading(message, promise) {
  const renderMessage = () => setText($("#loading"), loadingMessages[0] ?? "");
  loadingMessages.push(message);
  renderMessage();
  try {
    return await promise;
  } finally {
    loadingMessages.splice(loadingMessages.indexOf(message), 1);
    renderMessage();
  }
}

/** Wrap the async function `task` so that all calls made while it runs cause one further run. */
export function coalesceCalls(task) {
  let activeRun = null;
  let isPending = false;
  async function runPendingCalls() {
    try {
      while (isPending) {
        isPending = false;
        await task();
      }
    } finally {
      activeRun = null;
    }
  }
  return () => {
    isPending = true;
    return (activeRun ??= Promise.resolve().then(runPendingCalls));
  };
}
