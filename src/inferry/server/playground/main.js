// The tabs. Each is `{content}`, with optionally its `work` and a `taker()` of files.

import { chat } from "./chat.js";
import { documents } from "./documents.js";
import { button, fill, h, moved } from "./dom.js";
import { watchFiles } from "./files.js";
import { images } from "./images.js";
import { refreshModels } from "./models.js";
import { pipelines } from "./pipelines.js";
import { status } from "./status.js";
import { viewChanged } from "./work.js";

const makers = { chat, documents, pipelines, images, status };
const tabs = Object.entries(makers).map(([name, make]) => {
  const tab = { name, ...make() };
  const label = name[0].toUpperCase() + name.slice(1);
  const [id, panelId] = [`${name}-tab`, `${name}-panel`];
  tab.button = button(label, () => show(tab), { role: "tab", id, "aria-controls": panelId });
  tab.panel = h("section", { role: "tabpanel", id: panelId, "aria-labelledby": id }, tab.content);
  return tab;
});
const tablist = document.querySelector("[role=tablist]");
const trouble = document.querySelector("#trouble");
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
    fill(trouble);
  } catch (error) {
    fill(
      trouble,
      error.message,
      " ",
      button("Try again", () => show(current)),
    );
  }
}

const showLinked = () => show(tabs.find(({ name }) => location.hash === `#${name}`) ?? tabs[0]);

tablist.addEventListener("keydown", (event) => {
  const tab = tabs[moved(event, tabs.indexOf(current), tabs.length)];
  tab?.button.focus();
  tab?.button.click();
});
document.addEventListener("keydown", (event) => {
  if (event.key === "Escape" && !event.defaultPrevented && !event.isComposing) current.work?.stop();
});
window.addEventListener("hashchange", showLinked);
watchFiles(() => current.taker?.());

fill(
  tablist,
  tabs.map((tab) => tab.button),
);
fill(
  document.querySelector("main"),
  tabs.map((tab) => tab.panel),
);
showLinked();
