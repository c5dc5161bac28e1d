// The form's call, as text to paste. Whatever a name or a value holds, it stays inside its quotes.
import { asJson } from "./form.js";
import { entriesOf, isJson, itemsOf } from "./json.js";
import { token } from "./shared.js";

const NOT_FINITE = { NaN: 'float("nan")', Infinity: 'float("inf")', "-Infinity": 'float("-inf")' };
const PYTHON_WORDS = { true: "True", false: "False", null: "None", ...NOT_FINITE };
const DURATION = /^"(-?)P(?:(\d+)W)?(?:(\d+)D)?(?:T(?:(\d+)H)?(?:(\d+)M)?(?:(\d+)(?:\.(\d{1,6}))?S)?)?"$/;
const TEXT_KINDS = ["any", "str", "text", "decimal", "timedelta"];
const ELEMENTS = [{ kind: "float" }, { kind: "complex" }, { kind: "bytes" }];
const UNITS = ["weeks", "days", "hours", "minutes", "seconds", "microseconds"];
const RESERVED = new Set(
  `False None True and as assert async await break class continue def del elif else except finally for from global if
  import in is lambda nonlocal not or pass raise return try while with yield`.split(/\s+/),
);

const shell = (text) => (/^[\w@%+=:,./-]+$/.test(text) ? text : `'${text.replaceAll("'", "'\\''")}'`);
const literal = JSON.stringify;
const asTuples = (code) =>
  code.replace(/"(?:[^"\\]|\\.)*"|\[\]|[[\]]/g, (word) => ({ "[]": "()", "[": "(", "]": ",)" })[word] ?? word);

export function curl(description, given) {
  const words = [`curl ${shell(new URL(`call/${encodeURIComponent(description.name)}`, location).href)}`];
  if (description.streams) words[0] += " --no-buffer";
  if (token.get()) words.push('-H "Authorization: Bearer $PACKCALL_TOKEN"');
  const json = asJson(given);
  if (json !== null) words.push(`-d ${shell(json)}`);
  const quoted = (text) => (/^[\w.-]+$/.test(text) ? text : `"${text.replace(/["\\]/g, "\\$&")}"`);
  for (const { key, json: text, files } of json === null ? given : []) {
    const contents = files?.map((file) => `@${quoted(file.name)}`) ?? [`${quoted(text)};type=application/json`];
    words.push(...contents.map((content) => `-F ${shell(`${String(key).replaceAll("=", "%3D")}=${content}`)}`));
  }
  const [type, suffix] = description.saveAs ?? [];
  if (type) words.push(`-H 'Accept: ${type}' --fail -o result${suffix}`);
  return words.join(words.join(" ").length > 56 ? " \\\n  " : " ");
}

