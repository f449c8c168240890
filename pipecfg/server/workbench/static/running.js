// Values for a pipeline's environment and its input, and the panel that starts a run and follows it.

import { isConflict, parse, pipelinePath, post } from "./api.js";
import { empty, field, fill, form, h, show, watch } from "./dom.js";
import { outdatedNote, sinceRun } from "./outdated.js";
import { asText } from "./result.js";
import { isActive, liveRun, runsOf } from "./runs.js";

function fromJson(text, what) {
  try {
    return parse(text);
  } catch (error) {
    throw new Error(`${what} is not JSON: ${error.message}`);
  }
}

// A number, a list or a mapping where the text is one in JSON; otherwise the text itself, which the run may read as YAML.
function typed(text) {
  try {
    return parse(text);
  } catch {
    return text;
  }
}

export function settingsForm(environment, { onSubmit, onChange }) {
  const fields = h("div.fields");
  const input = h("textarea", { rows: 2, spellcheck: "false" });
  const changed = h("span.quiet");
  let controls = new Map();
  let declared;

  function setEnvironment(defaults) {
    declared = defaults ?? {};
    controls = new Map(Object.entries(declared).map(([key, value]) => {
      const control = controls.get(key) ?? h("input", { spellcheck: "false" });
      control.placeholder = asText(value);
      return [key, control];
    }));
    fill(fields, [...controls].map(([key, control]) => field(key, control)));
  }

  const filled = () => [...controls].filter(([, control]) => control.value !== "");

  // Only what was filled in is sent, so that the rest stays as the file has it.
  function values() {
    const given = filled().map(([key, { value }]) => [key, typeof declared[key] === "string" ? value : typed(value)]);
    return {
      ...(given.length && { environment: Object.fromEntries(given) }),
      ...(input.value.trim() && { input: fromJson(input.value, "The input") }),
    };
  }

  function oninput() {
    const names = [...filled().map(([key]) => key), ...(input.value.trim() ? ["input"] : [])];
    fill(changed, names.length > 0 && ` set: ${names.join(", ")}`);
    onChange();
  }

  setEnvironment(environment);
  const element = h("details.settings", { oninput }, h("summary", {}, "Environment and input", changed),
    form(onSubmit, fields, field("Input", input, "JSON, for the first step"), h("button", {}, "Run with these")));
  return { element, values, setEnvironment };
}

// It shows the pipeline's latest run, whoever started that.
export function runPanel(name, { goTo, text, onBusy, onFound }) {
  const body = h("div", {}, empty("Not run yet", "Run starts the saved pipeline, and writes its files."));
  let shown = 0;
  let isStarting = false;
  let ended;
  const outdated = outdatedNote(() => sinceRun(ended, text()));

  function note(run) {
    ended = run && !isActive(run) ? run : undefined;
    outdated.refresh();
  }

  function follow(id) {
    shown = id;
    const onChange = (run) => shown === id && (onBusy(isActive(run)), note(run));
    return liveRun(id, { goTo, onChange, onRestart: (next) => show(body, () => follow(next)) });
  }

  // Resolves to whether the file still had this version.
  async function start(version, values) {
    let isCurrent = true;
    isStarting = true;
    note();
    await show(body, async () => {
      try {
        return await follow((await post(`${pipelinePath(name)}/run?wait=false`, { ...values(), version, trigger: "workbench" })).id);
      } catch (error) {
        isCurrent = !isConflict(error);
        onBusy(false);
        throw error;
      }
    }, "Starting…");
    isStarting = false;
    return isCurrent;
  }

  watch(body, async () => (isStarting ? [] : runsOf({ pipeline: name, limit: 20 })), (runs) => {
    const run = runs.findLast(isActive) ?? runs[0];
    if (isStarting || !run || run.id <= shown) return;
    if (!shown && isActive(run)) onFound();
    show(body, () => follow(run.id));
  }).catch(() => {});
  return { element: h("div", {}, outdated.element, body), start, outdated, latest: () => shown };
}
