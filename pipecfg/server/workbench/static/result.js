// Tables and other values, and a run's result in pages.

import { parse, request } from "./api.js";
import { button, counted, download, h, show } from "./dom.js";

const PAGE = 50;

const isNumber = (value) => typeof value === "number" || JSON.isRawJSON(value);

export const asText = (value) => (typeof value === "string" ? value : JSON.stringify(value));

export function valueView(value, columns) {
  if (!columns) {
    return h("pre.source", { tabindex: 0 }, typeof value === "string" ? value : JSON.stringify(value ?? null, null, 2));
  }
  const names = Object.keys(columns);
  const look = (name) => (value.some((row) => isNumber(row[name])) ? "number" : null);
  const head = names.map((name) => h("th", { scope: "col", class: look(name) }, name, h("small", {}, columns[name])));
  const body = value.map((row) => h("tr", {}, names.map((name) => cell(row[name], look(name)))));
  return h("div.data", { tabindex: 0, role: "group", "aria-label": "Rows" },
    h("table", {}, h("thead", {}, h("tr", {}, head)), h("tbody", {}, body)));
}

const cell = (value, look) => h("td", { class: look }, value == null ? h("i.quiet", {}, "null") : asText(value));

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

export async function fileOrValue(response, valueViewOf) {
  const name = attachmentName(response);
  if (!name) return valueViewOf(parse(await response.text()));
  const blob = await response.blob();
  return h("p", {}, button(`Download ${name}`, () => download(name, blob)));
}

export function resultView(id) {
  const element = h("section.result", { "aria-label": "Result" });
  const path = `runs/${id}/result`;
  const title = h("h2", {}, "Result");

  const turn = (offset) => show(element, async () => {
    try {
      const response = await request("GET", `${path}?offset=${offset}&limit=${PAGE}`);
      const view = await fileOrValue(response, (page) => (page.columns ? pageView(page, offset) : valueView(page.result)));
      return view.matches(".paged") ? view : [title, view];
    } catch (error) {
      if (error.status !== 404) throw error;
      return [title, h("p.quiet", {}, "This run's result is not kept.")];
    }
  });

  function pageView({ result, columns, rows, kept }, offset) {
    const end = offset + result.length;
    const said = h("div");
    const size = kept === rows ? counted(rows, "row") : `only the first ${counted(kept, "row")} are kept`;
    const step = (label, to, isPossible) =>
      h("button", { type: "button", disabled: !isPossible, onclick: () => turn(to).then(() => refocus(label)) }, label);
    return h("div.paged", {},
      h("div.heading", {}, title, h("span.quiet", {}, size), h("span.gap"),
        downloadButton("CSV", `${path}?format=csv`, said), downloadButton("Parquet", `${path}?format=parquet`, said)),
      said,
      valueView(result, columns),
      result.length < kept && h("div.actions", {}, h("span.quiet", {}, `Rows ${offset + 1} to ${end}`),
        step("Previous", Math.max(0, offset - PAGE), offset > 0), step("Next", end, end < kept)));
  }

  function refocus(label) {
    const enabled = [...element.querySelectorAll(".actions button:enabled")];
    (enabled.find((each) => each.textContent === label) ?? enabled[0])?.focus();
  }

  turn(0);
  return element;
}
