// Errors and announcements in plain words, each with the buttons that lead on from it.

import { Outage, Refusal } from "./api.js";
import { button, capitalized, fill, h } from "./dom.js";

// The server's messages name a request's fields, which the page's user has never seen.
const FIELD_WORDS = [
  [/messages\[\d+\]\.content\[\d+\](\.image_url)?(\.url)?/g, "the picture"],
  [/\binputs\[(\d+)\]/g, (_, index) => `input ${Number(index) + 1}`],
  [/\bmax_tokens\b/g, "Max tokens"],
  [/\bnegative_prompt\b/g, "the negative prompt"],
  [/\bcandidate_labels\b/g, "the labels"],
  [/\btop_k\b/g, "the number of results"],
  [/^n\b/, "the number of pictures"],
  [/ - at `\$[^`]*`/g, ""],
];
// A message may quote the reply of another server, such as the hub.
const QUOTED_JSON = /\{.*?"(?:message|error|detail)": ?"((?:[^"\\]|\\.)*)".*\}/;
const LONGEST_MESSAGE = 1000;

/** An error's message as a sentence. */
export function plainWords(error) {
  if (!(error instanceof Refusal)) return error.message;
  let text = error.message.slice(0, LONGEST_MESSAGE).replace(QUOTED_JSON, "$1").trim();
  for (const [pattern, words] of FIELD_WORDS) text = text.replace(pattern, words);
  const beginsWithAWord = /^[a-z]+(\s|$)/.test(text); // And not with a model's name or a path.
  const isAboutAModel = error.param === "model" && !/^(the|none|no|this) /.test(text);
  if (beginsWithAWord && !isAboutAModel) text = capitalized(text);
  return /[.?!]$/.test(text) ? text : `${text}.`;
}

/** What stands between backticks is a command. */
const withCode = (text) =>
  text.split(/`([^`]+)`/).map((part, at) => (at % 2 ? h("code", part) : part));

const aboutAnOutage = new Set();

export function clearOutageNotices() {
  for (const notice of aboutAnOutage) notice.clear();
}

/** A line that is hidden until it has something to say. Its kind is "error" or "news". */
export class Notice {
  #text = null;

  constructor(kind) {
    this.element = h(`div.notice.${kind}`, { role: kind === "error" ? "alert" : "status" });
  }

  /** Saying the same again changes nothing, so a screen reader says it once. */
  show(text, ...given) {
    const buttons = given.flat().filter(Boolean);
    aboutAnOutage.delete(this);
    if (text === this.#text && !buttons.length) return;
    this.#text = buttons.length ? null : text;
    fill(this.element, h("p", withCode(text)), buttons);
  }

  /** News stays until it is dismissed. */
  announce(text, ...buttons) {
    const dismiss = button("×", () => this.clear(), { class: "quiet", "aria-label": "Dismiss" });
    this.show(text, ...buttons, dismiss);
  }

  showError(error, ...buttons) {
    this.show(plainWords(error), ...buttons);
    if (error instanceof Outage) aboutAnOutage.add(this);
  }

  clear() {
    aboutAnOutage.delete(this);
    this.#text = null;
    fill(this.element);
  }
}
