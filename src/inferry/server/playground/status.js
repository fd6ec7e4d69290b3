// The server as it runs: memory against the budget, workers and jobs.

import { cancel, get } from "./api.js";
import { button, fill, h, plural } from "./dom.js";
import { changeModel } from "./models.js";
import { poll } from "./jobs.js";

const POLL_MILLISECONDS = 1000;

function bytes(count) {
  if (count >= 2 ** 30) return `${(count / 2 ** 30).toFixed(1)}\u00a0GiB`;
  const mebibytes = count / 2 ** 20;
  const decimals = mebibytes > 0 && mebibytes < 10 ? 1 : 0;
  return `${mebibytes.toFixed(decimals)}\u00a0MiB`;
}

const badge = (state) => h("span.state", { "data-state": state }, state);

/**
 * A table whose rows are updated in place, so that a button keeps the focus and text its selection.
 * `columns` maps a heading to what an item shows there; `action` gives its `[label, function]`.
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

  function addRow(key) {
    const row = {
      cells: headings.map((text) => h("td", { "data-heading": text })),
      button: button(),
    };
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
      row.button.onclick = act;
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
  State: ({ state }) => badge(state),
  Backend: ({ worker }) => [worker?.backend, worker?.quantization].filter(Boolean).join(" "),
  PID: ({ worker }) => worker?.pid,
  Resident: ({ worker }) => worker && bytes(worker.memory.resident_bytes),
  Reserved: ({ worker }) => worker && bytes(worker.memory.reserved_bytes),
  Jobs: ({ running_jobs: running, queued_jobs: queued }) =>
    [running && `${running} running`, queued && `${queued} queued`].filter(Boolean).join(", "),
  Decode: ({ statistics: { decode_tokens_per_second: rate } }) =>
    rate > 0 && `${rate.toFixed(1)} tokens/s`,
};
const JOB_COLUMNS = {
  Job: ({ id }) => h("code", id),
  Model: ({ model }) => model,
  State: ({ state }) => badge(state),
  Progress: ({ step, total, completion_tokens: tokens }) => {
    if (total) return `step ${step} of ${total}`;
    return tokens > 0 ? plural(tokens, "token") : "";
  },
  Time: ({ seconds }) => `${seconds.toFixed(0)} s`,
};

export function status() {
  const refusal = h("p.error", { role: "alert" });
  const outage = h("p.error", { role: "alert" });
  const memory = h("section.card.stack");
  const models = liveTable("Workers", "", MODEL_COLUMNS, ({ model, worker }) => [
    worker ? "Unload" : "Load",
    () => perform(() => changeModel(worker ? "unload" : "load", model)),
  ]);
  const jobs = liveTable("Jobs", "Nothing is running.", JOB_COLUMNS, ({ id }) => [
    "Cancel",
    () => perform(() => cancel(id)),
  ]);

  async function perform(action) {
    refusal.textContent = "";
    try {
      await action();
    } catch ({ message }) {
      refusal.textContent = message;
    }
    await refresh();
  }

  async function refresh() {
    try {
      const [system, { data }] = await Promise.all([get("v1/system"), get("v1/jobs")]);
      const workers = new Map(system.workers.map((worker) => [worker.model, worker]));
      const entry = (each) => [each.model, { ...each, worker: workers.get(each.model) }];
      fill(memory, memoryView(system));
      models.update(new Map(system.models.map(entry)));
      jobs.update(new Map(data.map((job) => [job.id, job])));
      outage.textContent = "";
    } catch ({ message }) {
      if (outage.textContent !== message) outage.textContent = message;
    }
  }

  const content = h("div.stack", outage, refusal, memory, models.element, jobs.element);
  poll(content, POLL_MILLISECONDS, refresh);
  return { content };
}
