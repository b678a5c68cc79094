// The popover that shows the weights of the hovered or focused node.

import { callApi } from "./api.js";
import { modelEvents, models, reportMissingModel } from "./models.js";
import { TileGrid } from "./tiles.js";
import { ignoreDoubleClicks } from "./undo.js";
import { $, clamp, coalesceCalls, setText } from "./utils.js";

const MAX_NEAR_ZERO_CONTRAST = 0.1;
const MARGIN_PX = 8;
const SIDE_MARGIN_PX = 12;

const popover = $("#inspector");
const tileGrid = new TileGrid($("canvas", popover));
let target = null;

const updatePopover = coalesceCalls(async () => {
  const requestedTarget = target;
  const model = models.get(target?.modelKey);
  if (!model?.id) return;
  try {
    const weights = await callApi(`models/${model.id}/weights?layer=${target.layer}&node=${target.node}`);
    if (target) renderPopover(requestedTarget, model, weights);
  } catch (error) {
    if (error.status !== 404) throw error;
    reportMissingModel(); // If the model is restored, its "change" event repeats the request.
  }
});

/** Return a sentence that says what the tiles of `shape` show. */
function describeWeights({ kind, source }, [tileCount, height, width]) {
  if (!source && kind === "filter") return `The ${width}×${height} pattern that this filter looks for, all over the input.`;
  if (!source) return `Each pixel is this ${kind}’s weight for the same pixel of the input.`;
  const [mark, contents] = source.kind === "node" ? ["dot", "weight"] : ["square", "weights"];
  const sourceText = `one of the ${tileCount} ${source.kind}s before it, laid out as they are`;
  return `Each ${mark} shows this ${kind}’s ${contents} for ${sourceText}.`;
}

function renderPopover(shownTarget, model, weights) {
  const { title, source, anchor } = shownTarget;
  const [tileCount] = weights.shape;
  const contrast = weights.largest / weights.full_scale || 0;
  const columnCount = source?.tileCount === tileCount ? source.grid.columnCount : null;
  const nearZeroText = contrast < MAX_NEAR_ZERO_CONTRAST ? " They are all near zero." : "";
  popover.hidden = false;
  setText($("h2", popover), title);
  setText($("#inspector-model"), model.title);
  setText($("#inspector-description"), describeWeights(shownTarget, weights.shape) + nearZeroText);
  setText($("#inspector-scale"), `±${weights.full_scale.toPrecision(2)}`);
  popover.style.setProperty("--aspect", columnCount ? columnCount / Math.ceil(tileCount / columnCount) : 1);
  tileGrid.setTiles(weights, { contrast, columnCount });
  positionPopover(anchor.getBoundingClientRect());
}

/** Prefer above or below the anchor's rectangle, which leaves the layer's input visible. */
function positionPopover({ left, right, top, bottom }) {
  const { offsetWidth: width, offsetHeight: height } = popover;
  const toClampedPixels = (offset, maximum) => `${clamp(offset, MARGIN_PX, maximum - MARGIN_PX)}px`;
  const fitsVertically = Math.max(top, innerHeight - bottom) >= height + 2 * MARGIN_PX;
  const sideCandidates = fitsVertically ? [] : [right + SIDE_MARGIN_PX, left - width - SIDE_MARGIN_PX];
  const sideX = sideCandidates.find((x) => x > 0 && x + width < innerWidth);
  const stackedY = top > innerHeight - bottom ? top - height - MARGIN_PX : bottom + MARGIN_PX;
  popover.style.left = toClampedPixels(sideX ?? (left + right - width) / 2, innerWidth - width);
  popover.style.top = toClampedPixels(sideX ? (top + bottom - height) / 2 : stackedY, innerHeight - height);
}

/**
 * Show the weights of {modelKey, layer, node, kind, title, source, anchor, onHide} next to the
 * element `anchor`. `source` is the previous hidden layer's {kind, tileCount, grid}, if there is one.
 */
export function showInspector(newTarget) {
  target = newTarget;
  updatePopover();
}

export function hideInspector() {
  const onHide = target?.onHide;
  target = null;
  popover.hidden = true;
  onHide?.();
}

$("button", popover).onclick = ignoreDoubleClicks(hideInspector);
// A tap must not blur the anchor, which would hide the popover before the tap's click is dispatched.
popover.onmousedown = (event) => event.preventDefault();
for (const type of ["pointerdown", "pointermove"]) {
  addEventListener(type, ({ pointerType }) => popover.classList.toggle("touch", pointerType !== "mouse"));
}
addEventListener("keydown", (event) => event.key === "Escape" && hideInspector());
addEventListener("hashchange", hideInspector);
modelEvents.addEventListener("change", ({ detail: key }) => key === target?.modelKey && updatePopover());
