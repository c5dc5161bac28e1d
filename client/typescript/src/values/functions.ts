import { checkKind } from "./checks.js";
import type { Value } from "./kinds.js";
import type { Ref } from "./refs.js";

export interface CallOptions {
  /** Covers the whole call, transfer and iteration included. The default is none. */
  readonly timeoutMs?: number;
  /** Cancels the call, on the server too. */
  readonly signal?: AbortSignal;
  /** Keep the result, or each of a generator's items, on the server, and return a Ref to it. */
  readonly keep?: boolean;
}

/** A function's name, a ref and its method's name, or a function ref and no name. */
export interface Target {
  readonly name: string;
  readonly ref?: Ref;
}

/** What functions and refs need of their client. */
export interface Host {
  call(target: Target, args: readonly unknown[], options: CallOptions): Promise<unknown>;
  release(ref: Ref): Promise<void>;
}

/** A server's function or an object's method, with options for its calls. */
export class RemoteFunction {
  readonly #host: Host;
  readonly #target: Target;
  readonly #options: CallOptions;

  /** @internal */
  constructor(host: Host, target: Target, options: CallOptions = {}) {
    this.#host = host;
    this.#target = target;
    this.#options = options;
  }

  /** Returns a copy with these options as well. */
  options(options: CallOptions): RemoteFunction {
    checkKind("the options", options, ["Object"]);
    return new RemoteFunction(this.#host, this.#target, { ...this.#options, ...options });
  }

  /** The same as `Client.call`. */
  call<Result = Value>(...args: unknown[]): Promise<Result> {
    return this.#host.call(this.#target, args, this.#options) as Promise<Result>;
  }
}
