// SVG charts of the training curves.

import { createElement } from "./utils.js";

const LOG_FLOOR = 0.001; // Smaller error rates and losses are plotted at this value.
const EPOCH_TICK_STEPS = [0.25, 0.5, 1, 2, 5, 10];
const MAX_EPOCH_INTERVALS = 6;
const CURVE_LABEL_WIDTH_EM = 4;
const CURVE_LABEL_HEIGHT_EM = 0.85;

// Accuracy is plotted as the logarithm of the error rate, which separates 97% from 99%.
export const ACCURACY_SCALE = {
  metric: "accuracy",
  transformValue: (accuracy) => -Math.log(Math.max(1 - accuracy, LOG_FLOOR)),
  ticks: [0, 0.5, 0.8, 0.9, 0.95, 0.98, 0.99, 0.995, 0.999],
  minimumDomain: [0, 0.98],
  formatTick: (accuracy) => `${Number((100 * accuracy).toFixed(1))}%`,
};
export const LOSS_SCALE = {
  metric: "loss",
  transformValue: (loss) => Math.log(Math.max(loss, LOG_FLOOR)),
  ticks: [0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30],
  minimumDomain: [0.1, 3],
  formatTick: String,
};

/** Return the shortest range of `ticks` that spans `values` and `minimumDomain`. */
function selectTicks(values, { ticks, minimumDomain }) {
  const low = values.reduce((a, b) => Math.min(a, b), minimumDomain[0]);
  const high = values.reduce((a, b) => Math.max(a, b), minimumDomain[1]);
  return ticks.filter((_, index) => !(ticks[index + 1] <= low || ticks[index - 1] >= high));
}

function createLabel(text, x, y, anchor) {
  return createElement("svg:text", { x, y, dy: "0.35em", "text-anchor": anchor }, text);
}

/** Return elements for `labels`, each {text, x, y, colorClass}, moved vertically so that none overlap. */
function createCurveLabels(labels, em, maxY) {
  const height = CURVE_LABEL_HEIGHT_EM * em;
  const isSameColumn = (a, b) => Math.abs(a.x - b.x) < CURVE_LABEL_WIDTH_EM * em;
  const sorted = labels.toSorted((a, b) => a.y - b.y);
  // Push the labels down from the top, and then back up from the bottom edge.
  sorted.forEach((label, index) => {
    const above = sorted.slice(0, index).filter((other) => isSameColumn(label, other));
    label.y = Math.max(label.y, ...above.map(({ y }) => y + height));
  });
  return sorted.reverse().map((label, index) => {
    const below = sorted.slice(0, index).filter((other) => isSameColumn(label, other));
    label.y = Math.min(label.y, maxY, ...below.map(({ y }) => y - height));
    const element = createLabel(label.text, label.x + 0.45 * em, label.y, "start");
    element.classList.add("curve-label", label.colorClass);
    return element;
  });
}

/** Plot every run's validation curve, and the training curve of `selectedRun`. */
export function drawChart(svg, scale, runs, selectedRun) {
  const { width, height } = svg.getBoundingClientRect();
  if (!width) return;
  const em = parseFloat(getComputedStyle(svg).fontSize);
  const [left, right, top, bottom] = [2.8 * em, width - CURVE_LABEL_WIDTH_EM * em, 0.5 * em, height - 2.3 * em];
  const curves = runs.filter((run) => run !== selectedRun).map((run) => [run, "validation", ""]);
  if (selectedRun) curves.push([selectedRun, "training", "training"], [selectedRun, "validation", "selected"]);

  const values = curves.flatMap(([run, split]) => run.points.map((point) => point[split][scale.metric]));
  const ticks = selectTicks(values, scale);
  const [low, high] = [ticks[0], ticks.at(-1)].map(scale.transformValue);
  // The axis spans only the epochs started so far, so that the steep first epoch stays legible.
  const epochCount = Math.max(1, ...runs.map((run) => Math.ceil(run.epoch)));
  const toX = (epoch) => (left + ((right - left) * epoch) / epochCount).toFixed(1);
  const toY = (value) => (bottom - ((bottom - top) * (scale.transformValue(value) - low)) / (high - low)).toFixed(1);

  const elements = ticks.flatMap((tick) => [
    createElement("svg:line", { x1: left, x2: right, y1: toY(tick), y2: toY(tick) }),
    createLabel(scale.formatTick(tick), left - 6, toY(tick), "end"),
  ]);
  const tickStep = EPOCH_TICK_STEPS.find((step) => epochCount / step <= MAX_EPOCH_INTERVALS);
  for (let epoch = 0; epoch <= epochCount; epoch += tickStep) {
    elements.push(createLabel(epoch, toX(epoch), bottom + 0.8 * em, "middle"));
  }
  elements.push(createLabel("epochs", (left + right) / 2, bottom + 1.7 * em, "middle"));
  const labels = [];
  for (const [run, split, curveClass] of curves) {
    const vertices = run.points.map((point) => [toX(point.epoch), toY(point[split][scale.metric])]);
    if (!vertices.length) continue;
    elements.push(createElement("svg:path", { d: `M${vertices.join("L")}`, class: `${run.colorClass} ${curveClass}` }));
    const [cx, cy] = vertices.at(-1);
    if (split === "validation") elements.push(createElement("svg:circle", { cx, cy, r: 3.5, class: run.colorClass }));
    labels.push({ text: split === "training" ? "training" : run.title, x: Number(cx), y: Number(cy), colorClass: run.colorClass });
  }
  svg.replaceChildren(...elements, ...createCurveLabels(labels, em, bottom));
}
