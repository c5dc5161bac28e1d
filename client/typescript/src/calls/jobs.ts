/** Keyed calls and jobs. They go on without their stream, so a client that has lost it asks again. */

import { equals } from "@bufbuild/protobuf";

import {
  BadArgument,
  NotFound,
  OutcomeUnknown,
  PackcallError,
  ProtocolError,
  StaleRef,
  Unavailable,
  UnsupportedValue,
} from "../errors.js";
import { PackcallService, type JobInfo as WireJob } from "../generated/packcall/v1/service_pb.js";
import { ValueSchema, type Value } from "../generated/packcall/v1/value_pb.js";
import type { Replica } from "../replicas/replica.js";
import type { Placement } from "../replicas/replicas.js";
import { delay } from "../timers.js";
import type { Target } from "../values/functions.js";
import { Job, type JobInfo, type JobOwner } from "../values/jobs.js";
import type { CallOptions, Report } from "../values/options.js";
import { decodeReport } from "../wire/decode.js";
import { readError } from "../wire/failures.js";
import type { Session, JobAttempt } from "./call.js";
import { RETRY } from "./operation.js";

/** An attempt that lasted this long was waiting for the job, and was not just failing again. */
const ATTACHED_MS = 2000;
const WATCH_EVERY_MS = 200;
const KEYS_REMEMBERED = 4096;

/** The server that a keyed call or a wait went to. */
type Destination = NonNullable<JobAttempt["sentTo"]>;

export class Jobs implements JobOwner {
  readonly #session: Session;
  readonly #queryTimeoutMs: number;
  /** Where the latest keys may have run. A repeat says so, and then cannot run anywhere else. */
  readonly #keys = new Map<string, Destination>();

  constructor(session: Session, queryTimeoutMs: number) {
    this.#session = session;
    this.#queryTimeoutMs = queryTimeoutMs;
  }

  callOnce(target: Target, args: readonly unknown[], options: CallOptions): Promise<unknown> {
    return this.#attend(target, args, options, { key: options.key });
  }

