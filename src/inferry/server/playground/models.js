// The served models, and choosing one that can do a task.

import { get, post } from "./api.js";
import { button, field, fill, h } from "./dom.js";

const changes = new EventTarget();
let served = null;

export const whenModelsChange = (listener, options) =>
  changes.addEventListener("change", listener, options);

export const OCR_NAMES = /docling|ocr/i;

/** In the order served. But a classifier can embed too, and is not for that: it comes last. */
export function modelsFor(task) {
  const able = (served ?? []).filter((model) => model.tasks.includes(task));
  if (task === "feature-extraction") able.sort((a, b) => a.tasks.length - b.tasks.length);
  return able;
}

export async function refreshModels() {
  const { data } = await get("v1/models");
  const summary = (models) => JSON.stringify(models?.map(({ id, tasks }) => [id, tasks]));
  const changed = summary(data) !== summary(served);
  served = data;
  if (changed) changes.dispatchEvent(new Event("change"));
}

/** `action` is "load" or "unload". A load tells what a model can do. */
export async function changeModel(action, model) {
  await post(`v1/models/${action}`, { model });
  await refreshModels();
}

/** A menu of the models for a task. Where there is none, `empty` shows in place of `content`. */
export class ModelPicker {
  select = h("select");
  field = field("Model", this.select);
  empty = h("div.empty", { hidden: true });

  /** A need is `{task, purpose, example}`; maybe with its `extra`, and names to `prefer`. */
  constructor(need, content) {
    this.need = need;
    this.content = content;
    this.field.classList.add("model");
    content.hidden = this.field.hidden = true;
    whenModelsChange(() => this.update());
  }

  get value() {
    return this.select.value;
  }

  update(need = this.need) {
    const chosen = need === this.need ? this.value : null;
    this.need = need;
    if (!served) return;
    const able = modelsFor(need.task).map((model) => model.id);
    const unknown = served.filter((model) => !model.tasks.length).map((model) => model.id);
    const options = (names) => names.map((name) => h("option", { value: name }, name));
    const others = h("optgroup", { label: "Unknown until loaded" }, options(unknown));
    fill(this.select, options(able), unknown.length > 0 && others);
    const usual = able.find((name) => need.prefer?.test(name)) ?? able[0];
    this.select.value = [...able, ...unknown].includes(chosen) ? chosen : (usual ?? "");
    this.content.hidden = this.field.hidden = !able.length;
    this.empty.hidden = able.length > 0;
    fill(this.empty, !able.length && advice(need, unknown));
  }
}

function advice({ purpose, example, extra }, unknown) {
  const error = h("p.error", { role: "alert" });
  const loader = (name) =>
    button(`Load ${name}`, async ({ target }) => {
      target.textContent = `Loading ${name}…`;
      error.textContent = "";
      await changeModel("load", name).catch(({ message }) => (error.textContent = message));
      target.textContent = `Load ${name}`;
    });
  const install = extra ? `pip install 'inferry[${extra}]'\n` : "";
  return [
    h("h2", unknown.length ? `No model is ready for ${purpose}` : `No model here for ${purpose}`),
    unknown.length > 0 && [
      h("p.muted", "Only a load can tell what these do. The first load may download the model."),
      h("div.row", unknown.map(loader)),
      error,
    ],
    h("p.muted", unknown.length ? "Or start the server with one:" : "Start the server with one:"),
    h("pre", h("code", `${install}inferry serve -m ${example}`)),
  ];
}
