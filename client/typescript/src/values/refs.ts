/** The refs that say more of what they name. */

import type { DTypeName } from "./dtypes.js";
import { RemoteFunction, type Host } from "./functions.js";
import { Ref, type Engine, type Value } from "./kinds.js";
import type { CallOptions } from "./options.js";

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
  readonly #host: Host;

  /** @internal */
  constructor(host: Host, typeName: string, methods: readonly string[]) {
    super(host, typeName);
    this.#host = host;
    this.methods = methods;
  }

  call<Result = Value>(method: string, ...args: unknown[]): Promise<Result> {
    return this.method(method).call(...args);
  }

  method(name: string): RemoteFunction {
    return new RemoteFunction(this.#host, { name, ref: this });
  }
}

/** A function that the server returned. */
export class FunctionRef extends Ref {
  readonly #host: Host;

  /** @internal */
  constructor(host: Host, typeName: string) {
    super(host, typeName);
    this.#host = host;
  }

  call<Result = Value>(...args: unknown[]): Promise<Result> {
    return this.options({}).call(...args);
  }

  options(options: CallOptions): RemoteFunction {
    return new RemoteFunction(this.#host, { name: "", ref: this }).options(options);
  }
}
