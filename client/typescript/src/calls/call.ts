/** One call, from its arguments to its result, its error or the end of its iteration. */

import {
  BadArgument,
  Cancelled,
  DeadlineExceeded,
  OutcomeUnknown,
  PackcallError,
  ProtocolError,
  Unavailable,
  UnsupportedValue,
} from "../errors.js";
import type { CallbackCall, Hello, JobRequest, StreamCredit } from "../generated/packcall/v1/exchange_pb.js";
import type { Settings } from "../options.js";
import type { Replica } from "../replicas/replica.js";
import type { Placement, Refusals, Replicas } from "../replicas/replicas.js";
import type { Listener, Notice, Reply, Stream } from "../replicas/stream.js";
import type { Host, Target } from "../values/functions.js";
import { Keywords, type Ref } from "../values/kinds.js";
import type { CallOptions } from "../values/options.js";
import type { Tensor } from "../values/tensor.js";
import { decodeReport, type PayloadReader } from "../wire/decode.js";
import { encodeResults, type Outgoing } from "../wire/encode.js";
import { readError, writeFailure } from "../wire/failures.js";
import type { Caller, Callers } from "./callbacks.js";
import type { Handles } from "./handles.js";
import { Iteration } from "./iteration.js";
import { iteratorOver } from "./iterators.js";
import type { CallQueue } from "./queue.js";
import type { SeenVersions } from "./seen-versions.js";
import { cancellationBy, onCancellation } from "./signals.js";
import { StreamArgument } from "./stream-argument.js";

/** How often a call may find that its stream has died unnoticed, besides once for each replica. */
const SPARE_RETRIES = 1;
/** How long a call waits for an object's callback, if it may be that callback's own. */
const CALLBACK_PATIENCE_MS = 5000;

/** What all of a client's calls share. */
export interface Session extends Host {
  readonly replicas: Replicas;
  readonly callers: Callers;
  readonly queue: CallQueue;
  readonly seen: SeenVersions;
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
export interface JobAttempt {
  readonly request: Partial<Omit<JobRequest, "$typeName">>;
  /** The server that it last went to. */
  sentTo?: { readonly scope: string; readonly address: string };
  /** Set if its stream broke after it was sent. */
  wasCut?: boolean;
}

interface Extras {
  readonly timeRepeat?: number;
  readonly job?: JobAttempt;
  readonly placement?: Placement;
}

export interface Request extends Extras {
  /** With the ref's id, which whoever makes the call keeps valid. */
  readonly target: { readonly function: string; readonly ref: string };
  readonly options: CallOptions;
  readonly outgoing: Outgoing;
  /** Encodes it again, for a server that reads no columns. */
  readonly encode?: () => Outgoing;
  /** What `outgoing` was encoded with. */
  readonly handles: Handles;
  /** Set for a frame of `count` calls. `take` gets their results as they come. */
  readonly map?: { readonly count: number; take(values: readonly unknown[]): void };
}

export interface Settle {
  resolve(result: unknown): void;
  /** `isVerdict` says that the error is the server's own word on the call. */
  reject(error: Error, isVerdict: boolean): void;
}

export class Call implements Listener {
  /** The answer to each open callback, and the call that waits for it. */
  static readonly #answers = new Map<Promise<void>, Call>();

  readonly #session: Session;
  readonly #request: Request;
  /** Taken at once, since it tells the server which of two calls is the newer. */
  readonly #number: number;
  readonly #deadline: number;
  readonly #caller: Caller | undefined;
  readonly #cleanups: (() => void)[] = [];

  /** Dropped once used: the promise would keep its iterator from being collected. */
  #settle: Settle | undefined;
  #iteration: Iteration | undefined;
  #stream: Stream | undefined;
  #finished = false;
  #mapResults = 0;
  readonly #streamArguments: StreamArgument[] = [];
  readonly #refusals: Refusals = new Map();
  #retries = 0;
  #replica: Replica | undefined;
  /** Set while the server may know of the call. */
  #sent: { replica: Replica; hello: Hello; payloadsReceived: number } | undefined;
  /** Set once the server has acted on the call, which can then go nowhere else. */
  #hasBegun = false;

