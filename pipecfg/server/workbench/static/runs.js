// Past runs, and one run as it goes on.

import { get, post } from "./api.js";
import { button, counted, duration, empty, fill, grid, h, href, message, moment, pill, problem, setBusy, show, size, watch } from "./dom.js";
import { downloadButton, fileContent, keptView, messagesView, pictureType } from "./result.js";

const PAGE = 50;
const MOST_LISTED = 1000;
const STATUSES = ["failed", "missed", "interrupted", "cancelled", "succeeded", "running", "queued"];
const MOST_CHARTS = 6; // that are shown unasked

export const isActive = (run) => ["queued", "running"].includes(run.status);

const nameOf = (run) => (run.pipeline === "(call)" && run.trigger.startsWith("call ") ? run.trigger.slice(5) : run.pipeline);

export const reason = (run) => run.error && h("p.quiet.clipped", { title: run.error }, run.error);

export const runsOf = (query) => get(`runs?${new URLSearchParams(Object.entries(query).filter(([, value]) => value))}`);

const filter = {}; // which outlasts a visit to one run

export async function runsView() {
  const names = [...(await get("pipelines?check=false")).map(({ name }) => name), "(posted)", "(call)"];
  const list = h("div.card");
  const draw = () => show(list, () => runList({ ...filter }, { isNamed: true }));

  function choice(key, label, all, values) {
    if (!values.includes(filter[key])) filter[key] = "";
    const onchange = (event) => ((filter[key] = event.target.value), draw());
    return h("select", { "aria-label": label, onchange }, h("option", { value: "" }, all),
      values.map((value) => h("option", { value, selected: value === filter[key] }, value)));
  }

  const choices = [choice("pipeline", "Pipeline", "All pipelines", names), choice("status", "Status", "Any status", STATUSES)];
  await draw();
  return h("div.page", {}, h("div.heading", {}, h("h1", {}, "Runs"), choices), list);
}

export async function runList(query, { isNamed } = {}) {
  const element = h("div.history.listing");
  let wanted = PAGE;

  async function load() {
    const runs = await runsOf({ ...query, limit: Math.min(wanted, MOST_LISTED) });
    while (runs.length % MOST_LISTED === 0 && runs.length && runs.length < wanted) {
      const older = await runsOf({ ...query, limit: Math.min(wanted - runs.length, MOST_LISTED), before: runs.at(-1).id });
      if (!older.length) break;
      runs.push(...older);
    }
    return { runs, hasOlder: runs.length >= wanted };
  }

  function draw({ runs, hasOlder }) {
    if (!runs.length) return fill(element, empty(query.status ? `No ${query.status} runs` : "No runs yet", "Every run is listed here, whoever or whatever started it."));
    fill(element,
      grid(["Run", "Status", "Started", "Took", "Trigger"], runs.map((run) => [
        [h("a.name", { href: href("runs", run.id) }, isNamed && `${nameOf(run)} `, `#${run.id}`),
          reason(run)],
        pill(run.status), moment(run.started), duration(run.seconds), run.trigger,
      ])),
      hasOlder && h("div.actions", {}, button("Older runs", () => ((wanted += PAGE), refresh()))));
  }

  const refresh = await watch(element, load, draw);
  return element;
}

export async function runView(id) {
  const path = `runs/${encodeURIComponent(id)}`;
  const [run, pipelines] = await Promise.all([get(`${path}?result=false`), get("pipelines?check=false")]);
  const [said, config] = [h("div"), h("div")];
  const onChange = (now) => now.config && !config.hasChildNodes() &&
    fill(config, h("details.settings", {}, h("summary", {}, "The config's text at the time"), h("pre.source", {}, now.config)));
  return h("div.page", {},
    h("div.heading", {}, h("h1", {}, nameOf(run)),
      pipelines.some((each) => each.name === run.pipeline) &&
        h("a.button", { href: href("pipelines", run.pipeline) }, "Open the pipeline"),
      downloadButton("Download the report", `${path}/report`, said, `run-${run.id}.html`)),
    said,
    h("div.card.padded", {}, await liveRun(run.id, { onChange })),
    config);
}

