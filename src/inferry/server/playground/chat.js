// Streamed chat, with pictures. It is stored as it changes.

import { events } from "./api.js";
import { button, field, fill, form, h, menu, numberInput, numberOf } from "./dom.js";
import { promptInput, segmentedControl } from "./dom.js";
import { dataUri, fileButton } from "./files.js";
import { JobRunner } from "./jobs.js";
import { Library } from "./library.js";
import { isUnknown, readsDocuments } from "./models.js";
import { Notice } from "./notices.js";
import { ModelPicker } from "./picker.js";
import { preference } from "./preferences.js";
import { Reply } from "./reply.js";
import { bestVisionModel, isBlind, offerWaysOn } from "./sight.js";
import { legend } from "./tokens.js";
import { exportMenu } from "./transcript.js";

const NEED = {
  task: "text",
  purpose: "chat",
  example: "HuggingFaceTB/SmolLM2-360M-Instruct",
  names: /^(?!.*(embed|rerank|e5-)).*(instruct|chat|-it\b|gguf|llama|qwen|gemma|smol|mistral)/i,
  // A model with no reply format has no chat template.
  isBest: (model) => !readsDocuments(model) && (isUnknown(model) || model.reply_format !== null),
};
const STARTERS = [
  "Why is the sky blue?",
  "Write a haiku about a ferry.",
  "Reverse a list in Python.",
];
const VIEWS = ["Tokens", "Markdown"];
const ALTERNATIVES = 5;
const SAVE_MILLISECONDS = 500; // While a reply arrives.

const thumbnail = ({ url, name }) => h("img.thumbnail", { src: url, alt: name });

const questionView = ({ text, pictures }) =>
  h("article.question", h("div.row", pictures.map(thumbnail)), h("p", text));

function settingsMenu(inputs) {
  return menu(
    "Settings",
    field("System prompt", inputs.system),
    h(
      "div.fields",
      field("Temperature", inputs.temperature),
      field("Max tokens", inputs.maxTokens),
      field("Seed", inputs.seed),
    ),
  );
}

