// Starting a run, with values for its environment and an input.

import { parse, pipelinePath, post } from "./api.js";
import { empty, field, fill, form, h, show } from "./dom.js";
import { asText } from "./result.js";
import { liveRun } from "./runs.js";

export function fromJson(text, what) {
  try {
    return parse(text);
  } catch (error) {
    throw new Error(`${what} is not JSON: ${error.message}`);
  }
}

// A number, a list or a mapping where the text is one in JSON; otherwise the text itself.
export function typed(text) {
  try {
    return parse(text);
  } catch {
    return text;
  }
}

export function runPanel(name, environment, { signal, start, goTo }) {
  const values = h("div.fields");
  const input = h("textarea", { rows: 2, spellcheck: "false" });
  const outcome = h("div", {}, empty("Not run yet", "Run starts the saved pipeline, and writes its files."));
  let controls = new Map();
  let declared;

  function setEnvironment(defaults) {
    declared = defaults ?? {};
    controls = new Map(Object.entries(declared).map(([key, value]) => {
      const control = controls.get(key) ?? h("input", { spellcheck: "false" });
      control.placeholder = asText(value);
      return [key, control];
    }));
    fill(values, [...controls].map(([key, control]) => field(key, control)));
  }

  // Only what was filled in is sent, so that the rest stays as the file has it.
  function settings() {
    const given = [...controls].filter(([, control]) => control.value !== "")
      .map(([key, { value }]) => [key, typeof declared[key] === "string" ? value : typed(value)]);
    return {
      ...(given.length && { environment: Object.fromEntries(given) }),
      ...(input.value.trim() && { input: fromJson(input.value, "The input") }),
    };
  }

  const run = () => show(outcome, async () => {
    const { id } = await post(`${pipelinePath(name)}/run?wait=false`, settings());
    return liveRun(id, { signal, goTo });
  }, "Starting…");

  setEnvironment(environment);
  const options = h("details.settings", {}, h("summary", {}, "Environment and input"),
    form(start, values, field("Input", input, "JSON, for the first step"), h("button", {}, "Run with these")));
  return { element: h("div", {}, options, outcome), run, setEnvironment };
}
