// Tables, files and other values: their first rows, or all of them in pages.

import { get, read, request } from "./api.js";
import { button, counted, download, empty, grid, h, message, show } from "./dom.js";

const PAGE = 50;
const FORMATS = { CSV: "csv", Excel: "xlsx", Parquet: "parquet" };
const PICTURES = { png: "image/png", jpg: "image/jpeg", jpeg: "image/jpeg", gif: "image/gif", svg: "image/svg+xml" };

const isNumber = (value) => typeof value === "number" || JSON.isRawJSON(value);

export const asText = (value) => (typeof value === "string" ? value : JSON.stringify(value));

const isRecord = (value) => value != null && Object.getPrototypeOf(value) === Object.prototype;
const isRecords = (value) => Array.isArray(value) && value.length > 0 && value.every(isRecord);

// A list of records in the form of a table's page.
const pageOf = (records, offset) =>
  ({ result: records.slice(offset, offset + PAGE), names: [...new Set(records.flatMap(Object.keys))], rows: records.length, kept: records.length });

function valueView(value) {
  if (value == null || value.length === 0) return h("p.quiet", {}, "There are no rows, and no other value.");
  return h("pre.source", { tabindex: 0 }, typeof value === "string" ? value : JSON.stringify(value, null, 2));
}

// The order comes from `names`, since JavaScript moves keys such as "2024" to the front of an object.
function tableView(rows, { names, columns }) {
  return dataGrid(
    names.map((name) => [name, h("small", {}, columns?.[name])]),
    rows.map((row) => names.map((name) => cell(row[name], columns?.[name]))),
    [...names.keys()].filter((at) => rows.some((row) => isNumber(row[names[at]]))));
}

export const dataGrid = (...parts) => h("div.data", { tabindex: 0, role: "group", "aria-label": "Rows" }, grid(...parts));

// A float shows its 15 reliable digits, as in the terminal.
function cell(value, type) {
  if (value == null) return h("i.quiet", {}, "null");
  const whole = asText(value);
  const text = type === "float" && isNumber(value) ? String(Number(Number(whole).toPrecision(15))) : whole;
  return text === whole || Number(text) === Number(whole) ? text : h("span", { title: whole }, text);
}

export const messagesView = (messages) => messages?.length > 0 &&
  h("section.messages", { "aria-label": "Messages" }, h("h2", {}, "Messages"),
    messages.map(({ level, text }) => h("div", { "data-level": level }, message(text))));

const firstRows = (rows, table, isTruncated) =>
  [tableView(rows, table), h("p.quiet", {}, isTruncated && "The first ", counted(rows.length, "row"))];

function headContent(answer) {
  if (answer.text === null) return empty("No preview", "This file is neither a table nor text. Download it to open it.");
  if ("text" in answer) return [h("pre.source", { tabindex: 0 }, answer.text), answer.truncated && h("p.quiet", {}, "Only the beginning is shown.")];
  if (!("value" in answer)) return firstRows(answer.rows, answer, answer.truncated);
  if (!isRecords(answer.value)) return valueView(answer.value);
  const page = pageOf(answer.value, 0);
  return firstRows(page.result, page, page.rows > PAGE);
}

// The answer for the first rows of a step or a file.
export const headView = (answer) => [headContent(answer), messagesView(answer.messages)];

// The server's name for a file says, for one, whether it holds all the rows.
function attachmentName(response) {
  const [, plain, encoded] = response.headers.get("Content-Disposition")?.match(/filename(?:="(.*)"|\*=utf-8''(.*))/) ?? [];
  return encoded ? decodeURIComponent(encoded) : plain;
}

export function downloadButton(label, path, said, name) {
  return button(label, () => show(said, async () => {
    const response = await request("GET", path);
    download(name ?? attachmentName(response), await response.blob());
  }));
}

export const pictureType = (name) => new Map(Object.entries(PICTURES)).get(name.split(".").at(-1).toLowerCase());

// In an image, and from a data URL, an SVG runs no script and has no origin.
async function picture(name, response) {
  const reader = new FileReader();
  reader.readAsDataURL(new Blob([await response.blob()], { type: pictureType(name) }));
  await new Promise((resolve) => reader.addEventListener("loadend", resolve));
  return h("img.chart", { src: reader.result, alt: name });
}

// A picture, a text, or the first rows of a file, sheet or table. `onRead` gets the server's answer, if it could read them, and the part.
export async function fileContent(name, path, onRead) {
  if (pictureType(name)) return picture(name, await request("GET", path));
  const { sheets, tables, first } = await get(`${path}?parts=true`);
  const [kind, label, parts] = tables.length ? ["table", "Tables", tables] : ["sheet", "Sheets", sheets.length > 1 ? sheets : []];
  const [rows, buttons] = [h("div"), parts.map((part) => button(part, () => turn(part)))];
  let current;

  function turn(chosen) {
    const part = (current = chosen ? { [kind]: chosen } : {});
    buttons.forEach((each, at) => (each.ariaPressed = parts[at] === chosen));
    return show(rows, async () => {
      const answer = get(`${path}?${new URLSearchParams({ rows: true, ...part })}`);
      answer.catch(() => {}).then((found) => part === current && onRead?.(found, part));
      return headView(await answer);
    }, "Reading…");
  }

  turn(first);
  return [parts.length > 0 && h("div.heading", { role: "group", "aria-label": label }, h("span.quiet", {}, label), buttons), rows];
}

// A run's result or its bad rows.
export function keptView(label, path) {
  const element = h("section.result", { "aria-label": label });
  const [title, said] = [h("h2", {}, label), h("div")];

  const turn = (offset) => show(element, async () => {
    try {
      const response = await request("GET", `${path}?offset=${offset}&limit=${PAGE}`);
      const name = attachmentName(response);
      if (name) return [title, pictureType(name) && (await picture(name, response)), downloadButton(`Download ${name}`, path, said), said];
      const page = await read(response);
      if (page.columns) return pageView(page, offset, Object.entries(FORMATS).map(([text, format]) => downloadButton(text, `${path}?format=${format}`, said)));
      if (!isRecords(page.result)) return [title, valueView(page.result)];
      return pageView(pageOf(page.result, offset), offset, button("JSON", () => download("result.json", JSON.stringify(page.result))));
    } catch (error) {
      if (error.status !== 404) throw error;
      return [title, h("p.quiet", {}, "It is not kept.")];
    }
  });

  function pageView(page, offset, downloads) {
    const { result, rows, kept } = page;
    const end = offset + result.length;
    const size = kept === rows ? counted(rows, "row") : `only the first ${counted(kept, "row")} are kept`;
    const step = (text, to, isPossible) =>
      h("button", { type: "button", disabled: !isPossible, onclick: () => turn(to).then(() => refocus(text)) }, text);
    return [
      h("div.heading", {}, title, h("span.quiet", {}, size), h("span.gap"), h("span.group", {}, downloads)),
      said,
      tableView(result, page),
      result.length < kept && h("div.actions", {}, h("span.quiet", {}, `Rows ${offset + 1} to ${end}`),
        step("Previous", Math.max(0, offset - PAGE), offset > 0), step("Next", end, end < kept)),
    ];
  }

  function refocus(text) {
    const enabled = [...element.querySelectorAll(".actions button:enabled")];
    (enabled.find((each) => each.textContent === text) ?? enabled[0])?.focus();
  }

  turn(0);
  return element;
}
