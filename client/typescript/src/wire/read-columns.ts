/** A Column's items: the quick form of long lists and wide dicts. value.proto specifies it. */

import { ProtocolError, UnsupportedValue } from "../errors.js";
import { ColumnKind, type Column } from "../generated/packcall/v1/value_pb.js";
import type * as pb from "../generated/packcall/v1/value_pb.js";
import { DTYPES, type NumberArray } from "../values/dtypes.js";
import { Tuple } from "../values/kinds.js";
import { byteCount, type Tensor } from "../values/tensor.js";
import { readDict, readInteger, readTensor, readText } from "./elements.js";

const LENGTHS = /^uint(8|16|32)$/;
const NUMBERS = /^(bool|u?int(8|16|32|64)|float64)$/;
const BYTES = /^uint8$/;
const SMALL_TYPES = /^packcall\.(datetime|date|time|timedelta|decimal|uuid|path)$/;

/** What a column needs of the payload that it is in. */
export interface Parts {
  value(value: pb.Value): unknown;
  tensor(tensor: pb.Tensor): Tensor;
  extension(name: string, value: unknown): unknown;
  /** Throws if this many more items are too many. A few bytes can ask for billions. */
  count(items: number): void;
}

/** The column must have been surveyed. */
export function readColumn(column: Column, count: number, parts: Parts): unknown[] {
  parts.count(count);
  const items = itemsOf(column, count, parts);
  expect(items.length === count, `has ${items.length} items, not ${count}`);
  return items;
}

function itemsOf(column: Column, count: number, parts: Parts): unknown[] {
  switch (column.kind) {
    case ColumnKind.MIXED:
      return mixed(column, count, parts);
    case ColumnKind.NONES:
      return Array<null>(count).fill(null);
    case ColumnKind.NUMBERS:
      return numbers(vector(column.data, NUMBERS, parts, count));
    case ColumnKind.TEXTS:
      return readText(vector(column.data, BYTES, parts).data as Uint8Array).split("\0", count + 1);
    case ColumnKind.BINARIES:
      return cut(vector(column.data, BYTES, parts).data as Uint8Array, lengthsOf(column, parts, count));
    case ColumnKind.TENSORS:
      return tensors(column, count, parts);
    case ColumnKind.LISTS:
      return lists(column, count, parts);
    case ColumnKind.TUPLES:
      return lists(column, count, parts).map((items) => Tuple.from(items));
    case ColumnKind.DICTS:
      return dicts(column, count, parts);
    case ColumnKind.EXTENSIONS:
      return extensions(column, count, parts);
    default:
      throw new UnsupportedValue("a column is of a kind that this client does not know");
  }
}

function mixed({ data, columns, values }: Column, count: number, parts: Parts): unknown[] {
  const loose = values.map((value) => parts.value(value));
  if (!data) return loose;
  const choices = vector(data, BYTES, parts, count).data as Uint8Array;
  const counts = new Uint32Array(256);
  for (const choice of choices) counts[choice] = (counts[choice] ?? 0) + 1;
  expect(counts[0] === loose.length, "has another count of values than it chooses");
  const inner = columns.map((column, index) => {
    expect(column.kind !== ColumnKind.MIXED, "is mixed, and holds a mixed one");
    return readColumn(column, counts[index + 1] ?? 0, parts);
  });
  const sources = [loose, ...inner].map((items) => items.values());
  return Array.from(choices, (choice): unknown => {
    const source = sources[choice];
    expect(source !== undefined, "chooses a column that it lacks");
    return source.next().value;
  });
}

function numbers({ data, dtype }: Tensor<NumberArray>): unknown[] {
  if (data instanceof BigInt64Array || data instanceof BigUint64Array) return Array.from(data, readInteger);
  return dtype === "bool" ? Array.from(data, Boolean) : Array.from(data);
}

function tensors(column: Column, count: number, parts: Parts): Tensor[] {
  const { data, dtype } = vector(column.data, /./, parts);
  const sizes = lengthsOf(column, parts);
  const rank = count > 0 ? sizes.length / count : 0;
  expect(DTYPES[dtype].bits >= 8 && Number.isInteger(rank), "has tensors of no whole rank, or of a packed dtype");
  const shapes = cut(sizes, Array<number>(count).fill(rank));
  const bytes = new Uint8Array(data.buffer, data.byteOffset, data.byteLength);
  const byteCounts = shapes.map((shape) => byteCount(dtype, shape));
  return cut(bytes, byteCounts).map((own, index) => readTensor(dtype, shapes[index] ?? [], own));
}

function lists(column: Column, count: number, parts: Parts): unknown[][] {
  if (column.lengths) return runs(column, 1, count, parts)[0] ?? [];
  const places = column.columns.map((place) => readColumn(place, count, parts));
  return Array.from({ length: count }, (_, index) => places.map((items) => items[index]));
}

function dicts(column: Column, count: number, parts: Parts): unknown[] {
  if (column.lengths) {
    const [keys = [], values = []] = runs(column, 2, count, parts);
    return keys.map((own, index) => readDict(own.map((key, place) => [key, values[index]?.[place]])));
  }
  const { keys, columns } = column;
  expect(keys.length === columns.length && new Set(keys).size === keys.length, "lacks one distinct key for each field");
  return lists(column, count, parts).map((row) => readDict(keys.map((key, place) => [key, row[place]])));
}

function extensions({ keys, columns }: Column, count: number, parts: Parts): unknown[] {
  const [name, inner] = [keys.length === 1 && keys[0], columns.length === 1 && columns[0]];
  expect(!!name && SMALL_TYPES.test(name) && !!inner, "has the wrong name or columns");
  return readColumn(inner, count, parts).map((value) => parts.extension(name, value));
}

/** The items of each of its `width` columns, cut at its lengths. */
function runs(column: Column, width: number, count: number, parts: Parts): unknown[][][] {
  expect(column.columns.length === width, `has lengths and ${column.columns.length} columns, not ${width}`);
  const lengths = lengthsOf(column, parts, count);
  return column.columns.map((inner) => cut(readColumn(inner, sum(lengths), parts), lengths));
}

/** Each piece is a copy, so that keeping one does not keep all. */
function cut<Piece>(whole: { length: number; slice(begin: number, end: number): Piece }, lengths: number[]): Piece[] {
  expect(sum(lengths) === whole.length, "has lengths that do not add up to its data");
  let end = 0;
  return lengths.map((length) => whole.slice(end, (end += length)));
}

function lengthsOf({ lengths }: Column, parts: Parts, count?: number): number[] {
  const { data } = vector(lengths, LENGTHS, parts, count);
  if (count === undefined) parts.count(data.length);
  return Array.from(data as Uint32Array);
}

function vector(wire: pb.Tensor | undefined, dtypes: RegExp, parts: Parts, count?: number): Tensor<NumberArray> {
  expect(wire?.shape.length === 1, "lacks a tensor of one dimension");
  const tensor = parts.tensor(wire);
  expect(dtypes.test(tensor.dtype), `cannot be of ${tensor.dtype}`);
  expect(count === undefined || tensor.shape[0] === count, `has ${tensor.shape[0] ?? 0} items, not ${count ?? 0}`);
  return tensor as Tensor<NumberArray>;
}

function sum(lengths: readonly number[]): number {
  return lengths.reduce((total, length) => total + length, 0);
}

function expect(holds: boolean, fault: string): asserts holds {
  if (!holds) throw new ProtocolError(`a column ${fault}`);
}
