// Streamed chat, with images.

import { events } from "./api.js";
import { button, field, fill, form, h, numberInput, numberOf } from "./dom.js";
import { plural, promptInput, segmentedControl } from "./dom.js";
import { fileButton, dataUri } from "./files.js";
import { LiveMarkdown } from "./markdown.js";
import { ModelPicker, OCR_NAMES, modelsFor } from "./models.js";
import { TokenView, legend } from "./tokens.js";
import { JobRunner } from "./jobs.js";

const REQUIREMENT = {
  task: "text",
  purpose: "chat",
  example: "HuggingFaceTB/SmolLM2-360M-Instruct",
};
const NO_VISION =
  "No served model sees images. Start the server with one: " +
  "inferry serve -m HuggingFaceTB/SmolVLM-256M-Instruct";
const STARTERS = [
  "Why is the sky blue?",
  "Write a haiku about a ferry.",
  "Reverse a list in Python.",
];
const ENDINGS = { length: "reached the token limit", loop: "looped", cancelled: "stopped" };
const ALTERNATIVES = 5;

/** One answer as it arrives, both as tokens and as Markdown. */
class Reply {
  text = "";
  tokenCount = 0;
  #reasoning = "";
  #ending = "";
  #began = performance.now();
  #first = null; // When the first tokens came, and how many.
  #last = 0;
  #tokens = new TokenView();
  #reasoningView = new LiveMarkdown(h("blockquote.muted"));
  #textView = new LiveMarkdown(h("div.prose"));
  #prose = h("div.prose.as-markdown", this.#textView.element);
  #facts = h("p.facts", "Waiting for the model…");
  element = h(
    "article.reply",
    { "aria-busy": "true" },
    this.#tokens.element,
    this.#prose,
    this.#facts,
  );

  constructor(model) {
    this.model = model;
  }

  add({ delta, logprobs, finish_reason, stop_reason }) {
    this.text += delta.content ?? "";
    this.#reasoning += delta.reasoning_content ?? "";
    if (finish_reason) this.#ending = ENDINGS[finish_reason] ?? ENDINGS[stop_reason];
    if (!logprobs?.content.length) return;
    for (const entry of logprobs.content) this.#tokens.add(entry);
    this.tokenCount += logprobs.content.length;
    this.#last = performance.now();
    this.#first ??= { at: this.#last, count: this.tokenCount };
  }

  finish(outcome) {
    if (outcome !== "done") this.#ending = outcome;
    this.element.removeAttribute("aria-busy");
    this.#tokens.element.hidden = !this.tokenCount;
    this.#drawMarkdown();
    this.#drawFacts();
  }

  /** Markdown costs a request, so until the reply has ended it is drawn only while it is shown. */
  drawProgress() {
    const markdownIsShown = this.#prose.offsetParent !== null;
    if (markdownIsShown) this.#drawMarkdown();
    this.#drawFacts();
  }

  #drawMarkdown() {
    const quote = this.#reasoningView.element;
    if (this.#reasoning && !quote.parentNode) this.#prose.prepend(quote);
    this.#reasoningView.show(this.#reasoning);
    this.#textView.show(this.text);
  }

