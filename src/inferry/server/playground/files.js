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
export function chooser(label, attributes, take) {
  const input = h("input", { type: "file", hidden: true, ...attributes });
  input.onchange = () => {
    if (input.files.length) take([...input.files]);
    input.value = ""; // So that the same file can be chosen again.
  };
  return [button(label, () => input.click()), input];
}

/** Hands files that are dropped or pasted anywhere on the page to what `taker()` gives. */
export function watchFiles(taker) {
  const hasFiles = (transfer) => transfer.types.includes("Files");
  const highlight = (on) => document.body.classList.toggle("dropping", on);
  document.addEventListener("dragover", (event) => {
    if (!hasFiles(event.dataTransfer)) return;
    event.preventDefault(); // Or the browser would leave the page to show the file.
    event.dataTransfer.dropEffect = taker() ? "copy" : "none";
    highlight(Boolean(taker()));
  });
  document.addEventListener("dragleave", (event) => event.relatedTarget || highlight(false));
  document.addEventListener("drop", (event) => {
    highlight(false);
    if (!event.dataTransfer.files.length) return;
    event.preventDefault();
    taker()?.([...event.dataTransfer.files]);
  });
  document.addEventListener("paste", (event) => {
    const { files, types } = event.clipboardData;
    // An office program copies its text along with a picture of it.
    const isText = types.includes("text/plain") && types.includes("text/html");
    if (!files.length || isText || !taker()) return;
    event.preventDefault();
    taker()([...files]);
  });
}

export function save(name, text) {
  const href = URL.createObjectURL(new Blob([text], { type: "application/octet-stream" }));
  h("a", { href, download: name }).click();
  URL.revokeObjectURL(href);
}
