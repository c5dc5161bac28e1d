/// <reference lib="esnext.disposable" preserve="true" />

import { Call, type Session } from "./calls/call.js";
import type { Callers } from "./calls/callbacks.js";
import { Handles } from "./calls/handles.js";
import { iteratorOver } from "./calls/iterators.js";
import { Jobs } from "./calls/jobs.js";
import { Mapping } from "./calls/mapping.js";
import { CallQueue } from "./calls/queue.js";
import { SeenVersions } from "./calls/seen-versions.js";
import { CLOSED } from "./calls/signals.js";
import { functionInfo, serverInfo, serverStatus } from "./descriptions.js";
import type { FunctionInfo, ServerInfo, ServerStatus } from "./descriptions.js";
import { Cancelled } from "./errors.js";
import { PackcallService } from "./generated/packcall/v1/service_pb.js";
import { Named } from "./named/named.js";
import {
  addressesFrom,
  checkCallOptions,
  checkConnectOptions,
  MAX_TIMER_MS,
  settingsFrom,
  type ConnectOptions,
  type Settings,
} from "./options.js";
import { Replicas } from "./replicas/replicas.js";
import { throwFromHere } from "./stacks.js";
import type { Transport } from "./transports/transport.js";
import { RemoteFunction } from "./values/functions.js";
import { Job, type JobInfo } from "./values/jobs.js";
import { keywords, type Engine, type Ref, type Value } from "./values/kinds.js";
import type { WaitOptions } from "./values/options.js";
import { encodeArguments } from "./wire/encode.js";

export interface PutOptions extends WaitOptions {
  /** Where to place a tensor, such as "cuda:0". */
  readonly engine?: Engine | string;
}

/** @internal All that differs between Node and a browser. */
export interface Platform {
  dial(address: string, settings: Settings): Transport;
  readonly callers: Callers;
  readonly memoryBytes: number;
  readonly idleStreamMs: number;
}

export class Client {
  readonly #replicas: Replicas;
  readonly #session: Session;
  readonly #jobs: Jobs;
  readonly #queryTimeoutMs: number;
  readonly #closed = new AbortController();
  #closing: Promise<void> | undefined;

  /** @internal */
  constructor(address: string | readonly string[], options: ConnectOptions, platform: Platform) {
    checkConnectOptions(options);
    const settings = settingsFrom(options, platform);
    let callNumber = 0;
    this.#queryTimeoutMs = Math.min(options.timeoutMs ?? Infinity, settings.silenceMs, MAX_TIMER_MS);
    this.#replicas = new Replicas(addressesFrom(address), (each) => platform.dial(each, settings), settings);
    this.#session = {
      replicas: this.#replicas,
      callers: platform.callers,
      queue: new CallQueue(settings.maxConcurrentCalls),
      seen: new SeenVersions(),
      settings,
      closed: this.#closed.signal,
      nextCallNumber: () => ++callNumber,
      complete: (callOptions) => {
        this.#checkOpen();
        checkCallOptions(callOptions);
        return { ...callOptions, timeoutMs: callOptions.timeoutMs ?? options.timeoutMs };
      },
      fetch: (ref, callOptions) => this.#session.call({ name: "packcall.fetch" }, [ref], callOptions),
      release: (ref) => this.#replicas.release(ref),
      call: (target, args, callOptions) =>
        callOptions.key === undefined
          ? this.#session.start(target, args, callOptions)
          : this.#jobs.callOnce(target, args, callOptions),
      spawn: (target, args, callOptions) => this.#jobs.spawn(target, args, callOptions),
      time: (target, args, callOptions, timeRepeat) => this.#session.start(target, args, callOptions, { timeRepeat }),
      start: (target, args, callOptions, extras) =>
        new Promise((resolve, reject) => {
          const handles = new Handles(this.#session);
          const request = {
            options: this.#session.complete(callOptions),
            target: handles.address(target),
            handles,
            ...extras,
          };
          const encode = () => encodeArguments(args, handles);
          new Call(this.#session, { ...request, encode, outgoing: encode() }, { resolve, reject }).start();
        }).catch(throwFromHere),
      map: (target, sources, callOptions) =>
        iteratorOver(new Mapping(this.#session, target, sources, this.#session.complete(callOptions))),
    };
    this.#jobs = new Jobs(this.#session, this.#queryTimeoutMs);
  }

  /**
   * Calls a function. Keyword arguments go last, in `keywords({...})`, a function among the arguments is a
   * callback, and an iterator is read while the call runs. A generator's result is an AsyncIterableIterator.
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
    const args = [value, keywords(engine === undefined ? {} : { engine })];
    const placement = this.#replicas.home;
    return this.#session.start({ name: "packcall.put" }, args, options, { placement }) as Promise<Result>;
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
    const response = await this.#replicas.askAny(PackcallService.method.listFunctions, {}, this.#queryTimeoutMs);
    return response.functions.map(functionInfo);
  }

  async info(): Promise<ServerInfo> {
    this.#checkOpen();
    return serverInfo(await this.#replicas.askAny(PackcallService.method.getInfo, {}, this.#queryTimeoutMs));
  }

  async status(): Promise<ServerStatus> {
    this.#checkOpen();
    return serverStatus(await this.#replicas.askAny(PackcallService.method.getStatus, {}, this.#queryTimeoutMs));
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
    await this.#replicas.close();
  }

  #checkOpen(): void {
    if (this.#closing) throw new Cancelled("the client is closed");
  }
}
