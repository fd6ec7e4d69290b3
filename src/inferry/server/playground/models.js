// The served models, kept up to date, and how well each suits a need.

import { Outage, get, post } from "./api.js";
import { inWords } from "./dom.js";
import { Notice, clearOutageNotices } from "./notices.js";

const POLL_MILLISECONDS = 5000;
const OUTAGE_POLL_MILLISECONDS = 1000;
const OUTAGE = "The server does not answer. Is it running? This page keeps trying.";

const changes = new EventTarget();
let served = null;
let isAway = false;
let requestsSent = 0;
let latestAnswered = 0;

export const trouble = new Notice("error");
export const news = new Notice("news");

/** Null until the server has first answered. */
export const servedModels = () => served;

export const whenModelsChange = (listener, options) =>
  changes.addEventListener("change", listener, options);

/** It never throws: a failure goes on the page's banner, until a later request succeeds. */
export async function refreshModels() {
  const number = ++requestsSent;
  const reply = await get("playground/models").catch((error) => error);
  if (number < latestAnswered) return;
  latestAnswered = number;
  if (reply instanceof Error) {
    isAway = true;
    if (reply instanceof Outage) trouble.show(OUTAGE);
    else trouble.showError(reply);
    return;
  }
  if (isAway) clearOutageNotices();
  isAway = false;
  trouble.clear();
  const summary = (models) => JSON.stringify(models?.map((m) => [m.id, m.tasks, m.purposes]));
  const before = served;
  served = reply.data;
  if (summary(served) === summary(before)) return;
  if (before) announceDifference(before, served);
  changes.dispatchEvent(new Event("change"));
}

function announceDifference(before, after) {
  const [old, fresh] = [before, after].map((models) => new Set(models.map(({ id }) => id)));
  const added = [...fresh].filter((id) => !old.has(id));
  const gone = [...old].filter((id) => !fresh.has(id));
  const sentences = [];
  if (added.length) sentences.push(`The server now serves ${inWords(added)}.`);
  if (gone.length) sentences.push(`It no longer serves ${inWords(gone)}.`);
  if (gone.length && !added.length) sentences.unshift("The server's models have changed.");
  if (sentences.length) news.announce(sentences.join(" "));
}

/** Asks for the list while the page is seen, and at once when the user comes back to it. */
export async function watchModels() {
  window.addEventListener("focus", refreshModels);
  document.addEventListener("visibilitychange", () => document.hidden || refreshModels());
  for (;;) {
    const rest = isAway ? OUTAGE_POLL_MILLISECONDS : POLL_MILLISECONDS;
    await new Promise((resolve) => setTimeout(resolve, rest));
    if (!document.hidden) await refreshModels();
  }
}

/** `action` is "load" or "unload". A load tells what a model can do. */
export async function changeModel(action, model) {
  await post(`v1/models/${action}`, { model });
  await refreshModels();
}

/** Such a model has still to be downloaded, or only a load can tell what its file does. */
export const isUnknown = (model) => model.purposes === null && !model.tasks.length;

/**
 * The served models in three groups, each in the server's order: `best` were made for a need,
 * `able` can meet it too, and of `unknown` it cannot be told yet.
 *
 * A need has its `task`, and a pattern of the `names` that such models have, by which an unknown
 * model is judged. With `isBest(model)`, it says itself which of the able ones are best.
 */
export function modelsFor({ task, names, isBest }) {
  const groups = { best: [], able: [], unknown: [] };
  for (const model of served ?? []) {
    const isLikely = isUnknown(model) && names?.test(model.id);
    if (isLikely || model.tasks.includes(task)) {
      const isMadeForIt = isBest ? isBest(model) : isLikely || model.purposes?.includes(task);
      groups[isMadeForIt ? "best" : "able"].push(model.id);
    } else if (isUnknown(model)) {
      groups.unknown.push(model.id);
    }
  }
  return groups;
}

/** The model that suits a need best, if any can meet it. */
export function bestModelFor(need) {
  const { best, able } = modelsFor(need);
  return best[0] ?? able[0];
}

export const VISION_NAMES = /vlm|vl\b|vision|llava|pixtral|moondream|docling|ocr|gemma-?3/i;

export const readsDocuments = (model) =>
  Boolean(model.purposes?.includes("ocr")) || /docling|ocr/i.test(model.id);
