// The list of pipelines.

import { get, pipelinePath } from "./api.js";
import { button, dialog, empty, field, fill, h, href, pill, watch } from "./dom.js";
import { needsAttention, overview } from "./overview.js";
import { isActive } from "./runs.js";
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
  const [list, summary] = [h("div.card.listing.overview"), h("span", { role: "status" })];
  const search = h("input", { type: "search", placeholder: "Filter", "aria-label": "Filter pipelines", oninput: draw });
  const marks = markReader();

  function draw() {
    const wanted = search.value.toLowerCase();
    const troubled = pipelines.filter(needsAttention);
    const found = [...new Set([...troubled, ...pipelines])]
      .filter((each) => `${each.name} ${each.description ?? ""}`.toLowerCase().includes(wanted));
    fill(summary, troubled.length > 0 && pill("failed", `${troubled.length} of ${pipelines.length} need${troubled.length > 1 ? "" : "s"} attention`));
    if (found.length) fill(list, overview(found));
    else if (pipelines.length) fill(list, empty("No pipeline matches", "Try fewer letters."));
    else fill(list, empty("No pipelines yet", "Choose New pipeline, or start from ", h("a", { href: href("files") }, "a file of your own"), "."));
  }

  // Faults and marks take time, so they are read again only after a change, or when the user has been elsewhere.
  async function load() {
    const [now, outputs, webhooks] = await Promise.all(["pipelines?check=false", "outputs", "webhooks"].map(get));
    const checkOf = ({ name, version }) => checked?.find((each) => each.name === name && each.version === version);
    if (!now.every(checkOf)) checked = await get("pipelines");
    return now.map((each) => {
      const isOwn = ({ pipeline }) => pipeline === each.name;
      return { ...each, faults: checkOf(each)?.faults ?? [], outputs: outputs.filter(isOwn), webhooks: webhooks.filter(isOwn), marks: marks.of(each) };
    });
  }

  addEventListener("focus", () => ((checked = undefined), marks.expire()), { signal });
  await watch(list, load, (value) => ((pipelines = value), draw()));
  return h("div.page.wide", {},
    h("div.heading", {}, h("h1", {}, "Pipelines"), summary, search, button("New pipeline", create, "primary")), list);
}

// Gives each pipeline's marks as they were last read. It reads one at a time, so that a slow database holds up no list.
function markReader() {
  const [asked, answers] = [new Map(), new Map()];
  let queue = Promise.resolve();

  function of({ name, version, has_loads: hasLoads, last_run: run }) {
    if (!hasLoads) return undefined;
    if (run && isActive(run)) return answers.get(name) ?? {}; // the run may need a database's file to itself
    const state = JSON.stringify([version, run?.id]);
    const read = () => get(`${pipelinePath(name)}/marks`).catch((error) => ({ error: error.message }));
    if (asked.get(name) !== state) queue = queue.then(async () => asked.get(name) === state && answers.set(name, await read()));
    asked.set(name, state);
    return answers.get(name) ?? {};
  }

  return { of, expire: () => asked.clear() };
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
