// One training run: it polls the server for progress, and renders its row in the list of runs.
//
// The "runs" store maps a run's ID to {time, results}, so that the results outlast the server.

import { callApi, downloadFile, ignoreOfflineError } from "./api.js";
import { removeModel, selectModel, setModel } from "./models.js";
import { awaitRequest, runTransaction } from "./storage.js";
import { ignoreDoubleClicks } from "./undo.js";
import { $, coalesceCalls, createElement, formatCount, formatPercent, setText, sleep } from "./utils.js";

const SERIES_COLOR_COUNT = 7; // .series-N in panels.css
const POLL_INTERVAL_MS = 70;
const IDLE_POLL_INTERVAL_MS = 300; // while the run is paused or the panel is hidden
const ENDED_POLL_INTERVAL_MS = 5000; // Polling an ended run detects its eviction.
const SAVE_INTERVAL_MS = 2000;
const RECORD_LIFETIME_MS = 30 * 24 * 3600 * 1000; // A closed tab's records expire after this.
const MAX_CHANCE_ACCURACY = 0.12;
const ACTIVE_STATES = ["starting", "running", "paused"];
const STATE_PREFIXES = {
  running: "In",
  paused: "Paused in",
  stopped: "Stopped in",
  finished: "Finished",
  interrupted: "Interrupted in", // The server lost the run while it was active.
};
const GONE_MESSAGE = "Its model is gone: the server restarted, or evicted it for newer runs.";

/** Return the stored results, or undefined, for each of `runIds`, and delete expired records. */
export function loadRunResults(runIds) {
  return runTransaction(async ({ runs }) => {
    const expiredIds = await awaitRequest(runs.index("time").getAllKeys(IDBKeyRange.upperBound(Date.now() - RECORD_LIFETIME_MS)));
    for (const id of expiredIds) if (!runIds.includes(id)) runs.delete(id);
    return Promise.all(runIds.map(async (id) => (await awaitRequest(runs.get(id)))?.results));
  });
}

export class RemoteRun {
  points = [];
  images = null;
  state = "starting";
  testAccuracy = null;
  error = null;
  isGone = false; // whether the server no longer has the run
  #callbacks;
  #lastSaveTime = 0;

  /** `callbacks` has onUpdate, onSelect and onRemove, each of which receives this run. */
  constructor({ id, number, settings, results }, callbacks) {
    Object.assign(this, results, { id, number, settings, title: `Run ${number}` });
    this.colorClass = `series-${(number - 1) % SERIES_COLOR_COUNT}`;
    this.#callbacks = callbacks;
    this.row = this.#createRow();
  }

  get isActive() {
    return ACTIVE_STATES.includes(this.state);
  }

  get epoch() {
    return this.points.at(-1)?.epoch ?? 0;
  }

  get isAtChance() {
    return this.testAccuracy !== null && this.testAccuracy < MAX_CHANCE_ACCURACY;
  }

  get description() {
    if (this.state === "starting") return "Getting ready. A recipe’s first run may compile for some seconds.";
    if (this.error) return this.error;
    const lines = [`${STATE_PREFIXES[this.state]} epoch ${Math.ceil(this.epoch) || 1} of ${this.settings.epochs}`];
    if (this.testAccuracy !== null) lines.push(`${formatPercent(this.testAccuracy, 2)} right on the test digits`);
    else if (this.points.length) {
      const { digits, validation } = this.points.at(-1);
      lines.push(`${formatCount(digits, "digit")} seen`, `${formatPercent(validation.accuracy)} right on validation`);
    }
    const advice = this.state === "stopped" ? "Train for longer, or try a lower rate." : "Try a lower rate.";
    if (this.isAtChance) lines.push(`That is chance level: guessing gets 10%. ${advice}`);
    if (this.isGone) lines.push(GONE_MESSAGE);
    return lines.join("\n");
  }

