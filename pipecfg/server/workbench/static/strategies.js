// The reference, with a form to try each strategy.

import { get, read, request } from "./api.js";
import { button, empty, field, form, grid, h, href, setBusy, show } from "./dom.js";
import { asText } from "./result.js";
import { isActive, liveRun } from "./runs.js";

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

const LITERAL = /^\s*(?:[[{]|-\s|(?:-?[\d.]+|true|false|null|"[^"]*")\s*$)/;

// The entry for what is typed: as YAML, where it looks like that and the argument takes more than text.
function yamlEntry(name, text, takes) {
  const isYaml = (LITERAL.test(text) || (name === "input" && /^\s*\w+:\s/.test(text))) && !["text", "expression"].includes(takes);
  return isYaml ? `${name}:\n${text.replace(/^/gm, "  ")}` : `${name}: ${JSON.stringify(text)}`;
}

// A file that takes the place of what is typed into `control`, until it is removed.
function fileChoice(label, control) {
  const picker = h("input", { type: "file", onchange: draw });
  const remove = button("Remove the file", () => ((picker.value = ""), draw(), picker.focus()));
  function draw() {
    control.disabled = picker.files.length > 0;
    remove.hidden = !control.disabled;
  }
  draw();
  return { element: h("div.choice", {}, field(label, picker), remove), file: () => picker.files[0] };
}

function trial({ name, module, arguments: all }) {
  const named = all.filter((each) => /^\w+$/.test(each.name)).map((each) => ({ ...each, control: control(each) }));
  const tables = named.filter(({ takes }) => !module && takes === "table")
    .map((each) => ({ ...each, ...fileChoice(`Or a file for ${each.name}`, each.control) }));
  const others = h("textarea", { rows: 2, spellcheck: "false", placeholder: "total: sum(amount)" });
  const input = h("textarea", { rows: 4, spellcheck: "false" }, SAMPLE);
  const inputFile = fileChoice("Or a file", input);
  const asTable = h("input", { type: "checkbox", checked: true });
  const [start, outcome] = [h("button.primary", {}, `Run ${name}`), h("div")];

  function values() {
    const body = new FormData();
    const given = [...named, { name: "input", control: input }].filter(({ control }) => !control.disabled && control.value !== "")
      .map(({ name, takes, control }) => yamlEntry(name, control.value, takes));
    for (const { name, file } of tables.filter((each) => each.file())) {
      const path = `${name}/${file().name}`; // the input may have the same name
      body.append(name, file(), path);
      given.push(yamlEntry(name, path, "text"));
    }
    body.append("arguments.yaml", given.join("\n"));
    if (others.value.trim()) body.append("arguments.yaml", others.value.trim());
    if (module && asTable.checked) body.append("input.as", "table");
    if (inputFile.file()) body.append("file", inputFile.file());
    return body;
  }

  const call = () => show(outcome, async () => {
    setBusy(start, true);
    try {
      const { id } = await request("POST", `strategies/${encodeURIComponent(name)}/call?wait=false`, { body: values() }).then(read);
      return await liveRun(id, { onChange: (run) => setBusy(start, isActive(run)) });
    } catch (error) {
      setBusy(start, false);
      throw error;
    }
  }, "Running…");

  return h("section.card.padded", { "aria-label": "Try it" },
    h("h2", {}, "Try it"),
    h("p.quiet", {}, "This is a real run: a strategy that writes will write. Give lists and mappings as in a config: [a, b]."),
    form(call,
      h("div.fields", {}, named.map((each) => field(each.name, each.control, each.required && "required"))),
      tables.map((each) => each.element),
      named.length < all.length && field("Other names", others, "one on each line"),
      field("Input", input, "JSON or YAML"),
      inputFile.element,
      module && h("label", {}, asTable, " Hand rows or the file on as a table"),
      start),
    outcome);
}
