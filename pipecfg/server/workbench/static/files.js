// The folder's data files.

import { filePath, get, request } from "./api.js";
import { button, choose, counted, dialog, empty, fill, grid, h, href, moment, problem, show, size, waiting, watch } from "./dom.js";
import { downloadButton, fileContent } from "./result.js";
import { createForm } from "./saving.js";

const MOST_SHOWN = 500;
const MOST_BYTES = 100_000_000;

export async function filesView(_name, { signal }) {
  const [list, said] = [h("div.card.listing"), h("div", { role: "status" })];
  const search = h("input", { type: "search", placeholder: "Filter", "aria-label": "Filter files", oninput: () => draw(listing) });
  const folder = h("input", { placeholder: "Into folder", "aria-label": "Upload into folder", spellcheck: "false", size: 12 });
  const picker = h("input", { type: "file", multiple: true, hidden: true, onchange: () => upload([...picker.files]) });
  let listing;

  function draw(value) {
    listing = value;
    const found = listing.files.filter(({ path }) => path.toLowerCase().includes(search.value.toLowerCase()));
    if (!listing.files.length) return fill(list, empty("No files yet", "Drop a CSV, Excel, Parquet or JSON file here, or choose Upload."));
    if (!found.length) return fill(list, empty("No file matches", "Try fewer letters."));
    fill(list,
      grid(["File", "Size", "Changed"], found.slice(0, MOST_SHOWN).map((file) =>
        [h("a.name", { href: href("files", file.path) }, file.path), size(file.size), moment(file.modified)])),
      found.length > MOST_SHOWN && h("p.actions.quiet", {}, `${counted(found.length - MOST_SHOWN, "more file")}: use the filter.`),
      listing.truncated && h("p.actions.quiet", {}, `Only the first ${counted(listing.files.length, "file")} are listed.`));
  }

  async function upload(files) {
    picker.value = "";
    const reports = [];
    for (const file of files) {
      const path = [...folder.value.trim().split("/").filter(Boolean), file.name].join("/");
      fill(said, reports, waiting(`Uploading ${path}…`));
      reports.push(await store(path, file).catch(problem));
    }
    fill(said, reports);
    await refresh();
  }

  function onDrag(event) {
    if (!event.dataTransfer.types.includes("Files")) return;
    page.classList.toggle("dropping", event.type === "dragover");
    if (event.type === "drop") upload([...event.dataTransfer.files]);
  }

  for (const kind of ["dragover", "dragleave", "drop"]) addEventListener(kind, onDrag, { signal });
  const page = h("div.page", {},
    h("div.heading", {}, h("h1", {}, "Files"), search, folder, picker, button("Upload", () => picker.click(), "primary")),
    said, list, h("p.quiet.hint", {}, "Drop files anywhere on this page to upload them."));
  const refresh = await watch(page, () => get("files"), draw, { every: 3000 });
  return page;
}

async function store(path, file) {
  if (file.size > MOST_BYTES) throw new Error(`${path} is over ${size(MOST_BYTES)}: copy it into the served folder.`);
  const put = (replace) => request("PUT", `${filePath(path)}?replace=${replace}`, { body: file });
  try {
    await put(false);
  } catch (error) {
    if (error.status !== 409) throw error;
    const question = h("p", {}, `The folder already has ${path}. Replacing it cannot be undone.`);
    if (!(await choose("Replace the file?", question, "Replace"))) return h("p.hint", {}, `${path} was left as it is.`);
    await put(true);
  }
  return h("p.hint", {}, "Uploaded ", h("a", { href: href("files", path) }, path));
}

export async function fileView(path) {
  const [content, said, start] = [h("section.card.padded", { "aria-label": "Content" }), h("div"), h("span")];
  function offer(answer, { sheet, table }) {
    const text = answer ? answer.starter : !table && plainRead(path, sheet);
    fill(start, text && button("Start a pipeline", () => startFrom(path, text), "primary"));
  }
  show(content, () => fileContent(path, filePath(path), offer), "Reading…");
  return h("div.page", {},
    h("div.heading", {}, h("h1", {}, path), downloadButton("Download", filePath(path), said), start), said, content);
}

// For a file that needs an option of `read`, such as the order of its dates, which the error names.
const literal = (text) => JSON.stringify(text.replaceAll("${", () => "$${"));
const plainRead = (path, sheet) => `pipeline:
  - data:
      - read:
          path: ${literal(`./${path}`)}
${sheet ? `          sheet: ${literal(sheet)}\n` : ""}`;

function startFrom(path, text) {
  const name = path.split("/").at(-1).split(".")[0].replace(/[^\p{L}\p{N}_]+/gu, " ").slice(0, 60).trim();
  dialog("New pipeline", createForm({ action: "Create", name, text: () => text, more: h("pre.source", {}, text) }));
}
