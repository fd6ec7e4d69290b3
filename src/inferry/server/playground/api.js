// Requests to the server. Paths are relative, so the page works under a proxy's prefix.

const KEY = "inferry-key";
let asking = null;

/** Resolves once a key has been entered. Requests that fail together share one question. */
function askForKey(refused) {
  asking ??= new Promise((resolve) => {
    const dialog = document.querySelector("#key");
    const input = dialog.querySelector("input");
    dialog.querySelector(".error").textContent = refused ? "The server refused that key." : "";
    dialog.onclose = () => asking && !dialog.open && dialog.showModal(); // Nothing works without.
    input.form.onsubmit = (event) => {
      event.preventDefault();
      sessionStorage.setItem(KEY, input.value.trim());
      input.value = "";
      asking = null;
      dialog.close();
      resolve();
    };
    dialog.showModal();
  });
  return asking;
}

/** A header's value is bytes, and the server compares those of UTF-8. */
const asBytes = (text) => String.fromCharCode(...new TextEncoder().encode(text));

async function send(path, { body, id, signal } = {}) {
  for (;;) {
    const key = sessionStorage.getItem(KEY);
    const headers = {
      ...(key && { Authorization: `Bearer ${asBytes(key)}` }),
      ...(id && { "X-Request-Id": id }),
      ...(body && { "Content-Type": "application/json" }),
    };
    const options = { method: body ? "POST" : "GET", body: JSON.stringify(body), headers, signal };
    const response = await fetch(path, options).catch((error) => {
      throw signal?.aborted ? error : new Error("The server does not answer. Is it running?");
    });
    if (response.ok) return response;
    const reply = await response.json().catch(() => null);
    if (response.status !== 401) {
      throw new Error(reply?.error?.message ?? `The server answered ${response.status}.`);
    }
    if (key === sessionStorage.getItem(KEY)) await askForKey(key !== null);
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
  let rest = "";
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    job.signal.throwIfAborted();
    if (done) throw new Error("The connection closed before the reply was complete.");
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const data = JSON.parse(line.slice("data: ".length));
      if (data.error) throw new Error(data.error.message);
      yield data;
    }
  }
}
