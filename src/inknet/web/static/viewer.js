// The zoomable view of a reading's pages, with a bounding box and a label for each digit.

import { ignoreDoubleClicks } from "./undo.js";
import { $, clamp, createElement, formatPercent, setText } from "./utils.js";

const MAX_ZOOM = 16;
const ZOOM_STEP = 1.5;
const WHEEL_PIXELS_PER_STEP = 100;
const LABEL_DIGIT_FRACTION = 0.55; // A label's height relative to its digit's,
const MAX_LABEL_PAGE_FRACTION = 0.035; // and at most to the page's longer side.
const LABEL_ASPECT_RATIOS = { confident: 0.8, doubtful: 1.3 };
const MAX_BLANK_CONTRAST = 80; // An area whose gray levels span more than this contains writing.

const viewport = $("#pages");
let zoom = 1;

// A rectangle is [left, top, right, bottom], in pixels of the original page.
const isOverlapping = (a, b) => a[0] < b[2] && b[0] < a[2] && a[1] < b[3] && b[1] < a[3];

export class PageView {
  element;
  #width;
  #height;
  #boxes = []; // {digit, element, label, onSelect}

  /** `page` is an element of `pages` in a /api/read response. */
  constructor({ preview, width, height }, description) {
    [this.#width, this.#height] = [width, height];
    const onload = () => this.#positionLabels(image);
    const image = createElement("img", { src: preview, draggable: false, alt: description, onload });
    // Selecting a digit may scroll the window, so a second click must neither select nor blur.
    const onclick = ignoreDoubleClicks((event) => this.#findBoxAt(event)?.onSelect());
    const onmousedown = (event) => event.preventDefault();
    this.element = createElement("div", { class: "page", onclick, onmousedown }, image);
    this.element.style.setProperty("--aspect", width / height);
  }

  /** Add and return the element for `digit`, whose child is its label. A click calls `onSelect`. */
  addBox(digit, onSelect) {
    const label = createElement("span", { hidden: "" });
    const element = this.element.appendChild(createElement("div", { class: "box", "aria-hidden": true }, label));
    setBounds(element, digit.box, [0, 0, this.#width, this.#height]);
    this.#boxes.push({ digit, element, label, onSelect });
    return element;
  }

  /** Return the box under the pointer. Of overlapping boxes, return the one with the nearest centre. */
  #findBoxAt({ clientX, clientY }) {
    let nearest = { box: null, distance: Infinity };
    for (const box of this.#boxes) {
      const { left, top, right, bottom } = box.element.getBoundingClientRect();
      // Click coordinates are rounded down to whole pixels.
      if (!isOverlapping([left, top, right, bottom], [clientX, clientY, clientX + 1, clientY + 1])) continue;
      const distance = Math.hypot(clientX - (left + right) / 2, clientY - (top + bottom) / 2);
      if (distance < nearest.distance) nearest = { box, distance };
    }
    return nearest.box;
  }

  /** Show each label on blank paper next to its box. Without such an area, it stays hidden. */
  #positionLabels(image) {
    const isBlank = createBlankTest(image, this.#width, this.#height);
    const occupied = this.#boxes.map(({ digit }) => digit.box);
    const isFree = (area) => !occupied.some((other) => isOverlapping(area, other)) && isBlank(area);
    const maxHeight = MAX_LABEL_PAGE_FRACTION * Math.max(this.#width, this.#height);
    for (const { digit, label } of this.#boxes) {
      const [left, top, right, bottom] = digit.box;
      const height = Math.min(LABEL_DIGIT_FRACTION * (bottom - top), maxHeight);
      const width = height * LABEL_ASPECT_RATIOS[digit.doubtful ? "doubtful" : "confident"];
      const origins = [[left, top - height], [right, top], [left, bottom]];
      const area = origins.map(([x, y]) => [x, y, x + width, y + height]).find(isFree);
      if (!area) continue;
      occupied.push(area);
      setBounds(label, area, digit.box);
      label.style.setProperty("--size", height / this.#width);
      label.hidden = false;
    }
  }
}

/** Position `element` at `rectangle`, in percent of its parent's rectangle. */
function setBounds(element, [left, top, right, bottom], [parentLeft, parentTop, parentRight, parentBottom]) {
  const [width, height] = [parentRight - parentLeft, parentBottom - parentTop];
  const fractions = {
    left: (left - parentLeft) / width,
    top: (top - parentTop) / height,
    width: (right - left) / width,
    height: (bottom - top) / height,
  };
  for (const [property, fraction] of Object.entries(fractions)) element.style[property] = formatPercent(fraction, 3);
}

/** Return a function that tests whether a rectangle lies on the page and is blank in its preview. */
function createBlankTest(image, pageWidth, pageHeight) {
  const { naturalWidth: width, naturalHeight: height } = image;
  const context = createElement("canvas", { width, height }).getContext("2d");
  context.drawImage(image, 0, 0);
  const { data: rgba } = context.getImageData(0, 0, width, height);
  return ([left, top, right, bottom]) => {
    if (left < 0 || top < 0 || right > pageWidth || bottom > pageHeight) return false;
    let [darkest, lightest] = [255, 0];
    // The outermost pixels are skipped, because the digit's own blurred edge reaches into them.
    for (let y = Math.ceil((top * height) / pageHeight) + 1; y < (bottom * height) / pageHeight - 2; y++) {
      for (let x = Math.ceil((left * width) / pageWidth) + 1; x < (right * width) / pageWidth - 2; x++) {
        const level = rgba[4 * (y * width + x)];
        [darkest, lightest] = [Math.min(darkest, level), Math.max(lightest, level)];
      }
    }
    return lightest - darkest <= MAX_BLANK_CONTRAST;
  };
}

function getViewportCenter() {
  const { left, top } = viewport.getBoundingClientRect();
  return [left + viewport.clientWidth / 2, top + viewport.clientHeight / 2];
}

/** Zoom while the client point [x, y] stays over the same part of the pages. */
function setZoom(newZoom, [x, y] = getViewportCenter()) {
  const content = viewport.firstElementChild;
  const before = content.getBoundingClientRect();
  zoom = clamp(newZoom, 1, MAX_ZOOM);
  viewport.style.setProperty("--zoom", zoom);
  const after = content.getBoundingClientRect();
  viewport.scrollBy(
    after.left + ((x - before.left) * after.width) / before.width - x,
    after.top + ((y - before.top) * after.height) / before.height - y,
  );
  setText($("#zoom-reset"), formatPercent(zoom, 0));
  $("#zoom-out").disabled = zoom === 1;
  $("#zoom-in").disabled = zoom === MAX_ZOOM;
}

export function showPages(pageViews) {
  viewport.firstElementChild.replaceChildren(...pageViews.map(({ element }) => element));
  setZoom(1);
  viewport.scrollTo(0, 0);
}

/** Scroll the viewport, but not the window, to `box` if that is entirely out of view. */
export function scrollToBox(box) {
  const { left, top, right, bottom } = box.getBoundingClientRect();
  const bounds = viewport.getBoundingClientRect();
  if (isOverlapping([left, top, right, bottom], [bounds.left, bounds.top, bounds.right, bounds.bottom])) return;
  const [x, y] = getViewportCenter();
  viewport.scrollBy((left + right) / 2 - x, (top + bottom) / 2 - y);
}

$("#zoom-in").onclick = () => setZoom(zoom * ZOOM_STEP);
$("#zoom-out").onclick = () => setZoom(zoom / ZOOM_STEP);
$("#zoom-reset").onclick = () => setZoom(1);
viewport.onwheel = (event) => {
  if (!event.ctrlKey) return; // A pinch on a touchpad also sets ctrlKey.
  event.preventDefault();
  setZoom(zoom * ZOOM_STEP ** (-event.deltaY / WHEEL_PIXELS_PER_STEP), [event.clientX, event.clientY]);
};
