// What may be typed at the cursor. It goes by indents and brackets, since half-typed YAML does not parse.

const KEY = /^(\s*(?:-\s+)?)([^\s:{[#][^:]*):(?:\s|$)/;

export const lastWord = (line) => line.match(/[\p{L}\p{N}_]*$/u)[0];
const withoutEnd = (line, end) => line.slice(0, line.length - end.length);

// `lines` end at the cursor. `known` has the strategies, the schema, and what the latest checks found.
export async function suggestions(lines, known) {
  const before = withoutEnd(lines.at(-1), lastWord(lines.at(-1)));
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
  if (argument?.name === "path" && /:\s+[^,{]*$/.test(before)) return wholeValues(known.files, "file", before);
  if (argument?.name === "sheet" && /:\s+(?:\[[^\]]*|[^,{]*)$/.test(before)) {
    return wholeValues(await known.sheetsOf(pathOfStep(lines, strategy)), "sheet", before);
  }
  const { columns, isBegun } = columnsAt(lines, known.steps, argument);
  if (isBegun) return columns;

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
  if (choices.length) return named(choices.map(String), last);
  return argument?.takes.includes("expression") ? [...columns, ...Object.entries(known.functions).map(asCall)] : columns;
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

// The end of the line that begins the name. It may be several words, and is at least the last one.
function typedPart(line, name) {
  const word = lastWord(line);
  for (let size = Math.min(name.length, line.length); size > word.length; size--) {
    const end = line.slice(-size);
    if (/^\S/.test(end) && name.toLowerCase().startsWith(end.toLowerCase()) && !lastWord(withoutEnd(line, end))) return end;
  }
  return word;
}

// A suggestion that replaces what is typed of a name, and the quotes around just that, by the name as `spell` writes it there.
function asName(name, meta, typedIn, spell) {
  function edit(line, after) {
    const typed = typedIn(line);
    let before = withoutEnd(line, typed);
    let rest = typed.split("(").length > typed.split(")").length ? after.replace(/^\)/, "") : after;
    const quote = before.at(-1);
    const isOpened = "\"'`".includes(quote) && before.split(quote).length % 2 === 0;
    if (isOpened && rest.indexOf(quote) <= 0) [before, rest] = [before.slice(0, -1), rest.replace(quote, "")];
    return { start: before.length, end: line.length + after.length - rest.length, ...spell(before) };
  }
  return { caption: name, value: name, meta, score: 1, edit };
}

const asText = (name, before) => ({ text: isInQuotes(before) ? name : asScalar(name) });

// Paths or sheets, which are a whole value, or a whole item of a list.
function wholeValues(names, meta, before) {
  const valueIn = (line) => line.match(/(?::\s+\[?|,)\s*["']?([^:,"']*)$/)?.[1] ?? "";
  const longer = (one, other) => (one.length > other.length ? one : other);
  return names.filter((name) => name.toLowerCase().includes(valueIn(before).toLowerCase()))
    .map((name) => asName(name, meta, (line) => longer(valueIn(line), typedPart(line, name)), (start) => asText(name, start)));
}

function pathOfStep(lines, { name }) {
  const step = lines.slice(lines.findLastIndex((line) => line.match(KEY)?.[2] === name)).join("\n");
  const [, ...spellings] = step.match(/\bpath:\s+(?:"([^"]*)"|'([^']*)'|([^,}#\n]*))/) ?? [];
  return spellings.find(Boolean)?.trim().replace(/^\.\//, "");
}

// Once several words of some names are typed, only those are offered.
function columnsAt(lines, steps, argument) {
  const [line, number] = [lines.at(-1), lines.length];
  const step = steps.findLast((each) => each.line && each.line <= number);
  const all = Object.entries((step && (number <= step.last_line ? step.columns_in : step.columns_out ?? step.columns_in)) ?? {});
  const begun = all.filter(([name]) => typedPart(line, name) !== lastWord(line));
  const isBegun = begun.length > 0 || /^\d/.test(lastWord(line)); // a number begins nothing else
  const columns = (isBegun ? begun : all).map(([name, type]) =>
    asName(name, type ?? "column", (now) => typedPart(now, name), (before) => spelling(name, before, argument)));
  return { columns, isBegun };
}

// SQL needs backticks around an odd name, but YAML lets no value start with one, so that value is put in quotes.
function spelling(name, before, argument) {
  if (/^[\p{L}_][\p{L}\p{N}_]*$/u.test(name)) return { text: name };
  const isKey = /^\s+$/.test(before) || startsFlowKey(before);
  if (isKey || (argument && !argument.takes.includes("expression"))) return asText(name, before);
  const sql = `\`${name.replaceAll("`", "``")}\``;
  const startsValue = /(?:^\s*-\s+|:\s+|:\s+\[(?:[^(]*,)?\s*)$/.test(before) && !isInQuotes(before);
  return startsValue ? { text: JSON.stringify(sql), back: 1 } : { text: sql };
}

const named = (names, meta) => names.map((value) => ({ value, meta }));
const asKey = (name, meta, docText) => ({ caption: name, value: `${name}: `, meta, docText, score: 1 });
const asStep = ({ name, summary }) => asKey(name, "strategy", summary);
const asCall = ([name, signatures]) => ({
  caption: name,
  value: `${name}()`,
  meta: "function",
  docText: signatures.split(";").map((each) => `${name}(${each.replaceAll("!", "").trim().replace(/\s*->/, ") →")}`).join("\n"),
  edit: () => ({ back: 1 }),
});
const keys = (properties, meta) => Object.entries(properties).map(([name, it]) => asKey(name, meta, it.description));
const choicesIn = (schema) => schema?.enum ?? schema?.anyOf?.flatMap(choicesIn) ?? [];

const argumentsOf = (strategy) =>
  strategy.arguments.filter(({ name }) => /^\w+$/.test(name)).map(({ name, takes }) => asKey(name, "argument", takes));
