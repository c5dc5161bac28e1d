import { TypeCode } from "../generated/packcall/v1/value_pb.js";

export type NumberArray =
  | Int8Array
  | Int16Array
  | Int32Array
  | BigInt64Array
  | Uint8Array
  | Uint8ClampedArray
  | Uint16Array
  | Uint32Array
  | BigUint64Array
  | Float32Array
  | Float64Array;

interface Layout {
  readonly code: TypeCode;
  readonly bits: number;
  /** What holds the elements. Text and bytes have none: they are plain arrays. */
  readonly array?: new (buffer: ArrayBuffer) => NumberArray;
}

function layout(code: TypeCode, bits: number, array?: Layout["array"]): Layout {
  return { code, bits, array };
}

/** A typed array's own dtype is the first that it holds. */
export const DTYPES = {
  int8: layout(TypeCode.INT, 8, Int8Array),
  int16: layout(TypeCode.INT, 16, Int16Array),
  int32: layout(TypeCode.INT, 32, Int32Array),
  int64: layout(TypeCode.INT, 64, BigInt64Array),
  uint8: layout(TypeCode.UINT, 8, Uint8Array),
  uint16: layout(TypeCode.UINT, 16, Uint16Array),
  uint32: layout(TypeCode.UINT, 32, Uint32Array),
  uint64: layout(TypeCode.UINT, 64, BigUint64Array),
  float32: layout(TypeCode.FLOAT, 32, Float32Array),
  float64: layout(TypeCode.FLOAT, 64, Float64Array),
  bool: layout(TypeCode.BOOL, 8, Uint8Array),
  complex64: layout(TypeCode.COMPLEX, 64, Float32Array),
  complex128: layout(TypeCode.COMPLEX, 128, Float64Array),
  float16: layout(TypeCode.FLOAT, 16, Uint16Array),
  bfloat16: layout(TypeCode.BFLOAT, 16, Uint16Array),
  float8_e3m4: layout(TypeCode.FLOAT8_E3M4, 8, Uint8Array),
  float8_e4m3: layout(TypeCode.FLOAT8_E4M3, 8, Uint8Array),
  float8_e4m3b11fnuz: layout(TypeCode.FLOAT8_E4M3B11FNUZ, 8, Uint8Array),
  float8_e4m3fn: layout(TypeCode.FLOAT8_E4M3FN, 8, Uint8Array),
  float8_e4m3fnuz: layout(TypeCode.FLOAT8_E4M3FNUZ, 8, Uint8Array),
  float8_e5m2: layout(TypeCode.FLOAT8_E5M2, 8, Uint8Array),
  float8_e5m2fnuz: layout(TypeCode.FLOAT8_E5M2FNUZ, 8, Uint8Array),
  float8_e8m0fnu: layout(TypeCode.FLOAT8_E8M0FNU, 8, Uint8Array),
  float4_e2m1fn: layout(TypeCode.FLOAT4_E2M1FN, 4, Uint8Array),
  int2: layout(TypeCode.INT, 2, Uint8Array),
  int4: layout(TypeCode.INT, 4, Uint8Array),
  uint2: layout(TypeCode.UINT, 2, Uint8Array),
  uint4: layout(TypeCode.UINT, 4, Uint8Array),
  text: layout(TypeCode.TEXT, 0),
  bytes: layout(TypeCode.BYTES, 0),
};

export type DTypeName = keyof typeof DTYPES;

export function findDType(matches: (layout: Layout) => boolean): DTypeName | undefined {
  return (Object.keys(DTYPES) as DTypeName[]).find((name) => matches(DTYPES[name]));
}

/** An element type, as a value of its own. */
export class DType {
  constructor(readonly name: DTypeName) {
    if (!Object.hasOwn(DTYPES, name)) {
      throw new TypeError(`no dtype is named ${JSON.stringify(name)}; choose from ${Object.keys(DTYPES).join(", ")}`);
    }
  }
}
