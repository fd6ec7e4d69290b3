// A picture with labelled boxes, and a list that points at them.

import { h } from "./dom.js";

/**
 * `size` is `{width, height}` in the boxes' unit, whatever the picture's own pixels.
 * Each item is `{box: [left, top, right, bottom], number, label, hue, row}`. Its `row` is its
 * element in a list, and the two light up together.
 *
 * A box shows its number, and its label too where that has room. With `numbersOnly`, as on a page
 * whose text a label would cover, the label shows only while its box is lit.
 */
export function pictureWithBoxes(src, alt, size, items, { numbersOnly = false } = {}) {
  const boxes = items.filter((item) => item.box).map((item) => drawBox(item, size));
  const element = h("div.boxed", h("img", { src, alt }), boxes);
  new ResizeObserver(() => placeTags(element, boxes, numbersOnly)).observe(element);
  return element;
}

const shareOf = (part, whole) => Math.min(1, Math.max(0, part / whole));

function drawBox({ box, number, label, hue, row }, { width, height }) {
  const left = shareOf(box[0], width);
  const top = shareOf(box[1], height);
  const right = shareOf(box[2], width);
  const bottom = shareOf(box[3], height);
  const place = { "--x": left, "--y": top, "--w": right - left, "--h": bottom - top };
  const tag = h("span.box-tag", h("b", number), h("span", ` ${label}`));
  const element = h("div.box", { "--hue": hue, ...place }, tag);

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

const overlap = (a, b) =>
  a.left < b.right && b.left < a.right && a.top < b.bottom && b.top < a.bottom;

/** Where a tag could go, the best place first. Each is moved into the picture if it sticks out. */
function placesFor(box, { width, height }, picture, prefersMargin) {
  const margins = [
    [box.left - width, box.top],
    [box.right, box.top],
  ];
  const edges = [box.top - height, box.top, box.bottom - height, box.bottom].flatMap((top) => [
    [box.left, top],
    [box.right - width, top],
  ]);
  const corners = prefersMargin ? [...margins, ...edges] : [...edges, ...margins];
  return corners.map(([x, y]) => {
    const left = Math.max(picture.left, Math.min(x, picture.right - width));
    const top = Math.max(picture.top, Math.min(y, picture.bottom - height));
    return { left, top, right: left + width, bottom: top + height };
  });
}

/**
 * Gives each tag a place where it covers no other. The numbers are placed first, and then as many
 * labels as have room. A tag with no room at all shows only while its box is lit.
 */
function placeTags(element, boxes, numbersOnly) {
  const picture = element.getBoundingClientRect();
  if (!picture.height) return;
  const measureAs = (form) => {
    for (const box of boxes) box.dataset.tag = form;
    return boxes.map((box) => box.firstChild.getBoundingClientRect());
  };
  const sizes = { whole: measureAs("whole"), number: measureAs("number") };
  const outlines = boxes.map((box) => box.getBoundingClientRect());
  const placed = boxes.map(() => ({ form: "none", place: null }));
  for (const form of numbersOnly ? ["number"] : ["number", "whole"]) {
    outlines.forEach((outline, at) => {
      const taken = placed.filter((other, index) => other.place && index !== at);
      const isFree = (place) => !taken.some((other) => overlap(place, other.place));
      const place = placesFor(outline, sizes[form][at], picture, numbersOnly).find(isFree);
      if (place) placed[at] = { form, place };
    });
  }
  placed.forEach(({ form, place }, at) => {
    const [box, outline] = [boxes[at], outlines[at]];
    const [roomy] = placesFor(outline, sizes.whole[at], picture, false);
    box.dataset.tag = form;
    moveTag(box, "", place ?? roomy, outline);
    moveTag(box, "lit-", form === "whole" ? place : roomy, outline);
  });
}

function moveTag(box, state, place, outline) {
  box.style.setProperty(`--${state}left`, `${place.left - outline.left}px`);
  box.style.setProperty(`--${state}top`, `${place.top - outline.top}px`);
}
