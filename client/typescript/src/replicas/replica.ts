/** One server, as a client knows it: whether it takes calls, the streams to it, and the refs that it holds. */

import { Cancelled, StaleRef, Unavailable, type PackcallError } from "../errors.js";
import type { Settings } from "../options.js";
import type { Transport } from "../transports/transport.js";
import { Lease } from "./lease.js";
import { StreamPool } from "./pool.js";
import { Queries } from "./queries.js";
import { Stream, type Peer } from "./stream.js";

/** Three of its heartbeats. */
const SILENT_MS = 3000;
const PROBE_EVERY_MS = 500;

/** Whether this refusal holds for every call, and not for that one alone. */
export function takesNoCalls({ reason }: PackcallError): boolean {
  return reason === "draining" || reason === "starting";
}

export class Replica implements Peer {
  readonly address: string;
  readonly transport: Transport;
  readonly settings: Settings;
  readonly queries: Queries;
  readonly lease: Lease;
  readonly pool: StreamPool;
  /** Replicas with the same scope know the same jobs and keys. */
  scope = "";
  /** Why it takes no calls, once that is known. */
  refusal: PackcallError | undefined;
  /** The calls that it has now. */
  load = 0;

  #saidHello = false;
  /** When the first call began that no frame has followed. */
  #unansweredSince = Infinity;
  #probe: { done: Promise<void>; cancel(): void } | undefined;
  #probedAt = -Infinity;
  #closed = false;

  constructor(address: string, transport: Transport, settings: Settings) {
    this.address = address;
    this.transport = transport;
    this.settings = settings;
    this.pool = new StreamPool(settings.idleStreamMs);
    this.queries = new Queries(transport);
    this.lease = new Lease(this.queries);
  }

  get isUp(): boolean {
    return this.#saidHello && performance.now() - this.#unansweredSince < SILENT_MS;
  }

  get isUnused(): boolean {
    return this.load === 0 && !this.lease.isOpen && this.queries.isIdle && !this.#probe;
  }

  /** Since its latest probe began. */
  get msSinceProbe(): number {
    return performance.now() - this.#probedAt;
  }

  beginCall(): Stream {
    this.load++;
    this.#unansweredSince = Math.min(this.#unansweredSince, performance.now());
    return this.pool.take() ?? new Stream(this);
  }

  endCall(): void {
    this.load--;
  }

  onHeard(): void {
    this.#unansweredSince = Infinity;
  }

  /** A stream has broken, so it gets no call until it has said Hello again. */
  doubt(): void {
    this.#saidHello = false;
    this.pool.clear();
  }

  noteRefusal(refusal: PackcallError): void {
    if (!takesNoCalls(refusal)) return;
    this.refusal = refusal;
    this.doubt();
  }

  /** Opens a stream, to see whether it takes calls. It resolves when `isUp` or `refusal` has the answer. */
  probe(): Promise<void> {
    if (this.#probe) return this.#probe.done;
    if (this.#closed) return Promise.resolve();
    this.#probedAt = performance.now();
    let settle: () => void;
    let stream: Stream;
    const end = (refusal?: PackcallError) => {
      [this.#probe, this.refusal, this.#saidHello] = [undefined, refusal, !refusal];
      settle();
    };
    const open = (mayRetry: boolean) => {
      stream = new Stream(this);
      stream.awaitHello(
        (hello) => {
          this.scope = hello.jobScope;
          this.pool.giveBack(stream);
          end();
        },
        (error) => (mayRetry && error instanceof Unavailable && !error.reason ? open(false) : end(error)),
      );
    };
    const cancel = () => {
      stream.close();
      end(new Cancelled("the client was closed"));
    };
    this.#probe = { done: new Promise((resolve) => (settle = resolve)), cancel };
    // A connection that was open before may have died unnoticed.
    open(this.transport.isConnected);
    return this.#probe.done;
  }

  /** For a replica that no call is waiting for. */
  probeNowAndThen(): void {
    if (!this.isUp && this.msSinceProbe > PROBE_EVERY_MS) void this.probe();
  }

  async close(): Promise<void> {
    this.#closed = true;
    this.#probe?.cancel();
    this.refusal = new StaleRef(`the server that held this ref is gone from ${this.address}`);
    this.doubt();
    await this.lease.close();
    this.queries.close();
    this.transport.close();
  }
}
