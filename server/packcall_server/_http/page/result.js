// Making a call, and showing what comes of it.
import { duration, errorOf, h, request, save, size } from "./shared.js";

const VIEW = "application/x-packcall-view";
const MOST_ITEMS = 500;
const RAN = { true: "The function ran.", false: "The function did not run.", null: "The function may have run." };

function show(view) {
  const entry = ([key, item]) => [h("dt", {}, key), h("dd", {}, show(item))];
  return h(
    "div",
    { className: "value" },
    view.title && h("div", { className: "title" }, view.title),
    view.picture && h("img", { src: `data:image/png;base64,${view.picture}`, alt: view.title }),
    view.text && h("div", { className: "text" }, view.text),
    view.code && h("pre", { className: view.title ? "" : "wraps" }, view.code),
    view.entries && h("dl", {}, view.entries.flatMap(entry)),
    view.more > 0 && h("div", { className: "title" }, `and ${view.more.toLocaleString()} more`),
  );
}

export function showError({ error, kind, message, traceback, ran }) {
  return h(
    "div",
    { className: "error", role: "alert" },
    h("div", { className: "text" }, h("b", {}, kind ?? error), message && `: ${message}`),
    traceback && h("pre", {}, traceback),
    ran !== undefined && h("div", { className: "title" }, RAN[ran]),
  );
}

function showTimes(serverTiming, total) {
  const phases = [...(serverTiming ?? "").matchAll(/(\w+);dur=([\d.]+)/g)].map(([, name, time]) => [name, Number(time)]);
  if (!phases.length) return "";
  phases.push(["transfer", Math.max(0, total - phases.reduce((sum, [, time]) => sum + time, 0))]);
  const bar = phases.map(([name, time]) => {
    const piece = h("i", { className: name });
    piece.style.flexGrow = time / total;
    return piece;
  });
  const legend = phases.map(([name, time]) => h("span", {}, h("i", { className: name }), `${name} ${duration(time)}`));
  return h("div", { className: "times" }, h("div", { className: "bar" }, bar), h("div", { className: "legend" }, legend));
}

async function* messagesOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let piece; !(piece = await reader.read()).done; ) {
    const lines = piece.value.split("\n");
    lines[0] = rest + lines[0];
    rest = lines.pop();
    for (const line of lines) yield JSON.parse(line);
  }
}

class Items {
  count = 0;
  element = h("ol", { className: "items", tabIndex: 0 });

  add(view) {
    const list = this.element;
    const isAtEnd = list.scrollTop + list.clientHeight >= list.scrollHeight - 4;
    const isText = view.text !== undefined || view.code === '""';
    list.append(h("li", { className: isText ? "piece" : "", value: ++this.count }, isText ? view.text : show(view)));
    if (list.childElementCount > MOST_ITEMS * (isText ? 20 : 1)) list.firstChild.remove();
    if (isAtEnd) list.scrollTop = list.scrollHeight;
  }

  toString() {
    const shown = this.element.childElementCount;
    return `${this.count} item${this.count === 1 ? "" : "s"}${shown < this.count ? `, the last ${shown} shown` : ""}`;
  }
}

// Resolves to the HTTP status, if one came.
export async function call(name, body, download, signal, output, status) {
  const began = performance.now();
  const items = new Items();
  let response, timing, failure;
  output.replaceChildren();
  status.textContent = "running…";
  try {
    const headers = { Accept: download?.type ?? VIEW };
    response = await request(`call/${encodeURIComponent(name)}`, { method: "POST", body, headers, signal });
    timing = response.headers.get("Server-Timing");
    if (!response.ok) {
      failure = await errorOf(response);
    } else if (download) {
      const file = await response.blob();
      save(file, name + download.suffix);
      output.append(show({ text: `Saved ${name}${download.suffix}, ${size(file.size)}.` }));
    } else {
      let isWhole = false;
      for await (const message of messagesOf(response)) {
        if (message.result) output.append(show(message.result));
        if (message.error) failure = message;
        timing = message.end ?? timing;
        isWhole = !message.item;
        if (isWhole) continue;
        if (!items.count) output.append(items.element);
        items.add(message.item);
        status.textContent = `${items}…`;
      }
      if (!isWhole) throw new Error("the reply was cut short");
      if (!output.childElementCount && !failure) output.append(show({ title: "no items" }));
    }
  } catch (error) {
    failure = signal.aborted
      ? { error: "Cancelled", ran: null }
      : { error: "OutcomeUnknown", message: `no whole answer came (${error.message})`, ran: null };
  }
  const total = performance.now() - began;
  output.append(failure ? showError(failure) : showTimes(timing, total));
  status.textContent = [failure && "failed", items.count && items, duration(total)].filter(Boolean).join(" · ");
  return response?.status;
}
