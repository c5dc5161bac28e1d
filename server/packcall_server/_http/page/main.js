import { adminPage } from "./admin.js";
import { asBody, Field, readArguments } from "./form.js";
import { call, showError } from "./result.js";
import { errorOf, h, request, save, token } from "./shared.js";
import { curl, python } from "./snippets.js";

const DOWNLOADS = [
  { suffix: ".json", type: "application/json" },
  { suffix: ".npy", type: "application/x-npy" },
  { suffix: ".safetensors", type: "application/x-safetensors" },
  { suffix: ".png", type: "image/png" },
  { suffix: ".bin", type: "application/octet-stream" },
];

const find = (selector) => document.querySelector(selector);
const [main, search, list] = ["main", "#search", "#functions"].map(find);
const linkTo = (name) => `#/${encodeURIComponent(name)}`;

let server;
// Each function's page is kept, with what was typed into it and the call that it is running.
const pages = new Map();

function snippet(title) {
  const code = h("pre", { tabIndex: 0, "aria-label": title });
  const copy = h("button", { type: "button", className: "link", "aria-label": `Copy ${title}` }, "Copy");
  copy.onclick = () => {
    getSelection().selectAllChildren(code);
    // There is no clipboard on a page that is neither on loopback nor on TLS, but the text is now selected.
    navigator.clipboard?.writeText(code.textContent);
  };
  return { code, element: h("section", { className: "snippet" }, h("h2", {}, title, copy), code) };
}

function functionPage(description) {
  const fields = description.fields.map((each, index) => new Field(each, index));
  const choices = (description.streams ? DOWNLOADS.slice(0, 1) : DOWNLOADS).map(({ suffix }) => h("option", {}, `Save as ${suffix}`));
  const reply = h("select", { "aria-label": "What to do with the result" }, h("option", {}, "Show here"), choices);
  const download = () => DOWNLOADS[reply.selectedIndex - 1];
  const cancel = h("button", { type: "button", hidden: true }, "Cancel");
  const submit = h("button", { className: "primary" }, "Call");
  const form = h("form", {}, fields.map((field) => field.element), h("div", { className: "actions" }, submit, cancel, reply));
  const status = h("span", { role: "status" });
  const output = h("div", { className: "output" });
  const snippets = { python: snippet("Python"), curl: snippet("curl") };

  function update() {
    const given = readArguments(fields);
    snippets.python.code.textContent = python(description, given, server);
    snippets.curl.code.textContent = curl(description, given, download());
  }

  form.oninput = form.onchange = update;
  form.onsubmit = async (event) => {
    event.preventDefault();
    if (!cancel.hidden) return;
    const controller = new AbortController();
    cancel.onclick = () => controller.abort();
    cancel.hidden = false;
    const body = asBody(readArguments(fields));
    const code = await call(description.name, body, download(), controller.signal, output, status);
    if (document.activeElement === cancel) submit.focus();
    cancel.hidden = true;
    if (code === 401) askForToken();
  };
  update();
  return h(
    "article",
    {},
    h("h1", { tabIndex: -1 }, description.name),
    h("p", { className: "signature" }, description.signature),
    description.doc && h("p", { className: "doc" }, description.doc),
    h("div", { className: "columns" }, form, h("section", { className: "result" }, h("h2", {}, "Result", status), output), h("div", {}, snippets.python.element, snippets.curl.element)),
  );
}

function selected() {
  return server.functions.find(({ name }) => linkTo(name) === location.hash) ?? server.functions[0];
}

function showList() {
  const words = search.value.toLowerCase().split(/\s+/);
  const has = (text) => words.every((word) => text.toLowerCase().includes(word));
  const found = server.functions.filter(({ name, doc }) => has(`${name} ${doc}`)).sort((a, b) => has(b.name) - has(a.name));
  const current = location.hash === "#admin" && server.admin ? null : selected();
  const entries = found.map((each) => {
    const properties = { href: linkTo(each.name), "aria-current": String(each === current) };
    return h("li", {}, h("a", properties, h("b", {}, each.name), h("span", {}, each.doc.split("\n")[0])));
  });
  list.replaceChildren(...(entries.length ? entries : [h("li", { className: "title" }, "No function matches.")]));
}

function showPage() {
  showList();
  if (location.hash === "#admin" && server.admin) return main.replaceChildren(adminPage());
  const description = selected();
  if (!description) return main.replaceChildren(h("p", {}, "This server has no function that you may call."));
  const key = JSON.stringify(description);
  if (!pages.has(key)) pages.set(key, functionPage(description));
  document.title = `${description.name} · packcall`;
  if (main.firstChild !== pages.get(key)) main.replaceChildren(pages.get(key));
}

function focusPage() {
  (main.querySelector("form :is(textarea, select, input):not([hidden])") ?? main.querySelector("h1"))?.focus();
}

function showControls() {
  find("aside").hidden = find("#openapi").hidden = !server;
  find("#admin-link").hidden = !server?.admin;
  find("#forget").hidden = !token.get();
  find("#where").textContent = [location.host, server?.caller].filter(Boolean).join(" · ");
}

function askForToken() {
  const problem = token.get() && showError({ error: "Unauthenticated", message: "the server refused that token" });
  token.set(null);
  server = null;
  showControls();
  const input = h("input", { id: "token", type: "password", required: true, pattern: " *[!-~]+ *", autocomplete: "off" });
  const form = h(
    "form",
    { className: "token" },
    h("h1", {}, "This server needs a token"),
    h("div", { className: "field" }, h("label", { htmlFor: "token" }, h("b", {}, "Token")), input),
    h("p", { className: "title" }, "It is kept until you close this tab."),
    h("div", { className: "actions" }, h("button", { className: "primary" }, "Continue")),
    problem,
  );
  form.onsubmit = (event) => {
    event.preventDefault();
    token.set(input.value.trim());
    load();
  };
  main.replaceChildren(form);
  input.focus();
}

async function load() {
  const response = await request("page/functions").catch(() => null);
  if (response?.status === 401) return askForToken();
  if (!response?.ok) {
    const error = response ? await errorOf(response) : { error: "Unavailable", message: "the server does not answer" };
    return server || main.replaceChildren(showError({ ...error, ran: undefined }));
  }
  const fresh = await response.json();
  if (JSON.stringify(fresh) === JSON.stringify(server)) return;
  server = fresh;
  showControls();
  showPage();
}

find("#forget").onclick = () => {
  token.set(null);
  location.reload();
};
// A plain link would not carry the token.
find("#openapi").onclick = async () => {
  if (token.get()) save(await (await request("openapi.json")).blob(), "openapi.json");
  else location.assign("openapi.json");
};
search.oninput = showList;
find("aside").onkeydown = (event) => {
  const stops = [search, ...list.querySelectorAll("a")];
  const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
  if (step) stops[stops.indexOf(event.target) + step]?.focus();
  else if (event.key === "Enter" && event.target === search) stops[1]?.click();
  else return;
  event.preventDefault();
};
list.addEventListener("click", (event) => event.target.closest("a")?.hash === location.hash && setTimeout(focusPage));
addEventListener("keydown", (event) => {
  if (event.key !== "/" || event.target.matches("input, textarea, select")) return;
  event.preventDefault();
  search.select();
});
addEventListener("hashchange", () => server && (showPage(), focusPage()));
// Under --reload, the functions change while the user is away in an editor.
addEventListener("focus", () => server && load());
load();
