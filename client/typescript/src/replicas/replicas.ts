/**
 * Which replica takes a call.
 *
 * A call goes only to one that has said Hello, so a dead address delays none while another answers. Each address has
 * one current replica. When all refuse, one that is draining is replaced by a new connection with a new routing key,
 * which a proxy or a name with several addresses may lead elsewhere. The old one stays while it has calls or refs.
 */

import type { DescMessage, DescMethodUnary, MessageInitShape, MessageShape } from "@bufbuild/protobuf";

import { StaleRef, Unavailable, type PackcallError } from "../errors.js";
import type { Settings } from "../options.js";
import { throwFromHere } from "../stacks.js";
import { inBackground } from "../timers.js";
import type { Transport } from "../transports/transport.js";
import type { Ref } from "../values/kinds.js";
import { Replica, takesNoCalls } from "./replica.js";

/** With one of two replicas draining, this many connections all reach that one 0.02% of the time. */
const CONNECTIONS_TO_TRY = 12;
/** After that many in vain, calls make do with the connections that there are, for this long. */
const REST_MS = 2000;
/** How long a call that needs to know every replica waits for one that has not answered. */
const SURVEY_MS = 2000;

/** Narrows where a call may go. */
export interface Placement {
  accepts?(replica: Replica): boolean;
  onSent?(replica: Replica): void;
}

export type Refusals = Map<Replica, PackcallError>;

/** One call's search for a replica. */
export interface Search {
  /** The only one that will do, since it has the call's refs. */
  readonly owner: Replica | undefined;
  readonly placement: Placement;
  readonly refusals: Refusals;
}

export class Replicas {
  readonly #connect: (address: string) => Replica;
  #current: readonly Replica[];
  readonly #replaced = new Set<Replica>();
  #home: Replica | undefined;
  #choices = 0;
  #searchedInVainAt = -Infinity;
  #closed = false;

