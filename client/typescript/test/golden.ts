/** Reads the golden cases in tests/conformance, whose README gives their form. */

import { readFileSync } from "node:fs";

import { fromJson, toBinary, type JsonObject } from "@bufbuild/protobuf";
import { BinaryWriter, WireType } from "@bufbuild/protobuf/wire";

import { ValueSchema } from "../src/generated/packcall/v1/value_pb.js";
import { Complex, DType, Engine, Extension, Float, Tensor, tuple, type DTypeName } from "../src/index.js";
import { REPOSITORY } from "./servers.js";

export type Message = JsonObject | string;

export type Meaning =
  | null
  | boolean
  | string
  | Meaning[]
  | { int: string }
  | { float: string }
  | { complex: [number, number] }
  | { bytes: string }
  | { dtype: DTypeName }
  | { engine: [string, number] }
  | { tuple: Meaning[] }
  | { dict: [Meaning, Meaning][] }
  | { extension: [string, Meaning] }
  | { tensor: GoldenTensor };

interface GoldenTensor {
  dtype: DTypeName;
  shape: number[];
  elements: unknown[];
  raw?: number[];
}

export interface Case {
  name: string;
  means?: Meaning;
  items?: Meaning[];
  errors?: string[];
  remote?: object;
}

export function load<Input>(file: string): (Case & Input)[] {
  return JSON.parse(readFileSync(new URL(`tests/conformance/${file}.json`, REPOSITORY), "utf8")) as (Case & Input)[];
}

export function fromHex(hex: string): Uint8Array {
  return new Uint8Array(Buffer.from(hex, "hex"));
}

export function valueBytes(wire: Message): Uint8Array {
  return typeof wire === "string" ? fromHex(wire) : toBinary(ValueSchema, fromJson(ValueSchema, wire));
}

/** An ExchangeResponse whose result is these bytes, valid or not. */
export function resultFrame(value: Uint8Array): Uint8Array {
  const field = (number: number, bytes: Uint8Array) =>
    new BinaryWriter().tag(number, WireType.LengthDelimited).bytes(bytes).finish();
  const [values, payload, result] = [1, 1, 6];
  return field(result, field(payload, field(values, value)));
}

/** The JavaScript value, as this client gives it or as a user would send it. */
export function native(meaning: Meaning, direction: "received" | "sent" = "received"): unknown {
  const convert = (inner: Meaning) => native(inner, direction);
  if (meaning === null || typeof meaning !== "object") return meaning;
  if (Array.isArray(meaning)) return meaning.map(convert);
  if ("int" in meaning) return Number.isSafeInteger(Number(meaning.int)) ? Number(meaning.int) : BigInt(meaning.int);
  if ("float" in meaning) {
    return direction === "sent" && meaning.float === "2.0" ? new Float(2) : Number(meaning.float);
  }
  if ("complex" in meaning) return new Complex(...meaning.complex);
  if ("bytes" in meaning) return fromHex(meaning.bytes);
  if ("dtype" in meaning) return new DType(meaning.dtype);
  if ("engine" in meaning) return new Engine(...meaning.engine);
  if ("tuple" in meaning) return tuple(...meaning.tuple.map(convert));
  if ("extension" in meaning) return new Extension(meaning.extension[0], convert(meaning.extension[1]));
  if ("tensor" in meaning) return new Tensor(tensorData(meaning.tensor), meaning.tensor.shape, meaning.tensor.dtype);
  const entries = meaning.dict.map(([key, value]) => [convert(key), convert(value)] as const);
  const fitsObject = entries.every(([key]) => typeof key === "string" && !/^\d+$/.test(key));
  return fitsObject ? Object.fromEntries(entries) : new Map(entries);
}

function tensorData({ dtype, elements, raw }: GoldenTensor) {
  if (raw) return dtype.endsWith("16") ? Uint16Array.from(raw) : Uint8Array.from(raw);
  const numbers = elements.flat() as number[];
  const strings = elements as string[];
  const makers = {
    text: () => strings,
    bytes: () => strings.map(fromHex),
    bool: () => Uint8Array.from(numbers),
    int8: () => Int8Array.from(numbers),
    int16: () => Int16Array.from(numbers),
    int32: () => Int32Array.from(numbers),
    int64: () => BigInt64Array.from(strings, BigInt),
    uint8: () => Uint8Array.from(numbers),
    uint16: () => Uint16Array.from(numbers),
    uint32: () => Uint32Array.from(numbers),
    uint64: () => BigUint64Array.from(strings, BigInt),
    float32: () => Float32Array.from(numbers),
    float64: () => Float64Array.from(numbers),
    complex64: () => Float32Array.from(numbers),
    complex128: () => Float64Array.from(numbers),
  };
  return makers[dtype as keyof typeof makers]();
}
