// Files in, by a dialog, a drop or a paste; and files out.

import { button, h } from "./dom.js";

export const dataUri = (file) =>
  new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Error(`${file.name} cannot be read.`));
    reader.readAsDataURL(file);
  });

/** A button that opens the file dialog. */
export function fileButton(label, attributes, onFiles) {
  const input = h("input", { type: "file", hidden: true, ...attributes });
  input.onchange = () => {
    if (input.files.length) onFiles([...input.files]);
    input.value = ""; // So that the same file can be chosen again.
  };
  return [button(label, () => input.click()), input];
}

/**
 * Watches the whole page for dropped and pasted files. `fileHandler()` gives the function that
 * gets them, or nothing while files are not wanted.
 */
export function watchFiles(fileHandler) {
  const hasFiles = (transfer) => transfer.types.includes("Files");
  const highlight = (on) => document.body.classList.toggle("dropping", on);
  document.addEventListener("dragover", (event) => {
    if (!hasFiles(event.dataTransfer)) return;
    event.preventDefault(); // Or the browser would leave the page to show the file.
    event.dataTransfer.dropEffect = fileHandler() ? "copy" : "none";
    highlight(Boolean(fileHandler()));
  });
  document.addEventListener("dragleave", (event) => {
    const leftThePage = !event.relatedTarget;
    if (leftThePage) highlight(false);
  });
  document.addEventListener("drop", (event) => {
    highlight(false);
    if (!event.dataTransfer.files.length) return;
    event.preventDefault();
    fileHandler()?.([...event.dataTransfer.files]);
  });
  document.addEventListener("paste", (event) => {
    const { files, types } = event.clipboardData;
    // An office program copies its text along with a picture of it.
    const isText = types.includes("text/plain") && types.includes("text/html");
    if (!files.length || isText || !fileHandler()) return;
    event.preventDefault();
    fileHandler()([...files]);
  });
}

export function save(name, text) {
  const href = URL.createObjectURL(new Blob([text], { type: "application/octet-stream" }));
  h("a", { href, download: name }).click();
  URL.revokeObjectURL(href);
}

/** Throws if the browser refuses. */
export async function copyText(text) {
  if (navigator.clipboard) return navigator.clipboard.writeText(text);
  // A page that comes over plain HTTP from another machine has only the older way.
  const focused = document.activeElement;
  const area = document.body.appendChild(h("textarea.unseen", text));
  area.select();
  const copied = document.execCommand("copy");
  area.remove();
  focused.focus();
  if (!copied) throw new Error("The browser refused to copy.");
}

const COPIED_MILLISECONDS = 2000;

/** A button that copies what `text()` gives, and says whether that worked. */
export function copyButton(label, text, attributes = {}) {
  async function copy() {
    element.textContent = await copyText(text()).then(
      () => "Copied",
      () => "The browser refused",
    );
    setTimeout(() => (element.textContent = label), COPIED_MILLISECONDS);
  }
  const element = button(label, copy, { "aria-live": "polite", ...attributes });
  return element;
}