  async spawn(target: Target, args: readonly unknown[], options: CallOptions): Promise<Job<unknown>> {
    const request = { key: options.key, spawn: true };
    return new Job(this, (await this.#attend(target, args, { ...options, out: undefined }, request)) as string);
  }

  result(id: string, options: CallOptions): Promise<unknown> {
    return this.#attend({ name: "" }, [], options, { id });
  }

  async status(id: string): Promise<JobInfo> {
    return this.#describe((await this.#get(id)).job);
  }

  async logs(id: string): Promise<string> {
    return (await this.#get(id, true)).logs;
  }

  async *watch(id: string): AsyncGenerator<Report, void> {
    for (let last: Value | undefined; ;) {
      const { job } = await this.#get(id);
      if (job?.report && !(last && equals(ValueSchema, last, job.report))) {
        last = job.report;
        yield decodeReport(last, this.#session.settings);
      }
      if (!job || job.ended) return;
      await delay(WATCH_EVERY_MS);
    }
  }

  async cancel(id: string): Promise<JobInfo> {
    const asking = this.#session.replicas.askAny(PackcallService.method.cancelJob, { id }, this.#queryTimeoutMs);
    return this.#describe((await asking.catch(asNotFound)).job);
  }

  async list(): Promise<JobInfo[]> {
    const answers = await this.#session.replicas.askAll(PackcallService.method.listJobs, {}, this.#queryTimeoutMs);
    const byId = new Map(answers.flatMap(({ jobs }) => jobs.map((job) => [job.id, job] as const)));
    return [...byId.values()].sort((left, right) => right.created - left.created).map((job) => this.#describe(job));
  }

  #get(id: string, logs = false) {
    const asking = this.#session.replicas.askAny(PackcallService.method.getJob, { id, logs }, this.#queryTimeoutMs);
    return asking.catch(asNotFound);
  }

  #describe(job: WireJob | undefined): JobInfo {
    if (!job) throw new ProtocolError("the server described no job");
    const date = (seconds: number) => (seconds ? new Date(seconds * 1000) : undefined);
    return {
      id: job.id,
      function: job.function,
      key: job.key,
      state: job.state,
      created: date(job.created),
      started: date(job.started),
      ended: date(job.ended),
      report: job.report && decodeReport(job.report, this.#session.settings),
      error: job.error && readError(job.error),
    };
  }

  async #attend(target: Target, args: readonly unknown[], options: CallOptions, request: JobAttempt["request"]) {
    const deadline = performance.now() + (this.#session.complete(options).timeoutMs ?? Infinity);
    // A call on an object can go nowhere else anyway.
    const key = request.key && !target.ref ? JSON.stringify([target.name, request.key]) : undefined;
    let earlier = key ? this.#keys.get(key) : undefined;
    let lostAt: number | undefined;
    for (;;) {
      const began = performance.now();
      // The client's default timeout bounds only the wait.
      const timeoutSeconds = (options.timeoutMs ?? Infinity) < Infinity ? (deadline - began) / 1000 : 0;
      const job: JobAttempt = { request: request.id ? request : { ...request, timeoutSeconds, scope: earlier?.scope } };
      try {
        const placement = earlier ? backTo(earlier) : await this.#place(request, target);
        const attempt = { ...options, timeoutMs: deadline - performance.now() };
        const result = await this.#session.start({ ...target, feature: "jobs" }, args, attempt, { job, placement });
        this.#remember(key, earlier ?? job.sentTo);
        return result;
      } catch (error) {
        const now = performance.now();
        if (error instanceof PackcallError && error.ran !== false) this.#remember(key, earlier ?? job.sentTo);
        // With neither a key nor an id, asking again would start a second job.
        if (job.wasCut && (request.key || request.id)) {
          earlier ??= job.sentTo;
          if (lostAt === undefined || now - began > ATTACHED_MS) lostAt = now;
        } else if (lostAt === undefined || !(error instanceof Unavailable)) {
          throw earlier && request.key ? inDoubt(error) : error;
        }
        if (now - lostAt > RETRY.forMs) throw request.key ? inDoubt(error) : error;
      }
      await delay(Math.min(RETRY.everyMs, deadline - performance.now()));
    }
  }

  /** A job or a key is known only to the replicas of one scope. */
  async #place({ id, key }: JobAttempt["request"], { ref }: Target): Promise<Placement> {
    const { replicas } = this.#session;
    if (replicas.count === 1 || ref || !(id ?? key)) return {};
    await replicas.survey();
    if (id) {
      const hasIt = ({ scope }: Replica) => id.startsWith(scope);
      // When all answer and none has it, any of them can say that it is unknown.
      return replicas.up.length === replicas.count && !replicas.up.some(hasIt) ? {} : { accepts: hasIt };
    }
    if (new Set(replicas.up.map(({ scope }) => scope)).size <= 1) return {};
    throw new BadArgument(
      "these replicas share no store, so a key could run once on each; give them the same --store, or connect to one",
    );
  }

  #remember(key: string | undefined, destination: Destination | undefined): void {
    if (!key || !destination) return;
    this.#keys.delete(key);
    this.#keys.set(key, destination);
    const [oldest] = this.#keys.keys();
    if (oldest && this.#keys.size > KEYS_REMEMBERED) this.#keys.delete(oldest);
  }
}

/** Another run of the server at that address can at least say that the outcome is lost. */
function backTo(earlier: Destination): Placement {
  return { accepts: ({ scope, address }) => scope === earlier.scope || address === earlier.address };
}

/** A refusal of the repeat says nothing of the first attempt. A bad argument would have stopped that one too. */
function inDoubt(error: unknown): unknown {
  if (!(error instanceof PackcallError) || error.ran !== false) return error;
  if (error instanceof BadArgument || error instanceof UnsupportedValue) return error;
  return new OutcomeUnknown(`the call may have run, and asking again failed: ${error.message}`, { cause: error });
}

/** That is how a server says that the id is another store's. Every replica has said so. */
function asNotFound(error: unknown): never {
  throw error instanceof StaleRef ? Object.assign(new NotFound(error.message), { ran: undefined }) : error;
}
