import { hex, randomId } from "../bytes.js";
import type { Operation } from "../calls/operation.js";
import { BadArgument, LimitExceeded, NotFound, ProtocolError } from "../errors.js";
import { ValueSchema, type Segment, type Value } from "../generated/packcall/v1/value_pb.js";
import { Tensor } from "../values/tensor.js";
import { allocate, decodeValue, parse } from "../wire/decode.js";
import { itemCounter, type ReceiveLimits } from "../wire/limits.js";
import { partsOf, sizeOf } from "../wire/survey.js";
import { BLOCK_BYTES, blocksOf, digestOf, hashAt, inCalls, loadHash, type Block } from "./blocks.js";
import type { Versioned } from "./versions.js";

const NOTHING = new Uint8Array();

interface Opened extends Versioned {
  readonly tree: Uint8Array;
  readonly hashes: Uint8Array;
}

type Piece = [number: number, base: Uint8Array, data: Tensor<Uint8Array> | Uint8Array];

export interface Wanted {
  readonly name: string;
  /** A number or a tag. 0 is the newest, which must be at least `oldest`. */
  readonly version: number | string;
  /** Empty if any will do. */
  readonly digest: string;
  readonly oldest: number;
  readonly keys: readonly string[] | undefined;
}

/** Reads a version's blocks straight into its tensors, and checks each against the digest. */
export async function fetch(
  operation: Operation,
  wanted: Wanted,
  limits: ReceiveLimits,
): Promise<[unknown, Versioned]> {
  const { name, keys } = wanted;
  const transfer = randomId();
  const open = (which: number | string) =>
    operation.call<Opened>("packcall.named.open", name, transfer, which, wanted.oldest);
  const hash = await loadHash();
  const opened = await open(wanted.version);
  const { version, tree, hashes } = opened;
  try {
    if (wanted.digest && wanted.digest !== version.digest) {
      throw new NotFound(`version ${version.number} of ${name} is now another value`);
    }
    if (digestOf(hash, tree, hashes) !== version.digest) throw new ProtocolError(`${name} does not match its digest`);
    const whole = parse(ValueSchema, tree);
    const parts = partsOf(whole, limits, BigInt(version.size));
    const value = keys ? only(keys, whole, name) : whole;
    const { memory, unread } = layOut(parts, keys ? partsOf(value, limits) : parts, limits);

    const read = async (group: Block[]) => {
      const asked = group.map(({ number }) => [number, NOTHING]);
      const pieces = await operation.call<Piece[]>("packcall.named.read", name, transfer, asked);
      const arrived = new Map(pieces.map(([number, , data]) => [number, data instanceof Tensor ? data.data : data]));
      for (const { number, bytes } of group) {
        const data = arrived.get(number);
        if (data?.length !== bytes.length || hex(hash(data)) !== hex(hashAt(hashes, number))) {
          throw new ProtocolError(`block ${number} of ${name} does not match its hash`);
        }
        bytes.set(data);
        unread.delete(number);
      }
    };
    let attempts = 0;
    await operation.persist(async () => {
      if (attempts++ > 0 && (await open(version.number)).version.digest !== version.digest) {
        throw new NotFound(`version ${version.number} of ${name} was replaced while it was being fetched`);
      }
      await inCalls([...unread.values()], read);
    });
    const fetched = decodeValue(value, { bytes: ({ begin }) => memory.get(begin), count: itemCounter(limits) });
    // Awaited, since a caller that may make one call at a time would be refused its next.
    await operation.tidyUp("packcall.named.close", name, transfer);
    return [fetched, opened];
  } catch (error) {
    void operation.tidyUp("packcall.named.close", name, transfer);
    throw error;
  }
}

/** Memory for the chosen parts, by where each begins, and their blocks by number. Tied tensors share a part. */
function layOut(parts: readonly Segment[], chosen: readonly Segment[], { maxResultBytes }: ReceiveLimits) {
  const size = chosen.reduce((sum, part) => sum + sizeOf(part), 0);
  if (size > maxResultBytes) {
    throw new LimitExceeded(`a value of ${size} bytes is past maxResultBytes, ${maxResultBytes}; fetch some keys`);
  }
  const memory = new Map(chosen.map((part) => [part.begin, allocate(sizeOf(part))]));
  const unread = new Map<number, Block>();
  let number = 0;
  for (const part of parts) {
    for (const block of blocksOf(memory.get(part.begin) ?? NOTHING, number)) unread.set(block.number, block);
    number += Math.ceil(sizeOf(part) / BLOCK_BYTES);
  }
  return { memory, unread };
}

function only(keys: readonly string[], whole: Value, name: string): Value {
  if (whole.kind.case !== "dict") throw new BadArgument(`keys need a dict, but ${name} is a ${whole.kind.case ?? ""}`);
  const byKey = new Map(whole.kind.value.entries.map((entry) => [entry.key?.kind.value, entry]));
  const entries = [...new Set(keys)].map((key) => {
    const entry = byKey.get(key);
    if (!entry) throw new NotFound(`${name} has no key ${JSON.stringify(key)}`);
    return entry;
  });
  return { ...whole, kind: { case: "dict", value: { ...whole.kind.value, entries } } };
}
