// OCR: a file is sent once, and its pages appear as they are read.

import { Refusal, events } from "./api.js";
import { button, checkbox, field, fill, form, h, menu, options } from "./dom.js";
import { plural, secondsSince, segmentedControl } from "./dom.js";
import { copyButton, dataUri, fileButton, save } from "./files.js";
import { JobRunner } from "./jobs.js";
import { VISION_NAMES, readsDocuments, servedModels } from "./models.js";
import { ModelPicker } from "./picker.js";
import { Reading } from "./reading.js";

const NEED = {
  task: "vision",
  purpose: "reading documents",
  example: "ibm-granite/granite-docling-258M",
  names: VISION_NAMES,
  isBest: readsDocuments,
};
const TEXT_LAYER = {
  auto: "Use it where it can be trusted",
  never: "Ignore it: the model reads every page",
  only: "Use only that, with no model",
};
const VIEWS = ["Markdown", "Source", "Blocks"];
const ACCEPTED = "application/pdf,image/*,.tif,.tiff,.heic,.avif";

/** The server never learns a file's name. */
function withName(error, file) {
  if (!(error instanceof Refusal)) return error;
  const message = error.message.replace(/^(the )?document\b/, () => `“${file.name}”`);
  return new Refusal({ ...error, message });
}

export function documents() {
  let shown = null; // It stays until another reading has a page to show.
  let underWay = null;
  const runner = new JobRunner("Read again", "ocr");
  const main = h("div.stack", { "data-view": VIEWS[0] });
  // With no model for documents, a PDF's own text can still be read.
  const hasWork = () => Boolean(shown || servedModels());
  const picker = new ModelPicker(NEED, main, { hasWork, onChange: draw });
  const pageRanges = h("input", { placeholder: "All, or such as 1-3,7", oninput: draw });
  const textLayer = h("select", { onchange: draw }, options(TEXT_LAYER));
  const keepHeaders = h("input", { type: "checkbox", onchange: () => shown && rewrite(shown) });
  const settings = menu(
    "Settings",
    field("Pages", pageRanges),
    field("A PDF's own text", textLayer),
    checkbox("Keep running headers and footers", keepHeaders),
  );
  const pages = h("div");
  const progress = h("progress", { "aria-label": "Pages read" });
  const state = h("span.facts.grow", { role: "status" });
  const name = h("strong");
  const stem = () => shown.file.name.replace(/\.[^.]*$/, "");
  const saveButtons = h(
    "div.row",
    copyButton("Copy", () => shown.markdown, { title: "Copy the Markdown" }),
    button("Save .md", () => save(`${stem()}.md`, shown.markdown)),
    button("Save .json", () => save(`${stem()}.json`, shown.json)),
  );
  const bar = form(".row", readAgain, name, progress, state, saveButtons, runner.buttons);
  const hint = h("p.muted");
  const dropzone = h("div.dropzone.tall", h("h2", "Drop a PDF or a picture of a page"), hint);
  const views = segmentedControl("Show pages as", VIEWS, VIEWS[0], (view) => {
    main.dataset.view = view;
  });
  const choose = fileButton("Choose a file", { accept: ACCEPTED }, openFiles);
  fill(
    main,
    h("div.toolbar", picker.field, views, settings, choose),
    picker.notice.element,
    bar,
    runner.error.element,
    dropzone,
    pages,
  );

  const chosenSettings = () => ({
    model: picker.value || undefined,
    pages: pageRanges.value.trim() || undefined,
    text_layer: picker.value ? textLayer.value : "only",
  });

  function canGoOn() {
    const isUnchanged = JSON.stringify(shown?.settings) === JSON.stringify(chosenSettings());
    return isUnchanged && shown.unread.length > 0;
  }

  function draw() {
    const reading = underWay ?? shown;
    hint.textContent = picker.value
      ? "Or paste one. Each page appears beside its Markdown as soon as it is read."
      : "With no model for documents, only a PDF's own text can be read.";
    bar.hidden = !reading;
    dropzone.hidden = Boolean(reading);
    if (!reading) return;
    const count = reading.numbers?.length;
    const soFar = count && `Read ${reading.goodCount} of ${plural(count, "page")}`;
    name.textContent = reading.file.name;
    if (underWay) state.textContent = count ? `${soFar}…` : "Opening…";
    else state.textContent = `${soFar} · ${reading.ending}`;
    progress.hidden = !underWay;
    if (reading.goodCount) Object.assign(progress, { max: count, value: reading.goodCount });
    else progress.removeAttribute("value");
    saveButtons.hidden = reading !== shown;
    runner.startButton.textContent = canGoOn() ? "Read the rest" : "Read again";
  }

  function show(reading) {
    shown = reading;
    fill(pages, reading.element);
  }

  function openFiles(files) {
    const [file] = files;
    if (files.length > 1) {
      runner.error.show("Give one document at a time. For many, use `inferry ocr`.");
    } else if (runner.busy) {
      const replace = () => runner.stop().then(() => openFiles(files));
      const wayOn = button(`Stop it, and read ${file.name}`, replace);
      runner.error.show(`“${underWay.file.name}” is still being read.`, wayOn);
    } else {
      read(new Reading(file, undefined, chosenSettings()));
    }
  }

  function readAgain() {
    if (runner.busy) return;
    read(canGoOn() ? shown : new Reading(shown.file, shown.password, chosenSettings()));
  }

  const rewrite = (reading) =>
    reading.rewrite(keepHeaders.checked).catch((error) => runner.error.showError(error));

  function read(reading) {
    const began = performance.now();

    async function task(job) {
      const body = {
        ...reading.settings,
        pages: reading.numbers ? reading.unread : reading.settings.pages,
        document: await dataUri(reading.file),
        password: reading.password,
        keep_headers: keepHeaders.checked,
        page_images: true,
      };
      for await (const event of events("v1/ocr", body, job)) {
        reading.add(event);
        if (reading !== shown && reading.goodCount) show(reading);
        draw();
      }
      // The pages that are shown are worth more than a row of failures.
      if (reading !== shown) throw new Refusal({ message: reading.pages[0].error });
    }

    function finish(outcome, error) {
      underWay = null;
      reading.ending = outcome === "done" ? `${secondsSince(began).toFixed(1)} s` : outcome;
      const isFilesFault = error?.code === "invalid_request" && error.param !== "pages";
      const retry = reading !== shown && !isFilesFault && retryButton(reading);
      if (error?.param === "password") askForPassword(reading);
      else if (error) runner.error.showError(withName(error, reading.file), retry);
      else if (reading === shown) rewrite(reading);
      draw();
    }

    underWay = reading;
    runner.run(task, finish);
    draw();
  }

  /** A file that failed for no fault of its own need not be found again. */
  function retryButton({ file, password }) {
    return button("Try again", () => read(new Reading(file, password, chosenSettings())));
  }

  function askForPassword({ file, password }) {
    const input = h("input", {
      type: "password",
      required: true,
      autocomplete: "off",
      "aria-label": "Password",
    });
    const unlock = () => read(new Reading(file, input.value, chosenSettings()));
    const question = password
      ? `That is not the password of “${file.name}”.`
      : `“${file.name}” needs a password.`;
    runner.error.show(question, form(".row", unlock, input, h("button", "Open")));
    input.focus();
  }

  return {
    content: [picker.empty, main],
    runner,
    fileHandler: () => (main.hidden ? null : openFiles),
  };
}