  /** Keeps calls on one replica for as long as that takes calls, so that stored values can be used together. */
  readonly home: Placement = {
    accepts: (replica) => {
      if (!this.#home || (this.#home.refusal && this.#home.refusal.reason !== "busy")) this.#home = replica;
      return replica === this.#home;
    },
  };

  constructor(addresses: readonly string[], dial: (address: string) => Transport, settings: Settings) {
    this.#connect = (address) => new Replica(address, dial(address), settings);
    this.#current = addresses.map(this.#connect);
  }

  get addresses(): string[] {
    return this.#current.map(({ address }) => address);
  }

  get count(): number {
    return this.#current.length;
  }

  get up(): Replica[] {
    return this.#current.filter(({ isUp }) => isUp);
  }

  /** The least busy of those that are known to take calls. Equals take them in rotation. */
  choose(search: Search): Replica | undefined {
    this.#closeUnused();
    const fit = this.#fitFor(search);
    if (fit.length > 0) for (const replica of this.#current) replica.probeNowAndThen();
    const least = Math.min(...fit.map(({ load }) => load));
    const idlest = fit.filter(({ load }) => load === least);
    return idlest.length > 1 ? idlest[this.#choices++ % idlest.length] : idlest[0];
  }

  /** For when `choose` has none: asks the others, and resolves as soon as it has one. */
  async find(search: Search): Promise<void> {
    const { owner, refusals } = search;
    for (let connections = 1; !this.#closed; connections++) {
      const asked = this.#current;
      const probes = new Set<Promise<void>>();
      for (const replica of owner ? [owner] : asked) {
        if (replica.isUp || refusals.has(replica)) continue;
        const probe = replica.probe().then(() => {
          probes.delete(probe);
          if (replica.refusal) refusals.set(replica, replica.refusal);
        });
        probes.add(probe);
      }
      for (;;) {
        if (this.#fitFor(search).length > 0) return;
        if (probes.size === 0) break;
        await Promise.race(probes);
      }
      if (owner) break;
      if (connections === CONNECTIONS_TO_TRY) this.#searchedInVainAt = performance.now();
      if (performance.now() - this.#searchedInVainAt > REST_MS) this.#replaceDraining(refusals);
      if (asked === this.#current || connections >= CONNECTIONS_TO_TRY) break;
    }
    throw copyOf(mostTelling([...refusals.values()]));
  }

  /** Learns of every replica that answers in good time. */
  async survey(): Promise<void> {
    const unknown = this.count > 1 && !this.#closed ? this.#current.filter(({ isUp }) => !isUp) : [];
    const probing = unknown.map(async (replica) => {
      const probe = replica.probe();
      await new Promise<void>((resolve) => {
        inBackground(setTimeout(resolve, Math.max(SURVEY_MS - replica.msSinceProbe, 0)));
        void probe.then(resolve);
      });
    });
    await Promise.all(probing);
  }

  /** The answer of one that takes calls or, failing that, of any. A draining replica answers too. */
  async askAny<Input extends DescMessage, Output extends DescMessage>(
    method: DescMethodUnary<Input, Output>,
    request: MessageInitShape<Input>,
    timeoutMs: number,
  ): Promise<MessageShape<Output>> {
    const first = this.up.slice(0, 1);
    const errors: PackcallError[] = [];
    for (const group of [first, this.#all().filter((replica) => !first.includes(replica))]) {
      try {
        return await Promise.any(group.map(({ queries }) => queries.ask(method, request, timeoutMs)));
      } catch (failure) {
        errors.push(...((failure as AggregateError).errors as PackcallError[]));
      }
    }
    return throwFromHere(mostTelling(errors));
  }

  /** The answers of all that give one. */
  async askAll<Input extends DescMessage, Output extends DescMessage>(
    method: DescMethodUnary<Input, Output>,
    request: MessageInitShape<Input>,
    timeoutMs: number,
  ): Promise<MessageShape<Output>[]> {
    const outcomes = await Promise.allSettled(
      this.#all().map(({ queries }) => queries.ask(method, request, timeoutMs)),
    );
    const answers = outcomes.flatMap((outcome) => (outcome.status === "fulfilled" ? [outcome.value] : []));
    const errors = outcomes.flatMap((outcome) =>
      outcome.status === "rejected" ? [outcome.reason as PackcallError] : [],
    );
    return answers.length > 0 ? answers : throwFromHere(mostTelling(errors));
  }

  locate(ref: Ref): { owner: Replica; id: string } {
    for (const owner of this.#all()) {
      const id = owner.lease.idOf(ref);
      if (id !== undefined) return { owner, id };
    }
    throw new StaleRef(`this ${ref.typeName} ref was released, is another client's, or its server is gone`);
  }

  async release(ref: Ref): Promise<void> {
    await Promise.all(this.#all().map(({ lease }) => lease.release(ref)));
  }

  async close(): Promise<void> {
    this.#closed = true;
    await Promise.all(this.#all().map((replica) => replica.close()));
  }

  #fitFor({ owner, placement, refusals }: Search): Replica[] {
    const willing = (owner ? [owner] : this.#current).filter((replica) => replica.isUp && !refusals.has(replica));
    return owner ? willing : willing.filter((replica) => placement.accepts?.(replica) ?? true);
  }

  #all(): Replica[] {
    return [...this.#current, ...this.#replaced];
  }

  #replaceDraining(refusals: Refusals): void {
    for (const [index, replica] of this.#current.entries()) {
      const refusal = refusals.get(replica);
      if (this.#closed || !refusal || !takesNoCalls(refusal)) continue;
      this.#replaced.add(replica);
      this.#current = this.#current.with(index, this.#connect(replica.address));
    }
  }

  #closeUnused(): void {
    for (const replica of this.#replaced) {
      if (!replica.isUnused) continue;
      this.#replaced.delete(replica);
      void replica.close();
    }
  }
}

/** What a server said tells more than a failure to reach one. StaleRef only says to ask another. */
function mostTelling(errors: readonly PackcallError[]): PackcallError {
  const rank = (error: PackcallError) =>
    error instanceof StaleRef ? 0 : error instanceof Unavailable ? (error.reason ? 2 : 1) : 3;
  const [best] = errors.toSorted((left, right) => rank(right) - rank(left));
  return best ?? new Unavailable("no replica that can take this call answers");
}

/** Calls that waited for the same probe each get a stack of their own. */
function copyOf(error: PackcallError): PackcallError {
  return Object.assign(new (error.constructor as typeof PackcallError)(error.message), error);
}
