// The Read panel: a photo with a bounding box on each digit, and the editable recognized text.

import { callApi } from "./api.js";
import {
  createReading,
  getSymbolKey,
  isCorrected,
  listReadings,
  loadReading,
  migrateReading,
  removeReading,
  saveCorrection,
  saveReading,
} from "./readings.js";
import { loadTabState, saveTabState } from "./storage.js";
import { getReaderId, labelGlyph } from "./teach.js";
import { createGlyphCanvas, createStrokeCanvas } from "./tiles.js";
import { UndoButton, ignoreDoubleClicks } from "./undo.js";
import { $, clearError, createElement, formatCount, formatPercent, setText, showError, showLoading } from "./utils.js";
import { PageView, scrollToBox, showPages } from "./viewer.js";

const MAX_TEXT_ROWS = 6;
const MAX_CORRECTION_LENGTH = 6;
const EXAMPLE_ROW_COUNT = 3;
const EXAMPLE_COLUMN_COUNT = 6;

const undoButton = new UndoButton($("#restore-reading"));
let maxUploadBytes = Infinity;
let reading = null; // The one that is shown. See readings.js.
let lines = []; // The lines of all its files. Each symbol also has its `key` and its `pageView`.
let latestFile = null; // Responses for earlier files are ignored.

async function requestReading(file) {
  const body = new Uint8Array(await file.arrayBuffer()); // Rejects if `file` is a directory.
  const model = await getReaderId();
  return { model, ...(await callApi(`read?model=${model}`, { body })) };
}

async function readFile(file) {
  location.hash = "#read";
  clearError();
  latestFile = file;
  const { name } = file;
  if (file.size > maxUploadBytes) throw new Error(`${name} is too large: the limit is ${maxUploadBytes / 1e6} MB.`);
  const response = await showLoading(`Reading ${name}…`, requestReading(file)).catch((error) => {
    throw new Error(`${name}: ${error.message}`);
  });
  if (latestFile !== file) return;
  const { model, pages, digits } = response;
  const toSymbols = ({ text }) => [...text].map((label) => (/\d/.test(label) ? digits.shift() : { label }));
  const reader = model === "reader" ? "The bundled reader" : "Your reader";
  const replacedReading = reading;
  if (replacedReading) undoButton.addAction(() => restoreReading(replacedReading));
  await showAndSaveReading(createReading([{ name, reader, pages, lines: response.lines.map(toSymbols) }]));
}

async function showAndSaveReading(newReading) {
  showReading(newReading);
  await saveReading(newReading);
  await renderHistory();
}

/** Show `earlierReading` as it is stored or, if it has been removed or evicted, store it again. */
async function restoreReading(earlierReading) {
  const storedReading = await loadReading(earlierReading.id);
  await showAndSaveReading(storedReading ?? earlierReading);
}

async function openReading(id) {
  showReading(id && (await loadReading(id)));
  await renderHistory();
}

async function removeShownReading() {
  const removedReading = await removeReading(reading);
  undoButton.addRemoval(() => restoreReading(removedReading));
  await openReading(null);
}

async function renderHistory() {
  const summaries = await listReadings();
  const options = summaries.map((summary) => {
    const time = new Date(summary.time).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });
    return new Option(`${summary.title}, ${time}${isCorrected(summary) ? ", corrected" : ""}`, summary.id);
  });
  const placeholder = createElement("option", { value: "", hidden: "" }, "Open a reading…");
  $("#history select").replaceChildren(placeholder, ...options);
  $("#history select").value = reading?.id ?? "";
  $("#history").hidden = !summaries.length && $("#restore-reading").disabled;
}

const getCorrection = (symbol) => reading.corrections[symbol.key];
const getSymbolText = (symbol) => getCorrection(symbol) ?? symbol.label;
const isDoubtful = (digit) => digit.doubtful && getCorrection(digit) === undefined;

function showReading(newReading) {
  reading = newReading;
  saveTabState("reading", reading?.id ?? null);
  $("#reading").hidden = $("#remove-reading").disabled = !reading;
  if (!reading) return;
  $("#history").hidden = false; // Not left to renderHistory, which would move the pages later.
  const pageViews = reading.files.map(({ name, pages }) => {
    return pages.map((page, index) => new PageView(page, `Page ${index + 1} of ${name}`));
  });
  lines = reading.files.flatMap((file, fileIndex) => {
    return file.lines.map((symbols, lineIndex) => {
      return symbols.map((symbol, symbolIndex) => {
        const pageView = pageViews[fileIndex][symbol.page - 1];
        return { ...symbol, key: getSymbolKey(fileIndex, lineIndex, symbolIndex), pageView };
      });
    });
  });
  $("#transcript").hidden = !lines.length;
  setText($("#photo-name"), reading.title);
  $("#lines").replaceChildren(...lines.map(createLineFields));
  showPages(pageViews.flat());
  renderTranscript();
}

function formatSummary() {
  const digits = lines.flat().filter((symbol) => symbol.glyph);
  if (!digits.length) return "No digits were found. Try a closer, sharper photo of dark ink on plain paper.";
  const doubtfulCount = digits.filter(isDoubtful).length;
  const doubtfulText = doubtfulCount ? `${doubtfulCount} doubtful, in dashed boxes.` : "None is doubtful.";
  return `${reading.files[0].reader} found ${formatCount(digits.length, "digit")}. ${doubtfulText}`;
}

