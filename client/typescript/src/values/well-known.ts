/** Those of docs/well-known-types.md that JavaScript has a type for. The others stay Extensions. */

import { UnsupportedValue } from "../errors.js";
import { kindOf } from "./checks.js";
import { Extension, Tuple, tuple } from "./kinds.js";

const MAX_INT_BITS = 2 ** 20;
const DATETIME = /^(\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d)(\.\d{1,6})?(?:(Z)|([+-])(\d\d):(\d\d)(?::(\d\d(?:\.\d{1,6})?))?)?$/;

/** A Date has no zone and no microseconds, so one that goes back unchanged is sent as it came. */
const origins = new WeakMap<Date, { time: number; extension: Extension }>();
const frozenSets = new WeakSet<object>();

export function packBigInt(value: bigint): Extension {
  const text = value.toString(16);
  if (text.replace("-", "").length * 4 > MAX_INT_BITS) {
    throw new UnsupportedValue(`a bigint has more than ${MAX_INT_BITS} bits; send its bytes`);
  }
  return new Extension("packcall.int", text);
}

/** `inKey` says that Python must be able to hash it. */
export function packWellKnown(value: object, inKey: boolean): Extension | undefined {
  switch (kindOf(value)) {
    case "Set": {
      const name = inKey || frozenSets.has(value) ? "packcall.frozenset" : "packcall.set";
      return new Extension(name, Tuple.from(value as Set<unknown>));
    }
    case "Date":
      return packDate(value as Date);
    default:
      return undefined;
  }
}

function packDate(value: Date): Extension {
  const origin = origins.get(value);
  if (origin?.time === value.getTime()) return origin.extension;
  const year = value.getUTCFullYear();
  if (!(year >= 1 && year <= 9999)) throw new UnsupportedValue("a Date is invalid, or outside the years 1 to 9999");
  return new Extension("packcall.datetime", tuple(value.toISOString(), null, false, null));
}

export function unpackWellKnown(extension: Extension): unknown {
  switch (extension.name) {
    case "packcall.int":
      return unpackInt(extension.value);
    case "packcall.set":
      return unpackSet(extension.value);
    case "packcall.frozenset": {
      const set = unpackSet(extension.value);
      frozenSets.add(set);
      return set;
    }
    case "packcall.datetime":
      return unpackDatetime(extension);
    default:
      return extension;
  }
}

function unpackInt(text: unknown): bigint | number {
  const [, sign, digits] = (typeof text === "string" && /^(-?)([\da-f]+)$/.exec(text)) || [];
  if (!digits || digits.length * 4 > MAX_INT_BITS) throw new TypeError("expected hexadecimal text");
  const int = BigInt(`0x${digits}`) * (sign ? -1n : 1n);
  return Number.isSafeInteger(Number(int)) ? Number(int) : int;
}

function unpackSet(members: unknown): Set<unknown> {
  if (!Array.isArray(members)) throw new TypeError("expected a tuple of its members");
  if (members.some((member) => Array.isArray(member) && !(member instanceof Tuple))) {
    throw new TypeError("a member is a list");
  }
  const set = new Set(members);
  if (set.size < members.length) throw new TypeError("two members are the same to JavaScript");
  return set;
}

/** One with no offset from UTC names no instant, so it cannot be a Date. */
function unpackDatetime(extension: Extension): Date | Extension {
  const [text, zone] = Array.isArray(extension.value) ? (extension.value as unknown[]) : [];
  const [, wall, fraction = "", utc, sign, hours = 0, minutes = 0, seconds = 0] =
    (typeof text === "string" && DATETIME.exec(text)) || [];
  const wallMs = Date.parse(`${wall ?? ""}Z`);
  if (!wall || !new Date(wallMs).toISOString().startsWith(wall)) throw new TypeError("expected a date and a time");
  if (!utc && !sign) {
    if (zone !== null) throw new TypeError("it has a zone and no offset");
    return extension;
  }
  const offset = (Number(hours) * 3600 + Number(minutes) * 60 + Number(seconds)) * (sign === "-" ? -1 : 1);
  const date = new Date(wallMs + Math.floor(Math.round((Number(fraction) - offset) * 1e6) / 1000));
  origins.set(date, { time: date.getTime(), extension });
  return date;
}
