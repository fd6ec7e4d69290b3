// Encoder tasks: a form for the chosen one, beside its output.

import { post } from "./api.js";
import { checkbox, field, fill, fillGroups, form, h, numberInput, numberOf } from "./dom.js";
import { options, promptInput, secondsSince } from "./dom.js";
import { dataUri, fileButton } from "./files.js";
import { JobRunner } from "./jobs.js";
import { bestModelFor, modelsFor, whenModelsChange } from "./models.js";
import { ModelPicker } from "./picker.js";
import { TASKS } from "./tasks.js";

/**
 * Reads a file as the picture to send and show.
 * Boxes come in the pixels of the upright picture. Browsers agree on how to turn a JPEG, but not
 * other formats: those are sent as they are drawn here.
 */
async function readPicture(file) {
  const image = h("img", { src: await dataUri(file) });
  await image.decode().catch(() => {
    throw new Error(`${file.name} is not an image that this browser can show.`);
  });
  const size = { width: image.naturalWidth, height: image.naturalHeight };
  if (file.type === "image/jpeg") return { name: file.name, url: image.src, ...size };
  const canvas = h("canvas", size);
  canvas.getContext("2d").drawImage(image, 0, 0);
  return { name: file.name, url: canvas.toDataURL(), ...size };
}

function pictureControl(label, error) {
  let picture = null;
  const preview = h("div", h("p.muted", "Drop or paste an image"));
  async function onFiles([file]) {
    try {
      picture = await readPicture(file);
      fill(preview, h("img", { src: picture.url, alt: picture.name }));
      error.clear();
    } catch (failure) {
      error.showError(failure);
    }
  }
  function read() {
    if (!picture) throw new Error("Choose an image first.");
    return picture;
  }
  const choose = fileButton("Choose an image", { accept: "image/*" }, onFiles);
  return {
    element: h("div.dropzone", { role: "group", "aria-label": label }, preview, choose),
    read,
    onFiles,
  };
}

/** One field of a form: its `element`, a `read()` of its value, and `onFiles` if it takes files. */
function control([kind, label, value], error) {
  if (kind === "picture") return pictureControl(label, error);
  if (kind === "check") {
    const box = h("input", { type: "checkbox" });
    return { element: checkbox(label, box), read: () => box.checked };
  }
  const builders = {
    text: () => promptInput({ rows: 6, required: true }),
    lines: () => h("textarea", { rows: 6, required: true }),
    line: () => h("input", { required: true }),
    optional: () => h("input"),
    count: () => numberInput({ min: 1, required: true }),
    share: () => numberInput({ min: 0, max: 1, step: "any", required: true }),
    choice: () => h("select", options(value)),
  };
  const input = builders[kind]();
  if (kind !== "choice") input.value = value ?? "";
  const read = () => (input.type === "number" ? numberOf(input) : input.value);
  return { element: field(label, input), read };
}

const duration = (seconds) =>
  seconds < 1 ? `${Math.round(1000 * seconds)} ms` : `${seconds.toFixed(1)} s`;

const needOf = (task) => ({ task, ...TASKS[task] });

export function pipelines() {
  const runner = new JobRunner("Run", "pipeline");
  const names = Object.keys(TASKS);
  const forms = new Map(); // Each task keeps what was typed for it,
  const results = new Map(); // and its latest output.
  const menu = h("select", { onchange: showTask });
  const inputs = h("div.stack");
  const progress = h("progress", { "aria-label": "Running", hidden: true });
  const output = h("div.stack", { "aria-live": "polite" });
  const main = h(
    "div.split",
    form(".card.stack", run, inputs, h("div.row", runner.buttons), runner.error.element),
    h("div.card.stack.output", progress, output),
  );
  const hasWork = () => results.has(menu.value);
  const picker = new ModelPicker(needOf(names[0]), main, { hasWork });
  const controls = () => forms.get(menu.value);

  function fillMenu() {
    const chosen = menu.value || names[0];
    const isServed = (name) => bestModelFor(needOf(name)) !== undefined;
    const items = (tasks) => tasks.map((value) => h("option", { value }, TASKS[value].title));
    fillGroups(menu, [
      ["With a model here", items(names.filter(isServed))],
      ["With no model here", items(names.filter((name) => !isServed(name)))],
    ]);
    menu.value = chosen;
  }

  function showOutput() {
    fill(output, results.get(menu.value) ?? h("p.muted", "The output will appear here."));
  }

  function showTask() {
    const make = ([name, spec]) => ({ name, ...control(spec, runner.error) });
    if (!controls()) forms.set(menu.value, Object.entries(TASKS[menu.value].fields).map(make));
    runner.stop();
    runner.error.clear();
    fill(
      inputs,
      controls().map((each) => each.element),
    );
    showOutput();
    picker.setNeed(needOf(menu.value));
  }

  async function runTask(job) {
    const name = menu.value;
    const task = TASKS[name];
    const values = Object.fromEntries(controls().map((each) => [each.name, each.read()]));
    const body = { model: picker.require(), ...task.request(values) };
    const began = performance.now();
    const { outputs } = await post(`v1/pipelines/${name}`, body, job);
    const facts = h("p.facts", `${body.model} · ${duration(secondsSince(began))}`);
    const json = h("details", h("summary", "JSON"), h("pre", JSON.stringify(outputs, null, 2)));
    results.set(name, [task.view(outputs, values, body.inputs), facts, json]);
    showOutput();
    output.scrollIntoView({ block: "nearest" }); // On a phone, it lies below the form.
  }

  function run() {
    if (runner.busy) return;
    progress.hidden = false;
    runner.run(runTask, () => (progress.hidden = true));
  }

  function beginWithAServedTask() {
    const hasItsOwnModel = (name) => modelsFor(needOf(name)).best.length > 0;
    menu.value = names.find(hasItsOwnModel) ?? menu.value;
    showTask();
  }

  fillMenu();
  showTask();
  whenModelsChange(fillMenu);
  whenModelsChange(beginWithAServedTask, { once: true });
  const toolbar = h("div.toolbar", field("Task", menu), picker.field);
  const content = h("div.stack", toolbar, picker.notice.element, picker.empty, main);
  const fileHandler = () => (main.hidden ? null : controls().find((each) => each.onFiles)?.onFiles);
  return { content, runner, fileHandler };
}
