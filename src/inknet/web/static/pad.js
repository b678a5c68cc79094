// The drawing pad: pen, eraser and undo, with pointer or keyboard input.

import { createStrokeCanvas } from "./tiles.js";
import { $, ARROW_DIRECTIONS, clamp, createElement } from "./utils.js";

const CANVAS_SIZE = 560; // in pixels, independent of the CSS size
const DOWNSCALED_SIZE = 140;
// Without this blank margin, the server would take a stroke along the border for the page's edge.
const UPLOAD_MARGIN = 35;
const UPLOAD_SIZE = DOWNSCALED_SIZE + 2 * UPLOAD_MARGIN;
const FOREGROUND_THRESHOLD = 128; // A drawing with no darker pixel is blank.
const LINE_WIDTHS = { pen: 36, eraser: 72 };
const KEYBOARD_STEP = 28;
const KEYBOARD_POINTER_ID = "keyboard";
const PRIMARY_BUTTON = 0;
const STYLUS_ERASER_BUTTON = 5;

export class DrawingPad {
  #canvas;
  #onChange;
  #frameRequest;
  #activeStrokes = new Map(); // by pointer ID
  #keyboardCursor = [CANVAS_SIZE / 2, CANVAS_SIZE / 4];
  #downscaledCanvas = createElement("canvas", { width: DOWNSCALED_SIZE, height: DOWNSCALED_SIZE });
  /** Strokes, {tool, points}, and clears, {glyph}, where `glyph` is null or the new background. */
  history;
  tool = "pen";

  /** `onChange(isStrokeFinished)` is called after every change. */
  constructor(canvas, history, onChange) {
    this.#canvas = Object.assign(canvas, { width: CANVAS_SIZE, height: CANVAS_SIZE });
    this.#onChange = onChange;
    this.history = history;
    canvas.onpointerdown = (event) => {
      if (event.button !== PRIMARY_BUTTON && event.button !== STYLUS_ERASER_BUTTON) return;
      canvas.setPointerCapture(event.pointerId);
      const tool = event.button === STYLUS_ERASER_BUTTON ? "eraser" : this.tool;
      this.#beginStroke(event.pointerId, tool, this.#toCanvasPoint(event));
    };
    // pointermove is delayed until the next frame; pointerrawupdate lets the request start sooner.
    const moveEventType = "onpointerrawupdate" in canvas ? "pointerrawupdate" : "pointermove";
    canvas.addEventListener(moveEventType, (event) => this.#extendStroke(event.pointerId, this.#toCanvasPoint(event)));
    canvas.onlostpointercapture = (event) => this.#endStroke(event.pointerId);
    canvas.onkeydown = (event) => this.#handleKeyDown(event);
    canvas.onblur = () => {
      $("#pad-cursor").hidden = true;
      this.#endStroke(KEYBOARD_POINTER_ID);
    };
    this.#renderHistory();
  }

  get isCleared() {
    const lastEntry = this.history.at(-1);
    return !lastEntry?.points && !lastEntry?.glyph;
  }

  undo() {
    this.history.pop();
    this.#notifyChange(true);
  }

  clear(glyph = null) {
    this.history.push({ glyph });
    this.#notifyChange(true);
  }

  /** Return the drawing as binary PGM, which needs no compression, or undefined if it is blank. */
  toPgm() {
    const context = this.#downscaledCanvas.getContext("2d", { willReadFrequently: true });
    this.#renderHistory(context);
    const { data: rgba } = context.getImageData(-UPLOAD_MARGIN, -UPLOAD_MARGIN, UPLOAD_SIZE, UPLOAD_SIZE);
    const header = new TextEncoder().encode(`P5 ${UPLOAD_SIZE} ${UPLOAD_SIZE} 255\n`);
    const file = new Uint8Array(header.length + UPLOAD_SIZE * UPLOAD_SIZE);
    file.set(header);
    const pixels = file.subarray(header.length);
    for (let i = 0; i < pixels.length; i++) pixels[i] = 255 - rgba[4 * i + 3];
    return pixels.some((value) => value < FOREGROUND_THRESHOLD) ? file : undefined;
  }

  #toCanvasPoint({ offsetX, offsetY }) {
    const scale = CANVAS_SIZE / this.#canvas.clientWidth;
    return [Math.round(offsetX * scale), Math.round(offsetY * scale)];
  }

  #beginStroke(pointerId, tool, point) {
    const stroke = { tool, points: [point] };
    this.#activeStrokes.set(pointerId, stroke);
    this.history.push(stroke);
    this.#notifyChange(false);
  }

  #extendStroke(pointerId, point) {
    if (this.#activeStrokes.get(pointerId)?.points.push(point)) this.#notifyChange(false);
  }

  #endStroke(pointerId) {
    if (this.#activeStrokes.delete(pointerId)) this.#notifyChange(true);
  }

  #handleKeyDown(event) {
    const direction = ARROW_DIRECTIONS[event.key];
    if (!direction && event.key !== " ") return;
    event.preventDefault();
    if (direction) {
      this.#keyboardCursor = this.#keyboardCursor.map((coordinate, axis) => {
        return clamp(coordinate + direction[axis] * KEYBOARD_STEP, 0, CANVAS_SIZE);
      });
      this.#extendStroke(KEYBOARD_POINTER_ID, this.#keyboardCursor);
    } else if (this.#activeStrokes.has(KEYBOARD_POINTER_ID)) this.#endStroke(KEYBOARD_POINTER_ID);
    else this.#beginStroke(KEYBOARD_POINTER_ID, this.tool, this.#keyboardCursor);
    const [left, top] = this.#keyboardCursor.map((coordinate) => `${(100 * coordinate) / CANVAS_SIZE}%`);
    $("#pad-cursor").hidden = false;
    Object.assign($("#pad-cursor").style, { left, top });
  }

  #notifyChange(isStrokeFinished) {
    cancelAnimationFrame(this.#frameRequest);
    this.#frameRequest = requestAnimationFrame(() => this.#renderHistory());
    this.#onChange(isStrokeFinished);
  }

  #renderHistory(context = this.#canvas.getContext("2d")) {
    const scale = context.canvas.width / CANVAS_SIZE;
    context.reset();
    context.scale(scale, scale);
    Object.assign(context, { lineCap: "round", lineJoin: "round", strokeStyle: "rgb(20 18 12)" });
    const lastClearIndex = Math.max(0, this.history.findLastIndex((entry) => !entry.points));
    for (const { glyph, tool, points } of this.history.slice(lastClearIndex)) {
      if (glyph) context.drawImage(createStrokeCanvas(glyph), 0, 0, CANVAS_SIZE, CANVAS_SIZE);
      if (!points) continue;
      context.globalCompositeOperation = tool === "eraser" ? "destination-out" : "source-over";
      context.lineWidth = LINE_WIDTHS[tool];
      context.beginPath();
      context.moveTo(points[0][0] + 0.1, points[0][1]); // The offset makes a single point render as a dot.
      points.forEach(([x, y], index) => {
        const [nextX, nextY] = points[index + 1] ?? [x, y];
        context.quadraticCurveTo(x, y, (x + nextX) / 2, (y + nextY) / 2);
      });
      context.stroke();
    }
  }
}
