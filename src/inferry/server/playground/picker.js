// A tab's menu of models.

import { Outage } from "./api.js";
import { button, field, fill, fillGroups, h } from "./dom.js";
import { bestModelFor, changeModel, modelsFor, servedModels, whenModelsChange } from "./models.js";
import { Notice } from "./notices.js";
import { preference } from "./preferences.js";

/**
 * It shows the model that the user wants if that is served, and otherwise the one that suits the
 * need best. It announces every change that the user did not make.
 *
 * Where no model will do, `empty` says how to serve one, and `content` is hidden unless it holds
 * the user's work.
 */
export class ModelPicker {
  #need;
  #content;
  #hasWork;
  #onChange;
  #wanted = new Map(); // By task.
  select = h("select", { onchange: () => this.#chosenByUser() });
  field = field("Model", this.select);
  empty = h("div.empty", { hidden: true });
  notice = new Notice("news");

  /**
   * Beside what `modelsFor` reads, a need has its `purpose` in words and an `example` of a model
   * for it. It may have the `extra` that such a model needs installed.
   */
  constructor(need, content, { hasWork, onChange = () => {} }) {
    this.#need = need;
    this.#content = content;
    this.#hasWork = hasWork;
    this.#onChange = onChange;
    this.field.classList.add("model");
    content.hidden = true;
    this.field.hidden = true;
    whenModelsChange(() => this.#update(this.value || this.#wanted.get(this.#need.task)));
  }

  /** The model's name, or "" where there is none. */
  get value() {
    return this.select.value;
  }

  /** The model for a request. */
  require() {
    if (!servedModels()) throw new Outage("The server has not said which models it has.");
    if (!this.value) throw new Error(`The server has no model for ${this.#need.purpose}.`);
    return this.value;
  }

  setNeed(need) {
    this.#need = need;
    this.notice.clear();
    this.#update(null);
  }

  /** Takes this model whenever it is served. With null, it goes back to the user's usual one. */
  want(model) {
    this.#wanted.set(this.#need.task, model);
    this.notice.clear();
    this.#update(model ?? this.value);
  }

  #chosenByUser() {
    preference(`model.${this.#need.task}`).set(this.value);
    this.want(this.value);
  }

  /** If the model turns out to be another than `expected`, that is announced. */
  #update(expected) {
    const need = this.#need;
    if (!servedModels()) {
      this.#content.hidden = !this.#hasWork();
      return;
    }
    const { best, able, unknown } = modelsFor(need);
    const offered = [...best, ...able, ...unknown];
    const wanted = [this.#wanted.get(need.task), preference(`model.${need.task}`).get()];
    const chosen = wanted.find((name) => offered.includes(name)) ?? bestModelFor(need) ?? "";
    const shownBefore = this.value;
    const items = (names) => names.map((name) => h("option", { value: name }, name));
    fillGroups(this.select, [
      [`Made for ${need.purpose}`, items(best)],
      ["Made for something else", items(able)],
      ["Unknown until loaded", items(unknown)],
    ]);
    this.select.value = chosen;
    this.field.hidden = !chosen;
    this.empty.hidden = Boolean(chosen);
    this.#content.hidden = !chosen && !this.#hasWork();
    fill(this.empty, !chosen && advice(need, unknown));
    if (expected && expected !== chosen) {
      this.notice.announce(changeInWords(expected, chosen, offered, need));
    } else if (chosen !== shownBefore) {
      this.notice.clear(); // The model that was missed is back.
    }
    this.#onChange();
  }
}

function changeInWords(before, after, offered, { purpose }) {
  if (offered.includes(before)) return `The model is now ${after}, in place of ${before}.`;
  const isServed = servedModels().some(({ id }) => id === before);
  const reason = isServed ? `${before} is not for ${purpose}` : `${before} is no longer served`;
  return after ? `${reason}, so the model is now ${after}.` : `${reason}.`;
}

function advice({ purpose, example, extra }, unknown) {
  const error = new Notice("error");
  const loadButton = (name) =>
    button(`Load ${name}`, async ({ target }) => {
      target.textContent = `Loading ${name}…`;
      error.clear();
      await changeModel("load", name).catch((failure) => error.showError(failure));
      target.textContent = `Load ${name}`;
    });
  const install = extra ? `pip install 'inferry[${extra}]'\n` : "";
  return [
    h("h2", unknown.length ? `No model is ready for ${purpose}` : `No model here for ${purpose}`),
    unknown.length > 0 && [
      h("p.muted", "Only a load can tell what these do. The first load may download the model."),
      h("div.row", unknown.map(loadButton)),
      error.element,
    ],
    h("p.muted", unknown.length ? "Or start the server with one:" : "Start the server with one:"),
    h("pre", h("code", `${install}inferry serve -m ${example}`)),
  ];
}
