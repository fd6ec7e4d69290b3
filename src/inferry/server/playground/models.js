// The served models, and choosing one that can do a task.

import { get, post } from "./api.js";
import { button, field, fill, h } from "./dom.js";

const changes = new EventTarget();
let served = null;

export const whenModelsChange = (listener, options) =>
  changes.addEventListener("change", listener, options);

export const OCR_NAMES = /docling|ocr/i;

/** The models for a task, in the order served. For embeddings, classifiers come last. */
export function modelsFor(task) {
  const suitable = (served ?? []).filter((model) => model.tasks.includes(task));
  if (task === "feature-extraction") suitable.sort((a, b) => a.tasks.length - b.tasks.length);
  return suitable;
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

  /**
   * A requirement has the `task`, its `purpose` in words, and an `example` of a model for it. It
   * may have the `extra` that such a model needs installed, and a pattern of names to `prefer`.
   */
  constructor(requirement, content) {
    this.requirement = requirement;
    this.content = content;
    this.field.classList.add("model");
    content.hidden = true;
    this.field.hidden = true;
    whenModelsChange(() => this.update());
  }

  get value() {
    return this.select.value;
  }

  update(requirement = this.requirement) {
    const chosen = requirement === this.requirement ? this.value : null;
    this.requirement = requirement;
    if (!served) return;
    const suitable = modelsFor(requirement.task).map((model) => model.id);
    const unknown = served.filter((model) => !model.tasks.length).map((model) => model.id);
    const options = (names) => names.map((name) => h("option", { value: name }, name));
    const others = h("optgroup", { label: "Unknown until loaded" }, options(unknown));
    fill(this.select, options(suitable), unknown.length > 0 && others);
    const preferred = suitable.find((name) => requirement.prefer?.test(name)) ?? suitable[0];
    this.select.value = [...suitable, ...unknown].includes(chosen) ? chosen : (preferred ?? "");
    const hasModel = suitable.length > 0;
    this.content.hidden = !hasModel;
    this.field.hidden = !hasModel;
    this.empty.hidden = hasModel;
    fill(this.empty, hasModel ? [] : advice(requirement, unknown));
  }
}

function advice({ purpose, example, extra }, unknown) {
  const error = h("p.error", { role: "alert" });
  const loadButton = (name) =>
    button(`Load ${name}`, async ({ target }) => {
      target.textContent = `Loading ${name}…`;
      error.textContent = "";
      try {
        await changeModel("load", name);
      } catch ({ message }) {
        error.textContent = message;
      }
      target.textContent = `Load ${name}`;
    });
  const install = extra ? `pip install 'inferry[${extra}]'\n` : "";
  return [
    h("h2", unknown.length ? `No model is ready for ${purpose}` : `No model here for ${purpose}`),
    unknown.length > 0 && [
      h("p.muted", "Only a load can tell what these do. The first load may download the model."),
      h("div.row", unknown.map(loadButton)),
      error,
    ],
    h("p.muted", unknown.length ? "Or start the server with one:" : "Start the server with one:"),
    h("pre", h("code", `${install}inferry serve -m ${example}`)),
  ];
}
