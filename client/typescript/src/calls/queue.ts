/** Lets a bounded number of calls run, and the others follow in order. A call is known by its `start`. */
export class CallQueue {
  readonly #limit: number;
  readonly #running = new Set<() => void>();
  readonly #waiting = new Set<() => void>();

  constructor(limit: number) {
    this.#limit = limit;
  }

  join(start: () => void): void {
    this.#waiting.add(start);
    this.#advance();
  }

  /** Harmless for a call that has left already, or never joined. */
  leave(start: () => void): void {
    this.#waiting.delete(start);
    // Later, so that aborting many calls together does not start each of them just before its abort.
    if (this.#running.delete(start)) queueMicrotask(() => this.#advance());
  }

  #advance(): void {
    for (const start of this.#waiting) {
      if (this.#running.size >= this.#limit) return;
      this.#waiting.delete(start);
      this.#running.add(start);
      start();
    }
  }
}
