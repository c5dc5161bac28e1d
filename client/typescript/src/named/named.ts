import type { Session } from "../calls/call.js";
import { Operation, isLoss } from "../calls/operation.js";
import { throwFromHere } from "../stacks.js";
import { checkKind } from "../values/checks.js";
import { NamedVersion, type Value } from "../values/kinds.js";
import type { WaitOptions } from "../values/options.js";
import { fetch } from "./fetch.js";
import { Outcomes } from "./outcomes.js";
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
  constructor(session: Session, name: string, number: number, tag?: string, digest?: string) {
    super(name, number, tag, digest);
    this.#session = session;
  }

  /** Brings the value here, checked against its digest. */
  async fetch<Result = Value>({ keys, ...options }: FetchOptions = {}): Promise<Result> {
    if (keys !== undefined) checkKind("keys", keys, ["Array"]);
    const { seen, settings } = this.#session;
    const { name, number, tagged: tag, digest } = this;
    const wanted = { name, version: tag || number, digest, keys, oldest: seen.of(name) };
    const fetching = new Operation(this.#session, tag ? "tags" : "named", options);
    const [value, { version, hooked }] = await fetch(fetching, wanted, settings).catch(throwFromHere);
    seen.raise(name, version.number, hooked);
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

  /** One version: by its number, by a tag, or as `publish` and `versions` describe it. */
  at(version: number | string | Version): NamedAt {
    if (typeof version === "string") return new NamedAt(this.#session, this.name, 0, checkTag(version));
    const { number, digest } = identify(version);
    return new NamedAt(this.#session, this.name, number, "", digest);
  }

  /** Gives a version this tag, which no other version then has. A tagged version is kept. */
  async tag(tag: string, version: number | Version, options: WaitOptions = {}): Promise<Version> {
    const { number, digest } = identify(version);
    return (await this.#change<Version>("tags", options, "tag", checkTag(tag), number, digest)).orThrow();
  }

  async untag(tag: string, options: WaitOptions = {}): Promise<void> {
    const outcomes = await this.#change("tags", options, "untag", checkTag(tag));
    outcomes.excuseNotFound();
    outcomes.orThrow();
  }

  /** Makes the value the newest version, on every replica. Leave its arrays unchanged until that is done. */
  async publish(value: unknown, options: WaitOptions = {}): Promise<Version> {
    const { seen } = this.#session;
    const outcomes = await publish(this.#onEachReplica("named", options), this.name, value, seen.of(this.name));
    const { result } = outcomes;
    if (result) seen.raise(this.name, result.version.number, result.hooked);
    return outcomes.orThrow(result?.version).version;
  }

  /** Those that are kept, oldest first. */
  async versions(options: WaitOptions = {}): Promise<Version[]> {
    const oldest = this.#session.seen.of(this.name);
    return this.#noteSeen(await operation(this.#session, options).call("packcall.named.versions", this.name, oldest));
  }

  /** The newest version, once there is one, and then each newer one. It outlasts a restart of the server. */
  async *watch({ timeoutMs = Infinity, signal }: WaitOptions = {}): AsyncGenerator<Version, void> {
    const watching = operation(this.#session, { timeoutMs, signal });
    await watching.call("packcall.named.watch", this.name, 0, 0);
    for (let after = 0; ;) {
      const ask = () => watching.call<Listing>("packcall.named.watch", this.name, after, WATCH_SECONDS);
      const newer = this.#noteSeen(await watching.persist(ask, isLoss, Infinity));
      for (const version of after === 0 ? newer.slice(-1) : newer) {
        after = version.number;
        yield version;
      }
    }
  }

  /** Removes every version. */
  async delete(options: WaitOptions = {}): Promise<void> {
    const outcomes = await this.#change("named", options, "delete");
    if (outcomes.result !== undefined) this.#session.seen.drop(this.name);
    outcomes.excuseNotFound();
    outcomes.orThrow();
  }

  async #change<Result>(feature: string, options: WaitOptions, step: string, ...args: unknown[]) {
    const outcomes = new Outcomes<Result>();
    const changes = [...this.#onEachReplica(feature, options)].map(([address, each]) =>
      outcomes.record(address, each.call(`packcall.named.${step}`, this.name, ...args)),
    );
    await Promise.all(changes);
    return outcomes;
  }

  #onEachReplica(feature: string, options: WaitOptions): Map<string, Operation> {
    const addresses = this.#session.replicas.addresses.sort();
    return new Map(addresses.map((address) => [address, new Operation(this.#session, feature, options, address)]));
  }

  #noteSeen({ versions, hooked }: Listing): Version[] {
    this.#session.seen.raise(this.name, versions.at(-1)?.number ?? 0, hooked);
    return versions;
  }
}

function identify(version: number | Version): { number: number; digest: string } {
  const { number, digest } = typeof version === "object" ? version : { number: version, digest: "" };
  if (!(Number.isSafeInteger(number) && number >= 1)) throw new RangeError(`versions count from 1, got ${number}`);
  return { number, digest };
}

function checkTag(tag: string): string {
  checkKind("a tag", tag, ["String"]);
  if (/^[A-Za-z][\w.-]{0,63}$/.test(tag)) return tag;
  throw new RangeError(`a tag is a letter and up to 63 letters, digits, "_", "." or "-", got ${JSON.stringify(tag)}`);
}

function operation(session: Session, options: WaitOptions): Operation {
  return new Operation(session, "named", options);
}
