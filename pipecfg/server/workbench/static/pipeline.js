// One pipeline: its steps, the editor, and the panels beside it.

import { get, isConflict, pipelinePath, post, save } from "./api.js";
import { suggestions } from "./completion.js";
import { button, counted, empty, fill, h, pill, problem, show } from "./dom.js";
import { createEditor } from "./editor.js";
import { graph } from "./graph.js";
import { valueView } from "./result.js";
import { runPanel } from "./running.js";
import { runList } from "./runs.js";
import { showConflict } from "./saving.js";
import { tabs } from "./tabs.js";

const CHECK_AFTER = 350; // ms without typing

export async function pipelineView(name, visit) {
  const [file, strategies, schema] = await Promise.all([pipelinePath(name), "strategies", "schema"].map(get));
  const known = { schema, steps: [], results: {}, environment: Object.keys(file.environment) };
  const editor = createEditor(file.text, { complete, onGutter: preview });
  const runner = runPanel(name, file.environment, { signal: visit.signal, start: run, goTo: editor.goTo });
  const outline = h("nav.outline", { "aria-label": "Steps" });
  const faults = h("section.faults", { "aria-label": "Faults", "aria-live": "polite" });
  const rows = h("div", {}, empty("See any step's first rows", "Click a step or its line number. Standard steps write nothing; your own functions run for real."));
  const [picture, past, notice, state] = [h("div"), h("div"), h("div.notice"), h("span.quiet", { role: "status" })];
  const runButton = button("Run", run, "primary");
  const panels = tabs({
    Rows: { element: rows },
    Graph: { element: picture, onOpen: drawGraph },
    Run: { element: runner.element },
    History: { element: past, onOpen: () => show(past, () => runList(name)) },
  });
  let { version, trusted } = file;
  let saved = editor.text();
  let saving = Promise.resolve();
  let timer, checked, hasFaults;

  // The editor has one kind of line end, so an untouched text is sent as the file has it.
  const opened = saved;
  const text = () => (editor.text() === opened ? file.text : editor.text());
  visit.isUnsaved = () => editor.text() !== saved;

  function complete(lines) {
    const usable = strategies.filter(({ module }) => !module || editor.text().includes(module));
    return suggestions(lines, { ...known, strategies: usable });
  }

  function drawState() {
    fill(state, visit.isUnsaved() ? pill("unfinished", "Unsaved changes") : "Saved",
      visit.isUnsaved() && trusted && " Once saved here, it is confined to the folder.");
    fill(runButton, visit.isUnsaved() ? "Save and run" : "Run");
  }

  async function check() {
    const sent = text();
    if (sent === checked) return;
    const answer = await post("check", { text: sent, name }).catch((error) => ({ error }));
    if (sent !== text() || visit.signal.aborted) return;
    if (answer.error) return void fill(faults, problem(answer.error));
    [checked, hasFaults] = [sent, answer.faults.length > 0];
    // While the YAML does not parse, completion goes by the last text that did.
    if (answer.steps.length) Object.assign(known, { steps: answer.steps, results: answer.results });
    editor.markFaults(answer.faults);
    fill(faults, faultList(answer.faults, editor.goTo));
    fill(outline, stepList(known.steps, answer.faults, preview));
  }

  function drawGraph() {
    show(picture, async () => {
      await check();
      if (hasFaults) return empty("No graph yet", "It is drawn once the faults are fixed.");
      return graph((await post("graph", { text: text(), name })).svg, preview);
    }, !picture.hasChildNodes() && "Drawing…");
  }

  function preview(line) {
    panels.open("Rows");
    show(rows, async () => {
      await check();
      const step = known.steps.findLast((each) => each.line <= line && line <= each.last_line);
      editor.markStep(step);
      for (const each of outline.querySelectorAll("button")) each.ariaCurrent = each.value === `${step?.line}`;
      if (!step) return empty(`No step at line ${line}`, "Choose a line of a step.");
      const answer = await post("preview", { text: text(), name, line: step.line });
      return [
        h("div.heading", {}, h("h2", {}, `${step.job} › ${step.name}`), h("span.quiet", {}, "Only your own functions can write here")),
        valueView("value" in answer ? answer.value : answer.rows, answer.columns),
        answer.rows && h("p.quiet", {}, answer.truncated ? "The first " : "", counted(answer.rows.length, "row")),
      ];
    }, "Computing the first rows…");
  }

  // One at a time, or a second press would conflict with the first.
  const saveChanges = () => (saving = saving.then(write));

  async function write() {
    if (!visit.isUnsaved()) return true;
    const [typed, sent] = [editor.text(), text()];
    fill(notice);
    try {
      const written = await save(name, sent, version);
      ({ version, trusted } = written);
      saved = typed;
      drawState();
      known.environment = Object.keys(written.environment);
      runner.setEnvironment(written.environment);
      return true;
    } catch (error) {
      if (!isConflict(error)) return void fill(notice, h("strong", {}, "Not saved"), problem(error));
      const theirs = await get(pipelinePath(name)).catch(() => ({ text: null }));
      showConflict(name, sent, theirs.text, () => (saved = typed));
    }
  }

  async function run() {
    if (!(await saveChanges())) return;
    panels.open("Run");
    runner.run();
  }

  function onKey(event) {
    const key = event.shiftKey ? `Shift+${event.key}` : event.key;
    const action = { s: saveChanges, Enter: run, "Shift+Enter": () => preview(editor.line()) }[key];
    if (!action || !(event.ctrlKey || event.metaKey) || document.querySelector("dialog")) return;
    event.preventDefault();
    event.stopPropagation();
    action();
  }

  editor.onChange(() => {
    drawState();
    editor.markStep(null);
    clearTimeout(timer);
    timer = setTimeout(() => (panels.isOpen("Graph") ? drawGraph() : check()), CHECK_AFTER);
  });
  addEventListener("keydown", onKey, { capture: true, signal: visit.signal });
  visit.signal.addEventListener("abort", () => (clearTimeout(timer), editor.destroy()));
  drawState();
  fill(faults, h("p.waiting", {}, "Checking…"));
  check();
  return h("div.bench", {},
    h("div.heading", {}, h("h1", {}, name), state, h("span.gap"),
      h("span.quiet.keys", {}, h("kbd", {}, "Ctrl Space"), " complete ", h("kbd", {}, "Ctrl Enter"), " run"),
      button("Save", saveChanges), runButton),
    outline, h("div.writing", {}, notice, editor.element, faults), panels.element);
}

function faultList(faults, goTo) {
  if (!faults.length) return h("p.fine", {}, "✓ No faults");
  return [
    h("h2", {}, counted(faults.length, "fault")),
    faults.map(({ line, message }) => button([line && h("b", {}, `Line ${line}`), message], () => goTo(line ?? 1))),
  ];
}

function stepList(steps, faults, preview) {
  return steps.map((step, index) => {
    const isFaulty = faults.some(({ line }) => step.line <= line && line <= step.last_line);
    const width = step.columns_out && counted(Object.keys(step.columns_out).length, "col");
    const attributes = { type: "button", value: step.line, class: isFaulty && "faulty" };
    return [
      step.job !== steps[index - 1]?.job && h("h2", {}, step.job),
      h("button", { ...attributes, onclick: () => preview(step.line) },
        h("span", {}, step.name), " ", h("small", {}, isFaulty ? "fault" : width)),
    ];
  });
}
