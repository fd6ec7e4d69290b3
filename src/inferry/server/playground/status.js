// The server as it runs: memory against the budget, workers and jobs.

import { Outage, cancel, get } from "./api.js";
import { button, fill, h, plural } from "./dom.js";
import { poll, stateInWords } from "./jobs.js";
import { changeModel, refreshModels, servedModels } from "./models.js";
import { Notice } from "./notices.js";

const POLL_MILLISECONDS = 1000;
// A job's row stays this long after its end, or the next job's Cancel would jump under the pointer.
const ENDED_MILLISECONDS = 3000;
const MODEL_STATES = {
  unloaded: "Not loaded",
  backoff: "Restarting after a crash",
  loading: "Loading",
  busy: "Busy",
  idle: "Ready",
};
// By the start of a job's id, unless its client chose the id.
const JOB_KINDS = {
  chatcmpl: "Chat",
  resp: "Chat",
  msg: "Chat",
  cmpl: "Completion",
  infill: "Completion",
  ollama: "Ollama request",
  ocr: "Document",
  img: "Image",
  pipeline: "Pipeline",
};

function bytes(count) {
  if (count >= 2 ** 30) return `${(count / 2 ** 30).toFixed(1)}\u00a0GiB`;
  const mebibytes = count / 2 ** 20;
  const decimals = mebibytes > 0 && mebibytes < 10 ? 1 : 0;
  return `${mebibytes.toFixed(decimals)}\u00a0MiB`;
}

const badge = (state, words) => h("span.state", { "data-state": state }, words);

/**
 * A table whose rows are updated in place, so that a button keeps the focus and text its selection.
 * `columns` maps a heading to what an item shows there; `action` gives its `[label, function]`,
 * with no function where there is nothing to do. An action is not begun again while it runs.
 */
function liveTable(title, emptyText, columns, action) {
  const rows = new Map();
  const headings = Object.keys(columns);
  const body = h("tbody");
  const head = h(
    "tr",
    headings.map((text) => h("th", text)),
    h("th", h("span.unseen", "Action")),
  );
  const table = h("table.grid.live", { "aria-label": title }, h("thead", head), body);
  const message = h("p.muted", emptyText);

  const canAct = (row) => row.act && !row.underWay.has(row.button.textContent);

  function addRow(key) {
    async function onclick() {
      if (!canAct(row)) return;
      const label = row.button.textContent;
      row.underWay.add(label);
      row.button.ariaDisabled = true;
      await row.act();
      row.underWay.delete(label);
      row.button.ariaDisabled = !canAct(row);
    }
    const cells = headings.map((text) => h("td", { "data-heading": text }));
    const row = { cells, button: button("", onclick), act: null, underWay: new Set() };
    row.element = body.appendChild(h("tr", row.cells, h("td.right", row.button)));
    rows.set(key, row);
    return row;
  }

  function update(items) {
    for (const [key, row] of rows) {
      if (items.has(key)) continue;
      rows.delete(key);
      row.element.remove();
    }
    for (const [key, item] of items) {
      const row = rows.get(key) ?? addRow(key);
      row.cells.forEach((cell, at) => {
        const fresh = h("td", columns[headings[at]](item));
        if (fresh.textContent !== cell.textContent) fill(cell, [...fresh.childNodes]);
      });
      const [label, act] = action(item);
      if (row.button.textContent !== label) row.button.textContent = label;
      row.button.setAttribute("aria-label", `${label} ${key}`);
      row.act = act;
      row.button.ariaDisabled = !canAct(row);
    }
    table.hidden = !items.size;
    message.hidden = items.size > 0;
  }

  table.hidden = true;
  return {
    element: h("section.card.stack", h("h2", title), message, h("div.scroll", table)),
    update,
  };
}

function memoryView({ budget, workers, server, cores }) {
  const reserved = budget.worker_bytes + budget.request_bytes;
  const resident = workers.reduce(
    (sum, each) => sum + each.memory.resident_bytes,
    server.resident_bytes,
  );
  const total = budget.total_bytes;
  const parts = [
    { name: "Workers", size: budget.worker_bytes, hue: 255 },
    { name: "Requests", size: budget.request_bytes, hue: 50 },
  ];
  const meter = {
    role: "meter",
    "aria-label": "Memory reserved",
    "aria-valuenow": reserved,
    "aria-valuemax": total,
    "aria-valuetext": `${bytes(reserved)} of ${bytes(total)}`,
  };
  const about = `Inferry ${server.version} · ${plural(cores, "core")} · pid ${server.pid}`;
  return [
    h("div.row", h("h2.grow", "Memory"), h("span.facts", about)),
    h("p", h("span.value", bytes(reserved)), ` reserved, of a budget of ${bytes(total)}`),
    h(
      "div.meter",
      meter,
      parts.map(({ size, hue }) => h("span", { "--share": size / total, "--hue": hue })),
    ),
    h(
      "div.row.facts",
      parts.map(({ name, size, hue }) => h("span.key", { "--hue": hue }, `${name} ${bytes(size)}`)),
      h("span", `Resident in the server and its workers: ${bytes(resident)}`),
    ),
  ];
}