  constructor(session: Session, request: Request, settle: Settle) {
    this.#session = session;
    this.#request = request;
    this.#number = session.nextCallNumber();
    this.#settle = settle;
    this.#caller = session.callers.current();
    this.#deadline = performance.now() + (request.options.timeoutMs ?? Infinity);
  }

  get out(): Tensor | undefined {
    return this.#request.options.out;
  }

  start(): void {
    const { options, handles, job, timeRepeat } = this.#request;
    const { signal, timeoutMs } = options;
    if (handles.streams.length > 0 && (job ?? timeRepeat)) {
      return this.abort(new UnsupportedValue("an iterator cannot go to a job, a keyed call or a timer; send an array"));
    }
    if (options.logs && !job) return this.abort(new TypeError("only a job keeps its logs; use spawn"));
    if (options.onReport && job)
      return this.abort(new TypeError("a job or a keyed call takes no onReport; use job.watch()"));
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
    if (this.#caller) void this.#dispatchForCallback();
    else this.#session.queue.join(this.#dispatch);
  }

  /** The server sees no deadlock in a call that names no caller. One that is refused here has surely not run. */
  async #dispatchForCallback(): Promise<void> {
    const { function: method, ref } = this.#request.target;
    const isInTheWay = ([answer, call]: [Promise<void>, Call]) =>
      Call.#answers.has(answer) && !call.#finished && call.#request.target.ref === ref;
    const open = this.#caller?.id === "" && method && ref ? [...Call.#answers].filter(isInTheWay) : [];
    if (open.length > 0) {
      const patience = new Promise((resolve) => setTimeout(resolve, CALLBACK_PATIENCE_MS));
      await Promise.race([Promise.all(open.map(([answer]) => answer)), patience]);
    }
    if (open.some(isInTheWay)) {
      const error = new BadArgument(`${method} would deadlock: its object waits for a callback, which may wait for it`);
      this.abort(Object.assign(error, { reason: "deadlock" }));
    }
    if (!this.#finished) this.#dispatch();
  }

  /** Ends the call now, whatever items have arrived and not been read. */
  abort(error: Error): void {
    if (this.#finished) return;
    this.#iteration?.dropBacklog();
    this.#stream?.close();
    this.#abandon(error);
  }

  onReady(hello: Hello): void {
    const { target, options, handles, timeRepeat, job, map, placement } = this.#request;
    const replica = this.#replica;
    if (!replica) return;
    const lacking = [...handles.features, ...featuresFor(options)].find((feature) => !hello.features.includes(feature));
    if (lacking) {
      return this.abort(
        new BadArgument(`the server does not support ${JSON.stringify(lacking)}; upgrade its packcall`),
      );
    }
    handles.takesColumns = hello.features.includes("columns");
    let { outgoing } = this.#request;
    try {
      if (outgoing.hasColumns && !handles.takesColumns) outgoing = this.#request.encode?.() ?? outgoing;
    } catch (error) {
      return this.abort(error as Error);
    }
    const secondsLeft = (this.#deadline - performance.now()) / 1000;
    this.#sent = { replica, hello, payloadsReceived: 0 };
    handles.sentTo = replica;
    replica.scope = hello.jobScope;
    if (job) job.sentTo = { scope: hello.jobScope, address: replica.address };
    placement?.onSent?.(replica);
    const call = {
      ...target,
      number: BigInt(this.#number),
      arguments: outgoing.payload,
      // On the wire, 0 means none.
      timeoutSeconds: secondsLeft < Infinity ? Math.max(secondsLeft, 1e-6) : 0,
      lease: replica.lease.id,
      keep: options.keep,
      metadata: options.metadata,
      latest: options.latest ? BigInt(this.#number) : 0n,
      timeRepeat,
      job: job?.request,
      floors: this.#session.seen.forCall(handles.newest),
      map: map !== undefined,
      logs: options.logs,
      features: ["columns"],
      reports: options.onReport !== undefined,
      caller: this.#caller?.replica === hello.replica ? this.#caller.id : "",
    };
    void this.#stream?.send({ case: "call", value: call }, outgoing.bodies);
  }

  onRefs(hello: Hello): void {
    this.#replica?.lease.keepAlive(hello.leaseSeconds);
  }

  onReply(reply: Reply, payload: PayloadReader): void {
    const stream = this.#stream;
    const sent = this.#sent;
    if (!stream || !sent) throw new ProtocolError(`a ${reply.case} frame came before the call was sent`);
    if (reply.case !== "failure") this.#hasBegun = true;
    const refs: Ref[] = [];
    const values = payload.read((wire) => {
      const ref = sent.replica.lease.adopt(wire, this.#session);
      refs.push(ref);
      return ref;
    });
    const { map, handles } = this.#request;
    switch (reply.case) {
      case "result":
        for (const { name, number, hooked } of reply.value.versions)
          this.#session.seen.raise(name, Number(number), hooked);
        if (map) this.#takeResults(map, values, reply);
        else expectValues(values, this.#iteration ? 0 : 1, reply);
        sent.replica.pool.giveBack(stream);
        return this.#finish(undefined, values[0]);
      case "failure":
        sent.replica.pool.giveBack(stream);
        return this.#onFailure(sent.replica, readError(reply.value.error, values));
      case "iteration":
        return this.#beginIteration(stream, reply.value.ahead);
      case "items":
        if (map) {
          this.#takeResults(map, values, reply);
          break;
        }
        expectValues(values, 1, reply);
        if (!this.#iteration?.hasCredit) throw new ProtocolError("an item came without credit");
        this.#iteration.push({ value: values[0], refs });
        break;
      case "callbackCall": {
        const running = handles.callbacks.run(reply.value, values, sent.hello.replica);
        const answer: Promise<void> = this.#answer(reply.value, running).finally(() => Call.#answers.delete(answer));
        Call.#answers.set(answer, this);
      }
    }
    sent.payloadsReceived++;
  }

  onNotice(notice: Notice): void {
    this.#hasBegun = true;
    if (notice.case === "streamCredit") return this.#grant(notice.value);
    const report = decodeReport(notice.value.fields, this.#session.settings);
    try {
      this.#request.options.onReport?.(report);
    } catch (thrown) {
      this.#abortFor("onReport", thrown);
    }
  }

  onBreak(error: PackcallError): void {
    const [{ job }, replica] = [this.#request, this.#replica];
    if (job && error instanceof OutcomeUnknown) job.wasCut = true;
    if (error instanceof Unavailable || error instanceof OutcomeUnknown) replica?.doubt();
    if (!(error instanceof Unavailable) || this.#hasBegun) return this.#abandon(error);
    if (this.#retries++ > this.#session.replicas.count + SPARE_RETRIES) this.#finish(error);
    else if (replica && error.reason) this.#goPast(replica, error);
    else this.#dispatch();
  }

  /** Takes a stream to a replica that has not refused the call, or ends with the most telling refusal. */
  readonly #dispatch = (): void => {
    this.#detach();
    const { replicas } = this.#session;
    const { handles, options, placement = options.latest ? replicas.home : {} } = this.#request;
    const search = { owner: handles.owner, placement, refusals: this.#refusals };
    const replica = replicas.choose(search);
    if (replica) return this.#attach(replica);
    replicas.find(search).then(
      () => this.#finished || this.#dispatch(),
      (error: unknown) => this.#finished || this.#finish(error as Error, undefined, true),
    );
  };

  #attach(replica: Replica): void {
    this.#replica = replica;
    this.#stream = replica.beginCall();
    this.#stream.attach(this);
  }

  #detach(): void {
    this.#replica?.endCall();
    this.#replica = this.#stream = this.#sent = this.#request.handles.sentTo = undefined;
  }

  #onFailure(replica: Replica, error: PackcallError): void {
    const { map, job } = this.#request;
    // A wait for a job gets the job's own error.
    const isRefusal = error instanceof Unavailable && error.ran === false && !job?.request.id;
    if (isRefusal && !this.#hasBegun) this.#goPast(replica, error);
    // The calls that have no result did not run, and are sent again.
    else if (isRefusal && map && this.#mapResults > 0) this.#finish(undefined);
    else this.#finish(error, undefined, true);
  }

  #goPast(replica: Replica, refusal: PackcallError): void {
    replica.noteRefusal(refusal);
    this.#refusals.set(replica, refusal);
    this.#dispatch();
  }

  #grant({ stream, items, bytes }: StreamCredit): void {
    const { handles } = this.#request;
    const source = handles.streams[stream - 1];
    if (!source) throw new ProtocolError(`the server asked for stream ${stream}, which it was not given`);
    // The source may make calls, which would wait for ever behind the call that reads it.
    this.#session.queue.leave(this.#dispatch);
    this.#streamArguments[stream] ??= new StreamArgument(source, handles, {
      send: async ({ payload, bodies }, end) =>
        await this.#stream?.send({ case: "streamItems", value: { stream, payload, end } }, bodies),
      fail: (thrown) => this.#abortFor("an iterator among the arguments", thrown),
    });
    this.#streamArguments[stream].grant(items, Number(bytes));
  }

  /** Ends the call with what the caller's own code threw. One of packcall's errors would be taken for this call's. */
  #abortFor(culprit: string, thrown: unknown): void {
    const isPlainError = thrown instanceof Error && !(thrown instanceof PackcallError);
    const reason = thrown instanceof Error ? `: ${thrown.message}` : "";
    this.abort(isPlainError ? thrown : new Cancelled(`${culprit} failed${reason}`, { cause: thrown }));
  }

  #takeResults(map: NonNullable<Request["map"]>, values: readonly unknown[], reply: Reply): void {
    // With no result at all, the same calls would be sent again for ever.
    const least = reply.case === "result" && this.#mapResults === 0 ? 1 : 0;
    expectValues(values, Math.max(least, Math.min(values.length, map.count - this.#mapResults)), reply);
    this.#mapResults += values.length;
    map.take(values);
  }

  #beginIteration(stream: Stream, ahead: number | undefined): void {
    if (this.#iteration) throw new ProtocolError("an iteration began twice");
    if (this.#request.map) throw new ProtocolError("an iteration began in a map");
    if (this.out) throw new BadArgument("out takes one tensor, but the function is a generator");
    this.#iteration = new Iteration(
      {
        grant: (items) => stream.interject({ case: "credit", value: { items } }),
        cancel: () => this.abort(new Cancelled("the iterator was closed")),
      },
      ahead,
    );
    // The loop's body may make calls, which would wait for ever behind its own iterator.
    this.#session.queue.leave(this.#dispatch);
    this.#settle?.resolve(iteratorOver(this.#iteration));
    this.#settle = undefined;
  }

  async #answer({ number }: CallbackCall, running: Promise<unknown>): Promise<void> {
    let outcome, bodies;
    try {
      const result = encodeResults([await running], this.#request.handles);
      [outcome, bodies] = [{ case: "result" as const, value: result.payload }, result.bodies];
    } catch (thrown) {
      const written = writeFailure(thrown, this.#request.handles);
      [outcome, bodies] = [{ case: "failure" as const, value: written.failure }, written.bodies];
    }
    // By now the call may have ended, and its stream gone to another.
    void this.#stream?.send({ case: "callbackReturn", value: { number, outcome } }, bodies);
  }

  #abandon(error: Error): void {
    const sent = this.#sent;
    sent?.replica.lease.abandon(this.#number, sent.payloadsReceived, sent.hello.leaseSeconds);
    this.#finish(error);
  }

  #finish(error: Error | undefined, result?: unknown, isVerdict = false): void {
    this.#finished = true;
    this.#detach();
    this.#streamArguments.forEach((argument) => argument.stop());
    // A map may send the same arguments again.
    if (!this.#request.map) this.#request.handles.end();
    for (const cleanup of this.#cleanups) cleanup();
    this.#session.queue.leave(this.#dispatch);
    if (this.#iteration) this.#iteration.end(error);
    else if (error) this.#settle?.reject(error, isVerdict);
    else this.#settle?.resolve(result);
    this.#settle = undefined;
  }
}

/** A server that has not advertised one of these would ignore the option. */
function featuresFor({ metadata = {}, latest, logs, onReport }: CallOptions): string[] {
  const uses = { metadata: Object.keys(metadata).length > 0, latest, logs, reports: onReport };
  return Object.entries(uses).flatMap(([name, used]) => (used ? [name] : []));
}

function expectValues(values: readonly unknown[], count: number, reply: Reply): void {
  if (values.at(-1) instanceof Keywords) throw new ProtocolError(`a ${reply.case} frame has keywords`);
  if (values.length !== count)
    throw new ProtocolError(`a ${reply.case} frame has ${values.length} values, not ${count}`);
}
