import { adminPage } from "./admin.js";
import { asBody, Field, readArguments } from "./form.js";
import { Result } from "./result.js";
import { ask, h, remembered, request, save, token } from "./shared.js";
import { curl, python } from "./snippets.js";
import { showError } from "./view.js";

const REFRESH_MILLISECONDS = 1500;

const find = (selector) => document.querySelector(selector);
const [main, search, list] = ["main", "#search", "#functions"].map(find);
const linkTo = (name) => `#/${encodeURIComponent(name)}`;

let server, firstName;
// By a function's name: its result, and its page with the description that this was made from.
const results = new Map();
const pages = new Map();
const wasRefused = remembered("refused");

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
  const { name } = description;
  if (!results.has(name)) results.set(name, new Result(name));
  const result = results.get(name);
  const fields = description.fields.map((each) => new Field(each, [name]));
  // The second click of a double click may come after a quick function has answered the first.
  const onclick = (event) => event.detail < 2;
  const spawn =
    !description.streams &&
    h("button", { onclick, className: "spawn", title: "It goes on if you reload the page." }, "Start as a job");
  const actions = h(
    "div",
    { className: "actions" },
    h("button", { className: "primary", onclick }, "Call"),
    result.cancelButton,
    spawn,
  );
  const form = h(
    "form",
    {},
    fields.map((field) => field.element),
    actions,
  );
  const snippets = { python: snippet("Python"), curl: snippet("curl") };

  function update() {
    const given = readArguments(fields);
    snippets.python.code.textContent = python(description, given, server);
    snippets.curl.code.textContent = curl(description, given);
  }

  form.oninput = form.onchange = update;
  form.onsubmit = (event) => {
    event.preventDefault();
    result[event.submitter === spawn ? "spawn" : "call"](asBody(readArguments(fields)));
  };
  update();
  return h(
    "article",
    {},
    h("h1", { tabIndex: -1 }, name),
    h("p", { className: "signature" }, description.signature),
    description.doc && h("p", { className: "doc" }, description.doc),
    h(
      "div",
      { className: "columns" },
      form,
      result.element,
      h("div", {}, snippets.python.element, snippets.curl.element),
    ),
  );
}

// The function that the address names, which the server may not have.
function chosenName() {
  if (!location.hash.startsWith("#/")) return (firstName ??= server.functions[0]?.name);
  return new URLSearchParams(`name=${location.hash.slice(2).replace(/[+&]/g, encodeURIComponent)}`).get("name");
}

function showList() {
  const words = search.value.toLowerCase().split(/\s+/);
  const has = (text) => words.every((word) => text.toLowerCase().includes(word));
  const found = server.functions
    .filter(({ name, doc }) => has(`${name} ${doc}`))
    .sort((a, b) => has(b.name) - has(a.name));
  const current = location.hash === "#admin" && server.admin ? null : chosenName();
  const entries = found.map((each) => {
    const properties = { href: linkTo(each.name), "aria-current": String(each.name === current) };
    return h("li", {}, h("a", properties, h("b", {}, each.name), h("span", {}, each.doc.split("\n")[0])));
  });
  list.replaceChildren(...(entries.length ? entries : [h("li", { className: "title" }, "No function matches.")]));
}

function showPage() {
  showList();
  if (location.hash === "#admin" && server.admin) return main.replaceChildren(adminPage());
  const name = chosenName();
  const description = server.functions.find((each) => each.name === name);
  document.title = description ? `${name} · packcall` : "packcall";
  if (!description) {
    const which = name === undefined ? "" : ` “${name}”`;
    return main.replaceChildren(h("p", {}, `This server has no function${which} that you may call.`));
  }
  const source = JSON.stringify([description, server.grpc]);
  if (pages.get(name)?.source !== source) pages.set(name, { source, element: functionPage(description) });
  if (main.firstChild !== pages.get(name).element) main.replaceChildren(pages.get(name).element);
}

function focusPage() {
  (
    main.querySelector("form :is(textarea, select, [type=file]):not([hidden], :disabled)") ?? main.querySelector("h1")
  )?.focus();
}

function showControls() {
  find("aside").hidden = find("#openapi").hidden = !server;
  find("#admin-link").hidden = !server?.admin;
  find("#forget").hidden = !token.get();
  find("#where").textContent = [location.host, server?.caller].filter(Boolean).join(" · ");
}

// Nothing of one caller's is left for the next: no input, no result and no call.
function forgetCaller(isRefused) {
  sessionStorage.clear();
  wasRefused.set(isRefused);
  location.reload();
}

function askForToken() {
  const problem = wasRefused.get() && showError({ error: "Unauthenticated", message: "the server refused that token" });
  sessionStorage.clear();
  showControls();
  const input = h("input", {
    id: "token",
    type: "password",
    required: true,
    pattern: " *[!-~]+ *",
    autocomplete: "off",
  });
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
    refresh();
  };
  main.replaceChildren(form);
  input.focus();
}

// Functions come and change under --reload and while init hooks run, and a token may be revoked.
async function refresh() {
  try {
    const latest =
      (document.hidden && server) || (await ask("page/functions", { signal: AbortSignal.timeout(20_000) }));
    if (server && latest.caller !== server.caller) return forgetCaller(false);
    find("#notice").textContent = "";
    if (JSON.stringify(latest) !== JSON.stringify(server)) {
      server = latest;
      showControls();
      showPage();
    }
  } catch (error) {
    if (error.error === "Unauthenticated")
      return server || token.get() ? forgetCaller(Boolean(token.get())) : askForToken();
    find("#notice").textContent = error.message;
  }
  setTimeout(refresh, REFRESH_MILLISECONDS);
}

find("#forget").onclick = () => forgetCaller(false);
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
refresh();
