// Every element is made here, and takes its text as text: no string is ever parsed as HTML.
export function h(tag, properties = {}, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(properties)) {
    if (name.includes("-") || name === "role") element.setAttribute(name, value);
    else element[name] = value;
  }
  element.append(...children.flat().filter(Boolean));
  return element;
}

// What outlasts a reload, until the tab closes or its token is forgotten.
export function remembered(path) {
  const key = JSON.stringify(path);
  return {
    get: () => JSON.parse(sessionStorage.getItem(key)),
    set(value) {
      try {
        sessionStorage.setItem(key, JSON.stringify(value));
      } catch {
        sessionStorage.removeItem(key); // It is too large, and an older value must not pass for it.
      }
    },
  };
}

export const token = remembered("token");

export function request(path, { headers = {}, ...options } = {}) {
  const authorization = token.get() ? { Authorization: `Bearer ${token.get()}` } : {};
  return fetch(path, { ...options, headers: { ...headers, ...authorization } });
}

// A proxy in front of the server may answer with something other than its JSON.
export async function errorOf(response) {
  const body = await response.json().catch(() => null);
  return body?.error ? body : { error: `HTTP ${response.status}`, message: response.statusText, ran: null };
}

export async function ask(path, options) {
  const response = await request(path, options).catch(() => null);
  if (!response) throw { error: "Unavailable", message: "the server does not answer" };
  if (!response.ok) throw await errorOf(response);
  return response.json();
}

export function save(blob, name) {
  const url = URL.createObjectURL(blob);
  h("a", { href: url, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(url), 60_000);
}

export function duration(milliseconds) {
  if (milliseconds < 1) return `${Math.round(milliseconds * 1000)} µs`;
  if (milliseconds < 1000) return `${milliseconds.toFixed(milliseconds < 10 ? 1 : 0)} ms`;
  return `${(milliseconds / 1000).toFixed(milliseconds < 10_000 ? 2 : 0)} s`;
}

export function size(bytes) {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(1, bytes)) / 10));
  return power ? `${(bytes / 1024 ** power).toFixed(1)} ${" KMGT"[power]}iB` : `${bytes} B`;
}
