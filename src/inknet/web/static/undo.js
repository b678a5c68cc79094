// Protection against accidents: a guard against double clicks, and undo buttons.

const DOUBLE_TAP_MS = 400;
let lastTapTime = -Infinity;

/**
 * Wrap a click handler so that it ignores the second click of a double click or double tap, which
 * lands on whatever the first click has moved under the pointer.
 */
export function ignoreDoubleClicks(handler) {
  return (event) => {
    // Not every browser counts taps in `detail`.
    const isTap = event.pointerType === "touch";
    if (event.detail > 1 || (isTap && event.timeStamp - lastTapTime < DOUBLE_TAP_MS)) return;
    if (isTap) lastTapTime = event.timeStamp;
    return handler(event);
  };
}

/** A button that undoes actions, the latest first. It is disabled while there are none. */
export class UndoButton {
  #button;
  #undoFunctions = [];

  constructor(button) {
    this.#button = button;
    button.disabled = true;
    button.onclick = ignoreDoubleClicks(() => this.#undoLastAction());
  }

  addAction(undo) {
    this.#undoFunctions.push(undo);
    this.#button.disabled = false;
  }

  /** Add a removal, and take the focus from the removed element. */
  addRemoval(undo) {
    this.addAction(undo);
    this.#button.focus({ preventScroll: true });
  }

  async #undoLastAction() {
    const undo = this.#undoFunctions.pop();
    this.#button.disabled = !this.#undoFunctions.length;
    try {
      await undo();
    } catch (error) {
      this.addAction(undo);
      throw error;
    }
  }
}
