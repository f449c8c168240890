// Past runs, and one run as it goes on.

import { get, post } from "./api.js";
import { button, counted, duration, empty, fill, grid, h, href, moment, pill, problem, show } from "./dom.js";
import { downloadButton, resultView } from "./result.js";

const PAGE = 50;
const POLL_EVERY = 300; // ms

const isActive = (run) => ["queued", "running"].includes(run.status);

export async function runsView() {
  return h("div.page", {}, h("div.heading", {}, h("h1", {}, "Runs")), h("div.card", {}, await runList()));
}

export async function runList(pipeline) {
  const element = h("div");
  const runs = [];

  async function more() {
    const before = runs.at(-1)?.id;
    const query = new URLSearchParams({ limit: PAGE, ...(pipeline && { pipeline }), ...(before && { before }) });
    const page = await get(`runs?${query}`);
    runs.push(...page);
    if (!runs.length) return empty("No runs yet", "Every run is listed here, whoever or whatever started it.");
    return [
      grid(["Run", "Status", "Started", "Took", "Trigger"], runs.map((run) => [
        [h("a.name", { href: href("runs", run.id) }, pipeline ? "" : `${run.pipeline} `, `#${run.id}`),
          run.error && h("p.quiet.clipped", {}, run.error)],
        pill(run.status), moment(run.started), duration(run.seconds), run.trigger,
      ])),
      page.length === PAGE && h("div.actions", {}, button("Older runs", () => show(element, () => more(), "Loading…"))),
    ];
  }

  return fill(element, await more());
}

export async function runView(id, { signal }) {
  const path = `runs/${encodeURIComponent(id)}`;
  const [run, pipelines] = await Promise.all([get(path), get("pipelines")]);
  const said = h("div");
  return h("div.page", {},
    h("div.heading", {}, h("h1", {}, run.pipeline),
      pipelines.some((each) => each.name === run.pipeline) &&
        h("a.button", { href: href("pipelines", run.pipeline) }, "Open the pipeline"),
      downloadButton("Download the report", `${path}/report`, said, `run-${run.id}.html`)),
    said,
    h("div.card.padded", {}, await liveRun(run.id, { signal })),
    run.config && h("details.settings", {}, h("summary", {}, "The config, as it was run"),
      h("pre.source", {}, run.config)));
}

export async function liveRun(id, { signal, goTo }) {
  const [status, said, body] = [h("span", { role: "status" }), h("div"), h("div.run")];
  const facts = h("span.quiet");
  const cancel = button("Cancel", () => show(said, async () => void (await post(`runs/${id}/cancel`))));

  function draw(run) {
    if (status.textContent !== run.status) fill(status, pill(run.status));
    fill(facts, moment(run.started), [duration(run.seconds), run.trigger].map((each) => each && ` · ${each}`));
    cancel.hidden = !isActive(run);
    fill(body, errors(run, goTo), run.status === "succeeded" && resultView(id), steps(run), files(run));
    if (isActive(run)) setTimeout(poll, POLL_EVERY);
  }

  function poll() {
    if (signal.aborted || !body.isConnected) return;
    get(`runs/${id}`).then(draw, (error) => fill(said, problem(error), button("Try again", () => (fill(said), poll()))));
  }

  draw(await get(`runs/${id}`));
  return [h("div.heading", {}, h("h2", {}, `Run #${id}`), status, facts, h("span.gap"), cancel), said, body];
}

function errors(run, goTo) {
  if (!run.errors?.length) return run.error && problem({ message: run.error });
  return run.errors.map(({ line, message, frames, retried }) => h("div.problem", { role: "alert" },
    line && (goTo ? button(`Line ${line}`, () => goTo(line), "plain") : h("b", {}, `Line ${line}`)),
    retried && " (tried again)",
    h("pre", {}, message, frames && `\n${frames}`)));
}

function steps(run) {
  const all = run.steps;
  const ended = all.filter((step) => !["running", "not run"].includes(step.status));
  const remarks = (step) => [
    step.rows != null && counted(step.rows, "row"),
    step.rejected && `${step.rejected} rejected`,
    step.note,
    step.attempts > 1 && counted(step.attempts, "attempt"),
  ].filter(Boolean).join(", ");
  return all.length > 0 && h("section.steps", { "aria-label": "Steps of the run" },
    h("h2", {}, "Steps"),
    isActive(run) && h("progress", { max: all.length, value: ended.length, "aria-label": "Steps done" }),
    grid(["Step", "Status", "Took", "Rows"], all.map((step) => [
      [h("span.quiet", {}, `${step.job} › `), step.step],
      pill(step.status),
      step.in_plan ? h("span.quiet", { title: "Table steps are computed together" }, "in plan") : duration(step.seconds),
      remarks(step),
    ])));
}

function files(run) {
  return run.files?.length > 0 && h("section.steps", {}, h("h2", {}, "Files"),
    grid(["File", "Use", "Rows"], run.files.map((file) => [h("code", {}, file.target), file.verb, file.rows])));
}
