/** Owns a client's refs on one replica: keeps their secret ids, renews them, and tells the server which to free. */

import { randomId } from "../bytes.js";
import { StaleRef } from "../errors.js";
import { PackcallService } from "../generated/packcall/v1/service_pb.js";
import { RefKind, type Ref as WireRef } from "../generated/packcall/v1/value_pb.js";
import { inBackground, type Timer } from "../timers.js";
import type { Host } from "../values/functions.js";
import { Engine, Ref } from "../values/kinds.js";
import { FunctionRef, ObjectRef, TensorRef } from "../values/refs.js";
import { readDType, readShape } from "../wire/elements.js";
import type { Queries } from "./queries.js";

const RPC_TIMEOUT_MS = 5000;
const RETRY_MS = 1000;
/** Bounds on what a server can ask for. */
const RENEWAL_MS = { least: 50, most: 60_000 };
/** Keeps a Release far below the largest message. */
const RELEASE_BATCH = 4096;

export class Lease {
  readonly id = randomId();
  readonly #queries: Queries;
  readonly #ids = new WeakMap<Ref, string>();
  readonly #collected = new FinalizationRegistry<string>((id) => void this.#free(id));
  /** The server opens a lease with its first ref, which an abandoned call may have made unseen. */
  #state: "unused" | "used" | "closed" = "unused";

  #renewal: Timer | undefined;
  #renewalMs = RENEWAL_MS.most;
  #uses = 0;

  #released: string[] = [];
  #abandoned: { number: bigint; payloadsReceived: bigint }[] = [];
  #lastFlush = Promise.resolve();
  #flushIsWaiting = false;
  #retry: Timer | undefined;

  constructor(queries: Queries) {
    this.#queries = queries;
  }

  /** Whether the server may be keeping anything for it. */
  get isOpen(): boolean {
    return this.#renewal !== undefined;
  }

  adopt(wire: WireRef, host: Host): Ref {
    const ref = makeRef(wire, host);
    this.#ids.set(ref, wire.id);
    this.#collected.register(ref, wire.id, ref);
    return ref;
  }

  /** Undefined if it was released, or is not this lease's. */
  idOf(ref: Ref): string | undefined {
    return this.#ids.get(ref);
  }

  /** Resolves once the server has been told, or could not be. It is then told again in the background. */
  async release(ref: Ref): Promise<void> {
    const id = this.#ids.get(ref);
    if (id === undefined) return;
    this.#ids.delete(ref);
    this.#collected.unregister(ref);
    await this.#free(id);
  }

  /** Reports a call whose end was never read, so that the server frees the refs that did not arrive. */
  abandon(number: number, payloadsReceived: number, leaseSeconds: number): void {
    if (this.#state === "closed") return;
    this.keepAlive(leaseSeconds);
    this.#abandoned.push({ number: BigInt(number), payloadsReceived: BigInt(payloadsReceived) });
    void this.#flush();
  }

  /** Renews from now on, until the server says that the lease is not open. */
  keepAlive(leaseSeconds: number): void {
    if (this.#state === "closed") return;
    this.#state = "used";
    this.#uses++;
    const renewalMs = renewalInterval(leaseSeconds);
    if (this.#renewal && renewalMs >= this.#renewalMs) return;
    this.#renewalMs = renewalMs;
    this.#renewAfter(renewalMs);
  }

  /** Never fails: a lease that cannot be closed runs out. */
  async close(): Promise<void> {
    const used = this.#state === "used";
    this.#state = "closed";
    clearTimeout(this.#renewal);
    clearTimeout(this.#retry);
    if (!used) return;
    await this.#queries
      .ask(PackcallService.method.closeLease, { lease: this.id }, RPC_TIMEOUT_MS)
      .catch(() => undefined);
  }

  #renewAfter(delayMs: number): void {
    clearTimeout(this.#renewal);
    if (this.#state !== "closed") this.#renewal = inBackground(setTimeout(() => void this.#renew(), delayMs));
  }

  async #renew(): Promise<void> {
    const usesBefore = this.#uses;
    try {
      const response = await this.#queries.ask(PackcallService.method.renewLease, { lease: this.id }, RPC_TIMEOUT_MS);
      this.#renewalMs = renewalInterval(response.leaseSeconds);
      this.#renewAfter(this.#renewalMs);
    } catch (error) {
      // A ref that came meanwhile has opened the lease anew.
      if (error instanceof StaleRef && this.#uses === usesBefore) this.#renewal = undefined;
      else this.#renewAfter(Math.min(RETRY_MS, this.#renewalMs / 2));
    }
  }

  async #free(id: string): Promise<void> {
    if (this.#state === "closed") return;
    this.#released.push(id);
    await this.#flush();
  }

  /** One Release is in flight at a time, and the next takes all that has gathered. */
  #flush(): Promise<void> {
    if (!this.#flushIsWaiting) {
      this.#flushIsWaiting = true;
      this.#lastFlush = this.#lastFlush.then(() => this.#sendReleases());
    }
    return this.#lastFlush;
  }

  async #sendReleases(): Promise<void> {
    this.#flushIsWaiting = false;
    clearTimeout(this.#retry);
    try {
      while (this.#state !== "closed" && this.#released.length + this.#abandoned.length > 0) {
        const refs = this.#released.slice(0, RELEASE_BATCH);
        const abandoned = this.#abandoned.slice(0, RELEASE_BATCH);
        await this.#queries.ask(PackcallService.method.release, { lease: this.id, refs, abandoned }, RPC_TIMEOUT_MS);
        this.#released = this.#released.slice(refs.length);
        this.#abandoned = this.#abandoned.slice(abandoned.length);
      }
    } catch {
      this.#retry = inBackground(setTimeout(() => void this.#flush(), RETRY_MS));
    }
  }
}

function renewalInterval(leaseSeconds: number): number {
  const third = (leaseSeconds * 1000) / 3;
  return third > 0 ? Math.min(Math.max(third, RENEWAL_MS.least), RENEWAL_MS.most) : RETRY_MS;
}

function makeRef({ kind, typeName, dtype, shape, engine, methods }: WireRef, host: Host): Ref {
  switch (kind) {
    case RefKind.TENSOR: {
      const place = new Engine(engine?.kind ?? "cpu", engine?.index);
      return new TensorRef(host, typeName, readDType(dtype), readShape(shape), place);
    }
    case RefKind.OBJECT:
      return new ObjectRef(host, typeName, methods);
    case RefKind.FUNCTION:
      return new FunctionRef(host, typeName);
    default:
      return new Ref(host, typeName);
  }
}
