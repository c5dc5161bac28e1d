/** One call, from its arguments to its result, its error or the end of its iteration. */

import {
  Cancelled,
  DeadlineExceeded,
  LimitExceeded,
  ProtocolError,
  Unavailable,
  type PackcallError,
} from "../errors.js";
import type { CallbackCall, Hello } from "../generated/packcall/v1/exchange_pb.js";
import { checkKind } from "../values/checks.js";
import type { CallOptions, Host, Target } from "../values/functions.js";
import { Keywords } from "../values/kinds.js";
import type { Ref } from "../values/refs.js";
import type { PayloadReader } from "../wire/decode.js";
import { encodeArguments, encodeResults, type Naming, type Outgoing } from "../wire/encode.js";
import { readError, writeFailure } from "../wire/failures.js";
import { Callbacks, currentCaller } from "./callbacks.js";
import { Iteration } from "./iteration.js";
import type { Lease } from "./lease.js";
import type { StreamPool } from "./pool.js";
import { onAbort } from "./signals.js";
import type { Listener, Reply, Stream } from "./stream.js";
import type { Turns } from "./turns.js";

/** Keeps the Call frame within the largest message. */
const MAX_NAME_LENGTH = 1 << 16;

/** What all of a client's calls share. */
export interface Session extends Host {
  readonly pool: StreamPool;
  readonly lease: Lease;
  readonly turns: Turns;
  readonly unfinished: Set<Call>;
  nextCallNumber(): number;
}

export interface Settle {
  resolve(result: unknown): void;
  reject(error: PackcallError): void;
}

