// A tab's one running job, with its buttons and its error; and polling that rests when unseen.

import { button, h, randomId } from "./dom.js";
import { refreshModels } from "./models.js";
import { Notice } from "./notices.js";

const STATES = {
  queued: "Waiting in the queue",
  loading: "Loading the model",
  prefill: "Reading the prompt",
  encode: "Encoding the prompt",
  denoise: "Denoising",
  decode: "Writing the reply",
  reading: "Reading pages",
  cancelled: "Cancelled",
  ended: "Ended",
};

/** What a job of `/v1/jobs` is doing. Only an image's job has both a decoding and steps. */
export function stateInWords({ state, total }) {
  return state === "decode" && total ? "Decoding the picture" : (STATES[state] ?? state);
}

/** Runs a tab's jobs, one at a time. It owns the start and stop buttons, and the error's line. */
export class JobRunner {
  #controller = null;
  #ended = Promise.resolve();
  #idPrefix;
  error = new Notice("error");
  stopButton = button("Stop", () => this.stop(), { hidden: true, title: "Stop (Esc)" });

  /** `idPrefix` begins each job's id, from which the Status tab tells its kind. */
  constructor(label, idPrefix) {
    this.#idPrefix = idPrefix;
    this.startButton = h("button.primary", label);
    this.buttons = [this.startButton, this.stopButton];
  }

  get busy() {
    return this.#controller !== null;
  }

  /**
   * Runs `task({id, signal})`, and then calls `finish(outcome, error)` with "done", "stopped" or
   * "failed". A failure is on the error's line by then, where `finish` may say it better.
   */
  run(task, finish) {
    this.#ended = this.#run(task, finish);
  }

  async #run(task, finish) {
    this.#controller = new AbortController();
    const { signal } = this.#controller;
    let outcome = "done";
    let failure = null;
    this.error.clear();
    swap(this.startButton, this.stopButton);
    try {
      await task({ id: `${this.#idPrefix}-${randomId()}`, signal });
    } catch (error) {
      const wasCancelled = signal.aborted || error.code === "cancelled";
      outcome = wasCancelled ? "stopped" : "failed";
      if (!wasCancelled) failure = error;
    }
    this.stop();
    this.#controller = null;
    swap(this.stopButton, this.startButton);
    if (failure) this.error.showError(failure);
    finish(outcome, failure);
    refreshModels(); // A load tells what a model can do, and a failure may mean a restart.
  }

  /** Resolves once any job has ended, and its `finish` has run. */
  stop() {
    this.#controller?.abort();
    return this.#ended;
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
