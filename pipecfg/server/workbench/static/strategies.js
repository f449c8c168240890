// The reference, with a form to try each strategy.

import { get, send } from "./api.js";
import { empty, field, form, grid, h, href, show } from "./dom.js";
import { asText, fileOrValue, valueView } from "./result.js";
import { fromJson, typed } from "./running.js";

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
    for (const link of links) link.hidden = !`${link.text} ${link.title}`.toLowerCase().includes(search.value.toLowerCase());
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

function trial({ name, arguments: all }) {
  const named = all.filter((each) => /^\w+$/.test(each.name)).map((each) => ({ ...each, control: control(each) }));
  const others = h("textarea", { rows: 2, spellcheck: "false", placeholder: '{"total": "sum(amount)"}' });
  const input = h("textarea", { rows: 4, spellcheck: "false" }, SAMPLE);
  const outcome = h("section", { "aria-label": "Result" });

  const call = () => show(outcome, async () => {
    const given = named.filter(({ control }) => control.value !== "")
      .map(({ name, takes, control }) => [name, takes === "text" ? control.value : typed(control.value)]);
    const response = await send(`strategies/${encodeURIComponent(name)}/call`, {
      ...(input.value.trim() && { input: fromJson(input.value, "The input") }),
      ...Object.fromEntries(given),
      ...(others.value.trim() && fromJson(others.value, "The mapping of other names")),
    });
    return fileOrValue(response, (answer) => [
      valueView(answer.result, answer.columns),
      answer.truncated && h("a", { href: href("runs", answer.id) }, "More rows"),
    ]);
  }, "Running…");

  return h("section.card.padded", { "aria-label": "Try it" },
    h("h2", {}, "Try it"),
    h("p.quiet", {}, "This is a real run: a strategy that writes will write. Give lists and mappings as JSON."),
    form(call,
      h("div.fields", {}, named.map((each) => field(each.name, each.control, each.required && "required"))),
      named.length < all.length && field("Other names", others, "a JSON mapping"),
      field("Input", input, "JSON"),
      h("button.primary", {}, `Run ${name}`)),
    outcome);
}
