import { checkKind } from "./checks.js";
import type { Job } from "./jobs.js";
import type { RefOwner, Ref, Value } from "./kinds.js";
import type { CallOptions } from "./options.js";
import type { Source } from "./sources.js";
import { timingOf, type Timing } from "./timing.js";

const MAX_REPEAT = 1_000_000;

/** A function's name, a ref and its method's name, or a function ref and no name. */
export interface Target {
  readonly name: string;
  readonly ref?: Ref;
  /** What a server that has this function of its own advertises. */
  readonly feature?: string;
}

/** What functions and refs need of their client. */
export interface Host extends RefOwner {
  call(target: Target, args: readonly unknown[], options: CallOptions): Promise<unknown>;
  spawn(target: Target, args: readonly unknown[], options: CallOptions): Promise<Job<unknown>>;
  time(target: Target, args: readonly unknown[], options: CallOptions, repeat: number): Promise<unknown>;
  map(target: Target, sources: readonly Source[], options: CallOptions): AsyncIterableIterator<unknown>;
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

  /** Starts it as a job, and resolves once the server has the arguments. `timeoutMs` is then the job's own. */
  spawn<Result = Value>(...args: unknown[]): Promise<Job<Result>> {
    return this.#host.spawn(this.#target, args, this.#options) as Promise<Job<Result>>;
  }

  /**
   * Calls it with one argument from each source, until the shortest ends, and gives the results in order.
   *
   * It reads ahead, and copies what it reads. A call that fails rejects its own `next()`, and the others go on.
   */
  map<Result = Value>(...sources: [Source, ...Source[]]): AsyncIterableIterator<Result> {
    return this.#host.map(this.#target, sources, this.#options) as AsyncIterableIterator<Result>;
  }

  /** Returns a function that sends its arguments once, and times `repeat` runs on the server, after one to warm up. */
  timer(repeat = 10): (...args: unknown[]) => Promise<Timing> {
    if (!(Number.isInteger(repeat) && repeat >= 1 && repeat <= MAX_REPEAT)) {
      throw new RangeError(`repeat must be a whole number from 1 to ${MAX_REPEAT}, got ${repeat}`);
    }
    if (this.#options.key !== undefined) throw new TypeError("a timer runs many times, so it cannot take a key");
    const options = { ...this.#options, keep: false, out: undefined };
    return async (...args) => timingOf((await this.#host.time(this.#target, args, options, repeat)) as number[]);
  }
}
