// Requests to the server. Paths are relative, so the page works under a proxy's prefix.

const KEY_ITEM = "inferry-key";
let keyQuestion = null; // A promise, while the dialog is open.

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
      throw signal?.aborted ? error : new Error("The server does not answer. Is it running?");
    });
    if (response.ok) return response;
    const reply = await response.json().catch(() => null);
    if (response.status !== 401) {
      throw new Error(reply?.error?.message ?? `The server answered ${response.status}.`);
    }
    if (key === sessionStorage.getItem(KEY_ITEM)) await askForKey(key !== null);
  }
}

export const get = async (path) => (await send(path)).json();

/** A `job` is `{id, signal}`. An abort closes the connection, and the server ends the job. */
export const post = async (path, body, job) => (await send(path, { body, ...job })).json();

export const cancel = (id) => post(`v1/jobs/${encodeURIComponent(id)}/cancel`, {});

/** Yields the data of each server-sent event. */
export async function* events(path, body, job) {
  const response = await send(path, { body: { ...body, stream: true }, ...job });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let partialLine = "";
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    job.signal.throwIfAborted();
    if (done) throw new Error("The connection closed before the reply was complete.");
    const lines = (partialLine + value).split("\n");
    partialLine = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const data = JSON.parse(line.slice("data: ".length));
      if (data.error) throw new Error(data.error.message);
      yield data;
    }
  }
}
