// Saving under a new name, which is also the way out of a conflict.

import { isConflict, save } from "./api.js";
import { button, dialog, field, fill, form, h, href, problem } from "./dom.js";

export function createForm({ action, text, name = "", more, onCreated }) {
  const input = h("input", { required: true, value: name, autocomplete: "off", spellcheck: "false" });
  const said = h("div");
  const close = () => said.closest("dialog").close();

  async function create() {
    const chosen = input.value.trim();
    try {
      await save(chosen, text());
    } catch (error) {
      fill(said, problem(isConflict(error) ? new Error(`'${chosen}' exists already. Choose another name.`) : error));
      return;
    }
    onCreated?.();
    close();
    location.hash = href("pipelines", chosen);
  }

  return form(create, field("Name", input), more, said,
    h("div.actions", {}, button("Cancel", close), h("button.primary", {}, action)));
}

// `theirs` is null if the file has been removed.
export function showConflict(name, mine, theirs, onCopied) {
  dialog("Someone else changed this pipeline",
    h("p.quiet", {}, "Nothing was overwritten. Their version is in the file, and yours is still in the editor."),
    h("div.versions", {}, version("Theirs", theirs ?? "(removed)", mine), version("Yours", mine, theirs ?? "")),
    createForm({ action: "Save mine as a copy", text: () => mine, name: `${name}-copy`, onCreated: onCopied }),
  ).querySelectorAll("mark:first-of-type").forEach((mark) => mark.scrollIntoView({ block: "center" }));
}

function version(title, text, other) {
  const shared = new Set(other.split(/\r?\n/));
  const lines = text.split(/\r?\n/).map((line) => h(shared.has(line) ? "span" : "mark", {}, `${line}\n`));
  return h("section", { "aria-label": title }, h("h3", {}, title), h("pre.source", { tabindex: 0 }, lines));
}
