/** A remote generator's items, between the stream that brings them and the loop that reads them. */

import type { Ref } from "../values/kinds.js";
import type { Feed } from "./iterators.js";
import { throwFromHere } from "../stacks.js";

/** How many items a generator may run ahead of its reader, unless it says less. */
const AHEAD = { usual: 16, most: 64 };

export interface Item {
  readonly value: unknown;
  /** Those within `value`. */
  readonly refs: readonly Ref[];
}

export interface Producer {
  grant(items: number): void;
  cancel(): void;
}

export class Iteration implements Feed {
  readonly #producer: Producer;
  readonly #backlog: Item[] = [];
  readonly #readers: (() => void)[] = [];
  readonly #ahead: number;
  #credit = 0;
  #ended = false;
  #error: Error | undefined;

  constructor(producer: Producer, ahead = AHEAD.usual) {
    this.#ahead = Math.min(ahead, AHEAD.most);
    this.#producer = producer;
  }

  get hasCredit(): boolean {
    return this.#credit > 0;
  }

  push(item: Item): void {
    this.#credit--;
    this.#backlog.push(item);
    this.#wakeReaders();
  }

  /** The error comes after the items that are already here. */
  end(error?: Error): void {
    this.#ended = true;
    this.#error = error;
    this.#wakeReaders();
  }

  dropBacklog(): void {
    for (const { refs } of this.#backlog.splice(0)) refs.forEach((ref) => void ref.release());
  }

  stop(): void {
    this.#producer.cancel();
    this.dropBacklog();
    this.end();
  }

  async next(): Promise<IteratorResult<unknown>> {
    for (;;) {
      const item = this.#backlog.shift();
      this.#topUp(item === undefined);
      if (item) return { done: false, value: item.value };
      if (this.#ended) break;
      await new Promise<void>((wake) => this.#readers.push(wake));
    }
    const error = this.#error;
    this.#error = undefined;
    if (error) throwFromHere(error);
    return { done: true, value: undefined };
  }

  #topUp(isWaitedFor: boolean): void {
    const window = Math.max(this.#ahead, isWaitedFor ? 1 : 0);
    const room = window - this.#credit - this.#backlog.length;
    if (this.#ended || room < Math.max(window / 2, 1)) return;
    this.#credit += room;
    this.#producer.grant(room);
  }

  #wakeReaders(): void {
    for (const wake of this.#readers.splice(0)) wake();
  }
}