  #drawFacts() {
    const facts = [this.model, plural(this.tokenCount, "token")];
    const first = this.#first;
    if (first) {
      const rate = (1000 * (this.tokenCount - first.count)) / (this.#last - first.at);
      if (rate > 0 && Number.isFinite(rate)) facts.push(`${rate.toFixed(1)} tokens/s`);
      facts.push(`first in ${((first.at - this.#began) / 1000).toFixed(2)} s`);
    }
    if (this.#ending) facts.push(this.#ending);
    this.#facts.textContent = facts.join(" · ");
  }
}

function userMessage(text, pictures) {
  const parts = pictures.map(({ url }) => ({ type: "image_url", image_url: { url } }));
  return { role: "user", content: parts.length ? [...parts, { type: "text", text }] : text };
}

const thumbnail = ({ url, name }) => h("img.thumbnail", { src: url, alt: name });

export function chat() {
  let history = [];
  let pictures = [];
  const runner = new JobRunner("Send");
  const input = promptInput({ "aria-label": "Message", placeholder: "Ask something…", rows: 2 });
  const system = h("textarea", { rows: 3 });
  const temperature = numberInput({ min: 0, max: 2, step: "any", placeholder: "The model's" });
  const maxTokens = numberInput({ min: 1, placeholder: "The model's" });
  const seed = numberInput({ min: 0, placeholder: "Random" });
  const attached = h("div.row.attached");
  const announcer = h("p.unseen", { role: "status" });
  const welcome = h(
    "div.welcome",
    h("h2", "See how sure the model is of every token"),
    h("p.muted", "Point at a token of a reply, or reach it with Tab and the arrows."),
    h(
      "div.row",
      STARTERS.map((text) => button(text, () => start(text))),
    ),
  );
  const turns = h("div.turns", welcome);
  const log = h("div.log", turns);
  const main = h("div.chat", { "data-view": "Tokens" });
  const picker = new ModelPicker(REQUIREMENT, main);
  const settings = h(
    "details.settings",
    h("summary", "Settings"),
    h(
      "div.card.stack",
      field("System prompt", system),
      h(
        "div.fields",
        field("Temperature", temperature),
        field("Max tokens", maxTokens),
        field("Seed", seed),
      ),
    ),
  );
  const composer = form(
    ".composer",
    send,
    attached,
    input,
    h(
      "div.row",
      fileButton("Add image", { accept: "image/*", multiple: true }, attach),
      h("span.hint.grow", "Enter sends · Shift+Enter starts a line · Esc stops"),
      runner.buttons,
    ),
  );
  const views = segmentedControl("Show replies as", ["Tokens", "Markdown"], (view) => {
    main.dataset.view = view;
  });
  fill(
    main,
    h("div.toolbar", picker.field, views, settings, button("New chat", clear)),
    log,
    h("div.dock", runner.error, composer, legend(), announcer),
  );
  settings.addEventListener("keydown", (event) => {
    if (event.key !== "Escape" || !settings.open) return;
    event.preventDefault();
    settings.open = false;
    settings.firstChild.focus();
  });
  document.addEventListener("pointerdown", ({ target }) => {
    if (!settings.contains(target)) settings.open = false;
  });

  function start(text) {
    input.value = text;
    input.focus();
    send();
  }

  function clear() {
    runner.stop();
    history = [];
    runner.error.textContent = "";
    fill(turns, welcome);
    input.focus();
  }

  function setPictures(list) {
    pictures = list;
    const removeButton = (picture) => {
      const remove = () => {
        setPictures(pictures.filter((each) => each !== picture));
        input.focus();
      };
      return button([thumbnail(picture), "×"], remove, { "aria-label": `Remove ${picture.name}` });
    };
    fill(attached, pictures.map(removeButton));
  }

  /** An image moves the conversation to a model that sees. */
  async function attach(files) {
    try {
      const other = files.find((file) => !file.type.startsWith("image/"));
      if (other) throw new Error(`${other.name} is not an image. The Documents tab reads PDFs.`);
      const isChosen = (model) => model.id === picker.value;
      const visionModels = modelsFor("vision");
      if (modelsFor("text").some(isChosen) && !visionModels.some(isChosen)) {
        if (!visionModels.length) throw new Error(NO_VISION);
        const generalModel = visionModels.find(({ id }) => !OCR_NAMES.test(id));
        picker.select.value = (generalModel ?? visionModels[0]).id;
      }
      const read = async (file) => ({ name: file.name, url: await dataUri(file) });
      const added = await Promise.all(files.map(read));
      setPictures([...pictures, ...added]);
      runner.error.textContent = "";
    } catch (error) {
      runner.error.textContent = error.message;
    }
  }

  async function stream(reply, messages, job) {
    const body = {
      model: reply.model,
      messages: system.value.trim()
        ? [{ role: "system", content: system.value }, ...messages]
        : messages,
      temperature: numberOf(temperature),
      max_tokens: numberOf(maxTokens),
      seed: numberOf(seed),
      logprobs: true,
      top_logprobs: ALTERNATIVES,
    };
    let frame = null;
    for await (const { choices } of events("v1/chat/completions", body, job)) {
      if (frame === null) {
        const atBottom = log.scrollHeight - log.scrollTop - log.clientHeight < 48;
        frame = requestAnimationFrame(() => {
          frame = null;
          if (reply.tokenCount) reply.drawProgress();
          if (atBottom) log.scrollTop = log.scrollHeight;
        });
      }
      reply.add(choices[0]);
    }
  }

  async function send() {
    const text = input.value.trim();
    const sentPictures = pictures;
    const conversation = history;
    if (runner.busy || !(text || sentPictures.length)) return;
    const message = userMessage(text, sentPictures);
    const question = h("article.question", h("div.row", sentPictures.map(thumbnail)), h("p", text));
    const reply = new Reply(picker.value);
    welcome.remove();
    turns.append(question, reply.element);
    log.scrollTop = log.scrollHeight;
    input.value = "";
    announcer.textContent = "";
    setPictures([]);
    const outcome = await runner.run((job) => stream(reply, [...conversation, message], job));
    if (conversation !== history) return; // A new chat has begun.
    if (outcome === "done" || reply.tokenCount) {
      reply.finish(outcome);
      conversation.push(message, { role: "assistant", content: reply.text });
      announcer.textContent = reply.text;
    } else {
      // Nothing was said, so the message goes back to be changed or sent again.
      question.remove();
      reply.element.remove();
      if (!turns.firstChild) turns.append(welcome);
      input.value = [text, input.value].filter(Boolean).join("\n");
      setPictures([...sentPictures, ...pictures]);
    }
  }

  return {
    content: [picker.empty, main],
    runner,
    fileHandler: () => (main.hidden ? null : attach),
  };
}
