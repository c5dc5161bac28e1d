/** JavaScript values to a payload. Nothing is silently damaged: what cannot travel is an UnsupportedValue. */

import { create, fromBinary, toBinary, type MessageInitShape } from "@bufbuild/protobuf";

import { utf8 } from "../bytes.js";
import { UnsupportedValue } from "../errors.js";
import { PayloadSchema, type Payload } from "../generated/packcall/v1/exchange_pb.js";
import { ValueSchema, type TensorSchema, type TypeCode, type Value } from "../generated/packcall/v1/value_pb.js";
import { isBytes, isPlain, kindOf } from "../values/checks.js";
import { DType, DTYPES, type DTypeName, type NumberArray } from "../values/dtypes.js";
import { packRegistered } from "../values/extensions.js";
import { isStream, type Source } from "../values/sources.js";
import { Complex, Engine, Extension, Float, Keywords, NamedVersion, Ref, Tuple } from "../values/kinds.js";
import { faultOf, Tensor, typedArrayDType } from "../values/tensor.js";
import { packBigInt, packWellKnown } from "../values/well-known.js";
import { sizeOf, type Body } from "./chunks.js";
import { bytesOf, checkText, isInteger, tensorBytes } from "./elements.js";
import { CHUNK_BYTES, MAX_DEPTH } from "./limits.js";
import { dictColumn, isList, LEAST_COLUMN_ITEMS, listColumn, type Parts } from "./write-columns.js";

const INLINE_BYTES = 1024;

type WireValue = MessageInitShape<typeof ValueSchema>;
type Contents = MessageInitShape<typeof PayloadSchema>;
type Kind = NonNullable<WireValue["kind"]>;

export type Callback = (...args: unknown[]) => unknown;

/** Names the values that do not travel themselves. */
export interface Naming {
  /** Whether the receiver reads columns, as far as is known. */
  readonly takesColumns?: boolean;
  refId(ref: Ref): string;
  callbackId(callback: Callback): number;
  /** Returns the highest version of that name that the client has seen. */
  noteNamed(version: NamedVersion): number;
  streamId(source: Source): number;
}

/** A frame's payload, and the bodies that follow the frame. They borrow the values' memory. */
export interface Outgoing {
  readonly payload: Payload;
  readonly bodies: readonly Body[];
  readonly hasColumns?: boolean;
}

export function encodeArguments(args: readonly unknown[], naming: Naming): Outgoing {
  const last = args.at(-1);
  const named: [string, unknown][] = last instanceof Keywords ? Object.entries(last.values) : [];
  const positional = last instanceof Keywords ? args.slice(0, -1) : args;
  return encodePayload(naming, true, (encoder) => ({
    values: positional.map((value, index) => encoder.root(value, `args[${index}]`)),
    keywords: named.map(([name, value]) => ({
      name: checkText(name),
      value: encoder.root(value, `kwargs[${JSON.stringify(name)}]`),
    })),
  }));
}

/** The tuple of one call's arguments in a `map`. It borrows nothing, so a source may fill one buffer again and again. */
export interface MapCall {
  readonly tuple: Value;
  readonly body: Body;
  readonly size: number;
}

export function copyMapCall(args: readonly unknown[], naming: Naming): MapCall {
  const encoder = new Encoder(naming, { depth: 1 });
  const items = args.map((value, index) => encoder.root(value, `args[${index}]`));
  const bytes = toBinary(ValueSchema, create(ValueSchema, { kind: { case: "tuple", value: { items } } }));
  const body = encoder.body.map((segment) => new Uint8Array(segment));
  return { tuple: fromBinary(ValueSchema, bytes), body, size: bytes.length + sizeOf(body) };
}

/** Segments count from the start of their own call's body, so a call that has one must be alone. */
export function joinMapCalls(calls: readonly MapCall[]): Outgoing {
  return framed(
    { values: calls.map(({ tuple }) => tuple) },
    calls.flatMap(({ body }) => body),
  );
}

/** `name` is what an error calls them. */
export function encodeResults(results: readonly unknown[], naming: Naming, name = "result"): Outgoing {
  return encodePayload(naming, false, (encoder) => ({ values: results.map((value) => encoder.root(value, name)) }));
}

/** A named value: a serialized Value, and the bytes of its segments, in which all of its tensors are. */
export function encodeStored(value: unknown): { tree: Uint8Array; parts: Body } {
  const refuse = (): never => {
    throw new UnsupportedValue("a named value cannot hold a ref, a function or another named value");
  };
  const naming = { refId: refuse, callbackId: refuse, noteNamed: refuse, streamId: refuse };
  const encoder = new Encoder(naming, { inlineTensorBytes: 0 });
  return { tree: toBinary(ValueSchema, create(ValueSchema, encoder.root(value, "value"))), parts: encoder.body };
}

