/** Keyed calls and jobs. They go on without their stream, so a client that has lost it asks again. */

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
import type { Replica } from "../replicas/replica.js";
import type { Placement } from "../replicas/replicas.js";
import { delay } from "../timers.js";
import type { Target } from "../values/functions.js";
import { Job, type JobInfo, type JobOwner } from "../values/jobs.js";
import type { CallOptions } from "../values/options.js";
import { readError } from "../wire/failures.js";
import type { Session, JobAttempt } from "./call.js";
import { RETRY } from "./operation.js";

/** An attempt that lasted this long was waiting for the job, and was not just failing again. */
const ATTACHED_MS = 2000;

export class Jobs implements JobOwner {
  readonly #session: Session;
  readonly #queryTimeoutMs: number;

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
    const asking = this.#session.replicas.askAny(PackcallService.method.getJob, { id }, this.#queryTimeoutMs);
    return jobInfo((await asking.catch(asNotFound)).job);
  }

  async cancel(id: string): Promise<JobInfo> {
    const asking = this.#session.replicas.askAny(PackcallService.method.cancelJob, { id }, this.#queryTimeoutMs);
    return jobInfo((await asking.catch(asNotFound)).job);
  }

  async list(): Promise<JobInfo[]> {
    const answers = await this.#session.replicas.askAll(PackcallService.method.listJobs, {}, this.#queryTimeoutMs);
    const byId = new Map(answers.flatMap(({ jobs }) => jobs.map((job) => [job.id, job] as const)));
    return [...byId.values()].sort((left, right) => right.created - left.created).map(jobInfo);
  }

  async #attend(target: Target, args: readonly unknown[], options: CallOptions, request: JobAttempt["request"]) {
    const deadline = performance.now() + (this.#session.complete(options).timeoutMs ?? Infinity);
    let loss: { scope: string; address: string; at: number } | undefined;
    for (;;) {
      const began = performance.now();
      // The client's default timeout bounds only the wait.
      const timeoutSeconds = (options.timeoutMs ?? Infinity) < Infinity ? (deadline - began) / 1000 : 0;
      const job: JobAttempt = { request: request.id ? request : { ...request, timeoutSeconds, scope: loss?.scope } };
      try {
        const placement = loss ? backTo(loss) : await this.#place(request);
        const attempt = { ...options, timeoutMs: deadline - performance.now() };
        return await this.#session.start({ ...target, feature: "jobs" }, args, attempt, { job, placement });
      } catch (error) {
        const now = performance.now();
        // With neither a key nor an id, asking again would start a second job.
        if (job.lostIn !== undefined && (request.key || request.id)) {
          if (!loss || now - began > ATTACHED_MS) loss = { ...(loss ?? job.lostIn), at: now };
        } else if (!loss || !(error instanceof Unavailable)) throw loss && request.key ? inDoubt(error) : error;
        if (now - loss.at > RETRY.forMs) throw request.key ? inDoubt(error) : error;
      }
      await delay(Math.min(RETRY.everyMs, deadline - performance.now()));
    }
  }

  /** A job or a key is known only to the replicas of one scope. */
  async #place({ id, key }: JobAttempt["request"]): Promise<Placement> {
    const { replicas } = this.#session;
    if (replicas.count === 1 || !(id ?? key)) return {};
    await replicas.survey();
    if (id) {
      const hasIt = ({ scope }: Replica) => id.startsWith(scope);
      // When all answer and none has it, any of them can say that it is unknown.
      return replicas.up.length === replicas.count && !replicas.up.some(hasIt) ? {} : { accepts: hasIt };
    }
    // Every client ranks the scopes in this way, so that all send a key to the same one.
    const sha256 = await (await import("../hashes.js")).createSHA256();
    const rank = ({ scope }: Replica) =>
      sha256
        .init()
        .update(`${scope} ${key ?? ""}`)
        .digest("hex");
    return { accepts: (replica) => replicas.up.every((other) => rank(other) <= rank(replica)) };
  }
}

/** Another run of the server at that address can at least say that the outcome is lost. */
function backTo(loss: { scope: string; address: string }): Placement {
  return { accepts: ({ scope, address }) => scope === loss.scope || address === loss.address };
}

/** A refusal of the repeat says nothing of the first attempt. A bad argument would have stopped that one too. */
function inDoubt(error: unknown): unknown {
  if (!(error instanceof PackcallError) || error.ran !== false) return error;
  if (error instanceof BadArgument || error instanceof UnsupportedValue) return error;
  return new OutcomeUnknown(`the call may have run, and asking again failed: ${error.message}`, { cause: error });
}

/** That is how a server says that the id is another store's. Every replica has said so. */
function asNotFound(error: unknown): never {
  throw error instanceof StaleRef ? new NotFound(error.message) : error;
}

function jobInfo(job: WireJob | undefined): JobInfo {
  if (!job) throw new ProtocolError("the server described no job");
  const date = (seconds: number) => (seconds ? new Date(seconds * 1000) : undefined);
  const times = { created: date(job.created), started: date(job.started), ended: date(job.ended) };
  return {
    id: job.id,
    function: job.function,
    key: job.key,
    state: job.state,
    ...times,
    error: job.error && readError(job.error),
  };
}
