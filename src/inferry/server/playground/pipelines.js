// Encoder tasks: a form for the chosen one, beside its output.

import { post } from "./api.js";
import { field, fill, form, h, numberInput, numberOf, promptInput, secondsSince } from "./dom.js";
import { fileButton, dataUri } from "./files.js";
import { ModelPicker, modelsFor, whenModelsChange } from "./models.js";
import { TASKS } from "./tasks.js";
import { JobRunner } from "./jobs.js";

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
      error.textContent = "";
    } catch ({ message }) {
      error.textContent = message;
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
    return { element: h("label.row", box, label), read: () => box.checked };
  }
  const builders = {
    text: () => promptInput({ rows: 6, required: true }),
    lines: () => h("textarea", { rows: 6, required: true }),
    line: () => h("input", { required: true }),
    optional: () => h("input"),
    count: () => numberInput({ min: 1, required: true }),
    share: () => numberInput({ min: 0, max: 1, step: "any", required: true }),
    choice: () =>
      h(
        "select",
        value.map((option) => h("option", option)),
      ),
  };
  const input = builders[kind]();
  if (kind !== "choice") input.value = value ?? "";
  const read = () => (input.type === "number" ? numberOf(input) : input.value);
  return { element: field(label, input), read };
}

export function pipelines() {
  const runner = new JobRunner("Run");
  const names = Object.keys(TASKS);
  const forms = new Map(); // Each task keeps what was typed for it.
  const menu = h(
    "select",
    { onchange: showTask },
    names.map((name) => h("option", name)),
  );
  const inputs = h("div.stack");
  const output = h("div.card.stack.output", { "aria-live": "polite" });
  const main = h(
    "div.split",
    form(".card.stack", run, inputs, h("div.row", runner.buttons), runner.error),
    output,
  );
  const picker = new ModelPicker({ task: menu.value, ...TASKS[menu.value] }, main);
  const controls = () => forms.get(menu.value);
  const clearOutput = () => fill(output, h("p.muted", "The output will appear here."));

  function showTask() {
    const task = TASKS[menu.value];
    const make = ([name, spec]) => ({ name, ...control(spec, runner.error) });
    if (!controls()) forms.set(menu.value, Object.entries(task.fields).map(make));
    runner.stop();
    runner.error.textContent = "";
    fill(
      inputs,
      controls().map((each) => each.element),
    );
    clearOutput();
    picker.update({ task: menu.value, ...task });
  }

  async function runTask(job) {
    const name = menu.value;
    const task = TASKS[name];
    const values = Object.fromEntries(controls().map((each) => [each.name, each.read()]));
    const body = { model: picker.value, ...task.request(values) };
    const began = performance.now();
    fill(output, h("progress", { "aria-label": "Running" }));
    const { outputs } = await post(`v1/pipelines/${name}`, body, job);
    const facts = h("p.facts", `${body.model} · ${Math.round(1000 * secondsSince(began))} ms`);
    const json = h("details", h("summary", "JSON"), h("pre", JSON.stringify(outputs, null, 2)));
    fill(output, task.view(outputs, values, body.inputs), facts, json);
  }

  async function run() {
    if (runner.busy) return;
    const outcome = await runner.run(runTask);
    if (outcome !== "done") clearOutput();
  }

  showTask();
  whenModelsChange(
    () => {
      menu.value = names.find((name) => modelsFor(name).length) ?? menu.value;
      showTask();
    },
    { once: true },
  );
  const toolbar = h("div.toolbar", field("Task", menu), picker.field);
  const fileHandler = () => (main.hidden ? null : controls().find((each) => each.onFiles)?.onFiles);
  return { content: h("div.stack", toolbar, picker.empty, main), runner, fileHandler };
}
