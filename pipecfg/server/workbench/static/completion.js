// What may be typed at the cursor. It goes by indents and brackets, since half-typed YAML does not parse.

const KEY = /^(\s*(?:-\s+)?)([^\s:{[#][^:]*):(?:\s|$)/;

// `lines` end at the cursor. `known` has the strategies, the schema, and what the latest checks found.
export function suggestions(lines, known) {
  const before = lines.at(-1).replace(/[\p{L}\p{N}_]*$/u, "");
  const environment = named(known.environment, "environment");
  if (/(^|\s)#/.test(before)) return [];
  if (before.endsWith("context:")) return [...named(Object.keys(known.results), "result"), ...environment];
  if (/\$\{[^}]*$/.test(before)) return environment;
  if (before.endsWith(":")) return [];
  if (before === "") return keys(known.schema.properties, "section");

  const above = parents(lines);
  if (!["pipeline", "finally"].includes(above[0]?.key)) return [];
  const strategyOf = (key) => known.strategies.find((each) => each.name === key);
  const [, lead, key] = before.match(KEY) ?? [];
  const path = key ? [...above, { key, isItem: lead.includes("-") }] : above;
  // A job may share a strategy's name, so the innermost one counts.
  const at = path.findLastIndex((each) => each.isItem && strategyOf(each.key));
  const strategy = strategyOf(path[at]?.key);
  const options = known.schema.definitions.job.properties;
  const argument = strategy && argumentAt(before, path, strategy);
  if (argument?.name === "path" && /:\s+["']?[^\s,]*$/.test(before)) return paths(lines.at(-1), known.files);
  const columns = /^\d/.test(lines.at(-1).slice(before.length)) ? [] : columnsAt(lines.length, known.steps, before, argument);

  if (/^\s*-\s+$/.test(before)) {
    const opensStep = above.length === 1 || (above.length === 2 && above[1].isItem);
    return opensStep ? known.strategies.map(asStep) : columns;
  }
  if (/^\s+$/.test(before)) {
    if (besideItem(lines)) return keys(options, "option");
    return strategy && at === path.length - 1 ? [...argumentsOf(strategy), ...columns] : columns;
  }
  if (strategy && at === path.length - 1 && startsFlowKey(before)) return [...argumentsOf(strategy), ...columns];
  const [, last] = before.match(/(\w+):\s+$/) ?? [];
  const choices = strategy?.arguments.find((each) => each.name === last)?.choices ?? choicesIn(options[last]);
  return choices.length ? named(choices.map(String), last) : columns;
}

// The keys that the last line is nested in, outermost first.
function parents(lines) {
  const found = [];
  let indent = lines.at(-1).match(/^\s*(?:-\s+)?/)[0].length;
  for (const line of lines.slice(0, -1).reverse()) {
    const [, lead, key] = line.match(KEY) ?? [];
    if (key && lead.length < indent) {
      found.unshift({ key, isItem: lead.includes("-") });
      indent = lead.length;
    }
  }
  return found;
}

function besideItem(lines) {
  const indent = lines.at(-1).match(/^\s*/)[0].length;
  const opener = lines.slice(0, -1).findLast((line) => /^\s*[^\s#]/.test(line) && line.search(/\S/) < indent);
  return opener?.match(/^\s*-\s+/)?.[0].length === indent;
}

function startsFlowKey(before) {
  const open = [];
  for (const character of before) {
    if ("{[(".includes(character)) open.push(character);
    if ("}])".includes(character)) open.pop();
  }
  return open.join("") === "{" && /[{,]\s*$/.test(before);
}

// The argument whose value the cursor is in. A strategy's own key stands for its first.
function argumentAt(before, path, strategy) {
  const key = [...before.matchAll(/([^\s{,"':]+)["']?:\s/g)].at(-1)?.[1] ?? path.at(-1).key;
  const all = strategy.arguments;
  return key === strategy.name ? all[0] : all.find((each) => each.name === key) ?? all.find((each) => each.name.includes(" "));
}

const isInQuotes = (before) => /(?:^\s*-\s+|:\s+|[[,]\s*)(?:"[^"]*|'[^']*)$/.test(before);
const asScalar = (text) => (/^[\p{L}_][\p{L}\p{N}_ ./-]*(?<! )$/u.test(text) ? text : JSON.stringify(text));

function paths(line, files) {
  const replaces = /[^\s"']*$/;
  const typed = line.match(replaces)[0].toLowerCase();
  const folder = typed.slice(0, typed.lastIndexOf("/") + 1);
  return files.filter((path) => path.toLowerCase().startsWith(folder))
    .map((path) => ({ caption: path, value: isInQuotes(line) ? path : asScalar(path), meta: "file", replaces }));
}

function columnsAt(line, steps, before, argument) {
  const step = steps.findLast((each) => each.line && each.line <= line);
  const columns = step && (line <= step.last_line ? step.columns_in : step.columns_out ?? step.columns_in);
  return Object.entries(columns ?? {}).map(([name, type]) => ({ caption: name, meta: type ?? "column", ...spelling(name, before, argument) }));
}

// SQL needs backticks around an odd name, but YAML lets no value start with one, so that value is put in quotes.
function spelling(name, before, argument) {
  if (/^[\p{L}_][\p{L}\p{N}_]*$/u.test(name)) return { value: name };
  const isKey = /^\s+$/.test(before) || startsFlowKey(before);
  if (isKey || (argument && !argument.takes.includes("expression"))) return { value: isInQuotes(before) ? name : asScalar(name) };
  const sql = `\`${name.replaceAll("`", "``")}\``;
  const startsValue = /(?:^\s*-\s+|:\s+|:\s+\[(?:[^(]*,)?\s*)$/.test(before) && !isInQuotes(before);
  return startsValue ? { value: JSON.stringify(sql), back: 1 } : { value: sql };
}

const named = (names, meta) => names.map((value) => ({ value, meta }));
const asKey = (name, meta, docText) => ({ caption: name, value: `${name}: `, meta, docText, score: 1 });
const asStep = ({ name, summary }) => asKey(name, "strategy", summary);
const keys = (properties, meta) => Object.entries(properties).map(([name, it]) => asKey(name, meta, it.description));
const choicesIn = (schema) => schema?.enum ?? schema?.anyOf?.flatMap(choicesIn) ?? [];

const argumentsOf = (strategy) =>
  strategy.arguments.filter(({ name }) => /^\w+$/.test(name)).map(({ name, takes }) => asKey(name, "argument", takes));
