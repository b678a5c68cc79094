// The Teach panel: the user's labelled samples, and the reader fine-tuned on them.

import { callApi, downloadFile, ignoreOfflineError } from "./api.js";
import { TAUGHT_MODEL_KEY, modelEvents, models, removeModel, setModel } from "./models.js";
import { awaitRequest, runTransaction } from "./storage.js";
import { createGlyphCanvas } from "./tiles.js";
import { UndoButton, ignoreDoubleClicks } from "./undo.js";
import { $, coalesceCalls, createElement, formatCount, setText, showLoading } from "./utils.js";

const RECORD_KEY = "all"; // The "samples" store has one record: [{glyph, label}, ...], the oldest first.
const LEGACY_STORAGE_KEY = "inknet.samples"; // Earlier releases kept the same array in localStorage.
const TITLE = "Your reader";

const tabChannel = new BroadcastChannel("inknet.samples");
const undoButton = new UndoButton($("#restore-samples"));
let maxSampleCount = Infinity;

const getSamples = async (stores) => (await awaitRequest(stores.samples.get(RECORD_KEY))) ?? [];

// Not cached, because another tab may change the samples.
const loadSamples = () => runTransaction(getSamples);

/** Apply `changes`, each a {glyph, label} whose label is null for a removal. Return their inverse. */
async function storeChanges(changes, maxCount) {
  const inverseChanges = await runTransaction(async (stores) => {
    const labels = new Map((await getSamples(stores)).map(({ glyph, label }) => [glyph, label]));
    const previousLabels = changes.map(({ glyph }) => ({ glyph, label: labels.get(glyph) ?? null }));
    const previousCount = labels.size;
    for (const { glyph, label } of changes) {
      if (label === null) labels.delete(glyph);
      else labels.set(glyph, label);
    }
    if (labels.size > Math.max(maxCount, previousCount)) {
      throw new Error(`The page keeps up to ${maxCount} samples. Download or remove some under Teach.`);
    }
    stores.samples.put([...labels].map(([glyph, label]) => ({ glyph, label })), RECORD_KEY);
    return previousLabels;
  });
  tabChannel.postMessage("change");
  return inverseChanges;
}

/** Store `changes`, start fine-tuning, and return a function that undoes them. */
async function changeSamples(changes) {
  const inverseChanges = await storeChanges(changes, maxSampleCount);
  await handleSamplesChange();
  return () => changeSamples(inverseChanges);
}

/** Store `glyph` with `label`, or remove it if `label` is null. Return a function that undoes this. */
export const labelGlyph = (glyph, label) => changeSamples([{ glyph, label }]);

async function removeSamples(samples) {
  undoButton.addRemoval(await changeSamples(samples.map(({ glyph }) => ({ glyph, label: null }))));
}

/** Merge the samples of localStorage into the database, and delete them only once that has committed. */
async function migrateSamples() {
  const samples = JSON.parse(localStorage.getItem(LEGACY_STORAGE_KEY));
  if (!samples) return;
  await storeChanges(samples, Infinity);
  localStorage.removeItem(LEGACY_STORAGE_KEY);
}

const fineTuneReader = coalesceCalls(async () => {
  const samples = await loadSamples();
  const status = $("#teach-status");
  $("#download-reader").disabled = true;
  if (!samples.length) {
    removeModel(TAUGHT_MODEL_KEY);
    return setText(status, "Nothing has been taught yet.");
  }
  const countText = formatCount(samples.length, "sample");
  const message = `Learning from ${countText}…`;
  setText(status, message);
  if (!models.get(TAUGHT_MODEL_KEY)?.id) setModel(TAUGHT_MODEL_KEY, { title: TITLE, message });
  const request = callApi("teach", { body: { samples } });
  const { model, answers: predictions } = await showLoading(message, request).catch((error) => {
    setText(status, `Could not learn: ${error.message}`);
    throw error;
  });
  setModel(TAUGHT_MODEL_KEY, { title: TITLE, id: model });
  $("#download-reader").disabled = false;
  const correctCount = samples.filter(({ label }, index) => label === predictions[index]).length;
  setText(status, `Adapted to ${countText}. It reads ${correctCount} of ${samples.length} as you do.`);
});

/** Return the model ID of the reader fine-tuned on the current samples, or else the bundled one's. */
export async function getReaderId() {
  await fineTuneReader();
  return models.get(TAUGHT_MODEL_KEY)?.id ?? "reader";
}

function createSampleItem(sample) {
  const title = `Remove this ${sample.label}`;
  const onclick = ignoreDoubleClicks(() => removeSamples([sample]));
  const button = createElement("button", { class: "text-button", title, "aria-label": title, onclick }, "×");
  return createElement("li", {}, createGlyphCanvas(sample.glyph), createElement("b", {}, sample.label), button);
}

async function handleSamplesChange() {
  const samples = await loadSamples();
  $("#samples").replaceChildren(...samples.toSorted((a, b) => a.label - b.label).map(createSampleItem));
  setText($("#teach-badge"), `${samples.length}`);
  $("#no-samples").hidden = samples.length > 0;
  $("#teach-badge").hidden = $("#download-samples").disabled = $("#remove-samples").disabled = !samples.length;
  fineTuneReader().catch(ignoreOfflineError);
}

export async function initTeachPanel(limits) {
  maxSampleCount = limits.samples;
  $("#download-reader").onclick = async () => downloadFile("my-reader.safetensors", `models/${await getReaderId()}`);
  $("#download-samples").onclick = async () => downloadFile("my-digits.csv", "samples", { samples: await loadSamples() });
  $("#remove-samples").onclick = ignoreDoubleClicks(async () => removeSamples(await loadSamples()));
  tabChannel.onmessage = handleSamplesChange;
  modelEvents.addEventListener("missing", () => {
    if (models.has(TAUGHT_MODEL_KEY)) setModel(TAUGHT_MODEL_KEY, { title: TITLE, message: "Learning again…" });
    fineTuneReader().catch(ignoreOfflineError);
  });
  await migrateSamples();
  await handleSamplesChange();
}
