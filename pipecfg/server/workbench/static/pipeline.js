// One pipeline: its steps, the editor, and the panels beside it.

import { get, pipelinePath, post } from "./api.js";
import { suggestions } from "./completion.js";
import { openDocument } from "./document.js";
import { button, counted, empty, fill, h, href, pill, problem, show } from "./dom.js";
import { createEditor } from "./editor.js";
import { graph } from "./graph.js";
import { headView } from "./result.js";
import { runPanel, settingsForm } from "./running.js";
import { runList } from "./runs.js";
import { askToDelete, askToRename } from "./saving.js";
import { tabs } from "./tabs.js";

const CHECK_AFTER = 350; // ms without typing

export async function pipelineView(name, visit) {
  const [file, strategies, schema] = await Promise.all([pipelinePath(name), "strategies", "schema"].map(get));
  const known = { schema, steps: [], results: {}, files: [], environment: Object.keys(file.environment) };
  const editor = createEditor(file.text, { complete, onGutter: (line) => preview(atLine(line)), onFocus: listFiles });
  const source = openDocument(file, editor, onSaved);
  const settings = settingsForm(file.environment, { onSubmit: run, onChange: () => markRows(true) });
  const runButton = button("Run", run, "primary");
  const runner = runPanel(name, {
    goTo: editor.goTo, onBusy: (isBusy) => (runButton.disabled = isBusy), onFound: () => panels.open("Run"),
  });
  const outline = h("nav.outline", { "aria-label": "Steps" });
  const faults = h("section.faults", { "aria-label": "Faults", "aria-live": "polite" });
  const rows = h("div", {}, empty("See any step's first rows", "Click a step or its line number. Standard steps write nothing; your own functions run for real."));
  const outdated = h("p.outdated", { hidden: true }, "This is from before your last change. ", button("Show again", () => preview(again)));
  const rowsView = h("div.rows", {}, outdated, rows);
  const [rowsPanel, graphPanel, picture, past] = [h("div", {}, rowsView), h("div"), h("div"), h("div")];
  const state = h("span.quiet", { role: "status" });
  const panels = tabs({
    Rows: { element: rowsPanel, onOpen: () => (fill(rowsPanel, rowsView), fill(past)) },
    Graph: { element: graphPanel, onOpen: () => (fill(graphPanel, picture, rowsView), fill(past), drawGraph()) },
    Run: { element: runner.element, onOpen: () => fill(past) },
    History: { element: past, onOpen: () => show(past, () => runList(name)) },
  }, settings.element);
  let timer, checked, hasFaults, again;

  visit.isUnsaved = source.isUnsaved;

  function complete(lines) {
    const usable = strategies.filter(({ module }) => !module || editor.text().includes(module));
    return suggestions(lines, { ...known, strategies: usable });
  }

  function listFiles() {
    get("files").then(({ files }) => (known.files = files.map((each) => each.path)), () => {});
  }

  function onSaved({ environment }) {
    known.environment = Object.keys(environment);
    settings.setEnvironment(environment);
    drawState();
  }

  function drawState() {
    const isUnsaved = source.isUnsaved();
    fill(state, isUnsaved ? pill("unfinished", "Unsaved changes") : "Saved",
      isUnsaved && source.file().trusted && " Once saved here, it is confined to the folder.");
    fill(runButton, isUnsaved ? "Save and run" : "Run");
  }

  async function check() {
    const sent = source.text();
    if (sent === checked) return;
    const answer = await post("check", { text: sent, name }).catch((error) => ({ error }));
    if (visit.signal.aborted || sent !== source.text()) return;
    if (answer.error) return void fill(faults, problem(answer.error));
    [checked, hasFaults] = [sent, answer.faults.length > 0];
    // While the YAML does not parse, completion goes by the last text that did.
    if (answer.steps.length) Object.assign(known, { steps: answer.steps, results: answer.results });
    editor.markFaults(answer.faults);
    fill(faults, faultList(answer, editor.goTo));
    fill(outline, stepList(known.steps, answer.faults, (number) => preview(numbered(number))));
  }

  function drawGraph() {
    show(picture, async () => {
      await check();
      if (hasFaults) return empty("No graph yet", "It is drawn once the faults are fixed.");
      return graph((await post("graph", { text: source.text(), name })).svg, (number) => preview(numbered(number)));
    }, !picture.hasChildNodes() && "Drawing…");
  }

  function markRows(isOutdated) {
    outdated.hidden = !(isOutdated && again);
  }

  // `find` picks the step from those of the current text.
  function preview(find) {
    if (!panels.isOpen("Graph")) panels.open("Rows");
    again = find;
    markRows(false);
    show(rows, async () => {
      await check();
      const step = find(known.steps);
      editor.markStep(step);
      for (const each of outline.querySelectorAll("button")) each.ariaCurrent = each.value === `${step?.step}`;
      if (!step) return empty("No step there", "Choose a line of a step.");
      again = namesake(step, known.steps);
      const heading = h("div.heading", {}, h("h2", {}, `${step.job} › ${step.name}`), h("span.quiet", {}, "Only your own functions can write here"));
      const answer = post("preview", { text: source.text(), name, step: step.step, ...settings.values() });
      return [heading, await answer.then(headView, problem)];
    }, "Computing the first rows…");
  }

  async function run() {
    if (runButton.disabled) return;
    runButton.disabled = true;
    if (!(await source.save().catch(() => false))) return void (runButton.disabled = false);
    panels.open("Run");
    if (!(await runner.start(source.file().version, settings.values))) source.resolve();
  }

  async function rename() {
    if (await source.save()) askToRename(name);
  }

  async function remove() {
    try {
      if (!(await askToDelete(name, source.file().version))) return;
      source.abandon();
      location.hash = href("pipelines");
    } catch (error) {
      fill(source.notice, problem(error));
    }
  }

  function onKey(event) {
    const key = event.shiftKey ? `Shift+${event.key}` : event.key;
    const action = { s: source.save, Enter: run, "Shift+Enter": () => preview(atLine(editor.line())) }[key];
    if (!action || !(event.ctrlKey || event.metaKey) || document.querySelector("dialog")) return;
    event.preventDefault();
    event.stopPropagation();
    action();
  }

  editor.onChange(() => {
    drawState();
    editor.markStep(null);
    markRows(true);
    clearTimeout(timer);
    timer = setTimeout(() => (panels.isOpen("Graph") ? drawGraph() : check()), CHECK_AFTER);
  });
  addEventListener("keydown", onKey, { capture: true, signal: visit.signal });
  // While the user was elsewhere, they may have changed a file that the config uses.
  addEventListener("focus", () => ((checked = undefined), check()), { signal: visit.signal });
  visit.signal.addEventListener("abort", () => (clearTimeout(timer), editor.destroy()));
  drawState();
  fill(faults, h("p.waiting", {}, "Checking…"));
  check();
  listFiles();
  return h("div.bench", {},
    h("div.heading", {}, h("h1", {}, name), state, h("span.gap"),
      h("span.quiet.keys", {}, h("kbd", {}, "Ctrl Space"), " complete ", h("kbd", {}, "Ctrl Enter"), " run"),
      button("Rename", rename), button("Delete", remove), button("Save", source.save), runButton),
    outline, h("div.writing", {}, source.notice, editor.element, faults), panels.element);
}

