// A reply's tokens, coloured by their probability, with the alternatives to each.

import { fill, h, indexAfterKey, percent, scoreRow } from "./dom.js";

const BANDS = [
  [0.9, "≥ 90%"],
  [0.6, "60–90"],
  [0.3, "30–60"],
  [0.1, "10–30"],
  [0, "< 10%"],
];
const GAP = 8; // Pixels between the card and its token, or the window's edge.

export const legend = () =>
  h(
    "div.legend",
    h("span", "Token probability"),
    BANDS.map(([, label], band) => h("span.swatch", { "data-band": band }, label)),
  );

/** Whether UTF-8 bytes stop in the middle of a character. */
function endsMidCharacter(bytes) {
  const lead = bytes.findLastIndex((byte) => (byte & 0xc0) !== 0x80);
  const length = Math.clz32(~(bytes[lead] << 24)); // A lead byte's ones count the bytes.
  return length <= 4 && bytes.length - lead < length;
}

const visible = (token) =>
  token.replaceAll(" ", "·").replaceAll("\n", "↵").replaceAll("\t", "⇥") || "(no text)";

function alternatives(entry) {
  const isChosen = (other) => other.token === entry.token && other.logprob === entry.logprob;
  const all = entry.top_logprobs.some(isChosen)
    ? entry.top_logprobs
    : [...entry.top_logprobs, entry];
  const row = (other) =>
    scoreRow(visible(other.token), Math.exp(other.logprob), {
      "aria-current": isChosen(other) && "true",
    });
  return h("ol.scores", all.map(row));
}

/**
 * A reply as coloured tokens. It is one stop for the Tab key, and the arrows, the pointer or a tap
 * choose a token within it.
 */
export class TokenView {
  #decoder = new TextDecoder("utf-8", { ignoreBOM: true });
  #pending = []; // Tokens that do not yet end on a whole character.
  #tokensOfSpan = new Map(); // From a span to its tokens.
  #current = null;
  #card = h("div.alternatives", { role: "status" });
  #text = h("div.tokens", {
    tabindex: 0,
    role: "group",
    "aria-label": "The reply's tokens. The left and right arrows show each one's alternatives.",
    onpointerover: ({ target }) => {
      if (this.#tokensOfSpan.has(target)) this.#show(target);
    },
    onpointerleave: ({ pointerType }) => {
      if (pointerType === "mouse") this.#hide();
    },
    onfocus: ({ target }) => {
      if (target.matches(":focus-visible")) this.#show(this.#current ?? target.firstChild);
    },
    onblur: () => this.#hide(),
    onkeydown: (event) => this.#onKey(event),
  });
  element = h("div.as-tokens", this.#text, this.#card);

  /** Tokens that share a character share a span, which has their joint probability. */
  add(entry) {
    this.#pending.push(entry);
    const bytes = this.#pending.flatMap((each) => each.bytes);
    if (endsMidCharacter(bytes)) return;
    const entries = this.#pending.splice(0);
    const probability = Math.exp(entries.reduce((sum, each) => sum + each.logprob, 0));
    const band = BANDS.findIndex(([least]) => probability >= least);
    const span = h("span", { "data-band": band }, this.#decoder.decode(Uint8Array.from(bytes)));
    this.#tokensOfSpan.set(span, { entries, probability });
    this.#text.append(span);
  }

  #onKey(event) {
    if (event.key === "Escape" && this.#card.firstChild) {
      event.preventDefault();
      this.#hide();
    }
    const spans = [...this.#text.children];
    const span = spans[indexAfterKey(event, spans.indexOf(this.#current), spans.length)];
    span?.scrollIntoView({ block: "nearest" });
    this.#show(span);
  }

  #show(span) {
    if (!span) return;
    this.#hide();
    this.#current = span;
    span.classList.add("current");
    const { entries, probability } = this.#tokensOfSpan.get(span);
    const parts = entries.length > 1 ? `, in ${entries.length} tokens` : "";
    const title = h("p", h("code", visible(span.textContent)), ` ${percent(probability)}${parts}`);
    const card = fill(this.#card, title, entries.map(alternatives));
    const token = span.getBoundingClientRect();
    const floor = this.element.closest(".log").getBoundingClientRect().bottom;
    const above = token.top - GAP - card.offsetHeight;
    const fitsBelow = token.bottom + GAP + card.offsetHeight < floor;
    const left = Math.min(token.left, innerWidth - card.offsetWidth - GAP);
    card.style.left = `${Math.max(GAP, left)}px`;
    card.style.top = `${fitsBelow || above < 0 ? token.bottom + GAP : above}px`;
  }

  #hide() {
    this.#current?.classList.remove("current");
    fill(this.#card);
  }
}
