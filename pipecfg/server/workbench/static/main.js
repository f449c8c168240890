// Shows the view that the address names.

import { takeTokenFromAddress } from "./api.js";
import { empty, h, isBusy, show } from "./dom.js";
import { filesView, fileView } from "./files.js";
import { pipelineView } from "./pipeline.js";
import { pipelinesView } from "./pipelines.js";
import { runsView, runView } from "./runs.js";
import { strategiesView } from "./strategies.js";

const VIEWS = {
  pipelines: [pipelinesView, pipelineView],
  files: [filesView, fileView],
  runs: [runsView, runView],
  strategies: [strategiesView, strategiesView],
};
const main = document.querySelector("main");
let current;

async function route() {
  takeTokenFromAddress();
  if (current?.isUnsaved() && !confirm("Leave this pipeline? Your changes are not saved.")) {
    history.pushState(null, "", current.hash);
    return;
  }
  current?.leaving.abort();
  const leaving = new AbortController();
  const visit = (current = { hash: location.hash, leaving, signal: leaving.signal, isUnsaved: () => false });
  const [section, part] = (location.hash.slice(2) || "pipelines").split("/");
  for (const link of document.querySelectorAll(".top nav a")) {
    link.ariaCurrent = link.hash === `#/${section}` ? "page" : null;
  }
  await show(main, async () => {
    if (!Object.hasOwn(VIEWS, section)) return empty("No such page", h("a", { href: "#/" }, "See the pipelines"));
    const name = part && decodeURIComponent(part);
    document.title = `${name || section} · pipecfg`;
    return VIEWS[section][name ? 1 : 0](name, visit).catch((error) => {
      if (error.isSilence) setTimeout(() => visit.signal.aborted || route(), 2000);
      throw error;
    });
  }, "Loading…");
  (main.querySelector(".index [aria-current]") ?? main).focus();
}

function setTheme(theme) {
  document.documentElement.dataset.theme = theme;
  document.querySelector("#theme").textContent = theme === "dark" ? "Light theme" : "Dark theme";
}

const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
setTheme(localStorage.getItem("pipecfg-theme") ?? system);
document.querySelector("#theme").addEventListener("click", () => {
  const theme = document.documentElement.dataset.theme === "dark" ? "light" : "dark";
  localStorage.setItem("pipecfg-theme", theme);
  setTheme(theme);
});
// A file that is dropped beside its target would take the place of the page.
for (const kind of ["dragover", "drop"]) {
  addEventListener(kind, (event) => event.dataTransfer.types.includes("Files") && event.preventDefault());
}
// A busy button does nothing, and the second click of a double click starts nothing.
addEventListener("click", (event) => {
  const control = event.target.closest("button");
  if (!control || !(isBusy(control) || (event.detail > 1 && control.matches(".primary, form > button")))) return;
  event.preventDefault();
  event.stopPropagation();
}, { capture: true });
addEventListener("hashchange", route);
addEventListener("beforeunload", (event) => current?.isUnsaved() && event.preventDefault());
route();
