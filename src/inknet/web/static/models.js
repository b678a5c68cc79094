// The registry of the models that the Draw panel offers in this tab.

export const TAUGHT_MODEL_KEY = "taught";

/**
 * Maps a key to {title, id, message, isGone}. `id` is the server's model ID. Without one, `message`
 * says why: the model is loading or, with `isGone`, lost for good.
 */
export const models = new Map([
  ["book", { title: "The book’s network", message: "Training the book’s network on MNIST…" }],
  ["reader", { title: "The bundled reader", message: "Getting the reader ready…" }],
]);

/**
 * Dispatches three events:
 * - "change": the model whose key is `detail` was added, updated or removed.
 * - "select": the Draw panel should show the model whose key is `detail`.
 * - "missing": the server may have lost models: it returned 404 for one, or has reconnected.
 */
export const modelEvents = new EventTarget();

function dispatchModelEvent(type, key) {
  modelEvents.dispatchEvent(new CustomEvent(type, { detail: key }));
}

export function setModel(key, model) {
  models.set(key, model);
  dispatchModelEvent("change", key);
}

export function removeModel(key) {
  models.delete(key);
  dispatchModelEvent("change", key);
}

export const selectModel = (key) => dispatchModelEvent("select", key);
export const reportMissingModel = () => dispatchModelEvent("missing");
