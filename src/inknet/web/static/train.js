// The Train panel: the settings form, the training curves, and the selected run's weight images.

import { callApi, ignoreOfflineError } from "./api.js";
import { ACCURACY_SCALE, LOSS_SCALE, drawChart } from "./chart.js";
import { modelEvents } from "./models.js";
import { RemoteRun, loadRunResults } from "./run.js";
import { loadTabState, saveTabState } from "./storage.js";
import { TileGrid } from "./tiles.js";
import { UndoButton } from "./undo.js";
import { $, clearError, formatPercent, setText, showLoading } from "./utils.js";

// The server lists the recipes. A description is optional.
const RECIPE_DESCRIPTIONS = {
  book: "The book’s network and rule: sigmoid nodes, and an update after every digit.",
  dense: "Fully connected ReLU layers, trained in batches with AdamW.",
  fast: "Small convolutions before the hidden nodes.",
  best: "Larger convolutions, trained with data augmentation. Much slower.",
};

const form = $("#settings");
const controls = form.elements;
const weightGrid = new TileGrid($("#first-layer-weights"));
const backqueryGrid = new TileGrid($("#backquery"), { showsIndices: true });
const undoButton = new UndoButton($("#restore-run"));
let runs = [];
let lastRunNumber = 0; // Includes removed runs, which may be restored.
let selectedRun = null;
let isStarting = false;

const findActiveRun = () => runs.findLast((run) => run.isActive);
const readSettings = () => Object.fromEntries(new FormData(form));
const refreshRuns = () => runs.forEach((run) => run.fetchStatus().catch(ignoreOfflineError));

/** Return `text` as a number or, if it is none, unchanged, so that the server's error quotes it. */
const parseNumber = (text) => (Number.isFinite(Number(text)) ? Number(text) : text);

function renderPanel() {
  const activeRun = findActiveRun();
  const statusRun = activeRun ?? selectedRun;
  const progress = statusRun ? statusRun.epoch / statusRun.settings.epochs : 0;
  const focusedElement = document.activeElement;
  controls.start.disabled = Boolean(activeRun);
  controls.pause.disabled = controls.stop.disabled = $("#train-badge").hidden = !activeRun;
  if (focusedElement.disabled && form.contains(focusedElement)) {
    controls[activeRun ? "pause" : "start"].focus({ preventScroll: true });
  }
  setText(controls.pause, activeRun?.state === "paused" ? "Resume" : "Pause");
  setText($("#train-badge"), formatPercent(progress, 0));
  setText($("#run-status"), statusRun ? `${statusRun.title}: ${statusRun.description}` : "Ready to train.");
  const announcement = statusRun?.isActive ? statusRun.state : statusRun?.description;
  setText($("#run-announcement"), statusRun ? `${statusRun.title}: ${announcement}` : "");
  $("#run-status").classList.toggle("failed", Boolean(statusRun?.error));
  $("#run-status").classList.toggle("loading", statusRun?.state === "starting");
  $("#progress").value = progress;
  $("#run-list").hidden = !lastRunNumber;
  if (!$("#train-panel").hidden) renderFigures();
}

function renderFigures() {
  drawChart($("#accuracy-chart"), ACCURACY_SCALE, runs, selectedRun);
  drawChart($("#loss-chart"), LOSS_SCALE, runs, selectedRun);
  const images = selectedRun?.images;
  $("#run-images").hidden = !selectedRun;
  setText($("#weights-title"), `${selectedRun?.title}: first layer’s weights`);
  $("#backquery").closest("figure").hidden = !images?.backquery;
  weightGrid.setTiles(images?.weights);
  backqueryGrid.setTiles(images?.backquery);
}

function selectRun(run) {
  selectedRun = run;
  if (run) $("input", run.row).checked = true;
  saveTabState("runs", runs.map(({ id, number, settings }) => ({ id, number, settings })));
  renderPanel();
}

function insertRun(run) {
  runs = [...runs, run].sort((a, b) => a.number - b.number);
  $("#runs").replaceChildren(...runs.map(({ row }) => row).reverse());
  selectRun(run);
  run.renderState();
}

function removeRun(run) {
  runs = runs.filter((other) => other !== run);
  selectRun(selectedRun === run ? runs.at(-1) : selectedRun);
  undoButton.addRemoval(() => insertRun(run));
  return run.remove();
}

function addRun(description) {
  const run = new RemoteRun(description, { onUpdate: renderPanel, onSelect: selectRun, onRemove: removeRun });
  lastRunNumber = run.number;
  insertRun(run);
  run.pollProgress();
}

async function startRun(event) {
  event.preventDefault();
  if (isStarting) return;
  clearError();
  const settings = readSettings();
  const body = { ...settings, rate: parseNumber(settings.rate.replace(",", ".")), epochs: parseNumber(settings.epochs) };
  isStarting = true;
  try {
    const status = await showLoading("Starting the run…", callApi("runs", { body }));
    addRun({ ...status, number: lastRunNumber + 1 });
    // In the single-column layout, the charts are below the form.
    if ($("#accuracy-chart").getBoundingClientRect().bottom > innerHeight) $(".toolbar", form).scrollIntoView();
  } finally {
    isStarting = false;
  }
}

function togglePause() {
  const run = findActiveRun();
  return run.sendChanges({ state: run.state === "paused" ? "running" : "paused" });
}

function fillForm(settings) {
  for (const [name, value] of Object.entries(settings)) controls[name].value = value;
  setText($("#recipe-description"), RECIPE_DESCRIPTIONS[settings.recipe] ?? "");
}

export async function initTrainPanel(recipes) {
  controls.recipe.append(...recipes.map(({ recipe }) => new Option(recipe)));
  controls.recipe.onchange = () => fillForm(recipes[controls.recipe.selectedIndex]);
  fillForm(loadTabState("settings") ?? recipes[0]);
  form.onchange = () => saveTabState("settings", readSettings());
  form.onsubmit = startRun;
  $(".segmented", form).onchange = () => findActiveRun()?.sendChanges({ pace: controls.pace.value });
  controls.pause.onclick = togglePause;
  controls.stop.onclick = () => findActiveRun().sendChanges({ state: "stopped" });
  new ResizeObserver(() => requestAnimationFrame(renderPanel)).observe($(".charts"));
  modelEvents.addEventListener("missing", refreshRuns);
  addEventListener("hashchange", refreshRuns);
  const descriptions = loadTabState("runs") ?? [];
  const results = await loadRunResults(descriptions.map(({ id }) => id));
  descriptions.forEach((description, index) => addRun({ ...description, results: results[index] }));
  refreshRuns();
}
