// The pieces that views are built from. Strings always become text nodes, never markup.

export function h(tag, attributes = {}, ...children) {
  const [name, ...classes] = tag.split(".");
  const element = document.createElement(name);
  if (classes.length) element.classList.add(...classes);
  for (const [key, value] of Object.entries(attributes)) {
    if (key.startsWith("on")) element.addEventListener(key.slice(2), value);
    else if (value != null && value !== false) element.setAttribute(key, value === true ? "" : value);
  }
  return fill(element, children);
}

export function fill(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter((child) => child || child === 0));
  return element;
}

export const href = (...parts) => `#/${parts.map(encodeURIComponent).join("/")}`;
export const button = (label, onclick, look = "") => h("button", { type: "button", class: look, onclick }, label);
export const pill = (status, text = status) => h("span.pill", { "data-status": status }, text);
export const empty = (title, ...text) => h("div.empty", {}, h("strong", {}, title), h("p", {}, text));
export const waiting = (text) => h("p.waiting", { role: "status" }, text);
export const counted = (n, noun) => `${n.toLocaleString("en")} ${noun}${n === 1 ? "" : "s"}`;

export const field = (label, control, hint) =>
  h("label.field", {}, h("span", {}, label, hint && h("small", {}, hint)), control);

export const form = (submit, ...children) =>
  h("form", { onsubmit: (event) => (event.preventDefault(), submit()) }, children);

export function grid(headings, rows) {
  const head = h("tr", {}, headings.map((heading) => h("th", { scope: "col" }, heading)));
  const body = rows.map((cells) => h("tr", {}, cells.map((cell) => h("td", {}, cell))));
  return h("table", {}, h("thead", {}, head), h("tbody", {}, body));
}

export function problem(error) {
  const faults = (error.faults ?? []).map((fault) =>
    h("pre", {}, fault.line ? `Line ${fault.line}: ` : "", fault.message));
  return h("div.problem", { role: "alert" }, faults.length ? faults : h("pre", {}, error.message));
}

const latest = new WeakMap();

// Fills an element with what `load` gives, or with its error. A slow answer never replaces a newer one.
export async function show(element, load, meanwhile) {
  latest.set(element, load);
  if (meanwhile) fill(element, waiting(meanwhile));
  const content = await load().catch(problem);
  if (latest.get(element) === load) fill(element, content);
}

export function dialog(title, ...children) {
  const element = h("dialog", { "aria-label": title, onclose: () => element.remove() }, h("h2", {}, title), children);
  document.body.append(element);
  element.showModal();
  return element;
}

export function download(name, blob) {
  const url = URL.createObjectURL(blob);
  h("a", { href: url, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(url), 60_000);
}

export function moment(iso) {
  const text = iso && new Date(iso).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "short" });
  return text && h("time", { datetime: iso, title: iso }, text);
}

export function duration(seconds) {
  if (seconds == null) return "";
  if (seconds < 0.001) return "< 1 ms";
  if (seconds < 1) return `${Math.round(seconds * 1000)} ms`;
  return seconds < 120 ? `${seconds.toFixed(1)} s` : `${Math.round(seconds / 60)} min`;
}
