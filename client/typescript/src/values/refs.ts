/// <reference lib="esnext.disposable" preserve="true" />

import type { DTypeName } from "./dtypes.js";
import { RemoteFunction, type CallOptions, type Host } from "./functions.js";
import type { Engine, Value } from "./kinds.js";

/**
 * Something that stays on the server. As an argument it stands for that thing.
 *
 * Its id is a secret, so the client's lease holds that, and printing a ref gives nothing away.
 */
export class Ref {
  readonly #host: Host;
  /** For people to read. */
  readonly typeName: string;

  /** @internal */
  constructor(host: Host, typeName: string) {
    this.#host = host;
    this.typeName = typeName;
  }

  /** Brings the value here. The ref stays valid. */
  fetch<Result = Value>(options: Omit<CallOptions, "keep"> = {}): Promise<Result> {
    return new RemoteFunction(this.#host, { name: "packcall.fetch" }, options).call(this);
  }

  /** Frees it, as garbage collection and closing the client also do. Never fails, and twice is harmless. */
  release(): Promise<void> {
    return this.#host.release(this);
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.release();
  }

  /** @internal */
  protected remote(name: string): RemoteFunction {
    return new RemoteFunction(this.#host, { name, ref: this });
  }
}

export class TensorRef extends Ref {
  readonly dtype: DTypeName;
  readonly shape: readonly number[];
  readonly engine: Engine;

  /** @internal */
  constructor(host: Host, typeName: string, dtype: DTypeName, shape: readonly number[], engine: Engine) {
    super(host, typeName);
    this.dtype = dtype;
    this.shape = shape;
    this.engine = engine;
  }
}

/** An instance of a class that the server serves. */
export class ObjectRef extends Ref {
  readonly methods: readonly string[];

  /** @internal */
  constructor(host: Host, typeName: string, methods: readonly string[]) {
    super(host, typeName);
    this.methods = methods;
  }

  call<Result = Value>(method: string, ...args: unknown[]): Promise<Result> {
    return this.remote(method).call(...args);
  }

  method(name: string): RemoteFunction {
    return this.remote(name);
  }
}

/** A function that the server returned. */
export class FunctionRef extends Ref {
  call<Result = Value>(...args: unknown[]): Promise<Result> {
    return this.remote("").call(...args);
  }

  options(options: CallOptions): RemoteFunction {
    return this.remote("").options(options);
  }
}
