/** What one call's values name without sending it: refs, callbacks, streams and named values. */

import { BadArgument, LimitExceeded } from "../errors.js";
import type { Replica } from "../replicas/replica.js";
import type { Replicas } from "../replicas/replicas.js";
import { checkKind } from "../values/checks.js";
import type { Target } from "../values/functions.js";
import type { NamedVersion, Ref } from "../values/kinds.js";
import type { Source } from "../values/sources.js";
import type { Callback, Naming } from "../wire/encode.js";
import { Callbacks, type Callers } from "./callbacks.js";
import type { SeenVersions } from "./seen-versions.js";

/** Keeps the Call frame within the largest message. */
const MAX_NAME_LENGTH = 1 << 16;

export class Handles implements Naming {
  readonly callbacks: Callbacks;
  /** A stream's id is its place here, from 1. */
  readonly streams: Source[] = [];
  /** The names whose newest version it passes. */
  readonly newest = new Set<string>();
  /** What the server must have advertised, or it would misread the call. */
  readonly features = new Set<string>();
  readonly #replicas: Replicas;
  readonly #seen: SeenVersions;
  /** Held so that garbage collection cannot release them under the call. */
  readonly #refs = new Set<Ref>();
  /** The replica that has its refs, to which the call must go. */
  owner: Replica | undefined;
  /** The replica that the call has gone to. A callback's result or a stream's item can name only the refs there. */
  sentTo: Replica | undefined;
  takesColumns = true;

  constructor({ replicas, callers, seen }: { replicas: Replicas; callers: Callers; seen: SeenVersions }) {
    this.#seen = seen;
    this.#replicas = replicas;
    this.callbacks = new Callbacks(callers);
  }

  refId(ref: Ref): string {
    const { owner, id } = this.#replicas.locate(ref);
    const expected = this.sentTo ?? (this.owner ??= owner);
    if (owner !== expected) {
      throw new BadArgument(`a ref of the replica at ${owner.address} cannot go to another, at ${expected.address}`);
    }
    this.#refs.add(ref);
    return id;
  }

  /** A target, as a Call names it. */
  address({ name, ref, feature }: Target): { function: string; ref: string } {
    checkKind("the function's name", name, ["String"]);
    if (name.length > MAX_NAME_LENGTH) throw new LimitExceeded("the function's name is too long");
    if (feature) this.features.add(feature);
    return { function: name, ref: ref ? this.refId(ref) : "" };
  }

  noteNamed({ name, number, tagged }: NamedVersion): number {
    this.features.add("named");
    if (tagged) this.features.add("tags");
    else if (number === 0) this.newest.add(name);
    return this.#seen.of(name);
  }

  end(): void {
    this.#refs.clear();
  }

  callbackId(callback: Callback): number {
    return this.callbacks.add(callback);
  }

  streamId(source: Source): number {
    this.features.add("streams");
    return this.streams.indexOf(source) + 1 || this.streams.push(source);
  }
}
