/** A long list or a wide dict as a Column. Items of one kind are written together, and the others as Values. */

import type { MessageInitShape } from "@bufbuild/protobuf";

import { utf8 } from "../bytes.js";
import { UnsupportedValue } from "../errors.js";
import { ColumnKind } from "../generated/packcall/v1/value_pb.js";
import type { ColumnSchema, TensorSchema, ValueSchema } from "../generated/packcall/v1/value_pb.js";
import { isStream } from "../values/sources.js";
import { Tensor } from "../values/tensor.js";
import { checkText, isInteger } from "./elements.js";

/** With fewer items, a column saves nothing. */
export const LEAST_COLUMN_ITEMS = 32;

type Column = MessageInitShape<typeof ColumnSchema>;
type Fields = Record<string, unknown>;
type Group = "values" | "nones" | "booleans" | "integers" | "floats" | "texts" | "lists" | "records";

/** What a column needs of the payload that it is in. */
export interface Parts {
  value(value: unknown): MessageInitShape<typeof ValueSchema>;
  tensor(tensor: Tensor): MessageInitShape<typeof TensorSchema>;
  /** Counts one more level of nesting. */
  inside(container: object, write: () => Column): Column;
}

export function listColumn(list: readonly unknown[], parts: Parts): Column {
  return parts.inside(list, () => lists([list], [], parts));
}

export function dictColumn(dict: Fields, parts: Parts): Column {
  const keys = Object.keys(dict);
  return parts.inside(dict, () => ({
    kind: ColumnKind.DICTS,
    lengths: parts.tensor(new Tensor(Uint32Array.of(keys.length))),
    columns: [column(keys, [], parts), column(Object.values(dict), [[dict]], parts)],
  }));
}

/** `around` has the containers that the items were taken from, level by level. */
function column(items: readonly unknown[], around: readonly (readonly unknown[])[], parts: Parts): Column {
  if (items.length < LEAST_COLUMN_ITEMS) return uniform("values", items, around, parts);
  const groups = new Map<Group, { choice: number; items: unknown[] }>([["values", { choice: 0, items: [] }]]);
  const choices = new Uint8Array(items.length);
  const keys = Object.keys(items.find(isRecord) ?? {});
  for (const [index, item] of items.entries()) {
    const name = groupOf(item, keys);
    const group = groups.get(name) ?? { choice: groups.size, items: [] };
    if (group.items.push(item) === 1) groups.set(name, group);
    if (group.items.length === items.length) return uniform(name, items, around, parts);
    choices[index] = group.choice;
  }
  const [loose, ...columns] = [...groups].map(([name, group]) => uniform(name, group.items, around, parts));
  return { kind: ColumnKind.MIXED, values: loose?.values, data: parts.tensor(new Tensor(choices)), columns };
}

function uniform(
  group: Group,
  items: readonly unknown[],
  around: readonly (readonly unknown[])[],
  parts: Parts,
): Column {
  const numbers = (data: Tensor) => ({ kind: ColumnKind.NUMBERS, data: parts.tensor(data) });
  switch (group) {
    case "values":
      return { kind: ColumnKind.MIXED, values: items.map((item) => parts.value(item)) };
    case "nones":
      return { kind: ColumnKind.NONES };
    case "booleans":
      return numbers(new Tensor(new Uint8Array(items as number[]), [items.length], "bool"));
    case "integers":
      return numbers(new Tensor(integers(items as number[])));
    case "floats":
      return numbers(new Tensor(new Float64Array(items as number[])));
    case "texts":
      return { kind: ColumnKind.TEXTS, data: parts.tensor(new Tensor(utf8(checkText(items.join("\0"))))) };
    case "lists":
      checkNoneIsAround(items, around);
      return parts.inside(items, () => lists(items as unknown[][], around, parts));
    case "records":
      checkNoneIsAround(items, around);
      return parts.inside(items, () => records(items as Fields[], around, parts));
  }
}

function lists(items: readonly (readonly unknown[])[], around: readonly (readonly unknown[])[], parts: Parts): Column {
  const joined: unknown[] = [];
  for (const list of items) for (const item of list) joined.push(item);
  const lengths = parts.tensor(new Tensor(Uint32Array.from(items, ({ length }) => length)));
  return { kind: ColumnKind.LISTS, lengths, columns: [column(joined, [...around, items], parts)] };
}

function records(items: readonly Fields[], around: readonly (readonly unknown[])[], parts: Parts): Column {
  const keys = Object.keys(items[0] ?? {}).map(checkText);
  const fields = keys.map((key) => items.map((record) => record[key]));
  return { kind: ColumnKind.DICTS, keys, columns: fields.map((field) => column(field, [...around, items], parts)) };
}

function integers(items: readonly number[]): Int32Array | BigInt64Array {
  return items.every((item) => item === (item | 0)) ? new Int32Array(items) : BigInt64Array.from(items, BigInt);
}

/** A record has exactly these keys, in order. */
function groupOf(item: unknown, keys: readonly string[]): Group {
  if (typeof item === "number") return isInteger(item) ? "integers" : "floats";
  if (typeof item === "string") return item.includes("\0") ? "values" : "texts";
  if (typeof item === "boolean") return "booleans";
  if (item === null || item === undefined) return "nones";
  if (isList(item)) return "lists";
  const own = isRecord(item) ? Object.keys(item) : undefined;
  return own?.length === keys.length && own.every((key, index) => key === keys[index]) ? "records" : "values";
}

export function isList(item: unknown): item is unknown[] {
  return Array.isArray(item) && Object.getPrototypeOf(item) === Array.prototype;
}

function isRecord(item: unknown): item is Fields {
  return (
    typeof item === "object" && item !== null && Object.getPrototypeOf(item) === Object.prototype && !isStream(item)
  );
}

/** A list that holds itself twice would double at each level, long before it was too deep. */
function checkNoneIsAround(items: readonly unknown[], around: readonly (readonly unknown[])[]): void {
  const containers = new Set(around.flat());
  if (items.some((item) => containers.has(item))) throw new UnsupportedValue("the value may hold itself");
}
