// The tabs. Each has its `content`. It may have a `runner` for its job, and a `fileHandler()` that
// gives the function for dropped and pasted files.

import { chat } from "./chat.js";
import { documents } from "./documents.js";
import { button, fill, h, indexAfterKey } from "./dom.js";
import { watchFiles } from "./files.js";
import { images } from "./images.js";
import { refreshModels } from "./models.js";
import { pipelines } from "./pipelines.js";
import { status } from "./status.js";
import { viewChanged } from "./jobs.js";

const tabBuilders = { chat, documents, pipelines, images, status };
const tabs = Object.entries(tabBuilders).map(([name, build]) => {
  const tab = { name, ...build() };
  const label = name[0].toUpperCase() + name.slice(1);
  const id = `${name}-tab`;
  const panelId = `${name}-panel`;
  tab.button = button(label, () => show(tab), { role: "tab", id, "aria-controls": panelId });
  tab.panel = h("section", { role: "tabpanel", id: panelId, "aria-labelledby": id }, tab.content);
  return tab;
});
const tablist = document.querySelector("[role=tablist]");
const pageError = document.querySelector("#trouble");
let current;

async function show(chosen) {
  current = chosen;
  for (const tab of tabs) {
    tab.panel.hidden = tab !== chosen;
    tab.button.tabIndex = tab === chosen ? 0 : -1;
    tab.button.setAttribute("aria-selected", tab === chosen);
  }
  history.replaceState(null, "", `#${chosen.name}`);
  viewChanged();
  try {
    await refreshModels();
    fill(pageError);
  } catch (error) {
    fill(
      pageError,
      error.message,
      " ",
      button("Try again", () => show(current)),
    );
  }
}

const showLinked = () => show(tabs.find(({ name }) => location.hash === `#${name}`) ?? tabs[0]);

tablist.addEventListener("keydown", (event) => {
  const tab = tabs[indexAfterKey(event, tabs.indexOf(current), tabs.length)];
  tab?.button.focus();
  tab?.button.click();
});
document.addEventListener("keydown", (event) => {
  const handledElsewhere = event.defaultPrevented || event.isComposing;
  if (event.key === "Escape" && !handledElsewhere) current.runner?.stop();
});
window.addEventListener("hashchange", showLinked);
watchFiles(() => current.fileHandler?.());

fill(
  tablist,
  tabs.map((tab) => tab.button),
);
fill(
  document.querySelector("main"),
  tabs.map((tab) => tab.panel),
);
showLinked();
