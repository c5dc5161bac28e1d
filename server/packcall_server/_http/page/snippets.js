// The form's call, as text to paste. Whatever a name or a value holds, it stays inside its quotes.
import { asJson } from "./form.js";
import { token } from "./shared.js";

const PYTHON_WORDS = { true: "True", false: "False", null: "None", NaN: 'float("nan")', Infinity: 'float("inf")' };
const RESERVED = new Set(
  `False None True and as assert async await break class continue def del elif else except finally for from global if
  import in is lambda nonlocal not or pass raise return try while with yield`.split(/\s+/),
);

const shell = (text) => (/^[\w@%+=:,./-]+$/.test(text) ? text : `'${text.replaceAll("'", "'\\''")}'`);
const literal = JSON.stringify;

export function curl(description, given, download) {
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
  if (download) words.push(`-H 'Accept: ${download.type}' --fail -o result${download.suffix}`);
  return words.join(words.join(" ").length > 56 ? " \\\n  " : " ");
}

export function python(description, given, server) {
  const imports = new Set(["import packcall"]);
  const using = (statement, code) => (imports.add(statement), code);

  function fromFile({ name }, kinds) {
    const path = literal(name);
    const isImage = /\.(png|jpe?g|webp|gif|bmp|tiff?)$/i.test(name) || kinds.includes("image");
    if (kinds.join() === "bytes") return `open(${path}, "rb").read()`;
    if (/\.npy$/i.test(name)) return using("import numpy as np", `np.load(${path})`);
    if (/\.json$/i.test(name)) return using("import json", `json.load(open(${path}))`);
    if (/\.safetensors$/i.test(name)) {
      const tensors = using("from safetensors.numpy import load_file", `load_file(${path})`);
      return kinds.includes("tensor") ? `${tensors}.popitem()[1]` : tensors;
    }
    if (!isImage) return `open(${path}, "rb").read()`;
    const image = using("from PIL import Image", `Image.open(${path})`);
    return kinds.includes("tensor") && !kinds.includes("image") ? using("import numpy as np", `np.asarray(${image})`) : image;
  }

  function value({ json, files, field }) {
    if (files) {
      const items = files.map((file) => fromFile(file, field.kinds));
      return field.takesSeveral ? `[${items.join(", ")}]` : items[0];
    }
    return json.replace(/"(?:[^"\\]|\\.)*"|true|false|null|NaN|Infinity/g, (word) => PYTHON_WORDS[word] ?? literal(JSON.parse(word)));
  }

  const words = given.map((argument) => {
    const { key } = argument;
    if (typeof key === "number") return value(argument);
    return /^[A-Za-z_]\w*$/.test(key) && !RESERVED.has(key) ? `${key}=${value(argument)}` : `**{${literal(key)}: ${value(argument)}}`;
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
