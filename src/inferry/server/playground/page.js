// One page that has been read: its picture and boxes, beside its Markdown.

import { pictureWithBoxes } from "./boxes.js";
import { capitalized, fill, h, palette, percent, plural } from "./dom.js";
import { markdown } from "./markdown.js";

const FLAGS = {
  loop: "The model repeated itself",
  cut: "Cut at the token limit",
  error: "Failed",
  empty: "No text was found",
  unparsed: "Kept as plain text",
  low_confidence: "Low confidence",
  uncovered: "Some of the page may be missing",
  mismatch: "The model and the PDF's own text disagree",
};
const ORIGINS = {
  model: "read by the model",
  layer: "from the PDF's own text",
  checked: "read by the model and checked against the PDF's text",
};
const LABELS = {
  section_header: "Heading",
  page_header: "Running header",
  page_footer: "Running footer",
  checkbox_selected: "Ticked box",
  checkbox_unselected: "Empty box",
  document_index: "Contents",
  key_value_region: "Form fields",
};
const FLAG_NOTE = /^<!-- page \d+ is flagged: .* -->$/m; // The page's heading says it in words.
const hueOf = palette();

const nameOf = (label) => LABELS[label] ?? capitalized(label.replaceAll("_", " "));

function blockItem({ label, box, text, confidence, origin }, at) {
  const [number, name, hue] = [at + 1, nameOf(label), hueOf(label)];
  const facts = [ORIGINS[origin], confidence !== null && `${percent(confidence)} confidence`];
  const row = h(
    "li",
    { "--hue": hue },
    h("span.tag", `${number} ${name}`),
    h("span.facts", ` ${facts.filter(Boolean).join(" · ")}`),
    h("p", text.replaceAll("\t", " | ")),
  );
  return { box, number, label: name, hue, row };
}

function factsOf({ blocks, tokens, confidence, rotation }) {
  const origins = [...new Set(blocks.map((block) => block.origin))];
  const facts = [
    plural(blocks.length, "block"),
    origins.length > 1 ? "partly from the PDF's own text" : ORIGINS[origins[0]],
    tokens > 0 && plural(tokens, "token"),
    confidence !== null && `${percent(confidence)} confidence`,
    rotation && `turned by ${Number(rotation.toFixed(1))}°`,
  ];
  return facts.filter(Boolean).join(" · ");
}

function colourKey(items) {
  const hues = new Map(items.filter((item) => item.box).map(({ label, hue }) => [label, hue]));
  const keys = [...hues].map(([label, hue]) => h("span.key", { "--hue": hue }, label));
  return h("div.row.facts", keys);
}

export class PageView {
  markdown = null;
  #prose = h("div.prose.as-markdown");
  #source = h("pre.as-source");

  /** `image` is the page's picture, or null if the page could not be drawn. */
  constructor(page, image) {
    this.page = page;
    const items = page.blocks.map(blockItem);
    const flags = page.flags.map((flag) => h("span.flag", FLAGS[flag] ?? nameOf(flag)));
    const title = `Page ${page.number}`;
    const facts = h("span.facts", factsOf(page));
    const picture = image
      ? pictureWithBoxes(image, title, page, items, { numbersOnly: true })
      : h("p.muted", "This page has no picture.");
    this.element = h(
      "article.page",
      h("header.row", h("h2", title), facts, flags, colourKey(items)),
      picture,
      h(
        "div.card",
        page.error && h("p.error", capitalized(page.error)),
        !items.length && !flags.length && h("p.muted", "This page is blank."),
        this.#prose,
        this.#source,
        h(
          "ol.blocks.as-blocks",
          items.map((item) => item.row),
        ),
      ),
    );
  }

  async setMarkdown(text) {
    if (text === this.markdown) return;
    this.markdown = text;
    this.#source.textContent = text;
    const nodes = await markdown(text.replace(FLAG_NOTE, ""), { notes: true });
    if (text === this.markdown) fill(this.#prose, nodes);
  }
}
