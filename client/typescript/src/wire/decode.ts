/** A payload and its chunks to JavaScript values. */

import { fromBinary, type DescMessage, type MessageShape } from "@bufbuild/protobuf";

import { BadArgument, LimitExceeded, ProtocolError, UnsupportedValue } from "../errors.js";
import { PayloadSchema, type Chunk, type Payload } from "../generated/packcall/v1/exchange_pb.js";
import type * as pb from "../generated/packcall/v1/value_pb.js";
import { DType } from "../values/dtypes.js";
import { unpackRegistered } from "../values/extensions.js";
import { Complex, Engine, Extension, Keywords, Tuple, type Ref } from "../values/kinds.js";
import type { Report } from "../values/options.js";
import { faultOf, type Tensor } from "../values/tensor.js";
import { BodyFiller } from "./chunks.js";
import { bytesOf, readDict, readDType, readInteger, readShape, readSize, readTensor, readText } from "./elements.js";
import { itemCounter, type ReceiveLimits } from "./limits.js";
import { readColumn } from "./read-columns.js";
import { partsOf, sizeOf, survey } from "./survey.js";

export function parse<Schema extends DescMessage>(schema: Schema, bytes: Uint8Array): MessageShape<Schema> {
  try {
    return fromBinary(schema, bytes, { readUnknownFields: false });
  } catch (cause) {
    throw new ProtocolError(`the server sent what is not a valid ${schema.name}: ${String(cause)}`, { cause });
  }
}

/** Takes a payload's chunks until it is `complete`. */
export class PayloadReader {
  readonly #header: Payload;
  readonly #limits: ReceiveLimits;
  readonly #segments = new Map<pb.Segment, Uint8Array<ArrayBuffer>>();
  readonly #out: Tensor | undefined;
  #contents: Payload;
  /** Set while the values themselves are arriving. */
  #tree: Uint8Array | undefined;
  #filler: BodyFiller;
  #hasRefs = false;

  /** With `out`, the payload must be one tensor like it, whose bytes go there. */
  constructor(header: Payload, limits: ReceiveLimits, out?: Tensor) {
    this.#out = out;
    this.#header = this.#contents = header;
    this.#limits = limits;
    const treeSize = readSize(header.treeSize, "tree_size");
    const size = treeSize + readSize(header.bodySize, "body_size");
    if (treeSize > limits.maxTreeBytes) {
      throw new LimitExceeded(`a tree of ${treeSize} bytes is past maxTreeBytes, ${limits.maxTreeBytes}`);
    }
    if (size > limits.maxResultBytes) {
      throw new LimitExceeded(`a payload of ${size} bytes is past maxResultBytes, ${limits.maxResultBytes}`);
    }
    if (treeSize > 0 && header.values.length + header.keywords.length > 0) {
      throw new ProtocolError("a payload has both values and a tree");
    }
    this.#tree = treeSize > 0 ? allocate(treeSize) : undefined;
    this.#filler = this.#tree ? new BodyFiller([this.#tree]) : this.#prepareBody();
  }

  get complete(): boolean {
    return this.#filler.full;
  }

  /** Known once the values have arrived, which may be long before the body has. */
  get hasRefs(): boolean {
    return this.#hasRefs;
  }

