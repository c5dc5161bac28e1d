/** A body's bytes, cut into chunks and put together again. */

import { create } from "@bufbuild/protobuf";

import { concat } from "../bytes.js";
import { ProtocolError } from "../errors.js";
import { ChunkSchema, type Chunk } from "../generated/packcall/v1/exchange_pb.js";
import { CHUNK_BYTES } from "./limits.js";

/** The bytes of its segments, in order. None is empty. */
export type Body = readonly Uint8Array[];

export function sizeOf(body: Body): number {
  return body.reduce((size, segment) => size + segment.length, 0);
}

/** Cuts lazily, so that sending takes one chunk of extra memory. Small segments share a chunk. */
export function* chunksOf(body: Body): Generator<Chunk> {
  let begin = 0;
  for (const pieces of groups(body)) {
    const data = pieces.length === 1 && pieces[0] ? pieces[0] : concat(pieces);
    yield create(ChunkSchema, { segment: { begin: BigInt(begin), end: BigInt(begin + data.length) }, data });
    begin += data.length;
  }
}

function* groups(body: Body): Generator<Uint8Array[]> {
  let pieces: Uint8Array[] = [];
  let room = CHUNK_BYTES;
  for (const segment of body) {
    for (let offset = 0; offset < sizeNow(segment);) {
      const piece = segment.subarray(offset, offset + room);
      offset += piece.length;
      pieces.push(piece);
      room -= piece.length;
      if (room === 0) {
        yield pieces;
        pieces = [];
        room = CHUNK_BYTES;
      }
    }
  }
  if (pieces.length > 0) yield pieces;
}

/** A segment is borrowed, and becomes empty if its owner transfers or shrinks the buffer. */
function sizeNow({ length }: Uint8Array): number {
  if (length === 0) throw new RangeError("a segment has lost its bytes");
  return length;
}

/** Fills a body's segments straight from its chunks. */
export class BodyFiller {
  /** What is left of each segment, the next one last. */
  readonly #unfilled: Uint8Array[];
  readonly #size: number;
  #received = 0;

  constructor(body: Body) {
    this.#unfilled = body.toReversed();
    this.#size = sizeOf(body);
  }

  get full(): boolean {
    return this.#received === this.#size;
  }

  add({ segment, data }: Chunk): void {
    const end = this.#received + data.length;
    if (
      data.length === 0 ||
      end > this.#size ||
      segment?.begin !== BigInt(this.#received) ||
      segment.end !== BigInt(end)
    ) {
      const claimed = segment ? `[${segment.begin}, ${segment.end})` : "no segment";
      throw new ProtocolError(
        `a chunk of ${data.length} bytes for ${claimed} came at byte ${this.#received} of a body of ${this.#size}`,
      );
    }
    this.#received = end;
    for (let target; data.length > 0 && (target = this.#unfilled.pop()); data = data.subarray(target.length)) {
      target.set(data.subarray(0, target.length));
      if (data.length < target.length) this.#unfilled.push(target.subarray(data.length));
    }
  }
}
