import { isBytes, kindOf } from "./checks.js";
import { DType, DTYPES, findDType, type DTypeName, type NumberArray } from "./dtypes.js";

export type TensorData = NumberArray | readonly string[] | readonly Uint8Array[];

/**
 * A row-major array with a shape. It shares `data` with its maker.
 *
 * Where JavaScript has no such number, `data` holds the wire's bits: a Uint16Array for float16 and bfloat16, and a
 * Uint8Array for bool, the float8s and (packed, low bits first) the 2- and 4-bit types. Complex numbers alternate
 * real and imaginary parts.
 */
export class Tensor<Data extends TensorData = TensorData> {
  readonly data: Data;
  readonly shape: readonly number[];
  readonly dtype: DTypeName;

  constructor(data: Data, shape: readonly number[] = [data.length], dtype: DTypeName = ownDType(data)) {
    this.data = data;
    this.shape = [...shape];
    this.dtype = new DType(dtype).name;
    const fault = faultOf(this);
    if (fault) throw new TypeError(fault);
  }
}

export function elementCount(shape: readonly number[]): number {
  // The other dimensions may multiply to Infinity, and Infinity * 0 is NaN.
  return shape.includes(0) ? 0 : shape.reduce((count, size) => count * size, 1);
}

export function byteCount(dtype: DTypeName, shape: readonly number[]): number {
  return Math.ceil(elementCount(shape) * (DTYPES[dtype].bits / 8));
}

/** Why a tensor's data, shape and dtype do not agree, if they don't. */
export function faultOf({ data, shape, dtype }: Tensor): string | undefined {
  const described = `a ${dtype} tensor of shape [${shape.join(", ")}]`;
  if (!shape.every((size) => Number.isSafeInteger(size) && size >= 0)) {
    return `${described} has a dimension that is not a whole number from 0 up`;
  }
  const { array } = DTYPES[dtype];
  if (array) {
    if (!ArrayBuffer.isView(data) || arrayName(data) !== array.name) return `${described} needs a ${array.name}`;
    const needed = byteCount(dtype, shape);
    return data.byteLength === needed ? undefined : `${described} needs ${needed} bytes, got ${data.byteLength}`;
  }
  const fits = (item: unknown) => (dtype === "text" ? typeof item === "string" : isBytes(item));
  if (!Array.isArray(data) || data.findIndex((item) => !fits(item)) >= 0) {
    return `${described} needs an array of ${dtype === "text" ? "strings" : "Uint8Arrays"}`;
  }
  const needed = elementCount(shape);
  return data.length === needed ? undefined : `${described} needs ${needed} elements, got ${data.length}`;
}

export function typedArrayDType(data: object): DTypeName | undefined {
  const name = arrayName(data);
  return ArrayBuffer.isView(data) ? findDType(({ array }) => array?.name === name) : undefined;
}

function arrayName(data: object): string {
  return kindOf(data) === "Uint8ClampedArray" ? Uint8Array.name : kindOf(data);
}

function ownDType(data: TensorData): DTypeName {
  const dtype = typedArrayDType(data);
  if (dtype) return dtype;
  if (isBytes(data[0])) return "bytes";
  if (data.length === 0 || typeof data[0] === "string") return "text";
  throw new TypeError("a tensor's numbers go in a typed array, such as Float32Array.from(numbers)");
}
