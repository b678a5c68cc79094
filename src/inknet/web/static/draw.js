// The Draw panel: the drawing pad, and two networks that classify the drawing.

import { callApi, serverEvents } from "./api.js";
import { TAUGHT_MODEL_KEY, modelEvents, reportMissingModel } from "./models.js";
import { NetworkCard } from "./network.js";
import { DrawingPad } from "./pad.js";
import { loadTabState, saveTabState } from "./storage.js";
import { getReaderId, labelGlyph } from "./teach.js";
import { UndoButton, ignoreDoubleClicks } from "./undo.js";
import { $, coalesceCalls, createElement, decodeBase64, setText } from "./utils.js";

const MAX_STORED_HISTORY = 200;
const STALE_DELAY_MS = 400; // Predictions are dimmed if a newer one takes longer than this.

const undoLabelButton = new UndoButton($("#undo-label"));
const cards = [
  ["First network", "book"],
  ["Second network", "reader"],
].map(([label, defaultKey], index) => {
  return new NetworkCard(label, defaultKey, loadTabState(`card${index}`), (key) => selectCardModel(index, key));
});
const pad = new DrawingPad($("#pad"), loadTabState("drawing") ?? [], (isStrokeFinished) => {
  if (isStrokeFinished) saveTabState("drawing", pad.history.slice(-MAX_STORED_HISTORY));
  hasPointerMoved = !isStrokeFinished;
  padRevision++;
  setText($("#draw-status"), "");
  renderPadState();
});
let hasPointerMoved = false; // since the last prediction request
let padRevision = 0;
let nextFrame = null; // Resolves at the animation frame that renders the last response.

const isBlankGlyph = (glyph) => !decodeBase64(glyph).some(Boolean);

const updatePredictions = coalesceCalls(async () => {
  if ($("#draw-panel").hidden) return;
  await nextFrame;
  const readyCards = cards.filter((card) => card.model.id);
  if (!readyCards.length) return renderPredictionSummary();
  const query = [...readyCards.map((card) => `model=${card.model.id}`), `moving=${Number(hasPointerMoved)}`].join("&");
  hasPointerMoved = false;
  const staleTimer = setTimeout(() => setStale(true), STALE_DELAY_MS);
  try {
    const { glyph, models: views } = await callApi(`look?${query}`, { body: pad.toPgm(), method: "POST" });
    const isBlank = isBlankGlyph(glyph);
    readyCards.forEach((card, index) => card.renderView(views[index], isBlank));
    renderPredictionSummary();
    setStale(false);
    nextFrame = new Promise(requestAnimationFrame);
  } catch (error) {
    setStale(true);
    if (error.status !== 404) throw error;
    reportMissingModel();
  } finally {
    clearTimeout(staleTimer);
  }
});

function setStale(isStale) {
  $("#draw-panel").classList.toggle("stale", isStale);
  $("#prediction-summary").ariaBusy = isStale;
}

function renderPadState() {
  $("#pad-hint").toggleAttribute("hidden", !pad.isCleared);
  $("#label-picker").toggleAttribute("disabled", pad.isCleared);
  $("#undo").toggleAttribute("disabled", !pad.history.length);
  updatePredictions();
}

/** Render each card's answer in the live region, which phones also display. */
function renderPredictionSummary() {
  const spans = cards.map(({ model, answer: { symbol, note, verdict } }) => {
    const children = [createElement("span", {}, `${model.title} `), createElement("b", {}, `${symbol} `)];
    return createElement("span", { "data-verdict": verdict }, ...children, createElement("small", {}, `${note} `));
  });
  const text = spans.map((span) => span.textContent).join("");
  if ($("#prediction-summary").textContent !== text) $("#prediction-summary").replaceChildren(...spans);
}

function selectCardModel(cardIndex, key) {
  cards[cardIndex].key = key;
  saveTabState(`card${cardIndex}`, key);
  handleModelChange(key);
}

function handleModelChange(key) {
  for (const card of cards) card.renderModelOptions();
  if (cards.some((card) => card.usesModel(key))) updatePredictions();
}

async function labelDrawing(label) {
  const status = $("#draw-status");
  setText(status, `Learning that this is ${label}…`);
  try {
    // Request the glyph again, because the last response may be for an earlier drawing.
    const { glyph } = await callApi("look", { body: pad.toPgm(), method: "POST" });
    if (isBlankGlyph(glyph)) return setText(status, "There is nothing on the pad to learn.");
    const undoLabel = await labelGlyph(glyph, label);
    undoLabelButton.addAction(async () => {
      await undoLabel();
      setText(status, `The ${label} that you taught has been taken back.`);
    });
    await getReaderId();
  } catch (error) {
    setText(status, "");
    throw error;
  }
  if (!cards.some((card) => card.key === TAUGHT_MODEL_KEY)) selectCardModel(1, TAUGHT_MODEL_KEY);
  setText(status, `Your reader has been taught this ${label}. Draw another to test it.`);
}

const selectPenTool = () => $("[name=tool][value=pen]").click();

async function showExample() {
  const revisionAtClick = padRevision;
  const [{ glyph, label }] = (await callApi("examples")).samples;
  if (padRevision !== revisionAtClick) return; // A late response must not replace a newer drawing.
  selectPenTool();
  pad.clear(glyph);
  setText($("#draw-status"), `MNIST labels this one ${label}.`);
}

export function initDrawPanel() {
  $("#networks").append(...cards.map((card) => card.element));
  for (let digit = 0; digit < 10; digit++) {
    const attributes = { "aria-label": `It is ${digit}`, onclick: ignoreDoubleClicks(() => labelDrawing(digit)) };
    $("#label-picker .keypad").append(createElement("button", attributes, digit));
  }
  $(".toolbar .segmented").onchange = (event) => (pad.tool = event.target.value);
  $("#undo").onclick = () => pad.undo();
  $("#clear").onclick = () => {
    selectPenTool();
    if (!pad.isCleared) pad.clear();
  };
  $("#example").onclick = showExample;
  addEventListener("keydown", (event) => {
    if ($("#draw-panel").hidden || event.key !== "z" || !(event.ctrlKey || event.metaKey)) return;
    event.preventDefault();
    pad.undo();
  });
  addEventListener("hashchange", updatePredictions);
  serverEvents.addEventListener("reconnect", updatePredictions);
  modelEvents.addEventListener("change", ({ detail: key }) => handleModelChange(key));
  modelEvents.addEventListener("select", ({ detail: key }) => {
    if (!cards.some((card) => card.key === key)) selectCardModel(0, key);
  });
  selectPenTool();
  handleModelChange(null);
  renderPadState();
}