export async function chat() {
  let replies = [];
  const runner = new JobRunner("Send", "chatcmpl");
  const library = new Library(runner, showConversation);
  const current = () => library.current;
  const input = promptInput({ "aria-label": "Message", placeholder: "Ask something…", rows: 2 });
  const settingInputs = {
    system: h("textarea", { rows: 3 }),
    temperature: numberInput({ min: 0, max: 2, step: "any", placeholder: "The model's" }),
    maxTokens: numberInput({ min: 1, placeholder: "The model's" }),
    seed: numberInput({ min: 0, placeholder: "Random" }),
  };
  const settings = settingsMenu(settingInputs);
  const exports = exportMenu(current);
  const attached = h("div.row.attached");
  const announcer = h("p.unseen", { role: "status" });
  const pictureNotice = new Notice("news");
  const leftOutNotice = new Notice("news");
  const welcome = h(
    "div.welcome",
    h("h2", "See how sure the model is of every token"),
    h("p.muted", "Point at a token of a reply, or reach it with Tab and the arrows."),
    h(
      "div.row",
      STARTERS.map((text) => button(text, () => start(text))),
    ),
  );
  const turns = h("div.turns");
  const log = h("div.log", turns);
  const chosenView = preference("chat-view");
  const main = h("div.chat", { "data-view": chosenView.get() ?? VIEWS[0] });
  const picker = new ModelPicker(NEED, main, {
    hasWork: () => Boolean(current().title),
    onChange: drawNotices,
  });
  const views = segmentedControl("Show replies as", VIEWS, main.dataset.view, (view) => {
    main.dataset.view = view;
    chosenView.set(view);
    for (const reply of replies) reply.draw();
  });
  const composer = form(
    ".composer",
    send,
    attached,
    input,
    h(
      "div.row",
      fileButton("Add image", { accept: "image/*", multiple: true }, attach),
      h("span.hint.grow", "Enter sends · Shift+Enter starts a line · Esc stops"),
      runner.buttons,
    ),
  );
  const newChat = button("New chat", () => library.startNew().then(() => input.focus()));
  const notices = [library.trouble, library.news, picker.notice, pictureNotice, leftOutNotice];
  fill(
    main,
    h("div.toolbar", picker.field, views, settings, exports, library.menu, newChat),
    log,
    h(
      "div.dock",
      [...notices, runner.error].map((notice) => notice.element),
      composer,
      legend(),
      announcer,
    ),
  );
  input.addEventListener("input", () => edit({ draftText: input.value }));
  picker.select.addEventListener("change", () => edit({ model: picker.value }));
  settings.addEventListener("input", () => {
    const entries = Object.entries(settingInputs).map(([name, { value }]) => [name, value]);
    edit({ settings: Object.fromEntries(entries) });
  });

  /** Changes the open chat, and stores it. */
  function edit(fields) {
    Object.assign(current(), fields);
    library.changed();
  }

  function showConversation() {
    const conversation = current();
    replies = conversation.turns.map((turn) => Reply.fromRecord(turn.reply));
    const turnView = ({ question }, at) => [questionView(question), replies[at].element];
    fill(turns, conversation.turns.map(turnView));
    for (const reply of replies) reply.draw();
    for (const [name, each] of Object.entries(settingInputs)) {
      each.value = conversation.settings[name] ?? "";
    }
    runner.error.clear();
    picker.want(conversation.model);
    drawDraft();
    scrollToEnd();
  }

  const scrollToEnd = () => (log.scrollTop = log.scrollHeight);

  function drawDraft() {
    const { draftText, draftPictures } = current();
    const removeButton = (picture) => {
      function remove() {
        edit({ draftPictures: current().draftPictures.filter((each) => each !== picture) });
        drawDraft();
        input.focus();
      }
      return button([thumbnail(picture), "×"], remove, { "aria-label": `Remove ${picture.name}` });
    };
    input.value = draftText;
    fill(attached, draftPictures.map(removeButton));
    if (current().turns.length) welcome.remove();
    else turns.append(welcome);
    exports.hidden = !current().turns.length;
    drawNotices();
  }

  const cannotSeePictures = () => current().hasPictures && isBlind(picker.value);

  function switchTo(model) {
    picker.want(model);
    edit({ model });
  }

  /** Each of these changes what the model is sent, and gives the focus back to the message. */
  const choice = (fields) => () => {
    edit(fields);
    runner.error.clear();
    drawNotices();
    input.focus();
  };

  /** Says what the model will not be sent, and what stands in the way of the next message. */
  function drawNotices() {
    const { firstSent, withoutPictures } = current();
    if (!cannotSeePictures()) {
      pictureNotice.clear();
    } else if (withoutPictures) {
      pictureNotice.show(`${picker.value} cannot see, so it gets this chat without the pictures.`);
    } else {
      const leaveOut = choice({ withoutPictures: true });
      offerWaysOn(pictureNotice, picker.value, { switchTo, leaveOut });
    }
    if (firstSent) {
      const exchanges = firstSent === 1 ? "exchange" : `${firstSent} exchanges`;
      const text = `The model gets this chat without its first ${exchanges}.`;
      leftOutNotice.show(text, button("Send it all", choice({ firstSent: 0 })));
    } else {
      leftOutNotice.clear();
    }
  }

  function start(text) {
    edit({ draftText: [current().draftText, text].filter(Boolean).join("\n") });
    drawDraft();
    input.focus();
    send();
  }

  /** A picture moves the chat to a model that sees, if there is one. */
  async function attach(files) {
    try {
      const other = files.find((file) => !file.type.startsWith("image/"));
      if (other) throw new Error(`${other.name} is not an image. The Documents tab reads PDFs.`);
      const read = async (file) => ({ name: file.name, url: await dataUri(file) });
      const added = await Promise.all(files.map(read));
      edit({ draftPictures: [...current().draftPictures, ...added], withoutPictures: false });
    } catch (error) {
      runner.error.showError(error);
      return;
    }
    const blind = picker.value;
    if (isBlind(blind) && bestVisionModel()) {
      switchTo(bestVisionModel());
      picker.notice.announce(`${blind} cannot see pictures, so the model is now ${picker.value}.`);
    }
    runner.error.clear();
    drawDraft();
  }

  async function stream(turn, reply, job) {
    const model = picker.require();
    const body = {
      model,
      messages: current().messages({ from: current().firstSent, withPictures: !isBlind(model) }),
      temperature: numberOf(settingInputs.temperature),
      max_tokens: numberOf(settingInputs.maxTokens),
      seed: numberOf(settingInputs.seed),
      logprobs: true,
      top_logprobs: ALTERNATIVES,
    };
    let frame = null;
    let savedAt = -Infinity;
    for await (const { choices } of events("v1/chat/completions", body, job)) {
      if (frame === null) {
        const atBottom = log.scrollHeight - log.scrollTop - log.clientHeight < 48;
        frame = requestAnimationFrame(() => {
          frame = null;
          reply.draw();
          if (atBottom) scrollToEnd();
        });
      }
      reply.add(choices[0]);
      if (!reply.isEmpty && performance.now() - savedAt > SAVE_MILLISECONDS) {
        savedAt = performance.now();
        turn.reply = reply.recordSoFar;
        library.changed();
      }
    }
  }

  function send() {
    const { draftText, draftPictures, withoutPictures } = current();
    if (runner.busy || !(draftText.trim() || draftPictures.length)) return;
    if (cannotSeePictures() && !withoutPictures) {
      pictureNotice.element.querySelector("button").focus();
      return;
    }
    const turn = current().ask();
    const question = questionView(turn.question);
    const reply = new Reply(picker.value);
    if (picker.value) switchTo(picker.value); // From now on, the chat keeps to this model.
    replies.push(reply);
    turns.append(question, reply.element);
    announcer.textContent = "";
    drawDraft();
    scrollToEnd();

    function finish(outcome, error) {
      if (outcome === "done" || !reply.isEmpty) {
        reply.finish(outcome);
        turn.reply = reply.record;
        announcer.textContent = reply.record.text;
      } else {
        question.remove();
        replies.pop().element.remove();
        current().takeBackQuestion();
        drawDraft();
      }
      library.changed();
      if (error?.code === "context_length_exceeded") offerToShorten(error);
    }
    runner.run((job) => stream(turn, reply, job), finish);
  }

  /** Or else every later message of a long chat would fail. */
  function offerToShorten(error) {
    const { firstSent, turns: all } = current();
    if (firstSent === all.length) return;
    const shorten = choice({ firstSent: Math.ceil((firstSent + all.length) / 2) });
    const sendShorter = button("Leave out the oldest half", () => {
      shorten();
      send();
    });
    runner.error.showError(error, sendShorter);
  }

  await library.restore();
  // The log has no height until its tab is first shown.
  new IntersectionObserver(([{ isIntersecting }], observer) => {
    if (!isIntersecting) return;
    scrollToEnd();
    observer.disconnect();
  }).observe(log);
  return {
    content: [picker.empty, main],
    runner,
    fileHandler: () => (main.hidden ? null : attach),
  };
}