const covers = (step, line) => step.line !== null && step.line <= line && line <= step.last_line;
const atLine = (line) => (steps) => steps.findLast((step) => covers(step, line));
const numbered = (number) => (steps) => steps.find((step) => step.step === number);

// Finds the step again after an edit, which may have changed its line and its number.
function namesake(step, steps) {
  const alike = (all) => all.filter((each) => each.job === step.job && each.name === step.name);
  const place = alike(steps).indexOf(step);
  return (now) => alike(now)[place];
}

function faultList({ faults, unchecked }, goTo) {
  const entries = (all) => all.map(({ line, message }) => button([line && h("b", {}, `Line ${line}`), message], () => line && goTo(line)));
  if (faults.length) return [h("h2", {}, counted(faults.length, "fault")), entries(faults)];
  if (unchecked.length) return [h("p.partial", {}, "No faults found, but some columns are unchecked"), entries(unchecked)];
  return h("p.fine", {}, "✓ No faults");
}

function stepList(steps, faults, onStep) {
  return steps.map((step, index) => {
    const isFaulty = faults.some(({ line }) => covers(step, line));
    const width = step.columns_out && counted(Object.keys(step.columns_out).length, "col");
    const attributes = { type: "button", value: step.step, class: isFaulty && "faulty" };
    return [
      step.job !== steps[index - 1]?.job && h("h2", {}, step.job, step.line === null && h("small", {}, " included")),
      h("button", { ...attributes, onclick: () => onStep(step.step) },
        h("span", {}, step.name), " ", h("small", {}, isFaulty ? "fault" : width)),
    ];
  });
}