const MODEL_COLUMNS = {
  Model: ({ model }) => h("strong", model),
  State: ({ state }) => badge(state, MODEL_STATES[state] ?? state),
  Backend: ({ worker }) => [worker?.backend, worker?.quantization].filter(Boolean).join(" "),
  Process: ({ worker }) => worker?.pid,
  Resident: ({ worker }) => worker && bytes(worker.memory.resident_bytes),
  Reserved: ({ worker }) => worker && bytes(worker.memory.reserved_bytes),
  Jobs: ({ jobCount }) => jobCount > 0 && plural(jobCount, "job"),
  Speed: ({ statistics: { decode_tokens_per_second: rate } }) =>
    rate > 0 && `${rate.toFixed(1)} tokens/s`,
};

function kindOf({ id, state, total }) {
  const [prefix] = id.split(/[-_]/);
  if (Object.hasOwn(JOB_KINDS, prefix)) return JOB_KINDS[prefix];
  if (state === "reading") return "Document";
  return total ? "Image" : "Request";
}

const JOB_COLUMNS = {
  Job: (job) => [h("strong", job.kind), h("code.facts", job.id)],
  Model: ({ model }) => model,
  State: (job) => badge(job.state, stateInWords(job)),
  Progress: ({ kind, step, total, completion_tokens: tokens }) => {
    if (total && kind === "Document") return `${step} of ${plural(total, "page")}`;
    if (total) return `step ${step} of ${total}`;
    return tokens > 0 ? plural(tokens, "token") : "";
  },
  Time: ({ seconds }) => `${seconds.toFixed(0)} s`,
};

const isRecent = (time) => Date.now() - time <= ENDED_MILLISECONDS;

export function status() {
  const refusal = new Notice("error");
  const failure = new Notice("error");
  const memory = h("section.card.stack", h("h2", "Memory"));
  const shownJobs = new Map();
  const models = liveTable("Models", "", MODEL_COLUMNS, ({ model, worker }) => [
    worker ? "Unload" : "Load",
    () => perform(() => changeModel(worker ? "unload" : "load", model)),
  ]);
  const jobs = liveTable("Jobs", "Nothing is running.", JOB_COLUMNS, ({ id, endedAt }) => [
    "Cancel",
    endedAt ? null : () => perform(() => cancelJob(id)),
  ]);

  function noteEnding(id, state) {
    const job = shownJobs.get(id);
    if (job) shownJobs.set(id, { ...job, state, endedAt: Date.now() });
  }

  async function cancelJob(id) {
    try {
      await cancel(id);
      noteEnding(id, "cancelled");
    } catch (error) {
      if (error.code !== "job_not_found") throw error; // It has ended, as the user wanted.
    }
  }

  async function perform(action) {
    refusal.clear();
    await action().catch((error) => refusal.showError(error));
    await refresh();
  }

  function showJobs(unfinished) {
    const ids = new Set(unfinished.map((job) => job.id));
    for (const job of unfinished) {
      // A list that was asked for before a cancellation may arrive after it.
      const shown = shownJobs.get(job.id);
      const wasJustCancelled = shown?.state === "cancelled" && isRecent(shown.endedAt);
      if (!wasJustCancelled) shownJobs.set(job.id, { ...job, kind: kindOf(job) });
    }
    for (const [id, { endedAt }] of shownJobs) {
      if (ids.has(id)) continue;
      if (!endedAt) noteEnding(id, "ended");
      else if (!isRecent(endedAt)) shownJobs.delete(id);
    }
    jobs.update(shownJobs);
  }

  function show(system, allJobs) {
    const unfinished = allJobs.filter((job) => !job.parent); // A document's pages are its parts.
    const workers = new Map(system.workers.map((worker) => [worker.model, worker]));
    const jobsByModel = Map.groupBy(unfinished, (job) => job.model);
    const known = new Map(system.models.map((each) => [each.model, each]));
    // The list also has the models that were pulled, and that no request has named yet.
    const names = new Set([...(servedModels() ?? []).map(({ id }) => id), ...known.keys()]);
    const entry = (model) => ({
      model,
      state: "unloaded",
      statistics: {},
      ...known.get(model),
      worker: workers.get(model),
      jobCount: jobsByModel.get(model)?.length,
    });
    fill(memory, memoryView(system));
    models.update(new Map([...names].map((name) => [name, entry(name)])));
    showJobs(unfinished);
  }

  async function refresh() {
    try {
      const [system, { data }] = await Promise.all([get("v1/system"), get("v1/jobs")]);
      show(system, data);
      failure.clear();
      content.classList.remove("stale");
    } catch (error) {
      content.classList.add("stale");
      if (error instanceof Outage) await refreshModels(); // The page's banner tells of it.
      else failure.showError(error);
    }
  }

  // Jobs come and go, so they lie last, where they move no other button.
  const cards = h("div.stack", memory, models.element, jobs.element);
  const content = h("div.stack", failure.element, refusal.element, cards);
  poll(content, POLL_MILLISECONDS, refresh);
  return { content };
}