function encodePayload(naming: Naming, takesStreams: boolean, write: (encoder: Encoder) => Contents): Outgoing {
  const encode = (takesColumns: boolean) => {
    const encoder = new Encoder(naming, { takesStreams, takesColumns });
    return { ...framed(write(encoder), encoder.body), hasColumns: encoder.hasColumns };
  };
  try {
    if (naming.takesColumns) return encode(true);
  } catch {
    // A column does not know where its items came from, so the plain form says what is wrong.
  }
  return encode(false);
}

function framed(contents: Contents, body: Body): Outgoing {
  const payload = create(PayloadSchema, contents);
  const tree = toBinary(PayloadSchema, payload);
  const bodySize = BigInt(sizeOf(body));
  if (tree.length <= CHUNK_BYTES) return { payload: { ...payload, bodySize }, bodies: [body] };
  const header = create(PayloadSchema, { bodySize, treeSize: BigInt(tree.length) });
  return { payload: header, bodies: [[tree], body] };
}

class Encoder {
  readonly body: Uint8Array[] = [];
  hasColumns = false;
  readonly #naming: Naming;
  readonly #maxDepth: number;
  readonly #inlineTensorBytes: number;
  readonly #takesStreams: boolean;
  readonly #takesColumns: boolean;
  readonly #streams = new Set<Source>();
  #bodySize = 0;
  /** The containers around the current value, and its key in each. A failure leaves both as they were. */
  readonly #containers: object[] = [];
  readonly #path: unknown[] = [];

  /** `depth` is that of the containers which the caller will put around the values. */
  constructor(
    naming: Naming,
    { depth = 0, inlineTensorBytes = INLINE_BYTES, takesStreams = false, takesColumns = false } = {},
  ) {
    this.#takesStreams = takesStreams;
    this.#takesColumns = takesColumns;
    this.#inlineTensorBytes = inlineTensorBytes;
    this.#naming = naming;
    this.#maxDepth = MAX_DEPTH - depth;
  }

