/** Several calls to the server's own functions that are one thing to the user, with one timeout, on one replica. */

import { DeadlineExceeded, OutcomeUnknown, Unavailable } from "../errors.js";
import type { Replica } from "../replicas/replica.js";
import type { Placement } from "../replicas/replicas.js";
import { delay } from "../timers.js";
import type { WaitOptions } from "../values/options.js";
import type { Session } from "./call.js";
import { cancellationBy } from "./signals.js";

export const RETRY = { everyMs: 250, forMs: 30_000 };
const TIDY_UP_MS = 2000;

export class Operation {
  readonly #session: Session;
  readonly #feature: string;
  readonly #signal: AbortSignal | undefined;
  readonly #timeoutMs: number;
  readonly #deadline: number;
  readonly #placement: Placement;
  /** The one that answered its first call takes the others, until one is lost. */
  #replica: Replica | undefined;
  #lastAsked: Replica | undefined;
  #answeredAt = -Infinity;

  /** `feature` is what the server must have advertised. With no `address`, any replica will do. */
  constructor(session: Session, feature: string, options: WaitOptions, address?: string) {
    const { timeoutMs = Infinity, signal } = session.complete(options);
    this.#session = session;
    this.#feature = feature;
    this.#signal = signal;
    this.#timeoutMs = timeoutMs;
    this.#deadline = performance.now() + timeoutMs;
    this.#placement = {
      accepts: (replica) => replica === (this.#replica ?? replica) && replica.address === (address ?? replica.address),
      onSent: (replica) => (this.#lastAsked = replica),
    };
  }

  async call<Result>(name: string, ...args: unknown[]): Promise<Result> {
    this.check();
    const options = { timeoutMs: this.#deadline - performance.now(), signal: this.#signal };
    try {
      const result = await this.#start(name, args, options);
      [this.#replica, this.#answeredAt] = [this.#lastAsked, performance.now()];
      return result as Result;
    } catch (error) {
      throw error instanceof DeadlineExceeded && !this.#signal?.aborted ? this.#expiry() : error;
    }
  }

  /** For a call that only frees something on the server, which would also go by itself. It never fails. */
  async tidyUp(name: string, ...args: unknown[]): Promise<void> {
    await this.#start(name, args, { timeoutMs: TIDY_UP_MS }).catch(() => undefined);
  }

  /** Repeats work that is safe to repeat, after a server that had answered is lost. One that never did fails it. */
  async persist<Result>(work: () => Promise<Result>, isPassing = isLoss, patienceMs = RETRY.forMs): Promise<Result> {
    for (let failingSince = 0; ;) {
      try {
        return await work();
      } catch (error) {
        if (failingSince < this.#answeredAt) failingSince = performance.now();
        if (!isPassing(error) || this.#answeredAt < 0 || performance.now() - failingSince > patienceMs) throw error;
      }
      this.#replica = undefined;
      await delay(RETRY.everyMs);
    }
  }

  /** Throws if it has been cancelled, or its time is up. */
  check(): void {
    const cancellation = cancellationBy([this.#session.closed, this.#signal]);
    if (cancellation) throw cancellation;
    if (performance.now() >= this.#deadline) throw this.#expiry();
  }

  #start(name: string, args: unknown[], options: WaitOptions): Promise<unknown> {
    return this.#session.start({ name, feature: this.#feature }, args, options, { placement: this.#placement });
  }

  #expiry(): DeadlineExceeded {
    return new DeadlineExceeded(`it took over ${this.#timeoutMs} ms`);
  }
}

export function isLoss(error: unknown): boolean {
  return error instanceof Unavailable || error instanceof OutcomeUnknown;
}
