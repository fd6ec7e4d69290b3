// A tab's one running job, with its buttons and its error; and polling that rests when unseen.

import { button, h } from "./dom.js";

function newId() {
  const words = crypto.getRandomValues(new Uint32Array(2));
  return `play-${Array.from(words, (word) => word.toString(36)).join("")}`;
}

/** Runs a tab's jobs, one at a time. It owns the start and stop buttons, and the error's line. */
export class JobRunner {
  #controller = null;
  error = h("p.error", { role: "alert" });
  stopButton = button("Stop", () => this.stop(), { hidden: true, title: "Stop (Esc)" });

  constructor(label) {
    this.startButton = h("button.primary", label);
    this.buttons = [this.startButton, this.stopButton];
  }

  get busy() {
    return this.#controller !== null;
  }

  /** Runs `task({id, signal})`. Resolves to "done", "stopped" or "failed". */
  async run(task) {
    this.#controller = new AbortController();
    const { signal } = this.#controller;
    this.error.textContent = "";
    swap(this.startButton, this.stopButton);
    try {
      await task({ id: newId(), signal });
      return "done";
    } catch (error) {
      if (signal.aborted) return "stopped";
      this.error.textContent = error.message;
      return "failed";
    } finally {
      this.stop();
      this.#controller = null;
      swap(this.stopButton, this.startButton);
    }
  }

  stop() {
    this.#controller?.abort();
  }
}

/** The focus passes to the button that takes the other's place. */
function swap(leaving, coming) {
  coming.hidden = false;
  if (document.activeElement === leaving) coming.focus();
  leaving.hidden = true;
}

const views = new EventTarget();
export const viewChanged = () => views.dispatchEvent(new Event("change"));
document.addEventListener("visibilitychange", viewChanged);

/** Calls `refresh` repeatedly until `signal` aborts, but only while `element`'s tab is seen. */
export async function poll(element, milliseconds, refresh, signal) {
  while (!signal?.aborted) {
    const panel = element.closest("[role=tabpanel]");
    if (document.hidden || !panel || panel.hidden) {
      await new Promise((resolve) => views.addEventListener("change", resolve, { once: true }));
    } else {
      await refresh();
      await new Promise((resolve) => setTimeout(resolve, milliseconds));
    }
  }
}
