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
    if (!event.repeat) event.target.form.requestSubmit();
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

/** Radio buttons that look like one switch. */
export function segmentedControl(name, labels, chosen, choose) {
  const option = (label) => {
    const checked = label === chosen;
    const onchange = () => choose(label);
    return h("label", h("input", { type: "radio", name, checked, onchange }), label);
  };
  return h("div.segments", { role: "radiogroup", "aria-label": name }, labels.map(option));
}

/** The options of a `select`, from an object that has each value's words. */
export const options = (words) =>
  Object.entries(words).map(([value, text]) => h("option", { value }, text));

/** Fills a `select` from `[heading, options]` pairs. A group that stands alone needs no heading. */
export function fillGroups(select, groups) {
  const filled = groups.filter(([, items]) => items.length);
  const group = ([label, items]) => (filled.length > 1 ? h("optgroup", { label }, items) : items);
  fill(select, filled.map(group));
}

export const checkbox = (label, input) => h("label.check", input, label);

/** A button that opens a card. Esc closes the card, and so does a click elsewhere. */
export function menu(label, ...children) {
  const element = h("details.menu", h("summary", label), h("div.card.stack", children));
  element.addEventListener("keydown", (event) => {
    if (event.key !== "Escape" || !element.open) return;
    event.preventDefault();
    element.open = false;
    element.firstChild.focus();
  });
  function closeIfElsewhere({ target }) {
    if (!element.contains(target)) element.open = false;
  }
  document.addEventListener("pointerdown", closeIfElsewhere);
  document.addEventListener("focusin", closeIfElsewhere);
  return element;
}

/**
 * Makes a double click, or a key that is held down, one action. The first click often puts another
 * button under the pointer: Stop in place of Send, or the next row's Cancel.
 */
export function ignoreRepeatedClicks() {
  const ignoreIf = (isRepeat) => (event) => {
    if (!isRepeat(event) || !event.target.closest("button, summary, a")) return;
    event.preventDefault();
    event.stopPropagation();
  };
  const isSecondClick = (event) => event.detail > 1;
  const isHeldEnter = (event) => event.repeat && event.key === "Enter";
  document.addEventListener("click", ignoreIf(isSecondClick), { capture: true });
  document.addEventListener("keydown", ignoreIf(isHeldEnter), { capture: true });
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

const MOST_NAMED = 4;

/** "a, b and c". A long list ends with a count. */
export function inWords(names) {
  const more = names.length - (MOST_NAMED - 1);
  const shown = more > 1 ? [...names.slice(0, MOST_NAMED - 1), `${more} more`] : names;
  return new Intl.ListFormat("en-GB").format(shown);
}

export const capitalized = (text) => text.charAt(0).toUpperCase() + text.slice(1);

export function randomId() {
  const words = crypto.getRandomValues(new Uint32Array(2));
  return Array.from(words, (word) => word.toString(36)).join("");
}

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
