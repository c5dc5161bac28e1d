/// <reference lib="esnext.disposable" preserve="true" />

/** The kinds of value that JavaScript lacks. */

import { checkKind } from "./checks.js";
import type { DType } from "./dtypes.js";
import type { CallOptions } from "./options.js";
import type { Tensor } from "./tensor.js";

/** What a call can return, besides the instances of types given to `registerType`. */
export type Value =
  | null
  | boolean
  | number
  | bigint
  | string
  | Uint8Array
  | Date
  | Complex
  | DType
  | Engine
  | Tensor
  | Ref
  | Extension
  | Value[]
  | Set<Value>
  | Map<Value, Value>
  | { [key: string]: Value };

/** Sends a whole number as a float. It comes back as a plain number. */
export class Float {
  constructor(readonly value: number) {
    checkKind("a Float", value, ["Number"]);
  }
}

export class Complex {
  constructor(
    readonly real: number,
    readonly imag: number,
  ) {
    checkKind("a Complex's real part", real, ["Number"]);
    checkKind("a Complex's imaginary part", imag, ["Number"]);
  }
}

/** A device, such as cpu:0 or cuda:1. */
export class Engine {
  constructor(
    readonly kind: string,
    readonly index = 0,
  ) {
    checkKind("an Engine's kind", kind, ["String"]);
  }

  toString(): string {
    return `${this.kind}:${this.index}`;
  }
}

/** An array that Python sees as a tuple. Make one with `tuple`. */
export class Tuple<Item = Value> extends Array<Item> {
  static override get [Symbol.species](): ArrayConstructor {
    return Array;
  }
}

export function tuple<Items extends unknown[]>(...items: Items): Tuple<Items[number]> {
  const made = new Tuple<Items[number]>();
  for (const item of items) made.push(item);
  return made;
}

/** Keyword arguments. They go last among a call's arguments, and come last among a callback's. */
export class Keywords<Item = Value> {
  constructor(readonly values: Readonly<Record<string, Item>>) {
    checkKind("keywords", values, ["Object"]);
  }
}

export interface KeywordsOf<Values extends Readonly<Record<string, unknown>>> extends Keywords<unknown> {
  readonly values: Values;
}

/** `Values` comes from the place where the keywords go, so a stub refuses a name that it does not know. */
export function keywords<Values extends Readonly<Record<string, unknown>>>(
  values: NoInfer<Values>,
): KeywordsOf<Values> {
  return new Keywords<unknown>(values) as KeywordsOf<Values>;
}

/** A user's type that has not been registered here. It can be sent on unchanged. */
export class Extension {
  constructor(
    readonly name: string,
    readonly value: unknown,
  ) {
    checkKind("an Extension's name", name, ["String"]);
  }
}

/** What a call sends in place of a named value. With number 0 and no tag, it is the newest version. */
export class NamedVersion {
  constructor(
    readonly name: string,
    readonly number: number,
    readonly tagged = "",
    /** If set, a version that has that number and other contents is not found. */
    readonly digest = "",
  ) {
    checkKind("a value's name", name, ["String"]);
  }
}

/** What a ref needs of its client. */
export interface RefOwner {
  fetch(ref: Ref, options: CallOptions): Promise<unknown>;
  release(ref: Ref): Promise<void>;
}

/**
 * Something that stays on the server. As an argument it stands for that thing.
 *
 * Its id is a secret, so the client's lease holds that, and printing a ref gives nothing away.
 */
export class Ref {
  readonly #owner: RefOwner;
  /** For people to read. */
  readonly typeName: string;

  /** @internal */
  constructor(owner: RefOwner, typeName: string) {
    this.#owner = owner;
    this.typeName = typeName;
  }

  /** Brings the value here. The ref stays valid. */
  fetch<Result = Value>(options: Omit<CallOptions, "keep"> = {}): Promise<Result> {
    return this.#owner.fetch(this, options) as Promise<Result>;
  }

  /** Frees it, as garbage collection and closing the client also do. Never fails, and twice is harmless. */
  release(): Promise<void> {
    return this.#owner.release(this);
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.release();
  }
}