function renderTranscript() {
  setText($("#photo-status"), formatSummary());
  $("#text").value = lines.map((symbols) => symbols.map(getSymbolText).join("")).join("\n");
  $("#text").rows = Math.min(lines.length || 1, MAX_TEXT_ROWS);
  setText($("#copy-status"), "");
}

function createLineFields(symbols, lineIndex) {
  const fields = symbols.map((symbol, index) => {
    const label = `Line ${lineIndex + 1}, position ${index + 1}`;
    if (symbol.label === " ") return createElement("span");
    if (symbol.glyph) return createDigitField(symbol, label);
    return createElement("label", { class: "punctuation" }, createSymbolInput(symbol, label));
  });
  return createElement("div", { class: "line" }, createElement("small", {}, lineIndex + 1), ...fields);
}

function createSymbolInput(symbol, label) {
  const input = createElement("input", {
    "aria-label": label,
    maxlength: MAX_CORRECTION_LENGTH,
    autocomplete: "off",
    value: getSymbolText(symbol),
  });
  input.onfocus = input.onclick = () => input.select();
  input.addEventListener("input", async () => {
    reading.corrections[symbol.key] = input.value;
    renderTranscript();
    await saveCorrection(reading, symbol.key);
    await renderHistory();
  });
  return input;
}

function createDigitField(digit, label) {
  const input = Object.assign(createSymbolInput(digit, label), { inputMode: "decimal" });
  const field = createElement("label", { class: "digit" }, createGlyphCanvas(digit.glyph), input);
  const box = digit.pageView.addBox(digit, () => input.focus());
  box.title = field.title = `Read as ${digit.label}, ${formatPercent(digit.confidence, 0)} sure`;

  function renderDigitState() {
    const text = getSymbolText(digit);
    input.ariaLabel = isDoubtful(digit) ? `${label}, doubtful` : label;
    setText(box.firstChild, text.length > 1 ? "…" : text || "×");
    box.classList.toggle("deleted", text === "");
    for (const { classList } of [box, field]) {
      classList.toggle("doubtful", isDoubtful(digit));
      classList.toggle("corrected", getCorrection(digit) !== undefined);
    }
  }
  input.oninput = () => {
    renderDigitState();
    // Only a single digit is a training label. Other input just corrects the text.
    labelGlyph(digit.glyph, /^\d$/.test(input.value) ? Number(input.value) : null);
  };
  input.onkeydown = (event) => {
    if (event.key !== "Enter") return;
    input.dispatchEvent(new Event("input"));
    $(".digit.doubtful input")?.focus();
  };
  input.addEventListener("focus", () => {
    box.classList.add("focused");
    scrollToBox(box);
  });
  input.onblur = () => box.classList.remove("focused");
  renderDigitState();
  return field;
}

/** Return a PNG file with rows of random MNIST digits, each row split into two numbers. */
async function createExamplePhoto() {
  const { samples } = await callApi(`examples?count=${EXAMPLE_ROW_COUNT * EXAMPLE_COLUMN_COUNT}`);
  const canvas = createElement("canvas", { width: 900, height: 520 });
  const context = canvas.getContext("2d");
  context.fillStyle = "#f3f0e8";
  context.fillRect(0, 0, canvas.width, canvas.height);
  context.imageSmoothingQuality = "high";
  samples.forEach(({ glyph }, index) => {
    const [row, column] = [Math.floor(index / EXAMPLE_COLUMN_COUNT), index % EXAMPLE_COLUMN_COUNT];
    const gap = column > row ? 110 : 0;
    context.drawImage(createStrokeCanvas(glyph), 100 + 92 * column + gap, 50 + 150 * row + 10 * Math.random(), 112, 112);
  });
  return new File([await new Promise((resolve) => canvas.toBlob(resolve))], "Digits from MNIST");
}

async function copyText() {
  $("#text").select();
  // navigator.clipboard exists only in secure contexts: on localhost, but not over plain HTTP.
  await navigator.clipboard?.writeText($("#text").value);
  setText($("#copy-status"), navigator.clipboard ? "Copied." : "Selected: copy it as usual.");
}

function handleFiles(event, { files }) {
  if (!files.length) return;
  event.preventDefault();
  if (files.length > 1) showError("The page reads one file at a time. “inknet read” takes many.");
  else readFile(files[0]);
}

export async function initReadPanel(limits) {
  maxUploadBytes = limits.upload;
  $("#choose-photo").onclick = () => $("#photo").click();
  $("#photo").onchange = (event) => {
    handleFiles(event, event.target);
    event.target.value = "";
  };
  $("#example-photo").onclick = async () => readFile(await createExamplePhoto());
  $("#copy").onclick = copyText;
  $("#history select").onchange = (event) => openReading(event.target.value);
  $("#remove-reading").onclick = ignoreDoubleClicks(removeShownReading);
  addEventListener("paste", (event) => handleFiles(event, event.clipboardData));
  addEventListener("drop", (event) => handleFiles(event, event.dataTransfer));
  addEventListener("dragover", (event) => event.preventDefault());
  for (const type of ["dragover", "dragleave", "drop"]) {
    addEventListener(type, () => document.body.classList.toggle("dragging", type === "dragover"));
  }
  await migrateReading();
  await openReading(loadTabState("reading"));
}
