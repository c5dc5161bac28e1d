/** One call, from its arguments to its result, its error or the end of its iteration. */

import {
  BadArgument,
  Cancelled,
  DeadlineExceeded,
  OutcomeUnknown,
  ProtocolError,
  Unavailable,
  type PackcallError,
} from "../errors.js";
import type { CallbackCall, Hello, JobRequest } from "../generated/packcall/v1/exchange_pb.js";
import type { Settings } from "../options.js";
import type { Host, Target } from "../values/functions.js";
import { Keywords, type Ref } from "../values/kinds.js";
import type { CallOptions } from "../values/options.js";
import type { Tensor } from "../values/tensor.js";
import type { PayloadReader } from "../wire/decode.js";
import { encodeResults, type Outgoing } from "../wire/encode.js";
import { readError, writeFailure } from "../wire/failures.js";
import { currentCaller } from "./callbacks.js";
import type { Connection } from "./connection.js";
import type { Floors } from "./floors.js";
import { Iteration } from "./iteration.js";
import { iteratorOver } from "./iterators.js";
import type { Lease } from "./lease.js";
import type { Loans } from "./loans.js";
import type { StreamPool } from "./pool.js";
import { cancellationBy, onCancellation } from "./signals.js";
import type { Listener, Reply, Stream } from "./stream.js";
import type { Turns } from "./turns.js";

/** One for a warm stream that has died unnoticed, and one for its connection. */
const MAX_RETRIES = 2;

/** What all of a client's calls share. */
export interface Session extends Host {
  readonly connection: Connection;
  readonly pool: StreamPool;
  readonly lease: Lease;
  readonly turns: Turns;
  readonly floors: Floors;
  readonly settings: Settings;
  /** Aborts when the client is closed. */
  readonly closed: AbortSignal;
  nextCallNumber(): number;
  /** Makes one attempt at a call. */
  start(target: Target, args: readonly unknown[], options: CallOptions, extras?: Extras): Promise<unknown>;
  /** Checks the options, and adds the client's defaults. */
  complete(options: CallOptions): CallOptions;
}

/** Makes a call a job, or a wait for one. */
export interface Ticket {
  readonly request: Partial<Omit<JobRequest, "$typeName">>;
  /** Set if the stream broke after the call was sent: the job scope of the server that may have got it. */
  lostIn?: string;
}

interface Extras {
  readonly timeRepeat?: number;
  readonly ticket?: Ticket;
}

export interface Request extends Extras {
  /** With the ref's id, which whoever makes the call keeps valid. */
  readonly target: { readonly function: string; readonly ref: string };
  readonly options: CallOptions;
  readonly outgoing: Outgoing;
  /** What `outgoing` was encoded with. */
  readonly loans: Loans;
  /** Set for a frame of `count` calls. `take` gets their results as they come. */
  readonly map?: { readonly count: number; take(values: readonly unknown[]): void };
}

export interface Settle {
  resolve(result: unknown): void;
  /** `isVerdict` says that the error is the server's own word on the call. */
  reject(error: PackcallError, isVerdict: boolean): void;
}

export class Call implements Listener {
  readonly #session: Session;
  readonly #request: Request;
  /** Taken at once, since it tells the server which of two calls is the newer. */
  readonly #number: number;
  readonly #deadline: number;
  readonly #caller = currentCaller();
  readonly #cleanups: (() => void)[] = [];

  /** Dropped once used: the promise would keep its iterator from being collected. */
  #settle: Settle | undefined;
  #iteration: Iteration | undefined;
  #stream: Stream | undefined;
  #finished = false;
  #mapResults = 0;
  /** What was open before the call may have died unnoticed, so a call that provably did not run there tries anew. */
  #mayRetry = false;
  #retries = 0;
  /** Set while the server may know of the call. */
  #sent: { hello: Hello; payloadsReceived: number } | undefined;

