// Text to image, with the job's progress.

import { get, post } from "./api.js";
import { field, fill, form, h, numberInput, numberOf, promptInput, secondsSince } from "./dom.js";
import { JobRunner, poll, stateInWords } from "./jobs.js";
import { ModelPicker } from "./picker.js";

const NEED = {
  task: "text-to-image",
  purpose: "image generation",
  example: "black-forest-labs/FLUX.2-klein-4B",
  extra: "image",
  names: /flux|diffusion|sdxl|sd-?turbo|z-image|qwen-image|sana/i,
};
const SIZE = "\\s*\\d+\\s*[xX×]\\s*\\d+\\s*";
const POLL_MILLISECONDS = 300;

function figure(prompt, { b64_json, seed, flagged }) {
  const src = `data:image/png;base64,${b64_json}`;
  const link = h("a", { href: src, download: `seed-${seed}.png` }, "Save");
  const flag = flagged && h("span.flag", "Blanked by the safety checker");
  return h(
    "figure",
    h("img", { src, alt: prompt }),
    h("figcaption", h("p", prompt), h("p.facts", `seed ${seed} · `, link), flag),
  );
}

export function images() {
  const runner = new JobRunner("Generate", "img");
  const placeholder = "Default";
  const prompt = promptInput({ rows: 4, required: true, placeholder: "A red barn at dusk" });
  const negative = h("input");
  const size = h("input", { placeholder, pattern: SIZE, title: "Such as 768x512" });
  const numbers = {
    steps: { label: "Steps", input: numberInput({ min: 1, placeholder }) },
    guidance: { label: "Guidance", input: numberInput({ min: 0, step: "any", placeholder }) },
    seed: { label: "Seed", input: numberInput({ min: 0, placeholder: "Random" }) },
    n: { label: "Pictures", input: numberInput({ min: 1, value: 1 }) },
  };
  const progress = h("progress", { "aria-label": "Progress", hidden: true });
  const state = h("p.facts", { role: "status" }, "Pictures will appear here.");
  const gallery = h("div.gallery");
  const main = h("div.stack");
  const picker = new ModelPicker(NEED, main, { hasWork: () => gallery.hasChildNodes() });
  const inputs = form(
    ".card.stack",
    generate,
    field("Prompt", prompt),
    field("Negative prompt", negative),
    h(
      "div.fields",
      field("Size", size),
      Object.values(numbers).map(({ label, input }) => field(label, input)),
    ),
    h("div.row", runner.buttons),
    runner.error.element,
  );
  const output = h("div.card.stack.output", state, progress, gallery);
  const toolbar = h("div.toolbar", picker.field);
  fill(main, toolbar, picker.notice.element, h("div.split", inputs, output));

  function showProgress(job) {
    const { step, total } = job;
    const steps = total > 1 ? `, step ${step} of ${total}` : "…";
    state.textContent = stateInWords(job) + steps;
    if (total > 1) Object.assign(progress, { max: total, value: step });
    else progress.removeAttribute("value");
  }

  async function draw(job) {
    const body = {
      model: picker.require(),
      prompt: prompt.value,
      negative_prompt: negative.value || undefined,
      size: size.value.match(/\d+/g)?.join("x"),
      response_format: "b64_json", // A URL would not know a proxy's prefix.
    };
    for (const [name, { input }] of Object.entries(numbers)) body[name] = numberOf(input);
    async function refreshProgress() {
      const jobs = await get("v1/jobs").catch(() => null); // The request itself reports a failure.
      const ours = jobs?.data.find(({ id }) => id === job.id);
      if (ours && !job.signal.aborted) showProgress(ours);
    }
    const pending = post("v1/images/generations", body, job);
    poll(main, POLL_MILLISECONDS, refreshProgress, job.signal);
    const reply = await pending;
    gallery.prepend(...reply.data.map((picture) => figure(body.prompt, picture)));
    gallery.firstChild.scrollIntoView({ block: "nearest" }); // On a phone, it lies below the form.
  }

  function generate() {
    if (runner.busy) return;
    const began = performance.now();
    showProgress({ state: "queued" });
    progress.hidden = false;
    runner.run(draw, (outcome) => {
      const done = `Done in ${secondsSince(began).toFixed(1)} s`;
      state.textContent = { done, stopped: "Stopped", failed: "Failed" }[outcome];
      progress.hidden = true;
    });
  }

  return { content: [picker.empty, main], runner };
}
