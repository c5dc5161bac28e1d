/** The functions that one call has passed to the server. */

import { ProtocolError } from "../errors.js";
import type { CallbackCall } from "../generated/packcall/v1/exchange_pb.js";
import type { Callback } from "../wire/encode.js";

/** Far more than a server has threads. It stops a broken one from piling up work here. */
const MAX_OPEN = 4096;

/** A running callback, as the calls that it makes name it to the server. */
export interface Caller {
  readonly id: string;
  readonly replica: string;
  running: boolean;
}

/** Follows a callback into the calls that it makes. */
export interface Callers {
  /** Wraps a callback, so that `current` gives its caller while it runs. */
  bind(callback: Callback): (caller: Caller, args: unknown[]) => unknown;
  current(): Caller | undefined;
}

export class Callbacks {
  readonly #bound: ((caller: Caller, args: unknown[]) => unknown)[] = [];
  readonly #callers: Callers;
  #open = 0;

  constructor(callers: Callers) {
    this.#callers = callers;
  }

  get isEmpty(): boolean {
    return this.#bound.length === 0;
  }

  add(callback: Callback): number {
    return this.#bound.push(this.#callers.bind(callback));
  }

  /** Throws if the request is wrong, and rejects if the callback fails. */
  run(request: CallbackCall, args: unknown[], replica: string): Promise<unknown> {
    const callback = this.#bound[request.callback - 1];
    if (!callback) throw new ProtocolError(`the server called callback ${request.callback}, which it was not given`);
    if (++this.#open > MAX_OPEN) throw new ProtocolError(`the server has more than ${MAX_OPEN} callbacks open`);
    const caller = { id: request.caller, replica, running: true };
    return Promise.resolve()
      .then(() => callback(caller, args))
      .finally(() => {
        caller.running = false;
        this.#open--;
      });
  }
}
