// Canvas rendering of the server's small images: activations, weights and glyphs.

import { clamp, createElement, decodeBase64 } from "./utils.js";

const GLYPH_SIZE = 28;
const SIGNED_ZERO_LEVEL = 128;
// A grid whose last row is full is preferred unless another's tiles are larger by these factors.
const FULL_ROW_BONUS = { small: 1.25, large: 1.5 };
const LARGE_GRID_TILE_COUNT = 40;

/** Pack RGBA bytes into one integer, in the byte order of ImageData. */
const packRgba = (...bytes) => new Uint32Array(Uint8Array.from(bytes).buffer)[0];
const OPAQUE_ALPHA = packRgba(0, 0, 0, 255);

/** Return 256 packed colors with zero alpha, interpolated between evenly spaced RGB `stops`. */
function createColormap(...stops) {
  return Uint32Array.from({ length: 256 }, (_, value) => {
    const position = (value / 255) * (stops.length - 1);
    const index = Math.min(Math.floor(position), stops.length - 2);
    const interpolateChannel = (low, channel) => Math.round(low + (stops[index + 1][channel] - low) * (position - index));
    return packRgba(...stops[index].map(interpolateChannel), 0);
  });
}

const SEQUENTIAL_COLORMAP = createColormap([30, 38, 68], [52, 86, 214], [70, 190, 215], [255, 232, 140]);
const DIVERGING_COLORMAP = createColormap([190, 228, 255], [56, 140, 230], [24, 28, 42], [232, 132, 36], [255, 230, 170]);

/** Return a canvas of the base64 `glyph`. `toColor` maps a pixel's value to a packed color. */
export function createGlyphCanvas(glyph, toColor = (value) => SEQUENTIAL_COLORMAP[value] | OPAQUE_ALPHA) {
  const pixels = Uint32Array.from(decodeBase64(glyph), toColor);
  const canvas = createElement("canvas", { class: "glyph", width: GLYPH_SIZE, height: GLYPH_SIZE });
  canvas.getContext("2d").putImageData(new ImageData(new Uint8ClampedArray(pixels.buffer), GLYPH_SIZE), 0, 0);
  return canvas;
}

/** Return a canvas of `glyph` as dark strokes on a transparent background. */
export const createStrokeCanvas = (glyph) => createGlyphCanvas(glyph, (value) => packRgba(20, 18, 12, value));

/**
 * Return the centred grid of `tileCount` squares that best fills `width` × `height` pixels, with
 * `fixedColumnCount` columns unless that is null.
 */
function fitGrid(tileCount, width, height, fixedColumnCount) {
  const bonus = tileCount < LARGE_GRID_TILE_COUNT ? FULL_ROW_BONUS.small : FULL_ROW_BONUS.large;
  let best = { score: -1 };
  for (let columnCount = fixedColumnCount ?? 1; columnCount <= (fixedColumnCount ?? tileCount); columnCount++) {
    const rowCount = Math.ceil(tileCount / columnCount);
    const stride = Math.min(width / columnCount, height / rowCount);
    const score = stride * (tileCount % columnCount ? 1 : bonus);
    if (score > best.score) best = { score, stride, columnCount, rowCount };
  }
  const { stride, columnCount, rowCount } = best;
  return { stride, columnCount, left: (width - columnCount * stride) / 2, top: (height - rowCount * stride) / 2 };
}

/**
 * Return the grid, with each canvas pixel's source index and alpha. These lookup tables are computed
 * once for each size, so that rendering after a pointer move is a single pass over the pixels.
 */
