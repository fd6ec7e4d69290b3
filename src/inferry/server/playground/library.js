// The stored chats: saving each as it changes, and the menu that opens and deletes them.

import { Conversation, FORMAT_VERSION } from "./conversation.js";
import { button, fill, h, menu } from "./dom.js";
import { Notice } from "./notices.js";
import { deleteChat, readChat, readHeader, readHeaders } from "./store.js";
import { saveJson } from "./transcript.js";

const OPEN_CHAT = `inferry-chat:${location.pathname}`; // Each browser tab has its own.
const NEWER = "A newer version of Inferry saved it.";
const COPIED = "Another window changed this chat too, so this one goes on as a copy.";
const DATE = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "short" });

function storageTrouble(error) {
  const loss = "so the latest of this chat will not survive a reload.";
  if (error?.name === "QuotaExceededError") {
    return `This browser's storage is full, ${loss} Export it, or delete other chats.`;
  }
  if (error?.name === "VersionError") {
    return `This browser's chats are those of a newer Inferry, ${loss}`;
  }
  return `This browser does not let the page store chats, ${loss}`;
}

/** Holds the open chat, as `current`. `show()` is called whenever another takes its place. */
export class Library {
  current = new Conversation();
  trouble = new Notice("error");
  news = new Notice("news");
  #list = h("ul.chats");
  menu = menu("Chats", this.#list);
  #runner;
  #show;
  #unsaved = new Set(); // A chat that could not be stored stays here, and so in the menu.
  #saving = null;
  #isSaveDue = false;
  #hasFailed = false;

  constructor(runner, show) {
    this.#runner = runner;
    this.#show = show;
    this.menu.addEventListener("toggle", () => this.menu.open && this.#drawList());
    window.addEventListener("focus", () => this.#catchUp());
    window.addEventListener("beforeunload", (event) => {
      if (this.#hasFailed) event.preventDefault();
    });
  }

  /** Opens the chat that this browser tab had, or else the latest. */
  async restore() {
    try {
      const headers = (await readHeaders()).filter(({ version }) => version === FORMAT_VERSION);
      const id = sessionStorage.getItem(OPEN_CHAT) ?? headers[0]?.id;
      if (headers.some((header) => header.id === id)) {
        this.current = await load(id);
        sessionStorage.setItem(OPEN_CHAT, id);
      }
    } catch (error) {
      this.trouble.show(storageTrouble(error));
    }
    this.#show();
  }

  /** Call it after each change to the open chat. */
  changed() {
    this.current.updated = Date.now();
    this.#unsaved.add(this.current);
    this.#saveSoon();
  }

  async startNew() {
    await this.#runner.stop();
    if (!this.current.title) return;
    await this.#switchTo(Object.assign(new Conversation(), { settings: this.current.settings }));
    this.changed();
  }

  /** One save is under way at a time, and changes that come meanwhile share the next. */
  #saveSoon() {
    this.#isSaveDue = true;
    this.#saving ??= this.#saveWhileDue().finally(() => (this.#saving = null));
  }

  async #saveWhileDue() {
    while (this.#isSaveDue) {
      this.#isSaveDue = false;
      let areAllStored = true;
      for (const conversation of [...this.#unsaved]) {
        if (!(await this.#save(conversation))) areAllStored = false;
      }
      this.#hasFailed = !areAllStored;
      if (areAllStored) this.trouble.clear();
    }
  }

  /** Resolves to whether the chat is stored. If it is not, the user is told why. */
  async #save(conversation) {
    this.#unsaved.delete(conversation);
    try {
      if (await conversation.save()) this.news.announce(COPIED);
    } catch (error) {
      this.#unsaved.add(conversation);
      this.#hasFailed = true;
      const rescue = button("Save .json", () => saveJson(conversation));
      this.trouble.show(storageTrouble(error), rescue);
      return false;
    }
    sessionStorage.setItem(OPEN_CHAT, this.current.id);
    return true;
  }

  async #switchTo(conversation) {
    await this.#runner.stop();
    const left = this.current;
    this.current = conversation;
    sessionStorage.setItem(OPEN_CHAT, conversation.id);
    this.news.clear();
    this.#show();
    const leftAnEmptyOne = !left.title && left.id !== conversation.id;
    if (leftAnEmptyOne) await this.#erase(left);
  }

  /** Shows what another window has added to the open chat. */
  async #catchUp() {
    const shown = this.current;
    const isIdle = () => this.current === shown && !this.#runner.busy && !this.#saving;
    if (!isIdle() || this.#unsaved.has(shown)) return;
    const header = await readHeader(shown.id).catch(() => null); // The next save will tell.
    if (header?.version !== FORMAT_VERSION || header.revision === shown.revision) return;
    const { updated } = shown;
    const fresh = await load(shown.id);
    if (!isIdle() || shown.updated !== updated) return;
    this.current = fresh;
    this.#show();
  }

  #inMemory() {
    return [...new Set([this.current, ...this.#unsaved])];
  }

  async #find(id) {
    return this.#inMemory().find((each) => each.id === id) ?? load(id);
  }

  async #erase(conversation) {
    await this.#saving;
    this.#unsaved.delete(conversation);
    await deleteChat(conversation.id).catch(() => {}); // Then it is still in the menu.
    this.#saveSoon(); // There may be room now.
  }

  async #open(id) {
    this.menu.open = false;
    if (id !== this.current.id) await this.#switchTo(await this.#find(id));
  }

  async #delete(id) {
    const conversation = await this.#find(id);
    if (conversation === this.current) await this.startNew();
    await this.#erase(conversation);
    const undo = button("Undo", async () => {
      await this.#switchTo(conversation);
      this.changed();
    });
    this.news.announce(`Deleted “${conversation.title}”.`, undo);
    await this.#drawList();
    this.menu.firstChild.focus();
  }

  async #drawList() {
    const held = this.#inMemory();
    const stored = await readHeaders().catch(() => []); // The trouble has been told already.
    const others = stored.filter(({ id }) => !held.some((each) => each.id === id));
    const chats = [...held, ...others].filter(({ title }) => title);
    chats.sort((a, b) => b.updated - a.updated);
    const rows = chats.map((chat) => this.#row(chat));
    fill(this.#list, rows.length ? rows : h("li.muted", "Your chats are kept in this browser."));
  }

  #row({ id, title, updated, version = FORMAT_VERSION }) {
    const disabled = version !== FORMAT_VERSION;
    const about = h("span.facts", disabled ? NEWER : DATE.format(updated));
    const orTell = (action) => () => action().catch((error) => this.trouble.showError(error));
    const open = orTell(() => this.#open(id));
    const remove = orTell(() => this.#delete(id));
    const isOpen = id === this.current.id;
    return h(
      "li",
      button([h("span", title), about], open, { disabled, "aria-current": isOpen && "true" }),
      button("Delete", remove, { disabled, class: "quiet", "aria-label": `Delete ${title}` }),
    );
  }
}

async function load(id) {
  const stored = await readChat(id);
  if (!stored.header) throw new Error("Another window has deleted that chat.");
  return Conversation.fromStore(stored);
}
