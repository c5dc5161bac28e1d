// A signature as a form, and the form as a request.
import { entriesOf, isJson, itemsOf, objectOf, respelled } from "./json.js";
import { h, remembered } from "./shared.js";

// By a field's path, so that they outlast a change of the signature.
const pickers = new Map();
let fieldCount = 0;

export class Field {
  // `outer` has the names of the function, and of the records that this is a field of.
  constructor(description, outer) {
    Object.assign(this, description);
    const path = [...outer, this.name];
    const id = `field-${fieldCount++}`;
    const name = (this.passing.startsWith("*") ? this.passing : "") + this.name;
    this.inner = (this.fields ?? []).map((each) => new Field(each, path));
    this.control = this.input === "choice" ? this.#select() : this.#textArea();
    this.boxes = this.specials.map(([title, value]) =>
      h("input", { type: "checkbox", value, title, "aria-label": `${name} is ${title}` }),
    );
    if (this.takesFile) this.#addPicker(JSON.stringify([...path, this.takesSeveral]), name);
    this.main = this.input === "file" ? this.picker : this.control;
    this.main.id = id;
    this.group = h(
      "div",
      { className: "group", role: "group", "aria-label": name },
      this.inner.map((each) => each.element),
    );
    const label = h("label", { htmlFor: id }, h("b", {}, name), " ", h("span", {}, this.annotation));
    this.element = h(
      "div",
      { className: "field" },
      h(
        "div",
        { className: "heading" },
        label,
        this.boxes.map((box) => h("label", {}, box, box.title)),
      ),
      this.control,
      this.inner.length && this.group,
      this.picker && h("div", { className: "picker" }, this.picker, this.unpick),
    );

    const draft = remembered(["field", ...path, this.input]);
    const [text, special] = draft.get() ?? [""];
    this.control.value = text;
    for (const box of this.boxes) box.checked = box.value === special;
    this.element.oninput = this.element.onchange = ({ target }) => {
      if (this.boxes.includes(target)) for (const box of this.boxes) box.checked &&= box === target;
      draft.set([this.control.value, this.#special()]);
      this.#showState();
    };
    this.#showState();
  }

  #select() {
    const unset = h("option", { value: "" }, this.required ? "Choose…" : `default: ${this.default}`);
    return h(
      "select",
      {},
      unset,
      this.choices.map(([label, value]) => h("option", { value }, label)),
    );
  }

  #textArea() {
    const placeholder = this.required ? this.hint : this.default && `default: ${this.default}`;
    const area = h("textarea", { rows: 1, placeholder, spellcheck: false, autocapitalize: "off" });
    area.onkeydown = (event) => {
      if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
      event.preventDefault();
      if (!event.repeat) area.form.requestSubmit();
    };
    return area;
  }

  #addPicker(key, name) {
    const properties = { type: "file", multiple: this.takesSeveral, "aria-label": `File for ${name}` };
    if (!pickers.has(key)) pickers.set(key, h("input", properties));
    this.picker = pickers.get(key);
    this.unpick = h("button", { type: "button", className: "link" }, "Remove");
    this.unpick.onclick = () => {
      this.picker.value = "";
      this.picker.dispatchEvent(new Event("change", { bubbles: true }));
      this.picker.focus();
    };
  }

  #special() {
    return this.boxes.find((box) => box.checked)?.value;
  }

  #showState() {
    const hasFiles = Boolean(this.picker?.files.length);
    this.control.hidden = hasFiles || this.input === "file" || this.input === "record";
    this.control.disabled = this.group.hidden = Boolean(this.#special());
    if (this.picker) [this.unpick.hidden, this.picker.disabled] = [!hasFiles, this.control.disabled];
  }

  #isFilled() {
    return Boolean(this.#special() || this.control.value || this.inner.some((each) => each.#isFilled()));
  }

  complain(problem) {
    if (this.input === "record") this.inner[0].complain(problem);
    else this.main.setCustomValidity(problem);
  }

  #forgive() {
    this.main.setCustomValidity("");
    for (const each of this.inner) each.#forgive();
  }

  // {files}, {json}, or nothing for a field that keeps its default or has a complaint.
  read() {
    this.#forgive();
    if (this.#special()) return { json: this.#special() };
    if (this.picker?.files.length) return { files: [...this.picker.files] };
    const { json, problem } = this.#isFilled() ? this.#readFilled() : this.#readEmpty();
    if (problem) this.complain(problem);
    return { json };
  }

  #readEmpty() {
    if (this.ifEmpty || !this.required) return { json: this.ifEmpty };
    if (this.input === "record") return this.#readFilled();
    return { problem: this.input === "file" ? "Choose a file." : "Give a value." };
  }

  #readFilled() {
    if (this.input === "record") {
      return { json: objectOf(this.inner.map((each) => [each.name, each.read().json]).filter(([, json]) => json)) };
    }
    const text = this.control.value;
    if (this.input === "text") return { json: JSON.stringify(text) };
    const typed = text.trim();
    if (this.passing === "*" && !typed.startsWith("[")) return { problem: "Write a JSON array." };
    if (this.passing === "**" && !typed.startsWith("{")) return { problem: "Write a JSON object." };
    // Where text would do, words such as None and +49 are text.
    const isText = this.input === "any" && !/^([[{]|-?\.\d)/.test(typed);
    const json = isText ? typed : respelled(typed);
    if (isJson(json)) return { json };
    return this.input === "any" && !/^[[{]/.test(typed)
      ? { json: JSON.stringify(text) }
      : { problem: "This is not JSON." };
  }
}

// Each argument is {key, field} with json or files. The key is a position or a keyword.
export function readArguments(fields) {
  const values = fields.map((field) => ({ field, ...field.read() }));
  const isGiven = ({ files, json, field }) =>
    Boolean(files || (json && (field.passing !== "*" || itemsOf(json).length)));
  const lastByPosition = values.findLastIndex(
    (each) => ["position", "*"].includes(each.field.passing) && isGiven(each),
  );
  const given = [];
  values.forEach((value, index) => {
    const { field, json } = value;
    if (!isGiven(value)) {
      if (index < lastByPosition && !field.required) field.complain("Give a value, since one follows by position.");
    } else if (field.passing === "*") {
      for (const item of itemsOf(json)) given.push({ field, key: given.length, json: item });
    } else if (field.passing === "**") {
      for (const [key, item] of entriesOf(json)) given.push({ field, key, json: item });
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
  return objectOf(given.map(({ key, json }) => [key, json]));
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