  /** Change the run's `state`, its `pace`, or both. */
  sendChanges(changes) {
    return callApi(`runs/${this.id}`, { body: changes, method: "PATCH" }).catch((error) => this.#handleError(error));
  }

  fetchStatus = coalesceCalls(async () => {
    if (this.isGone) return;
    await callApi(`runs/${this.id}?since=${this.points.length}`).then(
      (status) => this.#applyStatus(status),
      (error) => this.#handleError(error),
    );
  });

  /** Poll until the run is gone. A removed run is not polled, so that the server evicts it first. */
  async pollProgress() {
    while (!this.isGone) {
      const isVisible = !$("#train-panel").hidden;
      if (this.row.isConnected && (this.isActive || isVisible)) await this.fetchStatus().catch(ignoreOfflineError);
      const activeInterval = isVisible && this.state !== "paused" ? POLL_INTERVAL_MS : IDLE_POLL_INTERVAL_MS;
      await sleep(this.isActive ? activeInterval : ENDED_POLL_INTERVAL_MS);
    }
  }

  /** Stop the run and detach its row. The server keeps the model, so that this can be undone. */
  async remove() {
    this.row.remove();
    removeModel(this.id);
    if (this.isActive) await this.sendChanges({ state: "stopped" });
  }

  /** Update the row, and the run's entry among the Draw panel's models. */
  renderState() {
    if (!this.row.isConnected) return;
    const hasModel = this.points.length > 0 && !this.isGone;
    if (hasModel) setModel(this.id, { title: this.title, id: this.id });
    if (this.isGone) {
      setModel(this.id, { title: `${this.title} (gone)`, isGone: true, message: `${GONE_MESSAGE} Choose another network.` });
    }
    const summaryParts = [
      this.state !== "finished" && this.state,
      this.testAccuracy !== null && `${formatPercent(this.testAccuracy, 2)} on test`,
      this.isAtChance && "chance level",
      this.isGone && "model gone",
    ];
    setText($("strong", this.row), summaryParts.filter(Boolean).join(", "));
    $("strong", this.row).classList.toggle("failed", Boolean(this.error) || this.isAtChance);
    for (const button of this.row.querySelectorAll("button:not(:last-child)")) button.disabled = !hasModel;
    this.#callbacks.onUpdate(this);
  }

  #createRow() {
    const { recipe, hidden, rate, epochs } = this.settings;
    const createButton = (text, onclick) => {
      return createElement("button", { class: "text-button", "aria-label": `${text}: ${this.title}`, onclick }, text);
    };
    const createModelButton = (text, useModel) => {
      return createButton(text, async () => {
        await this.fetchStatus();
        if (this.isGone) throw new Error(`${this.title}: ${GONE_MESSAGE}`);
        await useModel();
      });
    };
    const openInDrawPanel = () => {
      selectModel(this.id);
      location.hash = "#draw";
    };
    return createElement(
      "li",
      { class: this.colorClass },
      createElement(
        "label",
        {},
        createElement("input", { type: "radio", name: "run", onchange: () => this.#callbacks.onSelect(this) }),
        createElement("b", {}, this.title),
        createElement("span", {}, `${recipe}, ${hidden} hidden, rate ${rate}, ${formatCount(epochs, "epoch")}`),
      ),
      createElement("strong"),
      createElement(
        "div",
        { class: "row" },
        createModelButton("Draw against it", openInDrawPanel),
        createModelButton("Download", () => downloadFile(`${recipe}-run-${this.number}.safetensors`, `models/${this.id}`)),
        createButton("Remove", ignoreDoubleClicks(() => this.#callbacks.onRemove(this))),
      ),
    );
  }

  #applyStatus({ state, points, pictures, test, error }) {
    const hasStateChanged = state !== this.state;
    if (!hasStateChanged && !points.length) return;
    Object.assign(this, { state, error, testAccuracy: test, images: pictures, points: this.points.concat(points) });
    if (hasStateChanged || Date.now() - this.#lastSaveTime > SAVE_INTERVAL_MS) this.#saveResults();
    this.renderState();
  }

  #handleError(error) {
    if (error.status !== 404) throw error;
    this.isGone = true;
    if (this.isActive) this.state = "interrupted";
    this.#saveResults();
    this.renderState();
  }

  #saveResults() {
    const { points, images, state, testAccuracy, error, isGone } = this;
    const record = { time: Date.now(), results: { points, images, state, testAccuracy, error, isGone } };
    this.#lastSaveTime = record.time;
    runTransaction(({ runs }) => runs.put(record, this.id));
  }
}
