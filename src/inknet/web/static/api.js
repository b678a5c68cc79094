// The client of the JSON API. An error response is thrown as an Error with a `status` property.
// Requests are never retried, so that a click made while the server is away has no later effect.

import { clearError, createElement, showError, showLoading, sleep } from "./utils.js";

const OFFLINE_MESSAGE = "The server is not responding. Start “inknet serve” again, and the page will reconnect.";
const RECONNECT_INTERVAL_MS = 300;
const SPINNER_DELAY_MS = 500;
const OBJECT_URL_LIFETIME_MS = 60_000;

/** Dispatches "reconnect" when the server is back. It may have restarted and lost its models. */
export const serverEvents = new EventTarget();

export class OfflineError extends Error {}

/** Return {status, content}, or null if the server is unreachable or stopping. */
async function sendRequest(path, options = {}, responseType = "json") {
  try {
    const response = await fetch(`api/${path}`, options);
    if (response.status === 503) return null;
    return { status: response.status, content: await response[response.ok ? responseType : "json"]() };
  } catch {
    return null;
  }
}

async function waitForReconnection() {
  if (document.body.classList.contains("offline")) return;
  document.body.classList.add("offline");
  showError(OFFLINE_MESSAGE);
  do await sleep(RECONNECT_INTERVAL_MS);
  while (!(await sendRequest("status")));
  document.body.classList.remove("offline");
  clearError();
  serverEvents.dispatchEvent(new Event("reconnect"));
}

/** Return the response's content. `body` is a Uint8Array or a JSON-serializable value. */
export async function callApi(path, { body, method = body ? "POST" : "GET", responseType = "json" } = {}) {
  const options = { method, body: body instanceof Uint8Array ? body : JSON.stringify(body) };
  const request = sendRequest(path, options, responseType);
  const spinnerTimer = setTimeout(() => showLoading("Waiting for the server…", request), SPINNER_DELAY_MS);
  const response = await request;
  clearTimeout(spinnerTimer);
  if (!response) {
    waitForReconnection();
    throw new OfflineError(OFFLINE_MESSAGE);
  }
  if (response.status !== 200) throw Object.assign(new Error(response.content.error), { status: response.status });
  return response.content;
}

/** Rethrow `error` unless it is an OfflineError, which the banner already shows. */
export function ignoreOfflineError(error) {
  if (!(error instanceof OfflineError)) throw error;
}

export async function downloadFile(filename, path, body) {
  const href = URL.createObjectURL(await callApi(path, { body, responseType: "blob" }));
  createElement("a", { href, download: filename }).click();
  setTimeout(() => URL.revokeObjectURL(href), OBJECT_URL_LIFETIME_MS);
}
