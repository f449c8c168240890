// Requests to the server, with the token that is kept for this tab only.

import { dialog, field, form, h, showSilence } from "./dom.js";

const KEY = "pipecfg-token";
let asking;

export function takeTokenFromAddress() {
  const [, token] = location.hash.match(/^#token=(.*)/) ?? [];
  if (token === undefined) return;
  history.replaceState(null, "", "#/pipelines");
  sessionStorage.setItem(KEY, decoded(token));
}

function decoded(text) {
  try {
    return decodeURIComponent(text);
  } catch {
    return text; // it has a % of its own
  }
}

function askForToken(refused) {
  return (asking ??= new Promise((resolve) => {
    const input = h("input", { type: "password", required: true, autocomplete: "off" });
    const keep = () => (sessionStorage.setItem(KEY, input.value.trim()), box.close());
    const box = dialog("Sign in", form(keep,
      h("p.quiet", {}, "Enter the token that ", h("code", {}, "pipecfg serve"), " printed. Only this tab keeps it."),
      refused && h("p.problem", { role: "alert" }, "The server did not accept that token."),
      field("Token", input),
      h("div.actions", {}, h("button.primary", {}, "Sign in"))));
    box.addEventListener("close", () => resolve((asking = undefined)));
  }));
}

export async function request(method, path, { body, headers } = {}) {
  while (!sessionStorage.getItem(KEY)) await askForToken(false);
  const token = sessionStorage.getItem(KEY);
  const refused = async () => {
    if (sessionStorage.getItem(KEY) === token) {
      sessionStorage.removeItem(KEY);
      await askForToken(true);
    }
    return request(method, path, { body, headers });
  };
  if (/[^ -~]/.test(token)) return refused(); // no header can hold it
  const options = { method, body, cache: "no-store", headers: { ...headers, Authorization: `Bearer ${token}` } };
  const response = await fetch(`api/${path}`, options).catch(() => {
    const error = Object.assign(new Error("The server does not answer. Is pipecfg serve still running?"), { isSilence: true });
    showSilence(error);
    throw error;
  });
  showSilence(null);
  if (response.ok) return response;
  if (response.status === 401) return refused();
  const answer = await response.json().catch(() => ({}));
  const error = new Error(answer.error ?? `The server answered ${response.status} ${response.statusText}.`);
  throw Object.assign(error, { status: response.status, faults: answer.faults });
}

// JavaScript would round a 64-bit integer and drop a decimal's zeros, so such a number is kept as it was written.
const exact = (_key, value, { source }) => (typeof value === "number" && String(value) !== source ? JSON.rawJSON(source) : value);

export const parse = (text) => JSON.parse(text, exact);
export const read = async (response) => parse(await response.text());

export const get = (path) => request("GET", path).then(read);

export const post = (path, value = {}) =>
  request("POST", path, { body: JSON.stringify(value), headers: { "Content-Type": "application/json" } }).then(read);

export const pipelinePath = (name) => `pipelines/${encodeURIComponent(name)}`;

// Slashes are escaped too, or the browser would follow a `..` to another route.
export const filePath = (path) => `files/${encodeURIComponent(path)}`;

// Without a version this only creates, so that no file is replaced unseen.
export function save(name, text, version) {
  const headers = { "Content-Type": "application/yaml", ...(version ? { "If-Match": version } : { "If-None-Match": "*" }) };
  return request("PUT", pipelinePath(name), { body: text, headers }).then(read);
}

export const isConflict = (error) => error.status === 412;
