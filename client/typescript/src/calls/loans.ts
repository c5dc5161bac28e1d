/** What one call's values name without sending it: refs, callbacks and named values. */

import { LimitExceeded } from "../errors.js";
import { checkKind } from "../values/checks.js";
import type { Target } from "../values/functions.js";
import type { NamedVersion, Ref } from "../values/kinds.js";
import type { Callback, Naming } from "../wire/encode.js";
import { Callbacks } from "./callbacks.js";
import type { Lease } from "./lease.js";

/** Keeps the Call frame within the largest message. */
const MAX_NAME_LENGTH = 1 << 16;

export class Loans implements Naming {
  readonly callbacks = new Callbacks();
  /** The names whose newest version it passes. */
  readonly newest = new Set<string>();
  /** What the server must have advertised, or it would misread the call. */
  readonly features = new Set<string>();
  readonly #lease: Lease;
  /** Held so that garbage collection cannot release them under the call. */
  readonly #refs = new Set<Ref>();

  constructor(lease: Lease) {
    this.#lease = lease;
  }

  refId(ref: Ref): string {
    this.#refs.add(ref);
    return this.#lease.idOf(ref);
  }

  /** A target, as a Call names it. */
  address({ name, ref, feature }: Target): { function: string; ref: string } {
    checkKind("the function's name", name, ["String"]);
    if (name.length > MAX_NAME_LENGTH) throw new LimitExceeded("the function's name is too long");
    if (feature) this.features.add(feature);
    return { function: name, ref: ref ? this.refId(ref) : "" };
  }

  noteNamed({ name, number }: NamedVersion): void {
    this.features.add("named");
    if (number === 0) this.newest.add(name);
  }

  end(): void {
    this.#refs.clear();
  }

  callbackId(callback: Callback): number {
    return this.callbacks.lend(callback);
  }
}
