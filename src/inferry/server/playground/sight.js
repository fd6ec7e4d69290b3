// What to do when a chat has pictures, and its model cannot see.

import { button } from "./dom.js";
import { VISION_NAMES, bestModelFor, isUnknown, modelsFor } from "./models.js";
import { readsDocuments, servedModels } from "./models.js";

const NEED = { task: "vision", names: VISION_NAMES, isBest: (model) => !readsDocuments(model) };
const SERVE_ONE =
  "No served model sees pictures. Start the server with one: " +
  "`inferry serve -m HuggingFaceTB/SmolVLM-256M-Instruct`";
const MOST_OFFERED = 3;

/** Whether the model is known not to see. One that has not loaded yet may. */
export function isBlind(name) {
  const model = servedModels()?.find(({ id }) => id === name);
  return Boolean(model) && !isUnknown(model) && !model.tasks.includes("vision");
}

export const bestVisionModel = () => bestModelFor(NEED);

/** Says on `notice` that the model cannot see, with a button for each way on. */
export function offerWaysOn(notice, model, { switchTo, leaveOut }) {
  const seeing = bestVisionModel();
  const unknown = seeing ? [] : modelsFor(NEED).unknown.slice(0, MOST_OFFERED);
  let text = `${model} cannot see pictures.`;
  if (unknown.length) text += " A model that has not loaded yet may.";
  else if (!seeing) text += ` ${SERVE_ONE}`;
  notice.show(
    text,
    seeing && button(`Switch to ${seeing}`, () => switchTo(seeing)),
    unknown.map((name) => button(`Try ${name}`, () => switchTo(name))),
    button("Go on without pictures", leaveOut),
  );
}
