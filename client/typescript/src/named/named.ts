import type { Session } from "../calls/call.js";
import { Errand, isLoss } from "../calls/errand.js";
import { throwFromHere } from "../calls/stacks.js";
import { checkKind } from "../values/checks.js";
import { NamedVersion, type Value } from "../values/kinds.js";
import type { WaitOptions } from "../values/options.js";
import { fetch } from "./fetch.js";
import { publish } from "./publish.js";
import type { Version } from "./versions.js";

/** The longest that a server lets one call wait for a version. */
const WATCH_SECONDS = 10;

export interface FetchOptions extends WaitOptions {
  /** Only these entries of a dict. The others are not transferred. */
  readonly keys?: readonly string[];
}

interface Listing {
  readonly versions: Version[];
  readonly hooked: boolean;
}

/** A version of a named value. As an argument it stands for that value, read-only. */
export class NamedAt extends NamedVersion {
  readonly #session: Session;

  /** @internal */
  constructor(session: Session, name: string, number: number) {
    super(name, number);
    this.#session = session;
  }

  /** Brings the value here, checked against its digest. */
  async fetch<Result = Value>({ keys, ...options }: FetchOptions = {}): Promise<Result> {
    if (keys !== undefined) checkKind("keys", keys, ["Array"]);
    const { floors, settings } = this.#session;
    const { name, number } = this;
    const wanted = { name, number, keys, floor: floors.of(name) };
    const [value, { version, hooked }] = await fetch(errand(this.#session, options), wanted, settings).catch(
      throwFromHere,
    );
    floors.raise(name, version.number, hooked);
    return value as Result;
  }
}

/** A value that the server keeps under a name, in versions. It stands for the newest. */
export class Named extends NamedAt {
  readonly #session: Session;

  /** @internal */
  constructor(session: Session, name: string) {
    super(session, name, 0);
    this.#session = session;
  }

  at(version: number | Version): NamedAt {
    const number = typeof version === "object" ? version.number : version;
    if (!(Number.isSafeInteger(number) && number >= 1)) throw new RangeError(`versions count from 1, got ${number}`);
    return new NamedAt(this.#session, this.name, number);
  }

  /** Makes the value the newest version. Leave its arrays unchanged until that is done. */
  async publish(value: unknown, options: WaitOptions = {}): Promise<Version> {
    const { floors } = this.#session;
    const { version, hooked } = await publish(errand(this.#session, options), this.name, value, floors.of(this.name));
    floors.raise(this.name, version.number, hooked);
    return version;
  }

  /** Those that are kept, oldest first. */
  async versions(options: WaitOptions = {}): Promise<Version[]> {
    const floor = this.#session.floors.of(this.name);
    return this.#seen(await errand(this.#session, options).call("packcall.named.versions", this.name, floor));
  }

  /** The newest version, once there is one, and then each newer one. It outlasts a restart of the server. */
  async *watch({ timeoutMs = Infinity, signal }: WaitOptions = {}): AsyncGenerator<Version, void> {
    const watching = errand(this.#session, { timeoutMs, signal });
    await watching.call("packcall.named.watch", this.name, 0, 0);
    for (let after = 0; ;) {
      const ask = () => watching.call<Listing>("packcall.named.watch", this.name, after, WATCH_SECONDS);
      const newer = this.#seen(await watching.persist(ask, isLoss, Infinity));
      for (const version of after === 0 ? newer.slice(-1) : newer) {
        after = version.number;
        yield version;
      }
    }
  }

  /** Removes every version. */
  async delete(options: WaitOptions = {}): Promise<void> {
    await errand(this.#session, options).call("packcall.named.delete", this.name);
    this.#session.floors.drop(this.name);
  }

  #seen({ versions, hooked }: Listing): Version[] {
    this.#session.floors.raise(this.name, versions.at(-1)?.number ?? 0, hooked);
    return versions;
  }
}

function errand(session: Session, options: WaitOptions): Errand {
  return new Errand(session, "named", options);
}
