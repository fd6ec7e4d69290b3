// A picture with labelled boxes, and a list that points at them.

import { h } from "./dom.js";

/**
 * `size` is `{width, height}` in the boxes' unit, whatever the picture's own pixels.
 * Each item is `{box: [left, top, right, bottom], label, hue, row}`. Its `row` is its element in a
 * list, and the two light up together.
 */
export function boxed(src, alt, size, items) {
  const boxes = items.filter((item) => item.box).map((item) => draw(item, size));
  return h("div.boxed", h("img", { src, alt }), boxes);
}

function draw({ box, label, hue, row }, { width, height }) {
  const [left, top, right, bottom] = box.map((side, at) =>
    Math.min(1, Math.max(0, side / (at % 2 ? height : width))),
  );
  const place = { "--x": left, "--y": top, "--w": right - left, "--h": bottom - top };
  const edges = [top < 0.04 && "at-top", left > 0.75 && "at-right"].filter(Boolean);
  const element = h(["div.box", ...edges].join("."), { "--hue": hue, ...place }, h("span", label));
  const light = (on) => () => [element, row].forEach((each) => each.classList.toggle("lit", on));
  element.onpointerenter = row.onpointerenter = row.onfocus = light(true);
  element.onpointerleave = row.onpointerleave = row.onblur = light(false);
  row.tabIndex = 0;
  return element;
}