export function python(description, given, server) {
  const imports = new Set(["import packcall"]);
  const using = (statement, code) => (imports.add(statement), code);

  const withNumpy = (code) => using("import numpy as np", code);
  const upright = (source) =>
    using("from PIL import Image, ImageOps", `ImageOps.exif_transpose(Image.open(${source}))`);

  // As _formats/files.py reads it.
  function fromFile({ name, type }, kinds) {
    const path = literal(name);
    const asBytes = `open(${path}, "rb").read()`;
    const wants = (kind) => kinds.includes(kind);
    const isImage =
      /\.(png|jpe?g|webp|gif|bmp|tiff?)$/i.test(name) || /^image\/(png|jpeg|webp|gif|bmp|tiff)$/.test(type);
    if (wants("bytes") && !wants("tensor") && !(isImage && wants("image"))) return asBytes;
    if (kinds.join() === "str") return `open(${path}, encoding="utf-8-sig", newline="").read()`;
    if (/\.json$/i.test(name)) return using("import json", `json.loads(${asBytes})`);
    if (/\.npy$/i.test(name)) return withNumpy(`np.load(${path})`);
    if (/\.(npz|safetensors)$/i.test(name)) {
      const isNpz = /z$/i.test(name);
      const tensors = isNpz
        ? withNumpy(`dict(np.load(${path}))`)
        : using("from safetensors.numpy import load_file", `load_file(${path})`);
      return wants("tensor") && !wants("dict") ? `${tensors}.popitem()[1]` : tensors;
    }
    return isImage || (wants("image") && !wants("bytes")) ? upright(path) : asBytes;
  }

  // As _formats/json_values.py reads it. `type` is a number in the function's table of types.
  function fromJson(json, type, inTensor = false) {
    const types = inTensor ? ELEMENTS : (description.types[type] ?? []);
    const find = (...kinds) => types.find(({ kind }) => kinds.includes(kind));
    if (json.startsWith("[")) {
      const { parts = [], kind } = find("list", "tuple") ?? {};
      const isTensor =
        inTensor ||
        (!kind && find("tensor") && !find("tensor").isText && !/"(?!(NaN|-?Infinity|real|imag|base64)")\w/.test(json));
      const items = itemsOf(json).map((item, index) => fromJson(item, parts[kind === "list" ? 0 : index], isTensor));
      const arePairs = !kind && !isTensor && find("dict");
      return arePairs ? `dict([${items.join(", ")}])` : `[${items.join(", ")}]`;
    }
    if (json.startsWith("{")) {
      const entries = entriesOf(json);
      const { base64, real, imag } = Object.fromEntries(entries);
      const { parts = [], fields = {} } = find("dict", "record", "tuple") ?? {};
      if (!find("dict") && real && imag && find("complex"))
        return `complex(${fromJson(real, null, true)}, ${fromJson(imag, null, true)})`;
      if (!find("dict") && base64 && find("bytes", "image")) {
        const bytes = using("import base64", `base64.b64decode(${fromJson(base64)})`);
        return find("bytes") ? bytes : upright(using("import io", `io.BytesIO(${bytes})`));
      }
      const keys = find("dict") ? description.types[parts[0]] : [];
      const hasTextKeys = keys.some(({ kind, isText }) => isText || TEXT_KINDS.includes(kind)) || !keys.length;
      const key = (text) =>
        hasTextKeys || !isJson(text)
          ? fromJson(literal(text), keys.length ? parts[0] : null)
          : asTuples(fromJson(text));
      const item = (name, text) => fromJson(text, keys.length ? parts[1] : fields[name]);
      return `{${entries.map(([name, text]) => `${key(name)}: ${item(name, text)}`).join(", ")}}`;
    }
    if (!json.startsWith('"')) {
      const isDecimal = find("decimal") && !find("float") && /\d[.e]/i.test(json);
      return isDecimal ? literal(json) : (PYTHON_WORDS[json] ?? json);
    }
    const text = JSON.parse(json);
    if (find("float") && !find("str") && Object.hasOwn(NOT_FINITE, text)) return NOT_FINITE[text];
    const [isDuration, sign, ...counts] = DURATION.exec(json) ?? [];
    if (!isDuration || !find("timedelta") || find("str")) return literal(text);
    counts[5] = counts[5]?.padEnd(6, "0");
    const words = counts.flatMap((count, index) => (count ? `${UNITS[index]}=${BigInt(count)}` : []));
    return using("from datetime import timedelta", `${sign}timedelta(${words.join(", ")})`);
  }

  function value({ json, files, field }) {
    if (!files) return fromJson(json, field.type);
    const types = description.types[field.type].filter(({ kind }) => kind !== "None");
    const isList = field.takesSeveral && (files.length > 1 || !/\.json$/i.test(files[0].name));
    const kinds = (isList ? description.types[types[0].parts[0]] : types)
      .map(({ kind }) => kind)
      .filter((kind) => kind !== "None");
    const items = files.map((file) => fromFile(file, kinds));
    return isList ? `[${items.join(", ")}]` : items[0];
  }

  const words = given.map((argument) => {
    const { key } = argument;
    if (typeof key === "number") return value(argument);
    return /^[A-Za-z_]\w*$/.test(key) && !RESERVED.has(key)
      ? `${key}=${value(argument)}`
      : `**{${literal(key)}: ${value(argument)}}`;
  });
  const address = server.grpc.replace(/^(0\.0\.0\.0|\[::\]):/, `${location.hostname}:`);
  const options = [literal(address)];
  if (token.get()) options.push(using("import os", 'token=os.environ["PACKCALL_TOKEN"]'));
  if (server.tls) options.push("tls=True");
  const call = `client.call(${[literal(description.name), ...words].join(", ")})`;
  return [
    ...[...imports].sort((a, b) => a.startsWith("from") - b.startsWith("from") || a.localeCompare(b)),
    "",
    `client = packcall.connect(${options.join(", ")})`,
    description.streams ? `for item in ${call}:\n    print(item)` : `result = ${call}`,
  ].join("\n");
}
