// A chat as a file, or as text to paste.

import { button, menu } from "./dom.js";
import { copyButton, save } from "./files.js";

const EXPORT_VERSION = 1;

/** A file holds the pictures themselves. Text to paste only names them. */
function asMarkdown({ settings, turns }, { withPictures }) {
  function picture({ name, url }) {
    const label = name.replace(/[[\]\\]/g, "\\$&");
    return withPictures ? `![${label}](${url})` : `[Picture: ${label}]`;
  }
  const parts = settings.system?.trim() ? ["## System", settings.system] : [];
  for (const { question, reply } of turns) {
    parts.push("## You", ...question.pictures.map(picture), question.text);
    if (!reply) continue;
    const reasoning = reply.reasoning.trim().replace(/^/gm, "> ");
    parts.push(`## ${reply.model}`, reply.reasoning.trim() && reasoning, reply.text);
  }
  return `${parts.filter(Boolean).join("\n\n")}\n`;
}

function fileName({ title }, extension) {
  const words = title.toLowerCase().match(/[\p{L}\p{M}\p{N}]+/gu) ?? [];
  return `${words.slice(0, 6).join("-") || "chat"}.${extension}`;
}

/** The `model` and `messages` of a request to `/v1/chat/completions`. */
export function saveJson(conversation) {
  const { model } = conversation;
  const exported = { version: EXPORT_VERSION, model, messages: conversation.messages() };
  save(fileName(conversation, "json"), JSON.stringify(exported, null, 2));
}

function saveMarkdown(conversation) {
  save(fileName(conversation, "md"), asMarkdown(conversation, { withPictures: true }));
}

/** `current()` gives the chat. */
export function exportMenu(current) {
  const element = menu(
    "Export",
    copyButton("Copy as Markdown", () => asMarkdown(current(), { withPictures: false })),
    button("Save .md", () => saveMarkdown(current())),
    button("Save .json", () => saveJson(current())),
  );
  element.classList.add("narrow");
  return element;
}
