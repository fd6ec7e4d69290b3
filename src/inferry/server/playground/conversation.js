// One chat: what was said, what is being written, and the messages that a model is sent.

import { randomId } from "./dom.js";
import { writeChat } from "./store.js";

export const FORMAT_VERSION = 1;
const TITLE_CHARACTERS = 80;
const PICTURE_LEFT_OUT = "[A picture was left out here.]";

/**
 * A turn is `{question, reply}`. A question is `{text, pictures}`, and a picture `{name, url}`.
 * A reply is the `record` of a `Reply`. Replace a question, a reply or the list of draft pictures,
 * and never change one: a save writes only those that are new.
 */
export class Conversation {
  id = randomId();
  updated = Date.now();
  model = null;
  settings = {}; // The text in each field of the settings.
  turns = [];
  draftText = "";
  draftPictures = [];
  firstSent = 0; // Earlier turns are left out of requests, since they outgrew the context.
  withoutPictures = false; // Whether pictures are left out for a model that cannot see.
  #stored = { revision: 0, parts: [] };

  static fromStore({ header, parts }) {
    const { id, updated, model, settings, draftText, firstSent, withoutPictures } = header;
    const fields = { id, updated, model, settings, draftText, firstSent, withoutPictures };
    const conversation = Object.assign(new Conversation(), fields, { draftPictures: parts[0] });
    conversation.#stored = { revision: header.revision, parts };
    for (let at = 1; at < parts.length; at += 2) {
      conversation.turns.push({ question: parts[at], reply: parts[at + 1] });
    }
    if (conversation.turns.at(-1)?.reply === null) conversation.takeBackQuestion();
    return conversation;
  }

  get revision() {
    return this.#stored.revision;
  }

  /** "" for a chat that holds nothing. */
  get title() {
    const { text, pictures } = this.turns[0]?.question ?? this.#draft;
    const words = text.trim().slice(0, TITLE_CHARACTERS).replace(/\s+/g, " ").toWellFormed();
    return words || (pictures[0]?.name ?? "");
  }

  get #draft() {
    return { text: this.draftText.trim(), pictures: this.draftPictures };
  }

  /** Whether the next request would have a picture. */
  get hasPictures() {
    const questions = this.turns.slice(this.firstSent).map((turn) => turn.question);
    return [...questions, this.#draft].some(({ pictures }) => pictures.length > 0);
  }

  /** Makes the draft the question of a new turn, and gives that turn. */
  ask() {
    this.turns.push({ question: this.#draft, reply: null });
    this.draftText = "";
    this.draftPictures = [];
    return this.turns.at(-1);
  }

  /** The last question got no reply, so it goes back to be changed or sent again. */
  takeBackQuestion() {
    const { text, pictures } = this.turns.pop().question;
    this.draftText = [text, this.draftText].filter(Boolean).join("\n");
    this.draftPictures = [...pictures, ...this.draftPictures];
  }

  /** In the form of `/v1/chat/completions`. */
  messages({ from = 0, withPictures = true } = {}) {
    const { system = "" } = this.settings;
    const messages = system.trim() ? [{ role: "system", content: system }] : [];
    for (const { question, reply } of this.turns.slice(from)) {
      messages.push({ role: "user", content: contentOf(question, withPictures) });
      if (reply) messages.push({ role: "assistant", content: reply.text });
    }
    return messages;
  }

  /**
   * Resolves to whether the chat had to become a copy, because another window had stored its own
   * changes. So neither window's work is lost.
   */
  async save() {
    const said = this.turns.flatMap(({ question, reply }) => [question, reply]);
    const parts = [this.draftPictures, ...said];
    const revision = this.revision + 1;
    const { title, updated, model, settings, draftText, firstSent, withoutPictures } = this;
    const fields = { title, updated, model, settings, draftText, firstSent, withoutPictures };
    const write = (id) =>
      writeChat({ version: FORMAT_VERSION, id, revision, ...fields }, parts, this.#stored);
    const isCopy = !(await write(this.id));
    if (isCopy) {
      this.id = randomId();
      await write(this.id);
    }
    this.#stored = { revision, parts };
    return isCopy;
  }
}

function contentOf({ text, pictures }, withPictures) {
  if (!pictures.length) return text;
  if (!withPictures) return [...pictures.map(() => PICTURE_LEFT_OUT), text].join("\n").trim();
  const parts = pictures.map(({ url }) => ({ type: "image_url", image_url: { url } }));
  return [...parts, { type: "text", text }];
}
