// A pipeline's file, as the editor knows it: saving it, and noticing that it has changed.

import { get, isConflict, pipelinePath, post, save } from "./api.js";
import { button, fill, h, problem, watch } from "./dom.js";
import { showConflict } from "./saving.js";

const withoutLineEnds = (text) => text.replace(/\r\n?/g, "\n");

export function openDocument(file, editor, onChange, signal) {
  const { name } = file;
  const [change, failure] = [h("div.notice", { role: "status" }), h("div.notice", { role: "status" })];
  let saving = Promise.resolve();
  let isAbandoned = false;

  const isUnsaved = () => !isAbandoned && withoutLineEnds(editor.text()) !== withoutLineEnds(file.text);
  // The editor has one kind of line end, so an untouched text is sent as the file has it.
  const text = () => (isUnsaved() ? editor.text() : file.text);
  const abandon = () => (isAbandoned = true);

  const fetchFile = () => get(pipelinePath(name)).catch((error) => {
    if (error.status !== 404) throw error;
    return null;
  });

  function adopt(newer) {
    file = newer;
    [change, failure].forEach((notice) => fill(notice));
    onChange(file);
  }

  // Resolves to whether the file now has the editor's text.
  async function write(version = file.version) {
    fill(failure);
    try {
      if (isUnsaved() || version !== file.version) adopt(await save(name, text(), version));
      else if ((await fetchFile())?.version !== version) return await resolve();
      return true;
    } catch (error) {
      if (isConflict(error)) return resolve();
      fill(failure, h("strong", {}, "Not saved"), problem(error));
      return false;
    }
  }

  async function resolve() {
    const theirs = await fetchFile();
    if (theirs && withoutLineEnds(theirs.text) === withoutLineEnds(text())) return (adopt(theirs), true);
    showConflict(name, text(), theirs && theirs.text, {
      keepMine: () => inTurn(theirs && theirs.version),
      takeTheirs: () => (editor.setText(theirs.text), adopt(theirs)),
      onCopied: abandon,
    });
    return false;
  }

  // One at a time, or a second press would conflict with the first.
  const inTurn = (version) => (saving = saving.catch(() => {}).then(() => write(version)));

  // Unsaved changes are saved only once the file has its new name, so a name that is refused changes nothing.
  async function rename(newName) {
    if (isUnsaved() && (await fetchFile())?.version !== file.version) throw new Error("The file has changed since you opened it. Save first.");
    const renamed = await post(`${pipelinePath(name)}/rename`, { name: newName });
    if (isUnsaved()) await save(renamed.name, text(), file.version);
    abandon();
    return renamed;
  }

  async function versionOnDisk() {
    await saving.catch(() => {});
    const known = file.version;
    const found = (await get("pipelines?check=false")).find((each) => each.name === name)?.version ?? null;
    return known === file.version && found !== known ? { found } : null;
  }

  watch(editor.element, versionOnDisk, (other) => fill(change, other && [
    other.found ? "The file has changed since you opened it. " : "The file is no longer there. ", button("Compare", resolve),
  ]), { every: 2000 }).catch(() => {});
  addEventListener("reconnect", () => fill(failure), { signal });
  return { notices: [change, failure], failure, text, isUnsaved, abandon, resolve, rename, save: () => inTurn(), file: () => file };
}
