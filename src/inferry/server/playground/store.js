// Chats in the browser's IndexedDB.
//
// A chat is a small header and a list of parts. Only the parts that have changed are written, so
// a save does not grow with the chat or with its pictures. docs/playground.md describes the format.

const DATABASE = `inferry:${location.pathname}`; // Each server behind a proxy has its own.
const DATABASE_VERSION = 1;
const STORES = ["chats", "parts"];

let opening = null;

const resultOf = (request) =>
  new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });

async function openDatabase() {
  const request = indexedDB.open(DATABASE, DATABASE_VERSION);
  request.onupgradeneeded = () => {
    request.result.createObjectStore("chats", { keyPath: "id" });
    request.result.createObjectStore("parts"); // By the chat's id and the part's index.
  };
  const database = await resultOf(request);
  database.onclose = () => (opening = null); // The user has cleared the site's data.
  database.onversionchange = () => {
    database.close(); // Or a newer page would wait for this one for ever.
    opening = null;
  };
  return database;
}

/** Runs `work(chats, parts)` as one transaction, and resolves to its result once that is stored. */
async function transact(mode, work) {
  opening ??= openDatabase();
  const transaction = (await opening).transaction(STORES, mode);
  const ended = new Promise((resolve, reject) => {
    transaction.oncomplete = resolve;
    transaction.onabort = () => reject(transaction.error);
  });
  const stores = STORES.map((name) => transaction.objectStore(name));
  const [result] = await Promise.all([work(...stores), ended]);
  return result;
}

const partsFrom = (id, index) => IDBKeyRange.bound([id, index], [id, Infinity]);

/** Every chat's header, the latest first. */
export async function readHeaders() {
  const headers = await transact("readonly", (chats) => resultOf(chats.getAll()));
  return headers.sort((a, b) => b.updated - a.updated);
}

export const readHeader = (id) => transact("readonly", (chats) => resultOf(chats.get(id)));

/** `{header, parts}`. The header is undefined if there is no such chat. */
export const readChat = (id) =>
  transact("readonly", async (chats, parts) => ({
    header: await resultOf(chats.get(id)),
    parts: await resultOf(parts.getAll(partsFrom(id, 0))),
  }));

/**
 * Stores a chat. `before` is `{revision, parts}` as this page last read or wrote them. It resolves
 * to false, and stores nothing, if another page has stored the chat since then.
 */
export const writeChat = (header, list, before) =>
  transact("readwrite", async (chats, parts) => {
    const stored = await resultOf(chats.get(header.id));
    if (stored && stored.revision !== before.revision) return false;
    chats.put(header);
    list.forEach((part, index) => {
      if (!stored || part !== before.parts[index]) parts.put(part, [header.id, index]);
    });
    parts.delete(partsFrom(header.id, list.length));
    return true;
  });

export const deleteChat = (id) =>
  transact("readwrite", (chats, parts) => {
    chats.delete(id);
    parts.delete(partsFrom(id, 0));
  });