  root(value: unknown, name: string): WireValue {
    try {
      return { kind: this.#kind(value, false) };
    } catch (error) {
      if (!(error instanceof UnsupportedValue)) throw error;
      const path = this.#path.map((key) => `[${typeof key === "string" ? JSON.stringify(key) : String(key)}]`);
      throw new UnsupportedValue(`at ${name}${path.join("")}: ${error.message}`, { cause: error.cause });
    }
  }

  #kind(value: unknown, inKey: boolean): Kind {
    switch (typeof value) {
      case "undefined":
        return { case: "none", value: {} };
      case "boolean":
        return { case: "boolean", value };
      case "number":
        return isInteger(value) ? { case: "int64", value: BigInt(value) } : { case: "float64", value };
      case "bigint":
        if (BigInt.asIntN(64, value) === value) return { case: "int64", value };
        if (BigInt.asUintN(64, value) === value) return { case: "uint64", value };
        return this.#object(packBigInt(value), inKey);
      case "string":
        return checkText(value).length <= INLINE_BYTES
          ? { case: "text", value }
          : { case: "textSegment", value: this.#append(utf8(value)) };
      case "function":
        return { case: "callback", value: { id: this.#naming.callbackId(value as Callback) } };
      case "symbol":
        throw new UnsupportedValue("cannot send a symbol; send a string");
      case "object":
        return value === null ? { case: "none", value: {} } : this.#object(value, inKey);
    }
  }

  #object(original: object, inKey: boolean): Kind {
    const value = pack(original) ?? packWellKnown(original, inKey) ?? original;
    if (value instanceof Float) return { case: "float64", value: value.value };
    if (value instanceof Complex) return { case: "complex", value: { real: value.real, imag: value.imag } };
    if (value instanceof DType) return { case: "dtype", value: wireDType(value.name) };
    if (value instanceof Engine) return { case: "engine", value: wireEngine(value) };
    if (value instanceof Ref) return { case: "ref", value: { id: this.#naming.refId(value) } };
    if (value instanceof NamedVersion) {
      const { name, number, tagged: tag, digest } = value;
      const floor = BigInt(this.#naming.noteNamed(value));
      return { case: "ref", value: { named: { name: checkText(name), number: BigInt(number), tag, digest, floor } } };
    }
    if (isBytes(value)) {
      const bytes = bytesOf(value);
      return bytes.length <= INLINE_BYTES
        ? { case: "binary", value: bytes }
        : { case: "binarySegment", value: this.#append(bytes) };
    }
    if (value instanceof Tuple) return { case: "tuple", value: { items: this.#items(value, inKey) } };
    if (value instanceof Extension) {
      const packed = this.#inside(original, () =>
        this.#child(value.name, value.value, inKey || kindOf(original) === "Set"),
      );
      return { case: "extension", value: { name: checkText(value.name), value: packed } };
    }
    if (inKey)
      throw new UnsupportedValue(
        `a Set's member or a Map's key cannot be or hold ${describe(value)}; use a tuple or a string`,
      );
    if (isList(value) && this.#fillsColumn(value.length))
      return { case: "column", value: listColumn(value, this.#parts()) };
    if (Array.isArray(value)) return { case: "list", value: { items: this.#items(value, false) } };
    if (kindOf(value) === "Map") return this.#dict(value, [...(value as Map<unknown, unknown>)]);
    if (isStream(value)) return this.#stream(value);
    if (isPlain(value)) {
      if (!this.#fillsColumn(Object.keys(value).length)) return this.#dict(value, Object.entries(value));
      return { case: "column", value: dictColumn(value as Record<string, unknown>, this.#parts()) };
    }
    if (value instanceof Tensor) return { case: "tensor", value: this.#tensor(value as Tensor) };
    if (typedArrayDType(value)) return { case: "tensor", value: this.#tensor(new Tensor(value as NumberArray)) };
    throw new UnsupportedValue(`cannot send ${describe(value)}; ${adviceFor(value)}`);
  }

  #items(items: readonly unknown[], inKey: boolean): WireValue[] {
    return this.#inside(items, () => Array.from(items, (item, index) => this.#child(index, item, inKey)));
  }

  #dict(container: object, pairs: [unknown, unknown][]): Kind {
    const entries = this.#inside(container, () =>
      pairs.map(([key, value]) => ({ key: { kind: this.#kind(key, true) }, value: this.#child(key, value, false) })),
    );
    return { case: "dict", value: { entries } };
  }

  #fillsColumn(items: number): boolean {
    return this.#takesColumns && items >= LEAST_COLUMN_ITEMS;
  }

  #parts(): Parts {
    this.hasColumns = true;
    return {
      value: (value) => ({ kind: this.#kind(value, false) }),
      tensor: (tensor) => this.#tensor(tensor),
      inside: (container, write) => this.#inside(container, write),
    };
  }

  #stream(source: Source): Kind {
    if (!this.#takesStreams) {
      throw new UnsupportedValue("an iterator travels only among the arguments of a single call; send an array");
    }
    if (this.#streams.has(source)) throw new UnsupportedValue("the same iterator is passed twice");
    this.#streams.add(source);
    return { case: "stream", value: { id: this.#naming.streamId(source) } };
  }

  #tensor(tensor: Tensor): MessageInitShape<typeof TensorSchema> {
    // Its buffer may have been resized or transferred since it was made.
    const fault = faultOf(tensor);
    if (fault) throw new UnsupportedValue(fault);
    const bytes = tensorBytes(tensor);
    const value: MessageInitShape<typeof TensorSchema> = {
      dtype: wireDType(tensor.dtype),
      shape: tensor.shape.map(BigInt),
    };
    if (bytes.length > this.#inlineTensorBytes) value.content = { case: "segment", value: this.#append(bytes) };
    else if (bytes.length > 0) value.content = { case: "data", value: bytes };
    return value;
  }

  #inside<Encoded>(container: object, encode: () => Encoded): Encoded {
    if (this.#containers.includes(container)) throw new UnsupportedValue("the value holds itself");
    if (this.#containers.push(container) > this.#maxDepth) {
      throw new UnsupportedValue(`values nest more than ${this.#maxDepth} deep`);
    }
    const contents = encode();
    this.#containers.pop();
    return contents;
  }

  #child(key: unknown, value: unknown, inKey: boolean): WireValue {
    this.#path.push(key);
    const kind = this.#kind(value, inKey);
    this.#path.pop();
    return { kind };
  }

  #append(bytes: Uint8Array): { begin: bigint; end: bigint } {
    const begin = BigInt(this.#bodySize);
    this.body.push(bytes);
    this.#bodySize += bytes.length;
    return { begin, end: BigInt(this.#bodySize) };
  }
}

function pack(value: object): Extension | undefined {
  try {
    return packRegistered(value);
  } catch (cause) {
    throw new UnsupportedValue(`packing ${describe(value)} failed: ${String(cause)}`, { cause });
  }
}

function wireDType(name: DTypeName): { code: TypeCode; bits: number } {
  const { code, bits } = DTYPES[name];
  return { code, bits };
}

function wireEngine({ kind, index }: Engine): { kind: string; index: number } {
  if (index !== index >>> 0) throw new UnsupportedValue(`an Engine's index cannot be ${index}`);
  return { kind: checkText(kind), index };
}

function describe(value: object): string {
  return `an instance of ${(value as { constructor?: { name: string } }).constructor?.name ?? "Object"}`;
}

function adviceFor(value: object): string {
  if (value instanceof Keywords) return "keywords go last among the arguments";
  if (kindOf(value) === "Promise") return "await it first";
  if (kindOf(value).endsWith("ArrayBuffer") || ArrayBuffer.isView(value))
    return "view its bytes as a Uint8Array or a Tensor";
  if (value instanceof Blob) return "send its stream(), or its bytes as a Uint8Array";
  return "convert it to plain values, or use registerType";
}
