import { randomUUID } from "node:crypto";

import { isLoss, type Errand } from "../calls/errand.js";
import { NotFound, OutcomeUnknown, Unavailable } from "../errors.js";
import { Tensor } from "../values/tensor.js";
import { encodeStored } from "../wire/encode.js";
import { blocksOf, digestOf, HASH_BYTES, hashAll, hashAt, inCalls, loadHash, type Block } from "./blocks.js";
import type { Versioned } from "./versions.js";

const NOTHING = new Uint8Array();

interface Begun {
  readonly last: number;
  readonly missing: number[];
  readonly hashes: Uint8Array;
}

/** Sends the blocks that the newest version lacks, and commits them as a version above `floor`. */
export async function publish(errand: Errand, name: string, value: unknown, floor: number): Promise<Versioned> {
  const { tree, parts } = encodeStored(value);
  const blocks: Block[] = [];
  for (const part of parts) blocks.push(...blocksOf(part, blocks.length));
  const hash = await loadHash();
  const hashes = await hashAll(hash, blocks, () => errand.check());
  const digest = digestOf(hash, tree, hashes);
  const transfer = randomUUID();
  const write = (pieces: unknown[]) => errand.call<number[]>("packcall.named.write", name, transfer, pieces);
  const whole = ({ number, bytes }: Block) => [number, NOTHING, new Tensor(bytes)];
  const numbered = (numbers: number[]) => numbers.flatMap((number) => blocks[number] ?? []);

  const upload = async () => {
    const begun = await errand.call<Begun>("packcall.named.begin", name, transfer, tree, true);
    const count = begun.hashes.length / HASH_BYTES;
    const there = new Set(Array.from({ length: count }, (_, number) => hashAt(begun.hashes, number).toString("hex")));
    const piece = (block: Block) => {
      const own = hashAt(hashes, block.number);
      return there.has(own.toString("hex")) ? [block.number, own, NOTHING] : whole(block);
    };
    await inCalls(numbered(begun.missing), async (group) => {
      const lacking = await write(group.map(piece));
      if (lacking.length > 0) await write(numbered(lacking).map(whole));
    });
    return Math.max(begun.last, floor) + 1;
  };

  let [number, mayStand] = [0, false];
  const attempt = async () => {
    try {
      number ||= await upload();
      return await errand.call<Versioned>("packcall.named.commit", name, transfer, digest, number, false);
    } catch (error) {
      // A commit whose answer was lost is asked again before anything else, since it may have stood.
      if (number && error instanceof OutcomeUnknown) mayStand = true;
      if (error instanceof NotFound) number = 0;
      throw error;
    }
  };
  try {
    return await errand.persist(attempt, (error) => isLoss(error) || error instanceof NotFound);
  } catch (error) {
    errand.farewell("packcall.named.abort", name, transfer);
    if (!mayStand || !(error instanceof Unavailable || error instanceof NotFound)) throw error;
    throw new OutcomeUnknown(`the version may have been published: ${error.message}`, { cause: error });
  }
}
