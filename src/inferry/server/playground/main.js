// The tabs. Each has its `content`. It may have a `runner` for its job, and a `fileHandler()` that
// gives the function for dropped and pasted files.

import { chat } from "./chat.js";
import { documents } from "./documents.js";
import { button, capitalized, fill, h, ignoreRepeatedClicks, indexAfterKey } from "./dom.js";
import { watchFiles } from "./files.js";
import { images } from "./images.js";
import { news, refreshModels, trouble, watchModels } from "./models.js";
import { pipelines } from "./pipelines.js";
import { status } from "./status.js";
import { viewChanged } from "./jobs.js";

const built = {
  chat: await chat(),
  documents: documents(),
  pipelines: pipelines(),
  images: images(),
  status: status(),
};
const tabs = Object.entries(built).map(([name, parts]) => {
  const tab = { name, ...parts };
  const label = capitalized(name);
  const id = `${name}-tab`;
  const panelId = `${name}-panel`;
  tab.button = button(label, () => show(tab), { role: "tab", id, "aria-controls": panelId });
  tab.panel = h("section", { role: "tabpanel", id: panelId, "aria-labelledby": id }, tab.content);
  return tab;
});
const tablist = document.querySelector("[role=tablist]");
let current;

function show(chosen) {
  current = chosen;
  for (const tab of tabs) {
    tab.panel.hidden = tab !== chosen;
    tab.button.tabIndex = tab === chosen ? 0 : -1;
    tab.button.setAttribute("aria-selected", tab === chosen);
  }
  history.replaceState(null, "", `#${chosen.name}`);
  viewChanged();
  refreshModels();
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
ignoreRepeatedClicks();

fill(document.querySelector("#banners"), trouble.element, news.element);
fill(
  tablist,
  tabs.map((tab) => tab.button),
);
fill(
  document.querySelector("main"),
  tabs.map((tab) => tab.panel),
);
showLinked();
watchModels();
