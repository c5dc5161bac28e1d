/** The functions that one call has lent to the server. */

import { AsyncLocalStorage, AsyncResource } from "node:async_hooks";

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

const callers = new AsyncLocalStorage<Caller>();

export function currentCaller(): Caller | undefined {
  const caller = callers.getStore();
  return caller?.running ? caller : undefined;
}

export class Callbacks {
  readonly #lent: ((caller: Caller, args: unknown[]) => unknown)[] = [];
  #open = 0;

  get isEmpty(): boolean {
    return this.#lent.length === 0;
  }

  /** The callback will run in the async context of the code that passed it, not the stream's. */
  lend(callback: Callback): number {
    return this.#lent.push(AsyncResource.bind((caller, args) => callers.run(caller, () => callback(...args))));
  }

  /** Throws if the request is wrong, and rejects if the callback fails. */
  run(request: CallbackCall, args: unknown[], replica: string): Promise<unknown> {
    const callback = this.#lent[request.callback - 1];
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
