// Tables and other values, and a run's result in pages.

import { get, request } from "./api.js";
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

export function downloadButton(label, path, name, said) {
  return button(label, () => show(said, async () => download(name, await (await request("GET", path)).blob())));
}

export function resultView(id) {
  const element = h("section.result", { "aria-label": "Result" });
  const path = `runs/${id}/result`;

  const turn = (offset) => show(element, async () => {
    const page = await get(`${path}?offset=${offset}&limit=${PAGE}`).catch((error) => {
      if (![404, 410].includes(error.status)) throw error;
      return { gone: error.message };
    });
    if (page.gone) return [h("h2", {}, "Result"), h("p.quiet", {}, page.gone)];
    if (!page.columns) return [h("h2", {}, "Result"), valueView(page.result)];
    const end = offset + page.result.length;
    const said = h("div");
    const step = (label, to, isPossible) =>
      h("button", { type: "button", disabled: !isPossible, onclick: () => turn(to) }, label);
    return [
      h("div.heading", {}, h("h2", {}, "Result"), h("span.quiet", {}, counted(page.rows, "row")), h("span.gap"),
        downloadButton("CSV", `${path}?format=csv`, `run-${id}.csv`, said),
        downloadButton("Parquet", `${path}?format=parquet`, `run-${id}.parquet`, said)),
      said,
      valueView(page.result, page.columns),
      page.rows > PAGE && h("div.actions", {}, h("span.quiet", {}, `Rows ${offset + 1} to ${end}`),
        step("Previous", offset - PAGE, offset > 0), step("Next", end, end < page.rows)),
    ];
  });

  turn(0);
  return element;
}
