// The list of pipelines.

import { get } from "./api.js";
import { button, counted, dialog, empty, field, fill, grid, h, href, moment, pill } from "./dom.js";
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

export async function pipelinesView() {
  const pipelines = await get("pipelines");
  const list = h("div.card");
  const search = h("input", { type: "search", placeholder: "Filter", "aria-label": "Filter pipelines", oninput: draw });

  function draw() {
    const wanted = search.value.toLowerCase();
    const found = pipelines.filter((each) => `${each.name} ${each.description ?? ""}`.toLowerCase().includes(wanted));
    if (found.length) fill(list, grid(["Pipeline", "Faults", "Triggers", "Last run"], found.map(row)));
    else if (pipelines.length) fill(list, empty("No pipeline matches", "Try fewer letters."));
    else fill(list, empty("No pipelines yet", "Choose New pipeline, or put a YAML file in the served folder."));
  }

  draw();
  return h("div.page", {},
    h("div.heading", {}, h("h1", {}, "Pipelines"), search, button("New pipeline", create, "primary")), list);
}

function row({ name, description, faults, triggers, last_run: run }) {
  return [
    [h("a.name", { href: href("pipelines", name) }, name), h("p.quiet", {}, description)],
    faults.length
      ? [pill("failed", counted(faults.length, "fault")), h("p.quiet.clipped", {}, faults[0].message)]
      : h("span.quiet", {}, "–"),
    triggers.length ? triggers.map((each) => h("code.tag", {}, inWords(each))) : h("span.quiet", {}, "–"),
    run
      ? h("a.bare", { href: href("runs", run.id) }, pill(run.status), h("p.quiet", {}, moment(run.started)))
      : h("span.quiet", {}, "never"),
  ];
}

const inWords = (trigger) => Object.entries(trigger).map(([key, value]) => `${key}: ${value}`).join(", ");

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
