// A model's reply in a chat, both as tokens and as Markdown.

import { h, plural } from "./dom.js";
import { copyButton } from "./files.js";
import { LiveMarkdown } from "./markdown.js";
import { TokenView } from "./tokens.js";

const ENDINGS = {
  length: "reached the token limit",
  loop: "stopped because it repeated itself",
  cancelled: "stopped",
  stopped: "stopped",
  failed: "cut short by an error",
  unfinished: "cut short when the page closed",
};

/** What is stored of a token. */
const essentials = ({ token, logprob, bytes, top_logprobs }) => ({
  token,
  logprob,
  bytes,
  top_logprobs: top_logprobs.map((other) => ({ token: other.token, logprob: other.logprob })),
});

/** A reply that is arriving, or one that was stored. `record` is all that there is to store. */
export class Reply {
  #began = performance.now();
  #first = null; // When the first tokens came, and how many.
  #tokens = new TokenView();
  #reasoningView = new LiveMarkdown(h("blockquote.muted"));
  #textView = new LiveMarkdown(h("div.prose"));
  #prose = h("div.prose.as-markdown", this.#textView.element);
  #facts = h("p.facts", "Waiting for the model…");
  #footer = h("footer.row", this.#facts);
  element = h(
    "article.reply",
    { "aria-busy": "true" },
    this.#tokens.element,
    this.#prose,
    this.#footer,
  );

  constructor(model) {
    const speed = { tokensPerSecond: null, firstSeconds: null };
    this.record = { model, text: "", reasoning: "", tokens: [], ending: null, ...speed };
  }

  static fromRecord(record) {
    const reply = new Reply(record.model);
    reply.record = record;
    for (const entry of record.tokens) reply.#tokens.add(entry);
    reply.#close();
    return reply;
  }

  get isEmpty() {
    const { text, reasoning, tokens } = this.record;
    return !text && !reasoning && !tokens.length;
  }

  /** What to store while it arrives. Its tokens are too large to write again and again. */
  get recordSoFar() {
    return { ...this.record, tokens: [], ending: "unfinished" };
  }

  add({ delta, logprobs, finish_reason, stop_reason }) {
    const { record } = this;
    record.text += delta.content ?? "";
    record.reasoning += delta.reasoning_content ?? "";
    record.ending ??= [finish_reason, stop_reason].find((reason) => ENDINGS[reason]) ?? null;
    if (!logprobs?.content.length) return;
    for (const entry of logprobs.content.map(essentials)) {
      record.tokens.push(entry);
      this.#tokens.add(entry);
    }
    const now = performance.now();
    const first = (this.#first ??= { at: now, count: record.tokens.length });
    record.firstSeconds = (first.at - this.#began) / 1000;
    if (now > first.at) {
      record.tokensPerSecond = (1000 * (record.tokens.length - first.count)) / (now - first.at);
    }
  }

  finish(outcome) {
    if (outcome !== "done") this.record.ending = outcome;
    this.#close();
    this.draw();
  }

  #close() {
    const { text, tokens } = this.record;
    this.element.removeAttribute("aria-busy");
    this.#tokens.element.hidden = !tokens.length;
    this.#prose.classList.toggle("as-markdown", tokens.length > 0); // Or it is in both views.
    const copy = copyButton("Copy", () => text, { class: "quiet", title: "Copy this reply" });
    if (text) this.#footer.append(copy);
  }

  /** Markdown costs a request, so it is drawn only while it is the view, or all that there is. */
  draw() {
    const { reasoning, text, tokens } = this.record;
    const view = this.element.closest("[data-view]")?.dataset.view;
    if (view === "Markdown" || !tokens.length) {
      const quote = this.#reasoningView.element;
      if (reasoning && !quote.parentNode) this.#prose.prepend(quote);
      this.#reasoningView.show(reasoning);
      this.#textView.show(text);
    }
    this.#drawFacts();
  }

  #drawFacts() {
    if (this.isEmpty && this.element.ariaBusy) return;
    const { model, tokens, tokensPerSecond, firstSeconds, ending } = this.record;
    const facts = [
      model,
      tokens.length > 0 && plural(tokens.length, "token"),
      tokensPerSecond > 0 && `${tokensPerSecond.toFixed(1)} tokens/s`,
      firstSeconds !== null && `first in ${firstSeconds.toFixed(2)} s`,
      ENDINGS[ending],
    ];
    this.#facts.textContent = facts.filter(Boolean).join(" · ");
  }
}
