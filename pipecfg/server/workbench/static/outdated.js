// The note above rows or a run that no longer follow from the pipeline's text and its input files.

import { get } from "./api.js";
import { fill, h, watch } from "./dom.js";

const EDITED = "your last change";

// `cause` gives what has happened since, if anything has.
export function outdatedNote(cause, action) {
  const element = h("p.outdated", { role: "status", hidden: true });
  const draw = (since) => (fill(element, since && [`This is from before ${since}. `, action]).hidden = !since);
  const watching = watch(element, cause, draw, { every: 2000 });
  return { element, refresh: () => watching.then((refresh) => refresh()).catch(() => {}) };
}

// The files that these names, folders and globs stand for.
export const filesWithin = async (places) =>
  (places.length ? (await get(`files?${new URLSearchParams(places.map((place) => ["within", place]))}`)).files : []);

// `basis` has the text, the inputs and the files from which the rows were computed.
export async function sinceRows(basis, text) {
  if (!basis) return null;
  if (basis.text !== text) return EDITED;
  const [then, now] = [basis.files, await filesWithin(basis.inputs)].map((files) => new Set(files.map((file) => JSON.stringify(file))));
  const [changed] = then.symmetricDifference(now);
  return changed ? `${JSON.parse(changed).path} changed` : null;
}

export async function sinceRun(run, text) {
  if (!run) return null;
  if (run.config && !isSameText(run.config, text)) return "the pipeline's text changed";
  return (await get(`runs/${run.id}/outdated`)).outdated;
}

// History masks credentials, so such a line cannot be compared.
function isSameText(kept, text) {
  const [then, now] = [kept, text].map((each) => each.trim().split(/\r\n?|\n/));
  return then.length === now.length && then.every((line, at) => line === now[at] || line.includes("***"));
}
