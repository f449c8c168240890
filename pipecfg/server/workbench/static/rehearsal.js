// A panel for a run without effects: what `pipecfg trace` or `pipecfg diff` would print.

import { field, form, h, isBusy, problem, setBusy, show } from "./dom.js";
import { outdatedNote } from "./outdated.js";
import { dataGrid } from "./result.js";

// `ask` takes the field's text, and gives the answer with its basis. `since` says what has changed since a basis.
// `onCurrent` gets the answer for as long as it holds, and then nothing.
export function rehearsalPanel({ label, hint, action, ask, since, onCurrent }) {
  const [input, start] = [h("input", { spellcheck: "false", autocomplete: "off" }), h("button", {}, action)];
  const body = h("div.findings", {}, h("p.quiet", {}, "This runs the text in the editor on its real inputs. Standard steps write nothing; your own functions run for real."));
  let answer, basis;
  const outdated = outdatedNote(async () => {
    const cause = basis ? await since(basis) : null;
    onCurrent?.(cause ? undefined : answer);
    return cause;
  });

  async function submit() {
    if (isBusy(start)) return;
    setBusy(start, true);
    [answer, basis] = [];
    await outdated.refresh();
    await show(body, async () => {
      [answer, basis] = await ask(input.value.trim());
      return [answer.blocks.map(blockView), answer.faults?.length > 0 && problem(answer), answer.caveats.map((line) => h("p.quiet", {}, line))];
    }, "Running without effects…");
    setBusy(start, false);
    outdated.refresh();
  }

  const element = h("div.rows.rehearsal", {}, form(submit, h("div.choice", {}, field(label, input, hint), start)), outdated.element, body);
  return { element, refresh: outdated.refresh, basis: () => basis };
}

function blockView({ heading, text, header, rows, numbers }) {
  if (!header) return h(heading ? "h2" : "p", {}, heading ?? text);
  const step = header.indexOf("step");
  if (step < 0 || header.at(-1)) return dataGrid(header, rows, numbers);
  // A trace's note goes under its step, since a last column would be out of view.
  const noted = rows.map((row) => row.with(step, [row[step], row.at(-1) && h("p.note", {}, row.at(-1))]).slice(0, -1));
  return dataGrid(header.slice(0, -1), noted, numbers);
}