  add(chunk: Chunk): void {
    this.#filler.add(chunk);
    if (this.#tree && this.#filler.full) {
      this.#contents = parse(PayloadSchema, this.#tree);
      if (this.#contents.bodySize || this.#contents.treeSize) throw new ProtocolError("a tree has sizes of its own");
      this.#tree = undefined;
      this.#filler = this.#prepareBody();
    }
  }

  /** The values, then a Keywords if there are any. `adopt` takes charge of each ref. */
  read(adopt: (ref: pb.Ref) => Ref): unknown[] {
    if (this.#out) return [this.#out];
    const { values, keywords } = this.#contents;
    const holdings = {
      adopt,
      count: itemCounter(this.#limits),
      bytes: (segment: pb.Segment) => this.#segments.get(segment),
    };
    const all = values.map((value) => decodeValue(value, holdings));
    const named = keywords.map(({ name, value }) => [name, decodeValue(value, holdings)] as const);
    return named.length > 0 ? [...all, new Keywords(Object.fromEntries(named))] : all;
  }

  #prepareBody(): BodyFiller {
    const { segments, hasRefs } = survey(this.#contents, this.#header.bodySize, this.#limits);
    this.#hasRefs = hasRefs;
    if (this.#out) return fillerFor(this.#out, this.#contents);
    for (const segment of segments) this.#segments.set(segment, allocate(sizeOf(segment)));
    return new BodyFiller([...this.#segments.values()]);
  }
}

export function decodeReport(fields: pb.Value | undefined, limits: ReceiveLimits): Report {
  if (fields?.kind.case !== "dict") throw new ProtocolError("a report is not a dict");
  partsOf(fields, limits, 0n);
  const report = decodeValue(fields, { bytes: () => undefined, count: itemCounter(limits) });
  return report instanceof Map ? (Object.fromEntries(report) as Report) : (report as Report);
}

/** What a value names, and does not hold itself. */
export interface Holdings {
  bytes(segment: pb.Segment): Uint8Array<ArrayBuffer> | undefined;
  /** From `itemCounter`. */
  readonly count: (items: number) => void;
  /** Takes charge of a ref. */
  adopt?(ref: pb.Ref): Ref;
}

/** The value must have been surveyed. */
export function decodeValue(value: pb.Value | undefined, holdings: Holdings): unknown {
  const kind = value?.kind;
  switch (kind?.case) {
    case "none":
      return null;
    case "boolean":
    case "float64":
    case "text":
      return kind.value;
    case "int64":
    case "uint64":
      return readInteger(kind.value);
    case "complex":
      return new Complex(kind.value.real, kind.value.imag);
    case "binary":
      return new Uint8Array(kind.value);
    case "textSegment":
      return readText(bytesIn(kind.value, holdings));
    case "binarySegment":
      return bytesIn(kind.value, holdings);
    case "dtype":
      return new DType(readDType(kind.value));
    case "engine":
      return new Engine(kind.value.kind, kind.value.index);
    case "tensor":
      return decodeTensor(kind.value, holdings);
    case "column":
      return readColumn(kind.value, 1, {
        value: (inner) => decodeValue(inner, holdings),
        tensor: (tensor) => decodeTensor(tensor, holdings),
        extension: (name, inner) => unpack(new Extension(name, inner)),
        count: holdings.count,
      })[0];
    case "list":
      return kind.value.items.map((item) => decodeValue(item, holdings));
    case "tuple":
      return Tuple.from(kind.value.items, (item) => decodeValue(item, holdings));
    case "dict":
      return readDict(
        kind.value.entries.map((entry) => [decodeValue(entry.key, holdings), decodeValue(entry.value, holdings)]),
      );
    case "ref":
      if (!holdings.adopt) throw new ProtocolError("a named value or a report holds a ref");
      return holdings.adopt(kind.value);
    case "extension":
      return unpack(new Extension(kind.value.name, decodeValue(kind.value.value, holdings)));
    case "callback":
    case "stream":
    case undefined:
      throw new Error("unreachable: the survey refuses these");
  }
}

function decodeTensor({ dtype, shape, content }: pb.Tensor, holdings: Holdings): Tensor {
  const bytes = content.case === "segment" ? bytesIn(content.value, holdings) : new Uint8Array(content.value ?? []);
  return readTensor(readDType(dtype), readShape(shape), bytes);
}

function bytesIn(segment: pb.Segment, holdings: Holdings): Uint8Array<ArrayBuffer> {
  const bytes = holdings.bytes(segment);
  if (!bytes) throw new Error("unreachable: the survey finds every segment");
  return bytes;
}

function fillerFor(out: Tensor, { values, keywords }: Payload): BodyFiller {
  const kind = values.length + keywords.length === 1 ? values[0]?.kind : undefined;
  const wanted = `${out.dtype}[${out.shape.join(", ")}]`;
  const tensor = kind?.case === "tensor" ? kind.value : undefined;
  const got = tensor ? `${readDType(tensor.dtype)}[${tensor.shape.join(", ")}]` : "no tensor";
  if (!tensor || got !== wanted) throw new BadArgument(`out is ${wanted}, but the result is ${got}`);
  const fault = faultOf(out); // Its buffer may have been resized or transferred during the call.
  if (fault) throw new BadArgument(`out cannot take the result: ${fault}`);
  const bytes = bytesOf(out.data as ArrayBufferView);
  if (tensor.content.case === "data") bytes.set(tensor.content.value);
  return new BodyFiller(tensor.content.case === "segment" ? [bytes] : []);
}

function unpack(extension: Extension): unknown {
  try {
    return unpackRegistered(extension);
  } catch (cause) {
    throw new UnsupportedValue(`unpacking ${JSON.stringify(extension.name)} failed: ${String(cause)}`, { cause });
  }
}

export function allocate(size: number): Uint8Array<ArrayBuffer> {
  try {
    return new Uint8Array(size);
  } catch (cause) {
    throw new LimitExceeded(`this process cannot allocate an array of ${size} bytes`, { cause });
  }
}
