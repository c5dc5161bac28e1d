/** A named value's bytes as blocks, and the hashes that vouch for them. docs/named-protocol.md defines both. */

import { concat, hex } from "../bytes.js";
import { delay } from "../timers.js";

export const BLOCK_BYTES = 4 << 20;
export const HASH_BYTES = 32;
const BYTES_IN_A_CALL = 16 << 20;
/** Keeps a call's list of small blocks far below any limit on values. */
const BLOCKS_IN_A_CALL = 4096;
const CALLS_AT_ONCE = 3;

export interface Block {
  readonly number: number;
  /** Borrowed from the value. */
  readonly bytes: Uint8Array;
}

export type Hash = (bytes: Uint8Array) => Uint8Array;

export async function loadHash(): Promise<Hash> {
  const blake3 = await (await import("../hashes.js")).createBLAKE3();
  return (bytes) => blake3.init().update(bytes).digest("binary");
}

export function digestOf(hash: Hash, tree: Uint8Array, hashes: Uint8Array): string {
  return `blake3:${hex(hash(concat([hash(tree), hashes])))}`;
}

export function hashAt(hashes: Uint8Array, number: number): Uint8Array {
  return hashes.subarray(number * HASH_BYTES, (number + 1) * HASH_BYTES);
}

export function blocksOf(part: Uint8Array, firstNumber: number): Block[] {
  return Array.from({ length: Math.ceil(part.length / BLOCK_BYTES) }, (_, index) => ({
    number: firstNumber + index,
    bytes: part.subarray(index * BLOCK_BYTES, (index + 1) * BLOCK_BYTES),
  }));
}

/** The blocks' hashes, end to end. The event loop runs meanwhile, or leases and heartbeats would lapse. */
export async function hashAll(hash: Hash, blocks: readonly Block[], check: () => void): Promise<Uint8Array> {
  const hashes: Uint8Array[] = [];
  for (const group of groups(blocks)) {
    for (const { bytes } of group) hashes.push(hash(bytes));
    await delay(0);
    check();
  }
  return concat(hashes);
}

/** Gives each call's worth of the blocks to `move`, a few at a time. It settles only when none is running. */
export async function inCalls(blocks: readonly Block[], move: (group: Block[]) => Promise<void>): Promise<void> {
  // A loop that throws closes the generator, which ends the other loops too.
  const shared = groups(blocks);
  const loops = Array.from({ length: CALLS_AT_ONCE }, async () => {
    for (const group of shared) await move(group);
  });
  await Promise.allSettled(loops);
  await Promise.all(loops);
}

function* groups(blocks: readonly Block[]): Generator<Block[]> {
  let [group, size]: [Block[], number] = [[], 0];
  for (const block of blocks) {
    size += block.bytes.length;
    if (group.push(block) < BLOCKS_IN_A_CALL && size < BYTES_IN_A_CALL) continue;
    yield group;
    [group, size] = [[], 0];
  }
  if (group.length > 0) yield group;
}
