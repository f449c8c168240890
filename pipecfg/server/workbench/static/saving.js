// Creating, renaming and deleting a pipeline, and the ways out of a conflict.

import { isConflict, pipelinePath, request, save } from "./api.js";
import { button, choose, dialog, field, fill, form, h, href, problem } from "./dom.js";

// `submit` gives the pipeline, which is then opened.
function nameForm(action, name, submit, more) {
  const input = h("input", { required: true, value: name, autocomplete: "off", spellcheck: "false" });
  const said = h("div");
  const close = () => said.closest("dialog").close();

  async function send() {
    try {
      const pipeline = await submit(input.value.trim());
      close();
      location.hash = href("pipelines", pipeline.name);
    } catch (error) {
      fill(said, problem(error));
    }
  }

  return form(send, field("Name", input), more, said,
    h("div.actions", {}, button("Cancel", close), h("button.primary", {}, action)));
}

export function createForm({ action, text, name = "", more, onCreated }) {
  return nameForm(action, name, async (chosen) => {
    const pipeline = await save(chosen, text());
    onCreated?.();
    return pipeline;
  }, more);
}

export function askToRename(name, { rename, isUnsaved }) {
  const note = h("p.quiet", {}, isUnsaved() && "Your changes are saved with it. ", "Its past runs go with it, and a webhook gets a new secret.");
  dialog("Rename the pipeline", nameForm("Rename", name, rename, note));
}

// Resolves to whether it was deleted.
export async function askToDelete(name, version) {
  const question = h("p", {}, `This deletes the file of '${name}', and cannot be undone. Its data and past runs stay.`);
  if (!(await choose("Delete the pipeline?", question, "Delete"))) return false;
  await request("DELETE", pipelinePath(name), { headers: { "If-Match": version } }).catch((error) => {
    throw isConflict(error) ? new Error("The file has changed since you opened it, so it was not deleted.") : error;
  });
  return true;
}

// `theirs` is null if the file has been removed.
export function showConflict(name, mine, theirs, { keepMine, takeTheirs, onCopied }) {
  const choice = (label, loss, action) => [h("span.loss", {}, loss), button(label, () => (box.close(), action()))];
  const box = dialog("Someone else changed this pipeline",
    h("p.quiet", {}, "Nothing was overwritten or run. To merge by hand, cancel, edit yours, save again and keep it."),
    h("div.versions", {},
      version("Theirs", theirs ?? "(removed)", mine, theirs !== null && choice("Take theirs", "Your changes are lost.", takeTheirs)),
      version("Yours", mine, theirs ?? "", choice("Keep mine", theirs !== null && "Their changes are erased for good.", keepMine))),
    createForm({ action: "Save mine as a copy", text: () => mine, name: `${name}-copy`, onCreated: onCopied }));
  box.querySelectorAll("mark:first-of-type").forEach((mark) => mark.scrollIntoView({ block: "center" }));
  box.querySelector("input").focus(); // so that Enter chooses neither
}

function version(title, text, other, choice) {
  const shared = new Set(other.split(/\r?\n/));
  const lines = text.split(/\r?\n/).map((line) => h(shared.has(line) ? "span" : "mark", {}, `${line}\n`));
  return h("section", { "aria-label": title }, h("h3", {}, title), h("pre.source", { tabindex: 0 }, lines), h("div.actions", {}, choice));
}
