// Values, errors and times as elements. The server cuts a value down to a view: see views.py.
import { duration, h, save } from "./shared.js";

const RAN = { true: "The function ran.", false: "The function did not run.", null: "The function may have run." };

export function saveButton(name, suffix, makeParts) {
  const onclick = () => save(new Blob(makeParts()), name + suffix);
  return h("button", { type: "button", className: "link", onclick }, `Save ${suffix}`);
}

function bytesOf(base64) {
  const text = atob(base64);
  const bytes = new Uint8Array(text.length);
  for (let index = 0; index < text.length; index++) bytes[index] = text.charCodeAt(index);
  return bytes;
}

// `name` is that of the files that are saved from it.
export function showValue(view, name) {
  const entry = ([key, item]) => [h("dt", {}, key), h("dd", {}, showValue(item, `${name}.${key}`))];
  const saving = view.suffix && saveButton(name, view.suffix, () => [bytesOf(view.file ?? view.picture)]);
  return h(
    "div",
    { className: "value" },
    view.title && h("div", { className: "title" }, view.title, saving),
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

export function showTimes(serverTiming, total) {
  const phases = [...(serverTiming ?? "").matchAll(/(\w+);dur=([\d.]+)/g)].map(([, name, time]) => [
    name,
    Number(time),
  ]);
  if (!phases.length) return "";
  phases.push(["transfer", Math.max(0, total - phases.reduce((sum, [, time]) => sum + time, 0))]);
  const bar = phases.map(([name, time]) => {
    const piece = h("i", { className: name });
    piece.style.flexGrow = time / total;
    return piece;
  });
  const legend = phases.map(([name, time]) => h("span", {}, h("i", { className: name }), `${name} ${duration(time)}`));
  return h(
    "div",
    { className: "times" },
    h("div", { className: "bar" }, bar),
    h("div", { className: "legend" }, legend),
  );
}
