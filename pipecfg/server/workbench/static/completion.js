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
  const columns = columnsAt(lines.length, known.steps);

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

function columnsAt(line, steps) {
  const step = steps.findLast((each) => each.line <= line);
  const columns = step && (line <= step.last_line ? step.columns_in : step.columns_out ?? step.columns_in);
  return Object.entries(columns ?? {}).map(([name, type]) => ({
    caption: name,
    value: /^[\p{L}_][\p{L}\p{N}_]*$/u.test(name) ? name : `\`${name}\``,
    meta: type ?? "column",
  }));
}

const named = (names, meta) => names.map((value) => ({ value, meta }));
const asKey = (name, meta, docText) => ({ caption: name, value: `${name}: `, meta, docText, score: 1 });
const asStep = ({ name, summary }) => asKey(name, "strategy", summary);
const keys = (properties, meta) => Object.entries(properties).map(([name, it]) => asKey(name, meta, it.description));
const choicesIn = (schema) => schema?.enum ?? schema?.anyOf?.flatMap(choicesIn) ?? [];

const argumentsOf = (strategy) =>
  strategy.arguments.filter(({ name }) => /^\w+$/.test(name)).map(({ name, takes }) => asKey(name, "argument", takes));
