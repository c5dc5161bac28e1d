// JSON stays text throughout, so that numbers keep their digits.

const STRING = /"(?:[^"\\]|\\.)*"/.source;
const TOKEN = new RegExp(`${STRING}|[^]`, "g");
const WORD = new RegExp(`${STRING}|[\\w.+-]+`, "g");
const NUMBER = /^(?:\+|(-))?(?=\.?\d)(\d*)(?:\.(\d*))?(e[+-]?\d+)?$/i;
const SYNONYMS = new Map(
  Object.entries({ True: "true", False: "false", None: "null", nan: "NaN", inf: "Infinity", "-inf": "-Infinity" }),
);

// As the server reads it, which takes NaN and Infinity too.
export function isJson(text) {
  try {
    JSON.parse(text.replace(WORD, (word) => (/^(NaN|-?Infinity)$/.test(word) ? "1" : word)));
    return true;
  } catch {
    return false;
  }
}

// Numbers and words as people and Python write them, such as .5 and None, in JSON's spelling.
export function respelled(text) {
  return text.replace(WORD, (word) => {
    const [isNumber, sign = "", whole, fraction, exponent = ""] = NUMBER.exec(word) ?? [];
    if (!isNumber) return SYNONYMS.get(word) ?? word;
    return sign + (whole || "0") + (fraction === undefined ? "" : `.${fraction || "0"}`) + exponent;
  });
}

// The texts of an array's items.
export function itemsOf(json) {
  const found = [""];
  let depth = 0;
  for (const [token] of json.trim().slice(1, -1).matchAll(TOKEN)) {
    if (token === "[" || token === "{") depth++;
    if (token === "]" || token === "}") depth--;
    if (!depth && (token === "," || token === ":")) found.push("");
    else found[found.length - 1] += token;
  }
  return found.map((piece) => piece.trim()).filter(Boolean);
}

// An object's keys, each with the text of its value.
export function entriesOf(json) {
  const texts = itemsOf(json);
  return texts.flatMap((text, index) => (index % 2 ? [] : [[JSON.parse(text), texts[index + 1]]]));
}

export const objectOf = (entries) => `{${entries.map(([key, json]) => `${JSON.stringify(key)}: ${json}`).join(", ")}}`;
