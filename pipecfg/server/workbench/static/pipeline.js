// One pipeline: its steps, the editor, and the panels beside it.

import { filePath, get, pipelinePath, post } from "./api.js";
import { suggestions } from "./completion.js";
import { openDocument } from "./document.js";
import { button, counted, empty, fill, h, href, isBusy, pill, problem, setBusy, show } from "./dom.js";
import { createEditor } from "./editor.js";
import { graph } from "./graph.js";
import { filesWithin, outdatedNote, sinceRows } from "./outdated.js";
import { rehearsalPanel } from "./rehearsal.js";
import { headView } from "./result.js";
import { runPanel, settingsForm } from "./running.js";
import { runList } from "./runs.js";
import { askToDelete, askToRename } from "./saving.js";
import { tabs } from "./tabs.js";

const CHECK_AFTER = 350; // ms without typing

export async function pipelineView(name, visit) {
  const [file, strategies, schema, functions] = await Promise.all([pipelinePath(name), "strategies", "schema", "functions"].map(get));
  const known = { schema, functions, sheetsOf, steps: [], results: {}, inputs: [], files: [], environment: Object.keys(file.environment) };
  let timer, checked, hasFaults, again, basis, counts;
  const editor = createEditor(file.text, { complete, onGutter: (line) => preview(atLine(line)), onFocus: listFiles });
  const source = openDocument(file, editor, onSaved, visit.signal);
  const settings = settingsForm(file.environment, { onSubmit: run, onChange: onSet });
  const runButton = button("Run", run, "primary");
  const runner = runPanel(name, {
    goTo: editor.goTo, text: source.text, onBusy: (busy) => setBusy(runButton, busy), onFound: () => panels.open("Run"),
  });
  const outline = h("nav.outline", { "aria-label": "Steps" });
  const faults = h("section.faults", { "aria-label": "Faults", "aria-live": "polite" });
  const rows = h("div", {}, empty("See any step's first rows", "Click a step or its line number. Standard steps write nothing; your own functions run for real."));
  const outdated = outdatedNote(() => sinceRows(basis, source.text()), button("Show again", () => preview(again)));
  const rowsView = h("div.rows", {}, outdated.element, rows);
  const [rowsPanel, graphPanel, picture, past] = [h("div", {}, rowsView), h("div"), h("div"), h("div")];
  const state = h("span.quiet", { role: "status" });
  const tracer = rehearsalPanel({
    label: "Follow the rows where", hint: "optional, such as id = 7", action: "Count rows",
    ask: (where) => rehearse("trace", { where: where || null }),
    since: (made) => sinceRows(made, source.text()),
    onCurrent: (answer) => ((counts = answer?.steps), drawCounts()),
  });
  const differ = rehearsalPanel({
    label: "Pair rows by", hint: "optional, such as shop, day", action: "Show what a run would change",
    ask: (key) => rehearse("diff", { key: key.split(",").map((part) => part.trim()).filter(Boolean) }),
    since: async (made) => (made.run === runner.latest() ? sinceRows(made, source.text()) : "the latest run"),
  });
  const panels = tabs({
    Rows: { element: rowsPanel, onOpen: () => (fill(rowsPanel, rowsView), fill(past)) },
    Trace: { element: tracer.element, onOpen: () => fill(past) },
    Changes: { element: differ.element, onOpen: () => fill(past) },
    Graph: { element: graphPanel, onOpen: () => (fill(graphPanel, picture, rowsView), fill(past), drawGraph(), graphPanel.scrollIntoView({ block: "nearest" })) },
    Run: { element: runner.element, onOpen: () => fill(past) },
    History: { element: past, onOpen: () => show(past, () => runList({ pipeline: name })) },
  }, settings.element);

  visit.isUnsaved = source.isUnsaved;

  function complete(lines) {
    const usable = strategies.filter(({ module }) => !module || editor.text().includes(module));
    return suggestions(lines, { ...known, strategies: usable });
  }

  function listFiles() {
    get("files").then(({ files }) => (known.files = files.map((each) => each.path)), () => {});
  }

  async function sheetsOf(path) {
    return known.files.includes(path) ? get(`${filePath(path)}?parts=true`).then(({ sheets }) => sheets, () => []) : [];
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
    if (answer.steps.length) Object.assign(known, { steps: answer.steps, results: answer.results, inputs: answer.inputs });
    editor.markFaults(answer.faults);
    fill(faults, faultList(answer, editor.goTo));
    fill(outline, stepList(known.steps, answer.faults, (number) => preview(numbered(number))));
    drawCounts();
  }

  // Beside each step, its rows take the place of its columns for as long as the trace holds.
  function drawCounts() {
    for (const [at, element] of outline.querySelectorAll("button").entries()) {
      const rows = counts && namesake(known.steps[at], known.steps)(counts)?.rows;
      fill(element.querySelector(".count"), rows != null && counted(rows, "row"));
    }
  }

  // Resolves to the answer, and to what it was made from.
  async function rehearse(route, question) {
    await check();
    const made = { text: source.text(), inputs: known.inputs, files: await filesWithin(known.inputs), run: runner.latest() };
    return [await post(route, { text: made.text, name, ...question, ...settings.values() }), made];
  }

  function drawGraph() {
    show(picture, async () => {
      await check();
      if (hasFaults) return empty("No graph yet", "It is drawn once the faults are fixed.");
      return graph((await post("graph", { text: source.text(), name })).svg, (number) => preview(numbered(number)));
    }, !picture.hasChildNodes() && "Drawing…");
  }

  function onSet() {
    for (const made of [basis, tracer.basis(), differ.basis()]) if (made) made.text = undefined;
    [outdated, tracer, differ].forEach((note) => note.refresh());
  }

  // `find` picks the step from those of the current text.
  function preview(find) {
    if (!panels.isOpen("Graph")) panels.open("Rows");
    const own = { text: source.text(), inputs: [], files: [] };
    [again, basis] = [find, own];
    outdated.refresh();
    show(rows, async () => {
      await check();
      const step = find(known.steps);
      editor.markStep(step);
      for (const each of outline.querySelectorAll("button")) each.ariaCurrent = each.value === `${step?.step}`;
      if (!step) return empty("No step there", "Choose a line of a step.");
      again = namesake(step, known.steps);
      const heading = h("div.heading", {}, h("h2", {}, `${step.job} › ${step.name}`), h("span.quiet", {}, "Only your own functions can write here"));
      Object.assign(own, { inputs: known.inputs, files: await filesWithin(known.inputs) });
      const answer = post("preview", { text: source.text(), name, step: step.step, ...settings.values() });
      return [heading, await answer.then(headView, problem)];
    }, "Computing the first rows…");
  }

  async function run() {
    if (isBusy(runButton)) return;
    setBusy(runButton, true);
    if (!(await source.save().catch(() => false))) return void setBusy(runButton, false);
    panels.open("Run");
    if (!(await runner.start(source.file().version, settings.values))) source.resolve();
  }

  async function remove() {
    try {
      if (!(await askToDelete(name, source.file().version))) return;
      source.abandon();
      location.hash = href("pipelines");
    } catch (error) {
      fill(source.failure, problem(error));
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
    [outdated, runner.outdated, tracer, differ].forEach((note) => note.refresh());
    clearTimeout(timer);
    timer = setTimeout(() => (panels.isOpen("Graph") ? drawGraph() : check()), CHECK_AFTER);
  });
  addEventListener("keydown", onKey, { capture: true, signal: visit.signal });
  // While the user was elsewhere, they may have changed a file that the config uses.
  for (const kind of ["focus", "reconnect"]) addEventListener(kind, () => ((checked = undefined), check()), { signal: visit.signal });
  visit.signal.addEventListener("abort", () => (clearTimeout(timer), editor.destroy()));
  drawState();
  fill(faults, h("p.waiting", {}, "Checking…"));
  check();
  listFiles();
  return h("div.bench", {},
    h("div.heading", {}, h("h1", {}, name), state, h("span.gap"),
      h("span.quiet.keys", {}, h("kbd", {}, "Ctrl Space"), " complete ", h("kbd", {}, "Ctrl Enter"), " run"),
      h("span.group", {}, button("Rename", () => askToRename(name, source)), button("Delete", remove), button("Save", source.save), runButton)),
    outline, h("div.writing", {}, source.notices, editor.element, faults), panels.element);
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
        h("span", {}, step.name), " ", h("small.count"), h("small", {}, isFaulty ? "fault" : width)),
    ];
  });
}
