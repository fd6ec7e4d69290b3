// Markdown as DOM nodes. The server parses it into a tree of elements, in which raw HTML and images
// are text, and a link leads only to the web or to mail.

import { post } from "./api.js";
import { fill, h } from "./dom.js";

const REDRAW_MILLISECONDS = 200;

function toNode(item) {
  if (typeof item === "string") return item;
  return h(item.tag, item.attributes, item.children.map(toNode));
}

/** With `notes`, a paragraph that is one comment is a note: OCR marks pictures and flags so. */
export async function markdown(text, { notes = false } = {}) {
  try {
    const tree = await post("playground/markdown", { text, notes });
    return tree.map(toNode);
  } catch {
    return [h("p", text)]; // The text is still worth reading when the server has gone.
  }
}

/** Shows a text that keeps growing. It has one request out at a time, and rests between them. */
export class LiveMarkdown {
  #latest = "";
  #shown = "";
  #busy = false;

  constructor(element) {
    this.element = element;
  }

  async show(text) {
    this.#latest = text;
    if (this.#busy) return;
    this.#busy = true;
    if (text && !this.#shown) fill(this.element, h("p", text)); // Until the server has answered.
    while (this.#shown !== this.#latest) {
      this.#shown = this.#latest;
      fill(this.element, await markdown(this.#shown));
      await new Promise((resolve) => setTimeout(resolve, REDRAW_MILLISECONDS));
    }
    this.#busy = false;
  }
}
