// Building the page. A string always becomes a text node, and is never parsed as HTML.

/** Children may be nested in lists. False, null and "" are left out, so `a && node` can be one. */
const flatten = (children) => children.flat(Infinity).filter((each) => each || each === 0);

/** `h("p.muted", { title: "…", onclick }, "text", node)`. The attributes may be left out. */
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  if (classes.length) element.classList.add(...classes);
  const hasAttributes = children[0]?.constructor === Object;
  const attributes = hasAttributes ? children.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (value === false || value == null) continue;
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (name.startsWith("--")) element.style.setProperty(name, value);
    else element.setAttribute(name, value === true ? "" : value);
  }
  return fill(element, children);
}

/** Replaces an element's children. */
export function fill(element, ...children) {
  element.replaceChildren();
  for (const child of flatten(children)) element.append(child);
  return element;
}

export const button = (label, onclick, attributes = {}) =>
  h("button", { type: "button", onclick, ...attributes }, label);

export const field = (label, control) => h("label.field", h("span", label), control);

/** A field for a number. It refuses one so large that JavaScript would round it. */
export const numberInput = (attributes) =>
  h("input", { type: "number", max: Number.MAX_SAFE_INTEGER, ...attributes });

/** A field's number, or undefined if it is empty. Throws for a wrong one. */
export function numberOf(input) {
  if (input.validity.valid) return input.value === "" ? undefined : input.valueAsNumber;
  throw new Error(`${input.labels[0].textContent}: ${input.validationMessage}`);
}

/** A text area where Enter submits its form, and Shift+Enter starts a line. */
export function promptInput(attributes) {
  function onkeydown(event) {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    event.target.form.requestSubmit();
  }
  return h("textarea", { onkeydown, ...attributes });
}

export function form(selector, submit, ...children) {
  function onsubmit(event) {
    event.preventDefault();
    submit();
  }
  return h(`form${selector}`, { onsubmit }, children);
}

/** Radio buttons that look like one switch. The first is chosen. */
export function segmentedControl(name, labels, choose) {
  const option = (label, index) => {
    const checked = index === 0;
    const onchange = () => choose(label);
    return h("label", h("input", { type: "radio", name, checked, onchange }), label);
  };
  return h("div.segments", { role: "radiogroup", "aria-label": name }, labels.map(option));
}

/** Where an arrow, Home or End leads from `at` among `count` items. Undefined for other keys. */
export function indexAfterKey(event, at, count) {
  if (event.altKey || event.ctrlKey || event.metaKey) return undefined;
  const to = { ArrowLeft: at - 1, ArrowRight: at + 1, Home: 0, End: count - 1 }[event.key];
  if (to === undefined || !count) return undefined;
  event.preventDefault();
  return (to + count) % count;
}

export function percent(share) {
  if (share > 0 && share < 0.0005) return "<0.1%";
  return `${(100 * share).toFixed(1)}%`;
}

export const plural = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;

export const secondsSince = (began) => (performance.now() - began) / 1000;

/** A label, a bar and a percentage. */
export const scoreRow = (label, score, attributes = {}) =>
  h(
    "li.score",
    attributes,
    h("span.label", label),
    score !== null && [h("span.bar", { "--share": score }), h("span.number", percent(score))],
  );

const HUES = [255, 50, 155, 330, 95, 200, 20, 295];

/** Gives each label a hue of its own, in the order that they are met. */
export function palette() {
  const hues = new Map();
  return (label) => {
    if (!hues.has(label)) hues.set(label, HUES[hues.size % HUES.length]);
    return hues.get(label);
  };
}
