// A picture with labelled boxes, and a list that points at them.

import { h } from "./dom.js";

/**
 * `size` is `{width, height}` in the boxes' unit, whatever the picture's own pixels.
 * Each item is `{box: [left, top, right, bottom], label, hue, row}`. Its `row` is its element in a
 * list, and the two light up together.
 */
export function pictureWithBoxes(src, alt, size, items) {
  const boxes = items.filter((item) => item.box).map((item) => drawBox(item, size));
  return h("div.boxed", h("img", { src, alt }), boxes);
}

const shareOf = (part, whole) => Math.min(1, Math.max(0, part / whole));

function drawBox({ box, label, hue, row }, { width, height }) {
  const left = shareOf(box[0], width);
  const top = shareOf(box[1], height);
  const right = shareOf(box[2], width);
  const bottom = shareOf(box[3], height);
  const place = { "--x": left, "--y": top, "--w": right - left, "--h": bottom - top };
  const element = h("div.box", { "--hue": hue, ...place }, h("span", label));
  // Near these edges the label moves, so that it stays within the picture.
  element.classList.toggle("at-top", top < 0.04);
  element.classList.toggle("at-right", left > 0.75);

  function highlight(on) {
    element.classList.toggle("lit", on);
    row.classList.toggle("lit", on);
  }
  for (const target of [element, row]) {
    target.onpointerenter = () => highlight(true);
    target.onpointerleave = () => highlight(false);
  }
  row.onfocus = () => highlight(true);
  row.onblur = () => highlight(false);
  row.tabIndex = 0;
  return element;
}
