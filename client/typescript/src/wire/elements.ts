/** Single values, and a tensor's dtype, shape and elements, to and from their form on the wire. */

import { utf8, viewOf } from "../bytes.js";
import { LimitExceeded, ProtocolError, UnsupportedValue } from "../errors.js";
import type * as pb from "../generated/packcall/v1/value_pb.js";
import { DTYPES, findDType, type DTypeName } from "../values/dtypes.js";
import { elementCount, Tensor } from "../values/tensor.js";

/** Each text or bytes element starts with its length. */
export const PREFIX_BYTES = 4;

/** V8's, which is the least of any engine. */
const MAX_STRING_LENGTH = 2 ** 29 - 24;

const decoder = new TextDecoder("utf-8", { fatal: true, ignoreBOM: true });

export function readDType(dtype: pb.DType | undefined): DTypeName {
  if (!dtype) throw new ProtocolError("a tensor has no dtype");
  const name = findDType(({ code, bits }) => code === dtype.code && bits === dtype.bits);
  if (!name || dtype.lanes > 1) {
    throw new UnsupportedValue(
      `no dtype here has code ${dtype.code}, ${dtype.bits} bits and ${dtype.lanes || 1} lanes`,
    );
  }
  return name;
}

export function readShape(shape: readonly bigint[]): number[] {
  return shape.map((size) => readSize(size, "a dimension"));
}

export function readSize(size: bigint, what: string): number {
  if (size < 0 || size > Number.MAX_SAFE_INTEGER) throw new ProtocolError(`${what} is ${size}`);
  return Number(size);
}

/** An object where that loses nothing. An object turns every key to text, and puts keys like "7" first. */
export function readDict(entries: [unknown, unknown][]): unknown {
  if (entries.every((entry): entry is [string, unknown] => typeof entry[0] === "string")) {
    const object = Object.fromEntries(entries);
    const keys = Object.keys(object);
    if (entries.every(([key], index) => key === keys[index])) return object;
  }
  const map = new Map(entries);
  if (map.size < entries.length) throw new ProtocolError("a dict has the same key twice");
  return map;
}

/** A whole number travels as an int. */
export function isInteger(number: number): boolean {
  return Number.isSafeInteger(number) && !Object.is(number, -0);
}

export function readInteger(integer: bigint): number | bigint {
  const number = Number(integer);
  return Number.isSafeInteger(number) ? number : integer;
}

export function readText(bytes: Uint8Array): string {
  if (bytes.length > MAX_STRING_LENGTH) {
    throw new LimitExceeded(`a text of ${bytes.length} bytes is longer than a JavaScript string can be`);
  }
  try {
    return decoder.decode(bytes);
  } catch (cause) {
    throw new ProtocolError("a text is not UTF-8", { cause });
  }
}

/** `bytes` is a whole ArrayBuffer, which the tensor takes over. A number tensor's length is already checked. */
export function readTensor(dtype: DTypeName, shape: number[], bytes: Uint8Array<ArrayBuffer>): Tensor {
  const { array } = DTYPES[dtype];
  if (array) {
    if (dtype === "bool" && !isBoolean(bytes)) throw new ProtocolError("a bool tensor has a byte other than 0 or 1");
    return new Tensor(new array(bytes.buffer), shape, dtype);
  }
  const elements = splitElements(bytes, elementCount(shape));
  return new Tensor(dtype === "text" ? elements.map(readText) : elements, shape, dtype);
}

/** The tensor's own memory, where that is already the wire's form. */
export function tensorBytes({ data, dtype, shape }: Tensor): Uint8Array {
  if (!ArrayBuffer.isView(data)) {
    return joinElements(data.map((item) => (typeof item === "string" ? utf8(checkText(item)) : bytesOf(item))));
  }
  const bytes = bytesOf(data);
  if (dtype === "bool" && !isBoolean(bytes)) throw new UnsupportedValue("a bool tensor holds other than 0 and 1");
  const lastBits = ((elementCount(shape) % 8) * DTYPES[dtype].bits) % 8;
  if (lastBits && (bytes.at(-1) ?? 0) >> lastBits) {
    throw new UnsupportedValue(`a ${dtype} tensor's last byte is not padded with zero bits`);
  }
  return bytes;
}

/** A view of fixed length, even where the array's follows a resizable buffer. */
export function bytesOf({ buffer, byteOffset, byteLength }: ArrayBufferView): Uint8Array {
  try {
    return new Uint8Array(buffer, byteOffset, byteLength);
  } catch (cause) {
    throw new UnsupportedValue("an array's buffer has been transferred", { cause });
  }
}

export function checkText(text: string): string {
  if (!text.isWellFormed()) throw new UnsupportedValue("a string has a lone surrogate, which UTF-8 cannot carry");
  return text;
}

function isBoolean(bytes: Uint8Array): boolean {
  return bytes.every((byte) => byte <= 1);
}

function splitElements(bytes: Uint8Array, count: number): Uint8Array[] {
  const view = viewOf(bytes);
  const elements: Uint8Array[] = [];
  let offset = 0;
  while (elements.length < count && offset + PREFIX_BYTES <= bytes.length) {
    const begin = offset + PREFIX_BYTES;
    offset = begin + view.getUint32(offset, true);
    elements.push(bytes.subarray(begin, offset));
  }
  if (elements.length !== count || offset !== bytes.length) {
    throw new ProtocolError(`a tensor's ${bytes.length} bytes are not ${count} elements`);
  }
  return elements;
}

function joinElements(elements: readonly Uint8Array[]): Uint8Array {
  const joined = new Uint8Array(elements.reduce((size, element) => size + PREFIX_BYTES + element.length, 0));
  const view = viewOf(joined);
  let offset = 0;
  for (const element of elements) {
    view.setUint32(offset, element.length, true);
    joined.set(element, offset + PREFIX_BYTES);
    offset += PREFIX_BYTES + element.length;
  }
  return joined;
}
