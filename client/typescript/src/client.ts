/// <reference lib="esnext.disposable" preserve="true" />

import { Call, type Session } from "./calls/call.js";
import { Connection } from "./calls/connection.js";
import { Floors } from "./calls/floors.js";
import { iteratorOver } from "./calls/iterators.js";
import { Jobs } from "./calls/jobs.js";
import { Lease } from "./calls/lease.js";
import { Loans } from "./calls/loans.js";
import { Mapping } from "./calls/mapping.js";
import { StreamPool } from "./calls/pool.js";
import { CLOSED } from "./calls/signals.js";
import { throwFromHere } from "./calls/stacks.js";
import { Turns } from "./calls/turns.js";
import { functionInfo, serverInfo, serverStatus } from "./descriptions.js";
import type { FunctionInfo, ServerInfo, ServerStatus } from "./descriptions.js";
import { Cancelled } from "./errors.js";
import { PackcallService } from "./generated/packcall/v1/service_pb.js";
import { Named } from "./named/named.js";
import {
  checkAddress,
  checkCallOptions,
  checkConnectOptions,
  MAX_TIMER_MS,
  settingsFrom,
  type ConnectOptions,
} from "./options.js";
import { RemoteFunction } from "./values/functions.js";
import { Job, type JobInfo } from "./values/jobs.js";
import { keywords, type Engine, type Ref, type Value } from "./values/kinds.js";
import type { WaitOptions } from "./values/options.js";
import { encodeArguments } from "./wire/encode.js";

export interface PutOptions extends WaitOptions {
  /** Where to place a tensor, such as "cuda:0". */
  readonly engine?: Engine | string;
}

/** Makes a client for "HOST:PORT" or "unix:PATH". It connects on its first call, and again whenever it has to. */
export function connect(address: string, options: ConnectOptions = {}): Client {
  return new Client(address, options);
}

export class Client {
  readonly #connection: Connection;
  readonly #session: Session;
  readonly #jobs: Jobs;
  readonly #queryTimeoutMs: number;
  readonly #closed = new AbortController();
  #closing: Promise<void> | undefined;

  /** @internal */
  constructor(address: string, options: ConnectOptions) {
    checkAddress(address);
    checkConnectOptions(options);
    const settings = settingsFrom(options);
    let callNumber = 0;
    this.#queryTimeoutMs = Math.min(options.timeoutMs ?? Infinity, settings.silenceMs, MAX_TIMER_MS);
    this.#connection = new Connection(address, options, settings.silenceMs);
    this.#session = {
      connection: this.#connection,
      pool: new StreamPool(this.#connection, settings),
      lease: new Lease(this.#connection),
      turns: new Turns(settings.maxConcurrentCalls),
      floors: new Floors(),
      settings,
      closed: this.#closed.signal,
      nextCallNumber: () => ++callNumber,
      complete: (callOptions) => {
        this.#checkOpen();
        checkCallOptions(callOptions);
        return { ...callOptions, timeoutMs: callOptions.timeoutMs ?? options.timeoutMs };
      },
      fetch: (ref, callOptions) => this.#session.call({ name: "packcall.fetch" }, [ref], callOptions),
      release: (ref) => this.#session.lease.release(ref),
      call: (target, args, callOptions) =>
        callOptions.key === undefined
          ? this.#session.start(target, args, callOptions)
          : this.#jobs.callOnce(target, args, callOptions),
      spawn: (target, args, callOptions) => this.#jobs.spawn(target, args, callOptions),
      time: (target, args, callOptions, timeRepeat) => this.#session.start(target, args, callOptions, { timeRepeat }),
      start: (target, args, callOptions, extras) =>
        new Promise((resolve, reject) => {
          const loans = new Loans(this.#session.lease);
          const request = {
            options: this.#session.complete(callOptions),
            target: loans.address(target),
            loans,
            ...extras,
          };
          new Call(this.#session, { ...request, outgoing: encodeArguments(args, loans) }, { resolve, reject }).start();
        }).catch(throwFromHere),
      map: (target, sources, callOptions) =>
        iteratorOver(new Mapping(this.#session, target, sources, this.#session.complete(callOptions))),
    };
    this.#jobs = new Jobs(this.#session, this.#queryTimeoutMs);
  }

  /**
   * Calls a function. Keyword arguments go last, in `keywords({...})`, and a function among the arguments is a
   * callback. A generator's result is an AsyncIterableIterator.
   *
   * Leave the arguments' arrays unchanged until the call ends. `Result` is what you expect, and is not checked.
   */
  call<Result = Value>(name: string, ...args: unknown[]): Promise<Result> {
    return this.function(name).call(...args);
  }

  /** A function by name, to give options to. It is not looked up until it is called. */
  function(name: string): RemoteFunction {
    return new RemoteFunction(this.#session, { name });
  }

  /** Stores a value on the server. A tensor gives a TensorRef. */
  put<Result extends Ref = Ref>(value: unknown, { engine, ...options }: PutOptions = {}): Promise<Result> {
    return this.function("packcall.put")
      .options(options)
      .call(value, keywords(engine === undefined ? {} : { engine }));
  }

  /** A value that the server keeps in versions, for all its clients. It is not looked up until it is used. */
  named(name: string): Named {
    return new Named(this.#session, name);
  }

  /** A job by its id, which may be from another client. It is not looked up until it is used. */
  job<Result = Value>(id: string): Job<Result> {
    return new Job(this.#jobs, id);
  }

  /** This caller's jobs and keyed calls. */
  async jobs(): Promise<JobInfo[]> {
    this.#checkOpen();
    return await this.#jobs.list();
  }

  async functions(): Promise<FunctionInfo[]> {
    this.#checkOpen();
    const response = await this.#connection.unary(PackcallService.method.listFunctions, {}, this.#queryTimeoutMs);
    return response.functions.map(functionInfo);
  }

  async info(): Promise<ServerInfo> {
    this.#checkOpen();
    return serverInfo(await this.#connection.unary(PackcallService.method.getInfo, {}, this.#queryTimeoutMs));
  }

  async status(): Promise<ServerStatus> {
    this.#checkOpen();
    return serverStatus(await this.#connection.unary(PackcallService.method.getStatus, {}, this.#queryTimeoutMs));
  }

  /** Cancels the unfinished calls and releases every ref. Never fails, and twice is harmless. */
  close(): Promise<void> {
    return (this.#closing ??= this.#close());
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.close();
  }

  async #close(): Promise<void> {
    this.#closed.abort(CLOSED);
    this.#session.pool.close();
    await this.#session.lease.close();
    this.#connection.close();
  }

  #checkOpen(): void {
    if (this.#closing) throw new Cancelled("the client is closed");
  }
}