export async function liveRun(id, { goTo, onChange, onRestart = (next) => (location.hash = href("runs", next)) } = {}) {
  const [status, facts, said, body] = [h("span", { role: "status" }), h("span.quiet"), h("div"), h("div.run")];
  const action = (label, verb, then) => {
    const control = button(label, async () => {
      setBusy(control, true);
      await show(said, async () => void then(await post(`runs/${id}/${verb}`)));
      setBusy(control, false);
    });
    return control;
  };
  const cancel = action("Cancel", "cancel", () => {});
  const restart = action("Start again", "restart?wait=false", (next) => onRestart(next.id));

  function draw(run) {
    if (status.textContent !== run.status) fill(status, pill(run.status));
    fill(facts, moment(run.started), [duration(run.seconds), run.trigger].map((each) => each && ` · ${each}`));
    [cancel.hidden, restart.hidden] = [!isActive(run), !run.can_restart];
    const kept = run.expired ? h("p.quiet.hint", {}, "Its result, outputs, bad rows and messages have made room for those of newer runs.") : !isActive(run) && [
      run.status === "succeeded" && keptView("Result", `runs/${id}/result`),
      outputs(run),
      run.bad_rows.map(({ title }, number) => keptView(title, `runs/${id}/bad-rows/${number}`)),
      messagesView(run.messages),
    ];
    fill(body, given(run), errors(run, goTo), kept, steps(run), otherFiles(run));
    onChange?.(run);
  }

  await watch(body, () => get(`runs/${id}?result=false`), draw, { every: 300, until: (run) => !isActive(run) });
  return [h("div.heading", {}, h("h2", {}, `Run #${id}`), status, facts, h("span.gap"), restart, cancel), said, body];
}

function given({ overrides, input }) {
  const values = [...Object.entries(overrides), ...(input == null ? [] : [["input", input]])];
  return values.length > 0 && h("section.given", { "aria-label": "Set for this run" },
    h("span.quiet", {}, "Set for this run"), values.map(([name, value]) => h("code.tag", {}, `${name}: ${value}`)));
}

function errors(run, goTo) {
  if (!run.errors?.length) return run.error && problem({ message: run.error });
  return run.errors.map(({ line, message: text, frames, retried }) => h("div.problem", { role: "alert" },
    line && (goTo ? button(`Line ${line}`, () => goTo(line), "plain") : h("b", {}, `Line ${line}`)),
    retried && " (tried again)",
    message(frames ? `${text}\n${frames}` : text)));
}

function steps(run) {
  const all = run.steps;
  const ended = all.filter((step) => !["running", "not run"].includes(step.status));
  const remarks = (step) => [
    step.rows != null && counted(step.rows, "row"),
    step.rejected && `${step.rejected} rejected`,
    step.attempts > 1 && counted(step.attempts, "attempt"),
  ].filter(Boolean).join(", ");
  return all.length > 0 && h("section.steps", { "aria-label": "Steps of the run" },
    h("h2", {}, "Steps"),
    isActive(run) && h("progress", { max: all.length, value: ended.length, "aria-label": "Steps done" }),
    grid(["Step", "Status", "Took", "Rows"], all.map((step) => [
      [h("span.quiet", {}, `${step.job} › `), step.step],
      pill(step.status),
      step.in_plan ? h("span.quiet", { title: "Table steps are computed together" }, "in\u00a0plan") : duration(step.seconds),
      remarks(step),
    ])));
}

function outputs(run) {
  const charts = run.outputs.filter((each) => each.kept && pictureType(each.name)).slice(0, MOST_CHARTS);
  return run.outputs.length > 0 && h("section.outputs", { "aria-label": "Outputs" }, h("h2", {}, "Outputs"),
    run.outputs.map((output, number) => {
      const [path, content, said] = [`runs/${run.id}/outputs/${number}`, h("div"), h("div")];
      const open = () => show(content, () => fileContent(output.name, path), "Reading…");
      const rows = run.files.findLast((file) => file.verb === "wrote" && file.target === output.target)?.rows;
      if (charts.includes(output)) open();
      const actions = output.kept
        ? [!output.is_folder && !charts.includes(output) && button("Open", open), downloadButton("Download", path, said)]
        : h("span.quiet", {}, output.changed ? "Changed after its step wrote it" : "Too large to keep with the run",
          ": see ", h("a", { href: href("files") }, "Files"));
      return h("div", { role: "group", "aria-label": output.target },
        h("div.heading", {}, h("code", {}, output.target),
          h("span.quiet", {}, size(output.size), rows != null && `, ${counted(rows, "row")}`), h("span.gap"), h("span.group", {}, actions)),
        said, content);
    }));
}

function otherFiles(run) {
  const files = run.files.filter((file) => file.verb !== "wrote" || !run.outputs.some((each) => each.target === file.target));
  return files.length > 0 && h("section.steps", {}, h("h2", {}, "Sources and targets"),
    grid(["Place", "Use", "Rows"], files.map((file) => [h("code", {}, file.target), file.verb, file.rows])));
}
