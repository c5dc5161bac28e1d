// What an admin sees: the calls under way, and the named values.
import { ask, duration, h, size } from "./shared.js";
import { showError } from "./view.js";

const REFRESH_MILLISECONDS = 1000;
const MOST_NAMES = 100;

const showProblem = (error) => showError({ ...error, ran: undefined });
const builtIn = (name, ...values) =>
  ask(`call/packcall.named.${name}`, { method: "POST", body: JSON.stringify(values) });

function section(title, columns, action) {
  const rows = h("tbody");
  const note = h("div", { className: "title" });
  const head = h(
    "thead",
    {},
    h(
      "tr",
      {},
      columns.map((column) => h("th", { scope: "col" }, column)),
    ),
  );
  const table = h("table", { "aria-label": title }, head, rows);
  return {
    rows,
    note,
    element: h("section", { className: "listing" }, h("h2", {}, title, action), h("div", {}, table), note),
  };
}

function runningCalls() {
  const { rows, note, element } = section("Calls and jobs", ["Function", "Caller", "State", "Age", "Arguments", ""]);
  // A row stays the same element while its call lasts, so that its button keeps the focus.
  const shown = new Map();

  function newRow(call) {
    const cancel = h(
      "button",
      { type: "button", className: "link", "aria-label": `Cancel ${call.function}` },
      "Cancel",
    );
    cancel.onclick = () =>
      ask(`calls/${call.id}`, { method: "DELETE" }).catch((error) => note.replaceChildren(showProblem(error)));
    const cells = [call.function, call.caller, "", "", size(call.bytes), cancel];
    return rows.appendChild(
      h(
        "tr",
        {},
        cells.map((cell) => h("td", {}, cell)),
      ),
    );
  }

  async function refresh() {
    try {
      const calls = await ask("calls");
      const ids = new Set(calls.map(({ id }) => id));
      for (const [id, row] of shown) if (!ids.has(id) && shown.delete(id)) row.remove();
      for (const call of calls) {
        if (!shown.has(call.id)) shown.set(call.id, newRow(call));
        const { cells } = shown.get(call.id);
        cells[2].textContent = call.is_job ? `${call.state} (job)` : call.state;
        cells[3].textContent = duration(call.age_seconds * 1000);
      }
      note.textContent = calls.length ? "" : "Nothing is running.";
    } catch (error) {
      note.replaceChildren(showProblem(error));
    }
    setTimeout(() => element.isConnected && refresh(), REFRESH_MILLISECONDS);
  }

  refresh();
  return element;
}

function namedValues() {
  const again = h("button", { type: "button", className: "link", onclick: refresh }, "Refresh");
  const { rows, note, element } = section(
    "Named values",
    ["Name", "Newest", "Size", "Published", "Versions kept"],
    again,
  );

  async function refresh() {
    try {
      const names = await builtIn("list", "");
      const found = [];
      for (const name of names.slice(0, MOST_NAMES)) {
        const { versions } = await builtIn("versions", name, 0);
        const newest = versions.at(-1);
        const numbers = versions.map(({ number }) => number).join(", ");
        if (newest)
          found.push([
            name,
            `${newest.number}`,
            size(newest.size),
            new Date(newest.time * 1000).toLocaleString(),
            numbers,
          ]);
      }
      rows.replaceChildren(
        ...found.map((cells) =>
          h(
            "tr",
            {},
            cells.map((cell) => h("td", {}, cell)),
          ),
        ),
      );
      note.textContent = !names.length
        ? "None."
        : names.length > MOST_NAMES
          ? `and ${names.length - MOST_NAMES} more`
          : "";
    } catch (error) {
      note.replaceChildren(showProblem(error));
    }
  }

  refresh();
  return element;
}

export function adminPage() {
  document.title = "Activity · packcall";
  return h("article", {}, h("h1", { tabIndex: -1 }, "Activity"), runningCalls(), namedValues());
}