function computeLayout([tileCount, height, width], canvasWidth, canvasHeight, fixedColumnCount) {
  const grid = fitGrid(tileCount, canvasWidth, canvasHeight, fixedColumnCount);
  const { stride, columnCount, left, top } = grid;
  const tileSize = Math.max(1, Math.floor(tileCount > 1 ? stride - Math.max(1, stride / 16) : stride));
  const origins = Array.from({ length: tileCount }, (_, index) => [
    Math.floor(left + (index % columnCount) * stride),
    Math.floor(top + Math.floor(index / columnCount) * stride),
  ]);
  const sourceIndices = new Uint32Array(canvasWidth * canvasHeight);
  const alphas = new Uint32Array(canvasWidth * canvasHeight);
  const packedAlphas = Array.from({ length: 256 }, (_, alpha) => packRgba(0, 0, 0, alpha));
  const radius = tileSize / 2;
  for (let y = 0; y < tileSize; y++) {
    for (let x = 0; x < tileSize; x++) {
      const circleCoverage = clamp(radius + 0.3 - Math.hypot(x + 0.5 - radius, y + 0.5 - radius), 0, 1);
      const alpha = height * width > 1 ? OPAQUE_ALPHA : packedAlphas[Math.round(255 * circleCoverage)];
      const sourceOffset = Math.floor((y * height) / tileSize) * width + Math.floor((x * width) / tileSize);
      for (let index = 0; index < tileCount; index++) {
        const pixelIndex = (origins[index][1] + y) * canvasWidth + origins[index][0] + x;
        sourceIndices[pixelIndex] = index * height * width + sourceOffset;
        alphas[pixelIndex] = alpha;
      }
    }
  }
  return { ...grid, tileSize, origins, sourceIndices, alphas, imageData: new ImageData(canvasWidth, canvasHeight) };
}

/** A grid of images that fills its canvas. Images of 1×1 pixel are drawn as circles. */
export class TileGrid {
  #canvas;
  #showsIndices;
  #tiles = null;
  #layout = null;
  #fixedColumnCount = null;
  #highlightedIndex = null;
  #values = [];

  /** With `showsIndices`, each tile has its zero-based index in its corner. */
  constructor(canvas, { showsIndices = false } = {}) {
    this.#canvas = canvas;
    this.#showsIndices = showsIndices;
    new ResizeObserver(([{ contentRect }]) => {
      canvas.width = contentRect.width * devicePixelRatio;
      canvas.height = contentRect.height * devicePixelRatio;
      this.#layout = null;
      this.#renderTiles();
    }).observe(canvas);
  }

  get columnCount() {
    return this.#layout?.columnCount ?? null;
  }

  /** Show the API's {shape, pixels, signed}, with the values multiplied by `contrast`. */
  setTiles(tiles, { contrast = 1, columnCount = null } = {}) {
    if (`${tiles?.shape}` !== `${this.#tiles?.shape}` || columnCount !== this.#fixedColumnCount) this.#layout = null;
    this.#tiles = tiles;
    this.#fixedColumnCount = columnCount;
    this.#values = tiles ? decodeBase64(tiles.pixels) : [];
    const zeroLevel = tiles?.signed ? SIGNED_ZERO_LEVEL : 0;
    if (contrast < 1) this.#values = this.#values.map((value) => Math.round(zeroLevel + contrast * (value - zeroLevel)));
    this.#renderTiles();
  }

  highlightTile(index) {
    this.#highlightedIndex = index;
    this.#renderTiles();
  }

  /** Return the index of the tile under a pointer event, or null. */
  findTileAt({ offsetX, offsetY }) {
    const { stride, columnCount, left, top, origins } = this.#layout;
    const scale = this.#canvas.width / this.#canvas.clientWidth;
    const column = Math.floor((offsetX * scale - left) / stride);
    const index = column + columnCount * Math.floor((offsetY * scale - top) / stride);
    return column >= 0 && column < columnCount && index >= 0 && index < origins.length ? index : null;
  }

  #renderTiles() {
    const { width, height } = this.#canvas;
    const context = this.#canvas.getContext("2d");
    if (!this.#tiles || !width || !height) return context.reset();
    this.#layout ??= computeLayout(this.#tiles.shape, width, height, this.#fixedColumnCount);
    const { tileSize, origins, sourceIndices, alphas, imageData } = this.#layout;
    const colormap = this.#tiles.signed ? DIVERGING_COLORMAP : SEQUENTIAL_COLORMAP;
    const values = this.#values;
    const pixels = new Uint32Array(imageData.data.buffer);
    for (let i = 0; i < pixels.length; i++) pixels[i] = colormap[values[sourceIndices[i]]] | alphas[i];
    context.putImageData(imageData, 0, 0);
    if (this.#showsIndices) {
      Object.assign(context, { fillStyle: "#fff", font: `bold ${tileSize / 5}px system-ui, sans-serif` });
      origins.forEach(([x, y], index) => context.fillText(index, x + tileSize / 20, y + tileSize / 5));
    }
    if (this.#highlightedIndex !== null) {
      Object.assign(context, { strokeStyle: "#ff5c7a", lineWidth: 2 * devicePixelRatio });
      context.strokeRect(...origins[this.#highlightedIndex], tileSize, tileSize);
    }
  }
}