  constructor(session: Session, request: Request, settle: Settle) {
    this.#session = session;
    this.#request = request;
    this.#number = session.nextCallNumber();
    this.#settle = settle;
    this.#deadline = performance.now() + (request.options.timeoutMs ?? Infinity);
  }

  get out(): Tensor | undefined {
    return this.#request.options.out;
  }

  start(): void {
    const { signal, timeoutMs } = this.#request.options;
    const timeLeft = this.#deadline - performance.now();
    const expire = () => this.abort(new DeadlineExceeded(`the call took over ${timeoutMs ?? 0} ms`));
    const signals = [this.#session.closed, signal];
    const cancellation = cancellationBy(signals);
    if (cancellation) return this.abort(cancellation);
    if (timeLeft <= 0) return expire();
    this.#cleanups.push(onCancellation(signals, (error) => this.abort(error)));
    if (timeLeft < Infinity) {
      const timer = setTimeout(expire, timeLeft);
      this.#cleanups.push(() => clearTimeout(timer));
    }
    // A callback's call must not queue behind the call that is waiting for it.
    if (this.#caller) this.#takeStream();
    else this.#session.turns.join(this.#takeStream);
  }

  /** Ends the call now, whatever items have arrived and not been read. */
  abort(error: PackcallError): void {
    if (this.#finished) return;
    this.#iteration?.dropBacklog();
    this.#stream?.close();
    this.#abandon(error);
  }

  onReady(hello: Hello): void {
    const { target, options, outgoing, loans, timeRepeat, ticket, map } = this.#request;
    const lacking = [...loans.features, ...featuresFor(options)].find((feature) => !hello.features.includes(feature));
    if (lacking) {
      return this.abort(
        new BadArgument(`the server does not support ${JSON.stringify(lacking)}; upgrade its packcall`),
      );
    }
    const secondsLeft = (this.#deadline - performance.now()) / 1000;
    this.#sent = { hello, payloadsReceived: 0 };
    const call = {
      ...target,
      number: BigInt(this.#number),
      arguments: outgoing.payload,
      // On the wire, 0 means none.
      timeoutSeconds: secondsLeft < Infinity ? Math.max(secondsLeft, 1e-6) : 0,
      lease: this.#session.lease.id,
      keep: options.keep,
      metadata: options.metadata,
      latest: options.latest ? BigInt(this.#number) : 0n,
      timeRepeat,
      job: ticket?.request,
      floors: this.#session.floors.forCall(loans.newest),
      map: map !== undefined,
      caller: this.#caller?.replica === hello.replica ? this.#caller.id : "",
    };
    this.#stream?.send({ case: "call", value: call }, outgoing.bodies);
  }

  onRefs(hello: Hello): void {
    this.#session.lease.keepAlive(hello.leaseSeconds);
  }

  onReply(reply: Reply, payload: PayloadReader): void {
    const stream = this.#stream;
    const sent = this.#sent;
    if (!stream || !sent) throw new ProtocolError(`a ${reply.case} frame came before the call was sent`);
    this.#mayRetry = false;
    const refs: Ref[] = [];
    const values = payload.read((wire) => {
      const ref = this.#session.lease.adopt(wire, this.#session);
      refs.push(ref);
      return ref;
    });
    const { map, loans } = this.#request;
    switch (reply.case) {
      case "result":
        for (const { name, number, hooked } of reply.value.versions)
          this.#session.floors.raise(name, Number(number), hooked);
        if (map) this.#takeResults(map, values, reply);
        else expectValues(values, this.#iteration ? 0 : 1, reply);
        this.#session.pool.giveBack(stream);
        return this.#finish(undefined, values[0]);
      case "failure":
        this.#session.pool.giveBack(stream);
        return this.#finish(readError(reply.value.error, values), undefined, true);
      case "iteration":
        return this.#beginIteration(stream);
      case "items":
        if (map) {
          this.#takeResults(map, values, reply);
          break;
        }
        expectValues(values, 1, reply);
        if (!this.#iteration?.hasCredit) throw new ProtocolError("an item came without credit");
        this.#iteration.push({ value: values[0], refs });
        break;
      case "callbackCall":
        void this.#answer(reply.value, loans.callbacks.run(reply.value, values, sent.hello.replica));
    }
    sent.payloadsReceived++;
  }

  onBreak(error: PackcallError): void {
    const { ticket } = this.#request;
    if (ticket && error instanceof OutcomeUnknown) ticket.lostIn = this.#sent?.hello.jobScope;
    if (!(error instanceof Unavailable)) return this.#abandon(error);
    this.#sent = undefined;
    if (this.#mayRetry && this.#retries++ < MAX_RETRIES) this.#attach(this.#session.pool.open());
    else this.#finish(error);
  }

  readonly #takeStream = (): void => this.#attach(this.#session.pool.take());

  #attach(stream: Stream): void {
    this.#stream = stream;
    this.#mayRetry = this.#session.connection.isUp;
    stream.attach(this);
  }

  #takeResults(map: NonNullable<Request["map"]>, values: readonly unknown[], reply: Reply): void {
    // With no result at all, the same calls would be sent again for ever.
    const least = reply.case === "result" && this.#mapResults === 0 ? 1 : 0;
    expectValues(values, Math.max(least, Math.min(values.length, map.count - this.#mapResults)), reply);
    this.#mapResults += values.length;
    map.take(values);
  }

  #beginIteration(stream: Stream): void {
    if (this.#iteration) throw new ProtocolError("an iteration began twice");
    if (this.#request.map) throw new ProtocolError("an iteration began in a map");
    if (this.out) throw new BadArgument("out takes one tensor, but the function is a generator");
    this.#iteration = new Iteration({
      grant: (items) => stream.interject({ case: "credit", value: { items } }),
      cancel: () => this.abort(new Cancelled("the iterator was closed")),
    });
    // The loop's body may make calls, which would wait for ever behind its own iterator.
    this.#session.turns.leave(this.#takeStream);
    this.#settle?.resolve(iteratorOver(this.#iteration));
    this.#settle = undefined;
  }

  async #answer({ number }: CallbackCall, running: Promise<unknown>): Promise<void> {
    let outcome, bodies;
    try {
      const result = encodeResults([await running], this.#request.loans);
      [outcome, bodies] = [{ case: "result" as const, value: result.payload }, result.bodies];
    } catch (thrown) {
      const written = writeFailure(thrown, this.#request.loans);
      [outcome, bodies] = [{ case: "failure" as const, value: written.failure }, written.bodies];
    }
    // By now the call may have ended, and its stream gone to another.
    this.#stream?.send({ case: "callbackReturn", value: { number, outcome } }, bodies);
  }

  #abandon(error: PackcallError): void {
    const sent = this.#sent;
    if (sent) this.#session.lease.abandon(this.#number, sent.payloadsReceived, sent.hello.leaseSeconds);
    this.#finish(error);
  }

  #finish(error: PackcallError | undefined, result?: unknown, isVerdict = false): void {
    this.#finished = true;
    this.#stream = undefined;
    // A map may send the same arguments again.
    if (!this.#request.map) this.#request.loans.end();
    for (const cleanup of this.#cleanups) cleanup();
    this.#session.turns.leave(this.#takeStream);
    if (this.#iteration) this.#iteration.end(error);
    else if (error) this.#settle?.reject(error, isVerdict);
    else this.#settle?.resolve(result);
    this.#settle = undefined;
  }
}

/** A server that has not advertised one of these would ignore the option. */
function featuresFor({ metadata = {}, latest }: CallOptions): string[] {
  return Object.entries({ metadata: Object.keys(metadata).length > 0, latest }).flatMap(([name, used]) =>
    used ? [name] : [],
  );
}

function expectValues(values: readonly unknown[], count: number, reply: Reply): void {
  if (values.at(-1) instanceof Keywords) throw new ProtocolError(`a ${reply.case} frame has keywords`);
  if (values.length !== count)
    throw new ProtocolError(`a ${reply.case} frame has ${values.length} values, not ${count}`);
}
