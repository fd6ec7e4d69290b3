// OCR: each page's picture and boxes, beside its Markdown.

import { post } from "./api.js";
import { pictureWithBoxes } from "./boxes.js";
import {
  button,
  fill,
  form,
  h,
  palette,
  percent,
  plural,
  secondsSince,
  segmentedControl,
} from "./dom.js";
import { fileButton, dataUri, save } from "./files.js";
import { markdown } from "./markdown.js";
import { ModelPicker, OCR_NAMES } from "./models.js";
import { JobRunner } from "./jobs.js";

const REQUIREMENT = {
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

async function pageView({ pages: [page], page_images: [image], markdown: source }) {
  const items = page.blocks.map(({ label, box, text, confidence }, at) => {
    const name = `${at + 1} ${label.replaceAll("_", " ")}`;
    const hue = hueOf(label);
    const confidenceNote = confidence !== null && h("span.facts", ` ${percent(confidence)}`);
    const content = h("p", text.replaceAll("\t", " | "));
    const row = h("li", { "--hue": hue }, h("span.tag", name), confidenceNote, content);
    return { box, label: name, hue, row };
  });
  const facts = [plural(items.length, "block"), plural(page.tokens, "token")];
  if (page.confidence !== null) facts.push(`${percent(page.confidence)} confidence`);
  const flags = page.flags.map((flag) => h("span.flag", FLAGS[flag] ?? flag));
  const title = `Page ${page.number}`;
  return h(
    "article.page",
    h("header.row", h("h2", title), h("span.facts", facts.join(" · ")), flags),
    image ? pictureWithBoxes(image, title, page, items) : h("p.muted", "This page has no picture."),
    h(
      "div.card",
      page.error && h("p.error", page.error),
      !items.length && !flags.length && h("p.muted", "This page is blank."),
      h("div.prose.as-markdown", await markdown(source, { notes: true })),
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
  const runner = new JobRunner("Read again");
  const main = h("div.stack", { "data-view": "Markdown" });
  const picker = new ModelPicker(REQUIREMENT, main);
  const pages = h("div.stack");
  const progress = h("progress", { "aria-label": "Pages read", hidden: true });
  const state = h("span.facts.grow", { role: "status" });
  const name = h("strong");
  const stem = () => file.name.replace(/\.[^.]*$/, "");
  const saveButtons = h(
    "div.row",
    button("Save .md", () => save(`${stem()}.md`, wholeMarkdown())),
    button("Save .json", () => save(`${stem()}.json`, wholeJson())),
  );
  const bar = form(".row", read, name, progress, state, runner.buttons, saveButtons);
  const accept = "application/pdf,image/*,.tif,.tiff";
  const dropzone = h(
    "div.dropzone.tall",
    h("h2", "Drop a PDF or a picture of a page"),
    h("p.muted", "Or paste one. Each page appears beside its Markdown as soon as it is read."),
  );
  const views = segmentedControl("Show pages as", ["Markdown", "Source", "Blocks"], (view) => {
    main.dataset.view = view;
  });
  bar.hidden = true;
  fill(
    main,
    h("div.toolbar", picker.field, views, fileButton("Choose a file", { accept }, openFiles)),
    bar,
    runner.error,
    dropzone,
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

  async function openFiles(files) {
    if (files.length > 1) {
      runner.error.textContent = "Give one document at a time. For many, use `inferry ocr`.";
      return;
    }
    while (runner.busy) {
      runner.stop();
      await reading;
    }
    file = files[0];
    replies = [];
    name.textContent = file.name;
    read();
  }

  /** A request for each page, so that it shows at once and a stop loses only that page. */
  async function readPages(job) {
    const body = { model: picker.value, document: await dataUri(file), page_images: true };
    do {
      const number = replies.length + 1;
      const count = replies[0]?.page_count; // Unknown until the first page has been read.
      state.textContent = `Reading page ${number}${count ? ` of ${count}` : ""}…`;
      if (count) Object.assign(progress, { max: count, value: replies.length });
      else progress.removeAttribute("value");
      const reply = await post(
        "v1/ocr",
        { ...body, pages: number },
        { ...job, id: `${job.id}-${number}` },
      );
      replies.push(reply);
      pages.append(await pageView(reply));
      saveButtons.hidden = false;
    } while (isPartial());
  }

  function read() {
    if (runner.busy) return;
    if (!isPartial()) {
      replies = [];
      fill(pages);
    }
    const began = performance.now();
    saveButtons.hidden = !replies.length;
    bar.hidden = false;
    progress.hidden = false;
    dropzone.hidden = true;
    reading = runner.run(readPages).then((outcome) => {
      const count = replies[0]?.page_count;
      const done = count
        ? `Read ${replies.length} of ${plural(count, "page")}`
        : "No page was read";
      const ending = outcome === "done" ? `${secondsSince(began).toFixed(1)} s` : outcome;
      state.textContent = `${done} · ${ending}`;
      runner.startButton.textContent = isPartial() ? "Read the rest" : "Read again";
      progress.hidden = true;
      dropzone.hidden = replies.length > 0;
    });
  }

  return {
    content: [picker.empty, main],
    runner,
    fileHandler: () => (main.hidden ? null : openFiles),
  };
}
