// The reference, with a form to try each strategy.

import { get, read, request } from "./api.js";
import { empty, field, form, grid, h, href, show } from "./dom.js";
import { asText } from "./result.js";
import { liveRun } from "./runs.js";

const SAMPLE = `[{"id": 1, "country": "DE", "amount": 120.5},
 {"id": 2, "country": "FR", "amount": 8},
 {"id": 3, "country": "DE", "amount": 45}]`;

export async function strategiesView(name) {
  const strategies = await get("strategies");
  const chosen = name ? strategies.find((each) => each.name === name) : strategies[0];
  const links = strategies.map((each) =>
    h("a", { href: href("strategies", each.name), title: each.summary, "aria-current": each === chosen && "page" },
      each.name));
  const search = h("input", { type: "search", placeholder: "Filter", "aria-label": "Filter strategies" });
  search.addEventListener("input", () => {
    strategies.forEach(({ name, description, formats = [] }, index) => {
      links[index].hidden = ![name, description, ...formats].join(" ").toLowerCase().includes(search.value.trim().toLowerCase());
    });
  });
  return h("div.reference", {},
    h("div.index", {}, search, h("nav", { "aria-label": "Strategies" }, links)),
    chosen ? h("div.entry", {}, description(chosen), trial(chosen)) : empty(`No strategy '${name}'`, "Choose one from the list."));
}

const prose = (text) => text.split("`").map((part, index) => (index % 2 ? h("code", {}, part) : part));

function description({ name, summary, description, examples, arguments: all }) {
  const byDefault = (each) => (each.required ? "required" : each.default != null && h("code", {}, asText(each.default)));
  return h("article", {},
    h("h1", {}, name),
    (description || summary).split("\n\n").map((paragraph) => h("p", {}, prose(paragraph))),
    all.length > 0 && h("div.card", {}, grid(["Argument", "Takes", "Default"],
      all.map((each) => [h("code", {}, each.name), prose(each.takes), byDefault(each)]))),
    examples.length > 0 && [h("h2", {}, "Examples"), examples.map((each) => h("pre.source", {}, each))]);
}

function control({ choices, required }) {
  if (!choices?.length) return h("input", { required, spellcheck: "false" });
  return h("select", { required }, ["", ...choices].map((choice) => h("option", {}, asText(choice))));
}

// What is typed as YAML, where the argument takes more than text.
function asYaml(text, takes) {
  const isLiteral = /^\s*(?:[[{]|(?:-?[\d.]+|true|false|null|"[^"]*")\s*$)/.test(text);
  return isLiteral && !["text", "expression"].includes(takes) ? text.replaceAll("\n", "\n  ") : JSON.stringify(text);
}

function trial({ name, module, arguments: all }) {
  const named = all.filter((each) => /^\w+$/.test(each.name)).map((each) => ({ ...each, control: control(each) }));
  const others = h("textarea", { rows: 2, spellcheck: "false", placeholder: "total: sum(amount)" });
  const input = h("textarea", { rows: 4, spellcheck: "false" }, SAMPLE);
  const file = h("input", { type: "file", onchange: () => (input.disabled = file.files.length > 0) });
  const asTable = h("input", { type: "checkbox", checked: true });
  const outcome = h("div");

  const call = () => show(outcome, async () => {
    const given = named.filter(({ control }) => control.value !== "")
      .map(({ name, takes, control }) => `${name}: ${asYaml(control.value, takes)}`);
    if (!input.disabled && input.value.trim()) given.push(`input: ${asYaml(input.value)}`);
    const more = others.value.trim();
    const body = new FormData();
    body.append("arguments.yaml", given.join("\n"));
    if (more) body.append("arguments.yaml", more);
    if (module && asTable.checked) body.append("input.as", "table");
    if (input.disabled) body.append("file", file.files[0]);
    const { id } = await request("POST", `strategies/${encodeURIComponent(name)}/call?wait=false`, { body }).then(read);
    return liveRun(id);
  }, "Running…");

  return h("section.card.padded", { "aria-label": "Try it" },
    h("h2", {}, "Try it"),
    h("p.quiet", {}, "This is a real run: a strategy that writes will write. Give lists and mappings as in a config: [a, b]."),
    form(call,
      h("div.fields", {}, named.map((each) => field(each.name, each.control, each.required && "required"))),
      named.length < all.length && field("Other names", others, "one on each line"),
      field("Input", input, "JSON or YAML"),
      field("Or a file", file),
      module && h("label", {}, asTable, " Hand rows or the file on as a table"),
      h("button.primary", {}, `Run ${name}`)),
    outcome);
}
