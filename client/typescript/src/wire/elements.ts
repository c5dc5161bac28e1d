/** A tensor's dtype, shape and elements, to and from their form on the wire. */

import { constants, isUtf8 } from "node:buffer";

import { LimitExceeded, ProtocolError, UnsupportedValue } from "../errors.js";
import type * as pb from "../generated/packcall/v1/value_pb.js";
import { DTYPES, findDType, type DTypeName } from "../values/dtypes.js";
import { elementCount, Tensor } from "../values/tensor.js";

/** Each text or bytes element starts with its length. */
export const PREFIX_BYTES = 4;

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

export function readText(bytes: Uint8Array): string {
  if (!isUtf8(bytes)) throw new ProtocolError("a text is not UTF-8");
  if (bytes.length > constants.MAX_STRING_LENGTH) {
    throw new LimitExceeded(`a text of ${bytes.length} bytes is longer than a JavaScript string can be`);
  }
  return asBuffer(bytes).toString();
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
    return joinElements(data.map((item) => (typeof item === "string" ? Buffer.from(checkText(item)) : bytesOf(item))));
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
  const buffer = asBuffer(bytes);
  const elements: Uint8Array[] = [];
  let offset = 0;
  while (elements.length < count && offset + PREFIX_BYTES <= bytes.length) {
    const begin = offset + PREFIX_BYTES;
    offset = begin + buffer.readUInt32LE(offset);
    elements.push(bytes.subarray(begin, offset));
  }
  if (elements.length !== count || offset !== bytes.length) {
    throw new ProtocolError(`a tensor's ${bytes.length} bytes are not ${count} elements`);
  }
  return elements;
}

function joinElements(elements: readonly Uint8Array[]): Uint8Array {
  const joined = Buffer.alloc(elements.reduce((size, element) => size + PREFIX_BYTES + element.length, 0));
  let offset = 0;
  for (const element of elements) {
    offset = joined.writeUInt32LE(element.length, offset);
    joined.set(element, offset);
    offset += element.length;
  }
  return joined;
}

function asBuffer(bytes: Uint8Array): Buffer {
  return Buffer.from(bytes.buffer, bytes.byteOffset, bytes.length);
}
