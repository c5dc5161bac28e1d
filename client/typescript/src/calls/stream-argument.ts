/** An iterator among a call's arguments. It is read only as far as the server has given credit. */

import { iteratorOf, type Source, type SourceIterator } from "../values/sources.js";
import { sizeOf } from "../wire/chunks.js";
import { encodeResults, type Naming, type Outgoing } from "../wire/encode.js";

export interface Outlet {
  /** Resolves when the items' memory is no longer needed. */
  send(items: Outgoing, end: boolean): Promise<void>;
  fail(thrown: unknown): void;
}

export class StreamArgument {
  readonly #source: Source;
  readonly #naming: Naming;
  readonly #outlet: Outlet;
  readonly #credit = { items: 0, bytes: 0 };
  #iterator: SourceIterator | undefined;
  #state: "waiting" | "sending" | "ended" = "waiting";

  constructor(source: Source, naming: Naming, outlet: Outlet) {
    this.#source = source;
    this.#naming = naming;
    this.#outlet = outlet;
  }

  grant(items: number, bytes: number): void {
    this.#credit.items += items;
    this.#credit.bytes += bytes;
    if (this.#state === "waiting") this.#sendAllowed().catch((thrown: unknown) => this.#outlet.fail(thrown));
  }

  /** Closes the source, as leaving a loop would. Nobody is left to hear of a failure. */
  stop(): void {
    if (this.#state === "ended") return;
    this.#state = "ended";
    // Not awaited: a generator that is waiting for its next item closes only after that.
    Promise.resolve()
      .then(() => this.#iterator?.return?.())
      .catch(() => undefined);
  }

  async #sendAllowed(): Promise<void> {
    this.#state = "sending";
    this.#iterator ??= iteratorOf(this.#source);
    while (!this.#hasEnded() && this.#credit.items > 0 && this.#credit.bytes > 0) {
      const step = await this.#iterator.next();
      if (this.#hasEnded()) return;
      const items = encodeResults(step.done ? [] : [step.value], this.#naming, "item");
      if (step.done) this.#state = "ended";
      this.#credit.items--;
      this.#credit.bytes -= sizeOf(items.bodies.flat());
      // The source may fill the same buffer again, so its next item is asked for only after this.
      await this.#outlet.send(items, step.done === true);
    }
    if (!this.#hasEnded()) this.#state = "waiting";
  }

  #hasEnded(): boolean {
    return this.#state === "ended";
  }
}
