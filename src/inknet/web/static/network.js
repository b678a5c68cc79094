// The card that shows one network's input, hidden activations and outputs.

import { hideInspector, showInspector } from "./inspector.js";
import { models } from "./models.js";
import { TileGrid } from "./tiles.js";
import { $, ARROW_DIRECTIONS, clamp, createElement, formatCount, setText } from "./utils.js";

const MIN_DIGIT_PROBABILITY = 0.5;
const BLANK_ANSWER = { symbol: "?", note: "", verdict: "blank" };
const UNAVAILABLE_ANSWER = { symbol: "–", note: "not available", verdict: "blank" };

/** Return {symbol, note, verdict} for a view. Only readers have a "not a digit" class. */
function interpretView({ answer, digit, doubtful }) {
  const note = digit === null ? "must always choose" : "";
  if (digit !== null && digit < MIN_DIGIT_PROBABILITY) return { symbol: "–", note: "not a digit", verdict: "rejected" };
  if (doubtful) return { symbol: `${answer}?`, note: note ? `unsure, but ${note}` : "unsure", verdict: "doubtful" };
  return { symbol: answer, note, verdict: "confident" };
}

export class NetworkCard {
  element = $("#network-template").content.firstElementChild.cloneNode(true);
  #select = $("select", this.element);
  #inputGrid = new TileGrid($(".input canvas", this.element));
  #hiddenLayers = []; // {kind, tileCount, grid}
  #outputBars;
  #view = null;
  #answer = BLANK_ANSWER;
  #defaultKey;
  #selectedKey;

  /** The card shows the model `selectedKey` while it is registered, and otherwise `defaultKey`. */
  constructor(label, defaultKey, selectedKey, onSelect) {
    this.#defaultKey = defaultKey;
    this.#selectedKey = selectedKey ?? defaultKey;
    this.element.ariaLabel = this.#select.ariaLabel = label;
    this.#select.onchange = () => onSelect(this.#select.value);
    this.#outputBars = Array.from({ length: 10 }, (_, digit) => this.#createOutputBar(digit));
    $(".bars", this.element).append(...this.#outputBars);
  }

  get key() {
    return models.has(this.#selectedKey) ? this.#selectedKey : this.#defaultKey;
  }

  set key(key) {
    this.#selectedKey = key;
  }

  get model() {
    return models.get(this.key);
  }

  get answer() {
    return this.model.id ? this.#answer : UNAVAILABLE_ANSWER;
  }

  usesModel(key) {
    return key === this.#selectedKey || key === this.key;
  }

  renderModelOptions() {
    const options = [...models].map(([key, { title }]) => [title, key]);
    if (`${[...this.#select.options].map(({ text, value }) => [text, value])}` !== `${options}`) {
      this.#select.replaceChildren(...options.map(([title, key]) => new Option(title, key)));
    }
    if (this.#select.value !== this.key) this.#select.value = this.key;
    const { id, message, isGone } = this.model;
    setText($(".model-message", this.element), id ? "" : message);
    $(".model-message", this.element).classList.toggle("loading", !isGone);
    this.element.classList.toggle("unavailable", !id);
  }

  /** Render one element of `models` from a /api/look response. */
  renderView(view, isBlank) {
    if (view.outline !== this.#view?.outline) {
      setText($(".outline", this.element), view.outline);
      $(".hidden-layers", this.element).replaceChildren();
      this.#hiddenLayers = view.hidden.map((layer, index) => this.#appendHiddenLayer(layer, index));
    }
    this.#view = view;
    this.#answer = isBlank ? BLANK_ANSWER : interpretView(view);
    const { symbol, note, verdict } = this.#answer;
    this.#inputGrid.setTiles(view.input);
    view.hidden.forEach((layer, index) => this.#hiddenLayers[index].grid.setTiles(layer, { contrast: isBlank ? 0 : 1 }));
    this.#outputBars.forEach((bar, digit) => {
      // A reader's outputs are conditional on the drawing being a digit.
      const output = view.outputs[digit] * (view.digit ?? 1);
      bar.children[1].style.backgroundSize = `${isBlank ? 0 : Math.round(100 * output)}% 100%`;
      bar.classList.toggle("predicted", !isBlank && verdict !== "rejected" && view.answer === `${digit}`);
      setText(bar.lastChild, isBlank ? "–" : output.toFixed(2));
    });
    $(".prediction", this.element).dataset.verdict = verdict;
    setText($(".prediction strong", this.element), symbol);
    setText($(".prediction small", this.element), note);
  }

  #createOutputBar(digit) {
    const children = [createElement("span", {}, `${digit} `), createElement("i"), createElement("span")];
    const bar = createElement("button", {}, ...children);
    bar.onpointerenter = bar.onfocus = bar.onclick = () => {
      if (!this.#view) return;
      showInspector({
        modelKey: this.key,
        layer: this.#view.output_layer,
        node: digit,
        kind: "output",
        title: `Output ${digit}: weights`,
        source: this.#hiddenLayers.at(-1),
        anchor: bar.parentNode,
      });
    };
    bar.onpointerleave = bar.onblur = hideInspector;
    return bar;
  }

  /** Append a figure for the hidden layer at `index`, and return {kind, tileCount, grid}. */
  #appendHiddenLayer({ kind, shape: [nodeCount] }, index) {
    const caption = formatCount(nodeCount, kind === "node" && index === 0 ? "hidden node" : kind);
    const label = `Layer ${index + 1}: ${caption}. Arrow keys show each one’s weights.`;
    const canvas = createElement("canvas", { tabindex: 0, role: "application", "aria-label": label });
    const children = [createElement("div", { class: "frame" }, canvas), createElement("figcaption", {}, caption)];
    $(".hidden-layers", this.element).append(createElement("figure", { class: kind }, ...children));

    const grid = new TileGrid(canvas);
    let selectedNode = null;
    const selectNode = (node) => {
      if (node === selectedNode) return;
      selectedNode = node;
      grid.highlightTile(node);
      if (node === null) return hideInspector();
      showInspector({
        modelKey: this.key,
        layer: this.#view.hidden[index].layer,
        node,
        kind,
        title: `Layer ${index + 1}, ${kind} ${node + 1}: weights`,
        source: this.#hiddenLayers[index - 1],
        anchor: canvas,
        onHide: () => selectNode(null),
      });
    };
    canvas.onpointermove = canvas.onpointerdown = (event) => selectNode(grid.findTileAt(event));
    canvas.onpointerleave = (event) => event.pointerType !== "touch" && selectNode(null);
    canvas.onpointercancel = canvas.onblur = () => selectNode(null);
    canvas.onfocus = () => canvas.matches(":focus-visible") && selectNode(selectedNode ?? 0);
    canvas.onkeydown = (event) => {
      if (!(event.key in ARROW_DIRECTIONS)) return;
      event.preventDefault();
      const [dx, dy] = ARROW_DIRECTIONS[event.key];
      selectNode(clamp(selectedNode + dx + dy * grid.columnCount, 0, nodeCount - 1));
    };
    return { kind, tileCount: nodeCount, grid };
  }
}
