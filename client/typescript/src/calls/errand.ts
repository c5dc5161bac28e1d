/** Several calls to the server's own functions that are one thing to the user, with one timeout. */

import { setTimeout as delay } from "node:timers/promises";

import { DeadlineExceeded, OutcomeUnknown, Unavailable } from "../errors.js";
import type { WaitOptions } from "../values/options.js";
import type { Session } from "./call.js";
import { cancellationBy } from "./signals.js";

export const RETRY = { everyMs: 250, forMs: 30_000 };
const FAREWELL_MS = 2000;

export class Errand {
  readonly #session: Session;
  readonly #feature: string;
  readonly #signal: AbortSignal | undefined;
  readonly #timeoutMs: number;
  readonly #deadline: number;
  #answeredAt = -Infinity;

  /** `feature` is what the server must have advertised. */
  constructor(session: Session, feature: string, options: WaitOptions) {
    const { timeoutMs = Infinity, signal } = session.complete(options);
    this.#session = session;
    this.#feature = feature;
    this.#signal = signal;
    this.#timeoutMs = timeoutMs;
    this.#deadline = performance.now() + timeoutMs;
  }

  async call<Result>(name: string, ...args: unknown[]): Promise<Result> {
    this.check();
    const options = { timeoutMs: this.#deadline - performance.now(), signal: this.#signal };
    try {
      const result = await this.#session.call({ name, feature: this.#feature }, args, options);
      this.#answeredAt = performance.now();
      return result as Result;
    } catch (error) {
      throw error instanceof DeadlineExceeded && !this.#signal?.aborted ? this.#expiry() : error;
    }
  }

  /** For a call that only frees something on the server, which would also go by itself. Nobody waits for it. */
  farewell(name: string, ...args: unknown[]): void {
    const call = this.#session.call({ name, feature: this.#feature }, args, { timeoutMs: FAREWELL_MS });
    void call.catch(() => undefined);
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
      await delay(RETRY.everyMs);
    }
  }

  /** Throws if it has been cancelled, or its time is up. */
  check(): void {
    const cancellation = cancellationBy([this.#session.closed, this.#signal]);
    if (cancellation) throw cancellation;
    if (performance.now() >= this.#deadline) throw this.#expiry();
  }

  #expiry(): DeadlineExceeded {
    return new DeadlineExceeded(`it took over ${this.#timeoutMs} ms`);
  }
}

export function isLoss(error: unknown): boolean {
  return error instanceof Unavailable || error instanceof OutcomeUnknown;
}
