// What has been read of one file. A reading that was stopped goes on in a further request.

import { post } from "./api.js";
import { h } from "./dom.js";
import { PageView } from "./page.js";

export class Reading {
  element = h("div.stack");
  numbers = null; // Of the pages that were asked for, once the file has opened.
  ending = ""; // How the latest request ended, in words.
  #opening = null;
  #views = []; // In the pages' order.
  #whole = null; // The Markdown, in which a paragraph may run from one page to the next.
  #rewrites = 0;

  /** `settings` are the request's fields that shape a page. */
  constructor(file, password, settings) {
    Object.assign(this, { file, password, settings });
  }

  get pages() {
    return this.#views.map((view) => view.page);
  }

  get goodCount() {
    return this.pages.filter((page) => !page.error).length;
  }

  /** The numbers of the pages that have not come, or have failed. */
  get unread() {
    const good = new Set(this.pages.filter((page) => !page.error).map((page) => page.number));
    return this.numbers.filter((number) => !good.has(number));
  }

  get markdown() {
    const eachPage = this.#views.map((view) => view.markdown);
    return this.#whole ?? eachPage.filter(Boolean).join("\n");
  }

  /** As `inferry ocr` writes it. */
  get json() {
    const { version, source, sha256, page_count } = this.#opening;
    return JSON.stringify({ version, source, sha256, page_count, pages: this.pages }, null, 1);
  }

  /** Takes an event of `/v1/ocr`. */
  add(event) {
    if (event.type === "document") {
      this.#opening = event;
      this.numbers ??= event.page_numbers;
    } else if (event.type === "page") {
      this.#addPage(event);
    }
  }

  /** Pages are read several at a time, and so come in any order. */
  #addPage({ page, page_image: image, markdown }) {
    const view = new PageView(page, image);
    view.setMarkdown(markdown);
    const at = this.#views.findLastIndex((other) => other.page.number < page.number) + 1;
    const failedBefore = this.#views[at]?.page.number === page.number;
    if (failedBefore) this.#views.splice(at, 1)[0].element.remove();
    this.element.insertBefore(view.element, this.#views[at]?.element ?? null);
    this.#views.splice(at, 0, view);
    this.#whole = null;
  }

  /** Has the server write the Markdown of all the pages so far. No page is read again. */
  async rewrite(keepHeaders) {
    const views = [...this.#views];
    const number = ++this.#rewrites;
    const body = { pages: this.pages, keep_headers: keepHeaders };
    const { whole, pages } = await post("playground/pages", body);
    if (number !== this.#rewrites) return;
    views.forEach((view, at) => view.setMarkdown(pages[at]));
    if (views.length === this.#views.length) this.#whole = whole;
  }
}
