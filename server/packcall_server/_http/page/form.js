// A signature as a form, and the form as a request. Values stay JSON text throughout, so ints keep their digits.
import { h } from "./shared.js";

function isJson(text) {
  try {
    JSON.parse(text);
    return true;
  } catch {
    return false;
  }
}

// The texts of the items of a JSON array, or of the keys and values of an object in turn.
function pieces(json) {
  const found = [""];
  let depth = 0;
  for (const [token] of json.trim().slice(1, -1).matchAll(/"(?:[^"\\]|\\.)*"|[^]/g)) {
    if (token === "[" || token === "{") depth++;
    if (token === "]" || token === "}") depth--;
    if (!depth && (token === "," || token === ":")) found.push("");
    else found[found.length - 1] += token;
  }
  return found.map((piece) => piece.trim()).filter(Boolean);
}

export class Field {
  constructor(description, index) {
    Object.assign(this, description);
    const id = `field-${index}`;
    const name = (this.passing.startsWith("*") ? this.passing : "") + this.name;
    this.control = this.input === "choice" ? this.#select(id) : this.#textArea(id);
    if (this.takesFile) {
      this.picker = h("input", { type: "file", multiple: this.takesSeveral, "aria-label": `File for ${name}` });
      this.picker.onchange = () => this.#showPicked();
      this.unpick = h("button", { type: "button", className: "link", hidden: true }, "Remove");
      this.unpick.onclick = () => {
        this.picker.value = "";
        this.picker.dispatchEvent(new Event("change", { bubbles: true }));
        this.picker.focus();
      };
    }
    this.takesOnlyFile = this.takesFile && this.kinds.length > 0 && this.kinds.every((kind) => ["image", "bytes"].includes(kind));
    this.control.hidden = this.takesOnlyFile;
    if (this.takesOnlyFile) [this.picker.id, this.control.id] = [id, ""];
    this.element = h(
      "div",
      { className: "field" },
      h("label", { htmlFor: id }, h("b", {}, name), " ", h("span", {}, this.annotation)),
      this.control,
      this.picker && h("div", { className: "picker" }, this.picker, this.unpick),
    );
  }

  #select(id) {
    const unset = h("option", { value: "" }, this.required ? "Choose…" : `default: ${this.default}`);
    const label = (json) => (json.startsWith('"') ? JSON.parse(json) : json);
    return h("select", { id }, unset, this.choices.map((json) => h("option", { value: json }, label(json))));
  }

  #textArea(id) {
    const hint = { text: "", any: "JSON or text", json: this.kinds.includes("tensor") ? "[[1, 2], [3, 4]]" : "" };
    const placeholder = this.default ? `default: ${this.default}` : this.sample || hint[this.input];
    const area = h("textarea", { id, rows: 1, placeholder, spellcheck: false, autocapitalize: "off" });
    area.onkeydown = (event) => {
      if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
      event.preventDefault();
      area.form.requestSubmit();
    };
    return area;
  }

  #showPicked() {
    this.unpick.hidden = !this.picker.files.length;
    this.control.hidden = this.takesOnlyFile || !this.unpick.hidden;
  }

  // {files}, {json}, {problem}, or nothing for a field that keeps its default.
  read() {
    if (this.picker?.files.length) return { files: [...this.picker.files] };
    const text = this.control.value;
    if (this.input === "text") return text || this.required ? { json: JSON.stringify(text) } : {};
    const json = text.trim();
    if (!json) return this.required ? { problem: this.takesOnlyFile ? "Choose a file." : "Give a value." } : {};
    if (this.passing === "*" && !json.startsWith("[")) return { problem: "Write a JSON array." };
    if (this.passing === "**" && !json.startsWith("{")) return { problem: "Write a JSON object." };
    if (isJson(json.replace(/("(?:[^"\\]|\\.)*")|NaN|Infinity/g, (_, string) => string ?? "1"))) return { json };
    const mayBeText = this.input === "any" || this.kinds.includes("string") || this.kinds.includes("choice");
    return mayBeText && !/^[[{]/.test(json) ? { json: JSON.stringify(text) } : { problem: "This is not JSON." };
  }
}

// Each argument is {key, json} or {key, files, field}. The key is a position or a keyword.
export function readArguments(fields) {
  const values = fields.map((field) => ({ field, ...field.read() }));
  const isGiven = (value) => Boolean(value.files || (value.json && value.json !== "[]") || (value.json && value.field.passing !== "*"));
  const lastByPosition = values.findLastIndex((each) => ["position", "*"].includes(each.field.passing) && isGiven(each));
  const given = [];
  values.forEach((value, index) => {
    const { field, json } = value;
    if (index < lastByPosition && !isGiven(value)) value.problem ??= "Give a value, since one follows by position.";
    (field.takesOnlyFile ? field.picker : field.control).setCustomValidity(value.problem ?? "");
    if (!isGiven(value)) return;
    if (field.passing === "*") {
      for (const item of pieces(json)) given.push({ key: given.length, json: item });
    } else if (field.passing === "**") {
      const texts = pieces(json);
      for (let at = 0; at < texts.length; at += 2) given.push({ key: JSON.parse(texts[at]), json: texts[at + 1] });
    } else {
      given.push({ ...value, key: index <= lastByPosition ? given.length : field.name });
    }
  });
  return given;
}

// The arguments as one JSON text, or null if they need a form.
export function asJson(given) {
  const byPosition = given.filter(({ key }) => typeof key === "number");
  if (given.some(({ files }) => files) || (byPosition.length && byPosition.length < given.length)) return null;
  if (byPosition.length) return `[${given.map(({ json }) => json).join(", ")}]`;
  return `{${given.map(({ key, json }) => `${JSON.stringify(key)}: ${json}`).join(", ")}}`;
}

export function asBody(given) {
  const type = "application/json";
  const json = asJson(given);
  if (json !== null) return new Blob([json], { type });
  const form = new FormData();
  for (const { key, json, files } of given) {
    for (const file of files ?? [new File([json], "", { type })]) form.append(String(key), file);
  }
  return form;
}
