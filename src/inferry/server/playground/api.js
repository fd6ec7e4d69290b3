// Requests to the server. Paths are relative, so the page works under a proxy's prefix.

const KEY_ITEM = "inferry-key";
let keyQuestion = null; // A promise, while the dialog is open.

/** The server said no. `code` is the kind of error, and `param` the field that was wrong. */
export class Refusal extends Error {
  constructor({ message, code, param }) {
    super(message);
    Object.assign(this, { code, param });
  }
}

/** The server has gone. An error of this kind is out of date once the server is back. */
export class Outage extends Error {}

const NO_ANSWER = "The request did not reach the server.";
const GATEWAY_STATUSES = [502, 503, 504]; // A proxy answers so for a server that is away.

function failureOf(status, reply) {
  if (typeof reply?.error?.message !== "string") {
    if (GATEWAY_STATUSES.includes(status)) return new Outage(NO_ANSWER);
    if (status === 413) return new Error("The request is too large for the server or its proxy.");
    return new Error(`The server could not answer (HTTP status ${status}).`);
  }
  if (reply.error.code === "shutting_down") return new Outage("The server is shutting down.");
  return new Refusal(reply.error);
}

/** Resolves once a key has been entered. Requests that fail together share one question. */
function askForKey(refused) {
  keyQuestion ??= new Promise((resolve) => {
    const dialog = document.querySelector("#key");
    const input = dialog.querySelector("input");
    dialog.querySelector(".error").textContent = refused ? "The server refused that key." : "";
    dialog.onclose = () => {
      if (keyQuestion && !dialog.open) dialog.showModal(); // Nothing works without a key.
    };
    input.form.onsubmit = (event) => {
      event.preventDefault();
      sessionStorage.setItem(KEY_ITEM, input.value.trim());
      input.value = "";
      keyQuestion = null;
      dialog.close();
      resolve();
    };
    dialog.showModal();
  });
  return keyQuestion;
}

/** A header's value is bytes, and the server compares those of UTF-8. */
const asBytes = (text) => String.fromCharCode(...new TextEncoder().encode(text));

async function send(path, { body, id, signal } = {}) {
  for (;;) {
    const key = sessionStorage.getItem(KEY_ITEM);
    const headers = {};
    if (key) headers.Authorization = `Bearer ${asBytes(key)}`;
    if (id) headers["X-Request-Id"] = id;
    if (body) headers["Content-Type"] = "application/json";
    const options = { method: body ? "POST" : "GET", body: JSON.stringify(body), headers, signal };
    const response = await fetch(path, options).catch((error) => {
      throw signal?.aborted ? error : new Outage(NO_ANSWER);
    });
    if (response.ok) return response;
    const reply = await response.json().catch(() => null);
    if (response.status !== 401) throw failureOf(response.status, reply);
    if (key === sessionStorage.getItem(KEY_ITEM)) await askForKey(key !== null);
  }
}

const CUT_SHORT = "The connection closed before the reply was complete.";

async function readJson(response) {
  const text = await response.text().catch(() => {
    throw new Outage(CUT_SHORT);
  });
  try {
    return JSON.parse(text);
  } catch {
    throw new Error("The reply is not Inferry's. Does another program have this address?");
  }
}

export const get = async (path) => readJson(await send(path));

/** A `job` is `{id, signal}`. An abort closes the connection, and the server ends the job. */
export const post = async (path, body, job) => readJson(await send(path, { body, ...job }));

export const cancel = (id) => post(`v1/jobs/${encodeURIComponent(id)}/cancel`, {});

/** Yields the data of each server-sent event. */
export async function* events(path, body, job) {
  const response = await send(path, { body: { ...body, stream: true }, ...job });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let partialLine = "";
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    job.signal.throwIfAborted();
    if (done) throw new Outage(CUT_SHORT);
    const lines = value.split("\n");
    lines[0] = partialLine + lines[0];
    partialLine = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const data = JSON.parse(line.slice("data: ".length));
      if (data.error) throw failureOf(response.status, data);
      yield data;
    }
  }
}
