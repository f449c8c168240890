// The list of pipelines.

import { get } from "./api.js";
import { button, counted, dialog, empty, field, fill, grid, h, href, moment, pill, watch } from "./dom.js";
import { reason } from "./runs.js";
import { createForm } from "./saving.js";

const STARTERS = {
  "Rows written in the file": `description: Sales by region.

environment:
  least: 10

pipeline:
  - sales:
      - use:
          - {region: North, amount: 120}
          - {region: South, amount: 80}
          - {region: North, amount: 5}
      - filter: amount >= \${least}
      - aggregate:
          by: region
          total: sum(amount)
      - sort: total desc
`,
  "Convert a file": `description: A copy of a file, without repeated rows.

pipeline:
  - cleaned:
      - read: data/input.csv        # a file in the served folder
      - distinct
      - write: out/cleaned.xlsx
`,
  "Take input from a caller": `description: The first of the rows that are sent as the run's input.

pipeline:
  - first:
      - limit: 10
`,
};

export async function pipelinesView(_name, { signal }) {
  let pipelines, checked;
  const list = h("div.card.listing");
  const search = h("input", { type: "search", placeholder: "Filter", "aria-label": "Filter pipelines", oninput: draw });

  function draw() {
    const wanted = search.value.toLowerCase();
    const found = pipelines.filter((each) => `${each.name} ${each.description ?? ""}`.toLowerCase().includes(wanted));
    if (found.length) fill(list, grid(["Pipeline", "Faults", "Triggers", "Last run"], found.map(row)));
    else if (pipelines.length) fill(list, empty("No pipeline matches", "Try fewer letters."));
    else fill(list, empty("No pipelines yet", "Choose New pipeline, or start from ", h("a", { href: href("files") }, "a file of your own"), "."));
  }

  // Finding the faults takes time, so it is done again only when a text has changed, or the user has been elsewhere.
  async function load() {
    const now = await get("pipelines?check=false");
    const checkOf = ({ name, version }) => checked?.find((each) => each.name === name && each.version === version);
    if (!now.every(checkOf)) checked = await get("pipelines");
    return now.map((each) => ({ ...each, faults: checkOf(each)?.faults ?? [] }));
  }

  addEventListener("focus", () => (checked = undefined), { signal });
  await watch(list, load, (value) => ((pipelines = value), draw()));
  return h("div.page", {},
    h("div.heading", {}, h("h1", {}, "Pipelines"), search, button("New pipeline", create, "primary")), list);
}

function row({ name, description, faults, triggers, last_run: run }) {
  return [
    [h("a.name", { href: href("pipelines", name) }, name), h("p.quiet", {}, description)],
    faults.length
      ? [pill("failed", counted(faults.length, "fault")), h("p.quiet.clipped", {}, faults[0].message)]
      : h("span.quiet.none", {}, "–"),
    triggers.length ? triggers.map(triggerView) : h("span.quiet.none", {}, "–"),
    run
      ? h("a.bare", { href: href("runs", run.id) }, pill(run.status), h("p.quiet", {}, moment(run.started)), reason(run))
      : h("span.quiet", {}, "never run"),
  ];
}

function triggerView({ timezone, next, ...trigger }) {
  const [[kind, value]] = Object.entries(trigger);
  return [
    h("code.tag", {}, `${kind}: ${value}`, timezone && ` (${timezone})`),
    kind === "webhook" && h("p.quiet", {}, `POST /hooks/${value}`),
    next && h("p.quiet", {}, "next ", moment(next)),
  ];
}

function create() {
  const starter = h("select", { onchange: draw }, Object.keys(STARTERS).map((name) => h("option", {}, name)));
  const sample = h("pre.source");
  function draw() {
    fill(sample, STARTERS[starter.value]);
  }
  draw();
  dialog("New pipeline", createForm({
    action: "Create",
    text: () => STARTERS[starter.value],
    more: [field("Start from", starter), sample],
  }));
}
