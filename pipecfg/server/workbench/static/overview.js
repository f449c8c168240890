// How each pipeline stands: its runs, its triggers, its outputs and its loads.

import { button, counted, dialog, field, grid, h, href, moment, pill } from "./dom.js";
import { reason } from "./runs.js";

const MOST_SHOWN = 5; // of a pipeline's outputs

export const needsAttention = ({ faults, last_run: run, last_failure: failure, webhooks, outputs, marks }) => Boolean(
  faults.length || (run && run.id === failure?.id) || run?.failed_steps || webhooks.some(({ error }) => error) ||
  outputs.some(({ outdated }) => outdated) || marks?.error || marks?.sources?.some(({ targets }) => targets.some(({ state }) => state)));

export const overview = (pipelines) => grid(["Pipeline", "Last run", "Triggers", "Outputs and loads"], pipelines.map(row));

const none = () => h("span.quiet.none", {}, "–");

function row({ name, description, faults, triggers, webhooks, outputs, marks, last_run: run, last_success: success, last_failure: failure }) {
  return [
    [h("a.name", { href: href("pipelines", name) }, name), h("p.quiet", {}, description),
      faults.length > 0 && [pill("failed", counted(faults.length, "fault")), h("p.quiet.clipped", {}, faults[0].message)]],
    run ? runsView(run, success, failure) : h("span.quiet", {}, "never run"),
    triggers.length ? triggers.map((trigger) => triggerView(trigger, webhooks)) : none(),
    outputs.length || marks ? [outputsView(outputs), marks && loadsView(marks)] : none(),
  ];
}

function runsView(run, success, failure) {
  const earlier = (label, other) => h("p.quiet.earlier", {}, `${label} `, h("a", { href: href("runs", other.id), title: other.error }, moment(other.started)));
  return [
    h("a.bare", { href: href("runs", run.id) }, pill(run.status),
      run.failed_steps > 0 && [" ", pill("unfinished", `${counted(run.failed_steps, "step")} failed`)],
      run.rejected > 0 && [" ", pill("unfinished", `${counted(run.rejected, "row")} rejected`)],
      h("p.quiet", {}, moment(run.started)), reason(run)),
    run.id !== success?.id && (success ? earlier("last success", success) : h("p.quiet.earlier", {}, "no success yet")),
    failure && run.id !== failure.id && earlier(`last ${failure.status}`, failure),
  ];
}

function triggerView({ timezone, next, ...trigger }, webhooks) {
  const [[kind, value]] = Object.entries(trigger);
  const hook = kind === "webhook" && webhooks.find(({ name }) => name === value);
  return [
    h("code.tag", {}, `${kind}: ${value}`, timezone && ` (${timezone})`),
    hook && h("p.quiet", {}, `POST ${hook.path} `, button("Secret", () => showSecret(hook), "plain link")),
    hook?.error && h("p.quiet", {}, pill("failed", "shut"), " ", hook.error),
    next && h("p.quiet", {}, "next ", moment(next)),
  ];
}

function showSecret({ name, path, secret, secret_variable: variable }) {
  const copyable = (label, value) => field(label, h("input", { readonly: true, value, onfocus: (event) => event.target.select() }));
  const box = dialog(`Webhook ${name}`, h("div.stack", {},
    copyable("Address", new URL(`.${path}`, location.href).href),
    secret ? copyable("Secret", secret) : h("p", {}, "Its secret is in the server's environment variable ", h("code", {}, variable), ", which is never shown."),
    h("p.quiet", {}, "Send the secret as ", h("code", {}, "Authorization: Bearer SECRET"), ", or sign the body with it as GitHub does."),
    h("div.actions", {}, button("Close", () => box.close()))));
}

const entry = (name, state, ...remarks) => h("li", {}, h("code", {}, name), " ", state, h("p.quiet", {}, remarks));

function outputsView(outputs) {
  const entries = [...outputs.filter(({ outdated }) => outdated), ...outputs.filter(({ outdated }) => !outdated)].map(({ target, outdated, written, is_removed: isRemoved }) =>
    entry(target, [outdated && pill("behind", "out of date"), isRemoved && [" ", pill("removed")]], outdated && `${outdated} · `, "written ", moment(written)));
  return entries.length > 0 && [
    h("ul", { "aria-label": "Outputs" }, entries.slice(0, MOST_SHOWN)),
    entries.length > MOST_SHOWN &&
      h("details", {}, h("summary.quiet", {}, `${entries.length - MOST_SHOWN} more`), h("ul", {}, entries.slice(MOST_SHOWN))),
  ];
}

function loadsView({ sources, error }) {
  if (error) return h("p.quiet.clipped.load", { title: error }, pill("failed", "marks unknown"), " ", error.split("\n")[0]);
  if (!sources?.length) return h("p.quiet.load", {}, sources ? "Nothing is loaded yet." : "Reading its marks…");
  return sources.map(({ source, targets }) => h("div.load", {}, h("p.quiet", {}, "Load ", source),
    h("ul", { "aria-label": `Targets of ${source}` }, targets.map(({ target, progress, rows, moved, state }) =>
      entry(target, state && pill("behind", state), rows ? `has had ${counted(rows, "row")}, up to ${progress}` : `has had ${progress}`,
        moved && [" · ", moment(moved)])))));
}
