/** Checks a payload's values, before any of their bytes have arrived or memory is taken for them. */

import { ProtocolError, UnsupportedValue } from "../errors.js";
import type { Payload } from "../generated/packcall/v1/exchange_pb.js";
import { ColumnKind } from "../generated/packcall/v1/value_pb.js";
import type * as pb from "../generated/packcall/v1/value_pb.js";
import { DTYPES } from "../values/dtypes.js";
import { byteCount, elementCount } from "../values/tensor.js";
import { PREFIX_BYTES, readDType, readShape, readSize } from "./elements.js";
import { itemCounter, MAX_DEPTH, type ReceiveLimits } from "./limits.js";

const CONTAINERS = [ColumnKind.LISTS, ColumnKind.TUPLES, ColumnKind.DICTS];
const NO_KEYS = [ColumnKind.LISTS, ColumnKind.DICTS, ColumnKind.TENSORS];

export interface Survey {
  /** In the body's order. */
  readonly segments: readonly pb.Segment[];
  readonly hasRefs: boolean;
}

export function survey({ values, keywords }: Payload, bodySize: bigint, limits: ReceiveLimits): Survey {
  const found = walk([...values, ...keywords.map(({ value }) => value)], limits);
  if (new Set(keywords.map(({ name }) => name)).size < keywords.length) {
    throw new ProtocolError("two keywords have the same name");
  }
  checkCover(found.segments, bodySize);
  return found;
}

/** A named value's distinct segments, in order. They must cover `size`, if that is given. */
export function partsOf(value: pb.Value, limits: ReceiveLimits, size?: bigint): pb.Segment[] {
  const parts = walk([value], limits).segments.filter(
    ({ begin, end }, index, all) => begin !== all[index - 1]?.begin || end !== all[index - 1]?.end,
  );
  if (size !== undefined) checkCover(parts, size);
  return parts;
}

function walk(values: readonly (pb.Value | undefined)[], limits: ReceiveLimits): Survey {
  const segments: pb.Segment[] = [];
  let hasRefs = false;
  const count = itemCounter(limits);

  function visit(value: pb.Value | undefined, depth: number, inKey: boolean): void {
    const kind = value?.kind;
    if (inKey && (kind?.case === "list" || kind?.case === "dict" || kind?.case === "tensor")) {
      throw new ProtocolError(`a dict's key is or holds a ${kind.case}`);
    }
    switch (kind?.case) {
      case undefined:
        throw new UnsupportedValue("a value is of a kind that this client does not know");
      case "callback":
      case "stream":
        throw new ProtocolError(`the server sent a ${kind.case}`);
      case "ref":
        hasRefs = true;
        break;
      case "textSegment":
      case "binarySegment":
        segments.push(kind.value);
        break;
      case "tensor":
        visitTensor(kind.value);
        break;
      case "column":
        if (!CONTAINERS.includes(kind.value.kind) && kind.value.kind in ColumnKind) {
          throw new ProtocolError("a value's column is not of a list, a tuple or a dict");
        }
        visitColumn(kind.value, depth, inKey);
        break;
      case "list":
      case "tuple":
        checkDepth(depth);
        for (const item of kind.value.items) visit(item, depth + 1, inKey);
        break;
      case "dict":
        checkDepth(depth);
        for (const entry of kind.value.entries) {
          visit(entry.key, depth + 1, true);
          visit(entry.value, depth + 1, false);
        }
        break;
      case "extension":
        checkDepth(depth);
        visit(kind.value.value, depth + 1, inKey);
    }
  }

  function visitColumn({ kind, data, lengths, columns, values }: pb.Column, depth: number, inKey: boolean): void {
    if (inKey && NO_KEYS.includes(kind)) throw new ProtocolError("a dict's key is or holds a list, a dict or a tensor");
    const isContainer = CONTAINERS.includes(kind) || kind === ColumnKind.EXTENSIONS;
    if (isContainer) checkDepth(depth);
    for (const tensor of [data, lengths]) if (tensor) visitTensor(tensor);
    for (const value of values) visit(value, depth, inKey);
    for (const [index, column] of columns.entries()) {
      const holdsKeys = kind === ColumnKind.DICTS && lengths !== undefined && index === 0;
      visitColumn(column, isContainer ? depth + 1 : depth, inKey || holdsKeys);
    }
  }

  function visitTensor({ content, ...tensor }: pb.Tensor): void {
    const dtype = readDType(tensor.dtype);
    const shape = readShape(tensor.shape);
    let size = content.case === "data" ? content.value.length : 0;
    if (content.case === "segment") {
      segments.push(content.value);
      size = sizeOf(content.value);
    }
    const strings = DTYPES[dtype].array ? undefined : elementCount(shape);
    if (strings === undefined ? size !== byteCount(dtype, shape) : size < strings * PREFIX_BYTES) {
      throw new ProtocolError(`a ${dtype} tensor of ${elementCount(shape)} elements came with ${size} bytes`);
    }
    count(strings ?? 0);
  }

  for (const value of values) visit(value, 0, false);
  segments.sort((left, right) => Number(left.begin - right.begin));
  return { segments, hasRefs };
}

export function sizeOf({ begin, end }: pb.Segment): number {
  return readSize(end - begin, "a segment's size");
}

function checkDepth(depth: number): void {
  if (depth >= MAX_DEPTH) throw new ProtocolError(`values nest more than ${MAX_DEPTH} deep`);
}

function checkCover(segments: readonly pb.Segment[], bodySize: bigint): void {
  let covered = 0n;
  for (const { begin, end } of segments) {
    if (end <= begin) throw new ProtocolError(`the segment [${begin}, ${end}) is empty`);
    if (begin !== covered) {
      throw new ProtocolError(`the segment [${begin}, ${end}) ${begin < covered ? "overlaps" : "leaves a gap"}`);
    }
    covered = end;
  }
  if (covered !== bodySize) throw new ProtocolError(`the segments cover ${covered} bytes of a body of ${bodySize}`);
}