export class Call implements Listener {
  readonly #session: Session;
  readonly #options: CallOptions;
  readonly #deadline: number;
  readonly #target: { function: string; ref: string };
  readonly #caller = currentCaller();
  readonly #callbacks = new Callbacks();
  /** Held so that garbage collection cannot release them under the call. */
  readonly #borrowed = new Set<Ref>();
  readonly #naming: Naming = {
    refId: (ref) => {
      this.#borrowed.add(ref);
      return this.#session.lease.idOf(ref);
    },
    callbackId: (callback) => this.#callbacks.lend(callback),
  };
  readonly #arguments: Outgoing;
  readonly #cleanups: (() => void)[] = [];

  /** Dropped once used: the promise would keep its iterator from being collected. */
  #settle: Settle | undefined;
  #iteration: Iteration | undefined;
  #stream: Stream | undefined;
  /** A warm stream may have died unnoticed, so a call that provably did not run on one tries a new one. */
  #mayRetry = false;
  /** Set while the server may know of the call. */
  #sent: { number: number; hello: Hello; payloadsReceived: number } | undefined;

  constructor(session: Session, target: Target, args: readonly unknown[], options: CallOptions, settle: Settle) {
    checkKind("the function's name", target.name, ["String"]);
    if (target.name.length > MAX_NAME_LENGTH) throw new LimitExceeded("the function's name is too long");
    this.#session = session;
    this.#options = options;
    this.#settle = settle;
    this.#deadline = performance.now() + (options.timeoutMs ?? Infinity);
    this.#target = { function: target.name, ref: target.ref ? this.#naming.refId(target.ref) : "" };
    this.#arguments = encodeArguments(args, this.#naming);
  }

  start(): void {
    const { signal } = this.#options;
    const timeLeft = this.#deadline - performance.now();
    const expire = () => this.abort(new DeadlineExceeded(`the call took over ${this.#options.timeoutMs ?? 0} ms`));
    this.#session.unfinished.add(this);
    if (signal?.aborted) return this.abort(abortError(signal));
    if (timeLeft <= 0) return expire();
    if (signal) this.#cleanups.push(onAbort(signal, () => this.abort(abortError(signal))));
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
    if (!this.#session.unfinished.has(this)) return;
    this.#iteration?.dropBacklog();
    this.#stream?.close();
    this.#abandon(error);
  }

  onReady(hello: Hello): void {
    const number = this.#session.nextCallNumber();
    const secondsLeft = (this.#deadline - performance.now()) / 1000;
    this.#sent = { number, hello, payloadsReceived: 0 };
    const call = {
      ...this.#target,
      number: BigInt(number),
      arguments: this.#arguments.payload,
      // On the wire, 0 means none.
      timeoutSeconds: secondsLeft < Infinity ? Math.max(secondsLeft, 1e-6) : 0,
      lease: this.#session.lease.id,
      keep: this.#options.keep,
      caller: this.#caller?.replica === hello.replica ? this.#caller.id : "",
    };
    this.#stream?.send({ case: "call", value: call }, this.#arguments.bodies);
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
    switch (reply.case) {
      case "result":
        expectValues(values, this.#iteration ? 0 : 1, reply);
        this.#session.pool.giveBack(stream);
        return this.#finish(undefined, values[0]);
      case "failure":
        this.#session.pool.giveBack(stream);
        return this.#finish(readError(reply.value.error, values));
      case "iteration":
        return this.#beginIteration(stream);
      case "items":
        expectValues(values, 1, reply);
        if (!this.#iteration?.hasCredit) throw new ProtocolError("an item came without credit");
        this.#iteration.push({ value: values[0], refs });
        break;
      case "callbackCall":
        void this.#answer(reply.value, this.#callbacks.run(reply.value, values, sent.hello.replica));
    }
    sent.payloadsReceived++;
  }

  onBreak(error: PackcallError): void {
    if (!(error instanceof Unavailable)) return this.#abandon(error);
    this.#sent = undefined;
    if (this.#mayRetry) this.#attach(this.#session.pool.open());
    else this.#finish(error);
  }

  readonly #takeStream = (): void => this.#attach(this.#session.pool.take());

  #attach(stream: Stream): void {
    this.#stream = stream;
    this.#mayRetry = stream.warm;
    stream.attach(this);
  }

  #beginIteration(stream: Stream): void {
    if (this.#iteration) throw new ProtocolError("an iteration began twice");
    this.#iteration = new Iteration({
      grant: (items) => stream.interject({ case: "credit", value: { items } }),
      cancel: () => this.abort(new Cancelled("the iterator was closed")),
    });
    // The loop's body may make calls, which would wait for ever behind its own iterator.
    this.#session.turns.leave(this.#takeStream);
    this.#settle?.resolve(this.#iteration.iterator());
    this.#settle = undefined;
  }

  async #answer({ number }: CallbackCall, running: Promise<unknown>): Promise<void> {
    let outcome, bodies;
    try {
      const result = encodeResults([await running], this.#naming);
      [outcome, bodies] = [{ case: "result" as const, value: result.payload }, result.bodies];
    } catch (thrown) {
      const written = writeFailure(thrown, this.#naming);
      [outcome, bodies] = [{ case: "failure" as const, value: written.failure }, written.bodies];
    }
    // By now the call may have ended, and its stream gone to another.
    this.#stream?.send({ case: "callbackReturn", value: { number, outcome } }, bodies);
  }

  #abandon(error: PackcallError): void {
    const sent = this.#sent;
    if (sent) this.#session.lease.abandon(sent.number, sent.payloadsReceived, sent.hello.leaseSeconds);
    this.#finish(error);
  }

  #finish(error: PackcallError | undefined, result?: unknown): void {
    this.#stream = undefined;
    this.#borrowed.clear();
    for (const cleanup of this.#cleanups) cleanup();
    this.#session.unfinished.delete(this);
    this.#session.turns.leave(this.#takeStream);
    if (this.#iteration) this.#iteration.end(error);
    else if (error) this.#settle?.reject(error);
    else this.#settle?.resolve(result);
    this.#settle = undefined;
  }
}

function expectValues(values: readonly unknown[], count: number, reply: Reply): void {
  if (values.at(-1) instanceof Keywords) throw new ProtocolError(`a ${reply.case} frame has keywords`);
  if (values.length !== count)
    throw new ProtocolError(`a ${reply.case} frame has ${values.length} values, not ${count}`);
}

function abortError({ reason }: { reason: unknown }): PackcallError {
  return reason instanceof DOMException && reason.name === "TimeoutError"
    ? new DeadlineExceeded("the call's signal timed out", { cause: reason })
    : new Cancelled("the call was aborted", { cause: reason });
}
