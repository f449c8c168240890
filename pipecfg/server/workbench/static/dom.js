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
// Unlike a disabled button, a busy one keeps the focus.
export const setBusy = (control, isBusy) => (control.ariaDisabled = isBusy);
export const isBusy = (control) => control.ariaDisabled === "true";
export const pill = (status, text = status) => h("span.pill", { "data-status": status }, text);
export const empty = (title, ...text) => h("div.empty", {}, h("strong", {}, title), h("p", {}, text));
export const waiting = (text) => h("p.waiting", { role: "status" }, text);
export const counted = (n, noun) => `${n.toLocaleString("en")} ${noun}${n === 1 ? "" : "s"}`;

export const field = (label, control, hint) =>
  h("label.field", {}, h("span", {}, label, hint && h("small", {}, hint)), control);

export const form = (submit, ...children) =>
  h("form", { onsubmit: (event) => (event.preventDefault(), submit()) }, children);

// `numbers` has the places of the columns that are aligned to the right.
export function grid(headings, rows, numbers = []) {
  const look = (at) => numbers.includes(at) && "number";
  const head = h("tr", {}, headings.map((heading, at) => h("th", { scope: "col", class: look(at) }, heading)));
  const body = rows.map((cells) => h("tr", {}, cells.map((cell, at) => h("td", { class: look(at) }, cell))));
  return h("table", {}, h("thead", {}, head), h("tbody", {}, body));
}

export function problem(error) {
  const faults = (error.faults ?? []).map((fault) =>
    message(`${fault.line ? `Line ${fault.line}: ` : ""}${fault.message}`));
  return h("div.problem", { role: "alert" }, faults.length ? faults : message(error.message));
}

// Only the first line wraps, since the others may be rows or code whose columns line up.
export function message(text) {
  const [first, ...rest] = text.split("\n");
  return [h("pre", {}, first), rest.length > 0 && h("pre.aligned", { tabindex: 0 }, rest.join("\n"))];
}

const latest = new WeakMap();

// Fills an element with what `load` gives, or with its error. A slow answer never replaces a newer one.
export async function show(element, load, meanwhile) {
  latest.set(element, load);
  if (meanwhile) fill(element, waiting(meanwhile));
  const content = await load().catch(problem);
  if (latest.get(element) === load) fill(element, content);
}

// Calls `draw` with what `load` gives, and again whenever that changes, for as long as the element is on the page.
// Returns a function that looks at once.
export async function watch(element, load, draw, { every = 1500, until } = {}) {
  let [shown, asked, absences] = [undefined, 0, 0];
  let isDone = false;

  async function refresh() {
    const number = ++asked;
    const value = await load();
    if (number !== asked || JSON.stringify(value) === shown) return;
    [shown, isDone] = [JSON.stringify(value), until?.(value)];
    draw(value);
  }

  async function tick() {
    // A view is put on the page some time after it starts to watch.
    absences = element.isConnected ? Infinity : absences + every;
    if (isDone || (!element.isConnected && absences > 30_000)) return;
    if (element.isConnected && !document.hidden) {
      await refresh().catch(showSilence);
    }
    setTimeout(tick, every);
  }

  await refresh().finally(() => setTimeout(tick, every));
  return refresh;
}

// Says that the page is not up to date, or takes that back. The window then gets the event "reconnect".
export function showSilence(error) {
  const notice = document.querySelector("#silence");
  if (!error && notice.hasChildNodes()) dispatchEvent(new Event("reconnect"));
  fill(notice, error && `Not up to date. ${error.message}`);
}

export function dialog(title, ...children) {
  const element = h("dialog", { "aria-label": title, onclose: () => element.remove() }, h("h2", {}, title), children);
  document.body.append(element);
  element.showModal();
  return element;
}

// Resolves to the label of the chosen button, or to nothing. The last is the main one.
export function choose(title, content, ...labels) {
  return new Promise((resolve) => {
    const choices = labels.map((label, index) => button(label, () => box.close(label), index === labels.length - 1 ? "primary" : ""));
    const box = dialog(title, content, h("div.actions", {}, button("Cancel", () => box.close()), choices));
    box.addEventListener("close", () => resolve(box.returnValue || undefined));
  });
}

export function download(name, blob) {
  // With its own type, a user's HTML or SVG could be opened as a page of this origin.
  const url = URL.createObjectURL(new Blob([blob], { type: "application/octet-stream" }));
  h("a", { href: url, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(url), 60_000);
}

const MOMENT = { year: "numeric", month: "short", day: "numeric", hour: "numeric", minute: "2-digit", timeZoneName: "short" };

// Every time is shown in the browser's zone, and names it.
export function moment(iso) {
  const text = iso && new Date(iso).toLocaleString(undefined, MOMENT);
  return text && h("time", { datetime: iso, title: iso }, text);
}

export function size(bytes) {
  const power = Math.min(3, Math.floor(Math.log10(bytes || 1) / 3));
  return power ? `${(bytes / 1000 ** power).toFixed(1)} ${" kMG"[power]}B` : counted(bytes, "byte");
}

export const seconds = (value) => Number(value?.rawJSON ?? value);

export function duration(value) {
  if (value == null) return "";
  const took = seconds(value);
  if (took < 0.001) return "< 1 ms";
  if (took < 1) return `${Math.round(took * 1000)} ms`;
  return took < 120 ? `${took.toFixed(1)} s` : `${Math.round(took / 60)} min`;
}
