// How the pipelines' outputs are drawn.

import { pictureWithBoxes } from "./boxes.js";
import { h, palette, percent, scoreRow } from "./dom.js";

const VALUES_SHOWN = 6;

const nothingFound = (what) => h("p.muted", `The model found no ${what}.`);

const ENTITY_NAMES = { PER: "Person", ORG: "Organization", LOC: "Place", MISC: "Other" };

/** A model whose makers named no labels has LABEL_0, LABEL_1 and so on. */
const inWords = (label) => String(label).replace(/^LABEL_(\d+)$/, "Class $1");

export const scores = (found) =>
  h(
    "ol.scores",
    found.map(({ label, score }) => scoreRow(inWords(label), score)),
  );

/** Marks spans of a text. Their offsets count code points, which a string's indices do not. */
function markSpans(text, spans) {
  const letters = Array.from(text);
  const nodes = [];
  let at = 0;
  for (const { start, end, label, hue } of spans.toSorted((a, b) => a.start - b.start)) {
    const from = Math.max(at, start); // Two tokens may share a character.
    if (end <= from) continue;
    const mark = h(
      "mark",
      { "--hue": hue, "data-label": label },
      letters.slice(from, end).join(""),
    );
    nodes.push(letters.slice(at, from).join(""), mark);
    at = end;
  }
  return h("p.marked", nodes, letters.slice(at).join(""));
}

const tagged = (label, hue, text) => [h("span.tag", { "--hue": hue }, label), text && ` ${text}`];

export function entities(text, found) {
  const hueOf = palette();
  const spans = found.map((each) => {
    const [, place, kind] = /^([BI]-)?(.*)$/s.exec(each.entity_group ?? each.entity);
    const name = Object.hasOwn(ENTITY_NAMES, kind) ? ENTITY_NAMES[kind] : inWords(kind);
    return { ...each, label: place === "I-" ? `${name}, continued` : name, hue: hueOf(kind) };
  });
  const rows = spans.map(({ label, hue, word, score }) =>
    scoreRow(tagged(label, hue, word), score),
  );
  return [markSpans(text, spans), rows.length ? h("ol.scores", rows) : nothingFound("entities")];
}

export function answers(context, found) {
  const best = found.slice(0, 1).map((each) => ({ ...each, label: "answer", hue: 155 }));
  const labelled = found.map(({ answer, score }) => ({ label: answer || "(no answer)", score }));
  return [markSpans(context, best), scores(labelled)];
}

export function detections(picture, found) {
  const hueOf = palette();
  const items = found.map(({ label, score, box }, at) => ({
    box: [box.xmin, box.ymin, box.xmax, box.ymax],
    number: at + 1,
    label: inWords(label),
    hue: hueOf(label),
    row: scoreRow(tagged(`${at + 1} ${inWords(label)}`, hueOf(label)), score),
  }));
  return [
    pictureWithBoxes(picture.url, picture.name, picture, items),
    items.length
      ? h(
          "ol.scores",
          items.map((item) => item.row),
        )
      : nothingFound("objects"),
  ];
}

const dot = (a, b) => a.reduce((sum, value, at) => sum + value * b[at], 0);
const cosine = (a, b) => dot(a, b) / (Math.sqrt(dot(a, a) * dot(b, b)) || 1);

export function vectors(texts, found) {
  const cell = (value) => h("td.heat", { "--share": Math.max(0, value) }, value.toFixed(2));
  const rows = found.map((vector, at) => {
    const values = vector.slice(0, VALUES_SHOWN).map((value) => value.toFixed(3));
    const name = h(
      "th",
      { scope: "row" },
      `${at + 1}. ${texts[at]}`,
      h("p.facts", `${values.join(", ")}, …`),
    );
    return h(
      "tr",
      name,
      found.map((other) => cell(cosine(vector, other))),
    );
  });
  const head = h(
    "tr",
    h("th", "Text"),
    found.map((_, at) => h("th.center", at + 1)),
  );
  const caption = h("caption", `Cosine similarity, in ${found[0].length} dimensions`);
  return h("div.scroll", h("table.grid", caption, h("thead", head), h("tbody", rows)));
}

export function numbers(found) {
  const rounded = [found].flat().map((value) => Number(value?.toPrecision(6)));
  return h("p.value", rounded.join(", "));
}

function rowInWords(row) {
  const cell = ([name, value]) => (Array.isArray(row) ? "" : `${name}: `) + (value ?? "(missing)");
  return Object.entries(row).map(cell).join(", ");
}

/** Each row of a table, above what was predicted for it. */
export const predictions = (rows, found, draw) =>
  rows.map((row, at) => h("div.prediction", h("p.facts", rowInWords(row)), draw(found[at])));
