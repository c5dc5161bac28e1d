import { hex, randomId } from "../bytes.js";
import { isLoss, type Operation } from "../calls/operation.js";
import { NotFound, OutcomeUnknown, Unavailable } from "../errors.js";
import { Tensor } from "../values/tensor.js";
import { encodeStored } from "../wire/encode.js";
import { blocksOf, digestOf, HASH_BYTES, hashAll, hashAt, inCalls, loadHash, type Block } from "./blocks.js";
import { Outcomes } from "./outcomes.js";
import type { Versioned } from "./versions.js";

const NOTHING = new Uint8Array();

interface Contents {
  readonly name: string;
  /** The same on every replica, by which those that share a store know that it is one publish. */
  readonly transfer: string;
  readonly tree: Uint8Array;
  readonly blocks: readonly Block[];
  readonly hashes: Uint8Array;
  readonly digest: string;
}

interface Begun {
  readonly last: number;
  readonly missing: number[];
  readonly hashes: Uint8Array;
}

/** Makes the value a version above `seen`, under one number, on each address that has an operation. */
export async function publish(
  operations: ReadonlyMap<string, Operation>,
  name: string,
  value: unknown,
  seen: number,
): Promise<Outcomes<Versioned>> {
  const contents = await contentsOf(name, value, () => operations.forEach((operation) => operation.check()));
  const uploads = [...operations].map(([address, operation]) => [address, new Upload(operation, contents)] as const);
  const outcomes = new Outcomes<Versioned>();
  const sending = uploads.map(([address, upload]) => upload.send().catch(outcomes.failureOf(address)));
  await Promise.all(sending);
  const last = Math.max(seen, ...uploads.map(([, upload]) => upload.last));

  // One at a time and in order, so that the first replica settles a race between two publishers.
  for (const [address, upload] of uploads.filter(([each]) => !outcomes.hasFailed(each))) {
    const settled = outcomes.result?.version.number;
    await outcomes.record(address, upload.commit(settled ?? last + 1, settled !== undefined));
  }
  return outcomes;
}

async function contentsOf(name: string, value: unknown, check: () => void): Promise<Contents> {
  const { tree, parts } = encodeStored(value);
  const blocks: Block[] = [];
  for (const part of parts) blocks.push(...blocksOf(part, blocks.length));
  const hash = await loadHash();
  const hashes = await hashAll(hash, blocks, check);
  return { name, transfer: randomId(), tree, blocks, hashes, digest: digestOf(hash, tree, hashes) };
}

/** A publish on one replica. Each step goes on by itself after a cut, and frees the transfer if it fails. */
class Upload {
  /** The highest number that the replica knows the name to have had. */
  last = 0;
  readonly #operation: Operation;
  readonly #contents: Contents;

  constructor(operation: Operation, contents: Contents) {
    this.#operation = operation;
    this.#contents = contents;
  }

  /** Sends the blocks that the newest version lacks. */
  send(): Promise<void> {
    return this.#persist(() => this.#sendMissing());
  }

  /** Unless `exactly`, the version gets the first free number from `number` on. */
  async commit(number: number, exactly: boolean): Promise<Versioned> {
    const state = { isForgotten: false, mayStand: false };
    const attempt = async () => {
      if (state.isForgotten) await this.#sendMissing();
      state.isForgotten = false;
      // A commit whose answer was lost is asked again before anything else, since it may have stood.
      return await this.#call<Versioned>("commit", this.#contents.digest, number, exactly).catch((error: unknown) => {
        state.mayStand ||= error instanceof OutcomeUnknown;
        state.isForgotten = error instanceof NotFound;
        throw error;
      });
    };
    try {
      return await this.#persist(attempt);
    } catch (error) {
      if (!state.mayStand || !(error instanceof Unavailable || error instanceof NotFound)) throw error;
      throw new OutcomeUnknown(`the version may have been published: ${error.message}`, { cause: error });
    }
  }

  async #sendMissing(): Promise<void> {
    const { tree, blocks, hashes } = this.#contents;
    const begun = await this.#call<Begun>("begin", tree, true);
    this.last = begun.last;
    const count = begun.hashes.length / HASH_BYTES;
    const there = new Set(Array.from({ length: count }, (_, number) => hex(hashAt(begun.hashes, number))));
    const numbered = (numbers: number[]) => numbers.flatMap((number) => blocks[number] ?? []);
    const whole = ({ number, bytes }: Block) => [number, NOTHING, new Tensor(bytes)];
    const piece = (block: Block) => {
      const own = hashAt(hashes, block.number);
      return there.has(hex(own)) ? [block.number, own, NOTHING] : whole(block);
    };
    await inCalls(numbered(begun.missing), async (group) => {
      const lacking = await this.#call<number[]>("write", group.map(piece));
      if (lacking.length > 0) await this.#call("write", numbered(lacking).map(whole));
    });
  }

  async #persist<Result>(work: () => Promise<Result>): Promise<Result> {
    try {
      return await this.#operation.persist(work, (error) => isLoss(error) || error instanceof NotFound);
    } catch (error) {
      void this.#operation.tidyUp("packcall.named.abort", this.#contents.name, this.#contents.transfer);
      throw error;
    }
  }

  #call<Result>(step: string, ...args: unknown[]): Promise<Result> {
    return this.#operation.call(`packcall.named.${step}`, this.#contents.name, this.#contents.transfer, ...args);
  }
}
