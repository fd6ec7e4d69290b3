// OCR: each page's picture and boxes, beside its Markdown.

import { post } from "./api.js";
import { boxed } from "./boxes.js";
import { button, fill, form, h, palette, percent, plural, secondsSince, segments } from "./dom.js";
import { chooser, dataUri, save } from "./files.js";
import { markdown } from "./markdown.js";
import { ModelPicker, OCR_NAMES } from "./models.js";
import { Work } from "./work.js";

const NEED = {
  task: "vision",
  purpose: "reading documents",
  example: "ibm-granite/granite-docling-258M",
  prefer: OCR_NAMES,
};
const FLAGS = {
  loop: "The model repeated itself",
  cut: "Cut at the token limit",
  error: "Failed",
  empty: "No text was found",
  unparsed: "Kept as plain text",
  low_confidence: "Low confidence",
};
const hueOf = palette();

function pageView({ pages: [page], page_images: [image], markdown: source }) {
  const items = page.blocks.map(({ label, box, text, confidence }, at) => {
    const [name, hue] = [`${at + 1} ${label.replaceAll("_", " ")}`, hueOf(label)];
    const sureness = confidence !== null && h("span.facts", ` ${percent(confidence)}`);
    const content = h("p", text.replaceAll("\t", " | "));
    const row = h("li", { "--hue": hue }, h("span.tag", name), sureness, content);
    return { box, label: name, hue, row };
  });
  const facts = [plural(items.length, "block"), plural(page.tokens, "token")];
  if (page.confidence !== null) facts.push(`${percent(page.confidence)} confidence`);
  const flags = page.flags.map((flag) => h("span.flag", FLAGS[flag] ?? flag));
  const title = `Page ${page.number}`;
  return h(
    "article.page",
    h("header.row", h("h2", title), h("span.facts", facts.join(" · ")), flags),
    image ? boxed(image, title, page, items) : h("p.muted", "This page has no picture."),
    h(
      "div.card",
      page.error && h("p.error", page.error),
      !items.length && !flags.length && h("p.muted", "This page is blank."),
      h("div.prose.as-markdown", markdown(source, { notes: true })),
      h("pre.as-source", source),
      h(
        "ol.blocks.as-blocks",
        items.map((item) => item.row),
      ),
    ),
  );
}

export function documents() {
  let file = null;
  let replies = []; // One for each page that has been read.
  let reading = null;
  const work = new Work("Read again");
  const main = h("div.stack", { "data-view": "Markdown" });
  const picker = new ModelPicker(NEED, main);
  const pages = h("div.stack");
  const progress = h("progress", { "aria-label": "Pages read", hidden: true });
  const state = h("span.facts.grow", { role: "status" });
  const name = h("strong");
  const stem = () => file.name.replace(/\.[^.]*$/, "");
  const savers = h(
    "div.row",
    button("Save .md", () => save(`${stem()}.md`, wholeMarkdown())),
    button("Save .json", () => save(`${stem()}.json`, wholeJson())),
  );
  const bar = form(".row", read, name, progress, state, work.buttons, savers);
  const accept = "application/pdf,image/*,.tif,.tiff";
  const zone = h(
    "div.dropzone.tall",
    h("h2", "Drop a PDF or a picture of a page"),
    h("p.muted", "Or paste one. Each page appears beside its Markdown as soon as it is read."),
  );
  const views = segments(
    "Show pages as",
    ["Markdown", "Source", "Blocks"],
    (view) => (main.dataset.view = view),
  );
  bar.hidden = true;
  fill(
    main,
    h("div.toolbar", picker.field, views, chooser("Choose a file", { accept }, take)),
    bar,
    work.error,
    zone,
    pages,
  );

  const wholeMarkdown = () =>
    replies
      .map((reply) => reply.markdown)
      .filter(Boolean)
      .join("\n");
  const isPartial = () => replies.length > 0 && replies.length < replies[0].page_count;

  function wholeJson() {
    const { version, source, sha256, page_count } = replies[0];
    const all = replies.flatMap((reply) => reply.pages);
    return JSON.stringify({ version, source, sha256, page_count, pages: all }, null, 1);
  }

  async function take(files) {
    if (files.length > 1) {
      work.error.textContent = "Give one document at a time. For many, use `inferry ocr`.";
      return;
    }
    while (work.busy) {
      work.stop();
      await reading;
    }
    [file, replies] = [files[0], []];
    name.textContent = file.name;
    read();
  }

  /** A request for each page, so that it shows at once and a stop loses only that page. */
  async function readPages(job) {
    const body = { model: picker.value, document: await dataUri(file), page_images: true };
    do {
      const [number, count] = [replies.length + 1, replies[0]?.page_count];
      state.textContent = `Reading page ${number}${count ? ` of ${count}` : ""}…`;
      if (count) Object.assign(progress, { max: count, value: replies.length });
      else progress.removeAttribute("value");
      const reply = await post(
        "v1/ocr",
        { ...body, pages: number },
        { ...job, id: `${job.id}-${number}` },
      );
      replies.push(reply);
      pages.append(pageView(reply));
      savers.hidden = false;
    } while (isPartial());
  }

  function read() {
    if (work.busy) return;
    if (!isPartial()) {
      replies = [];
      fill(pages);
    }
    const began = performance.now();
    savers.hidden = !replies.length;
    bar.hidden = progress.hidden = false;
    zone.hidden = true;
    reading = work.run(readPages).then((outcome) => {
      const count = replies[0]?.page_count;
      const done = count
        ? `Read ${replies.length} of ${plural(count, "page")}`
        : "No page was read";
      const how = outcome === "done" ? `${secondsSince(began).toFixed(1)} s` : outcome;
      state.textContent = `${done} · ${how}`;
      work.startButton.textContent = isPartial() ? "Read the rest" : "Read again";
      progress.hidden = true;
      zone.hidden = replies.length > 0;
    });
  }

  return { content: [picker.empty, main], work, taker: () => (main.hidden ? null : take) };
}
