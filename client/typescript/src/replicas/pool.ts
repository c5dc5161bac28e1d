import { inBackground, type Timer } from "../timers.js";
import type { Stream } from "./stream.js";

const MAX_IDLE_STREAMS = 16;

/** Keeps streams warm between calls, which saves each call a round trip. */
export class StreamPool {
  readonly #idle: { stream: Stream; expiry: Timer }[] = [];
  readonly #idleMs: number;

  constructor(idleMs: number) {
    this.#idleMs = idleMs;
  }

  take(): Stream | undefined {
    for (let entry; (entry = this.#idle.pop());) {
      clearTimeout(entry.expiry);
      if (entry.stream.warm) return entry.stream;
    }
    return undefined;
  }

  giveBack(stream: Stream): void {
    stream.detach();
    if (!stream.warm) return stream.close();
    if (this.#idle.length === MAX_IDLE_STREAMS) this.#dropOldest();
    this.#idle.push({ stream, expiry: inBackground(setTimeout(() => this.#dropOldest(), this.#idleMs)) });
  }

  clear(): void {
    while (this.#idle.length > 0) this.#dropOldest();
  }

  #dropOldest(): void {
    const entry = this.#idle.shift();
    clearTimeout(entry?.expiry);
    entry?.stream.close();
  }
}
