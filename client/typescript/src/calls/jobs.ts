/** Keyed calls and jobs. They go on without their stream, so a client that has lost it asks again. */

import { setTimeout as delay } from "node:timers/promises";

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
import type { Target } from "../values/functions.js";
import { Job, type JobInfo, type JobKeeper } from "../values/jobs.js";
import type { CallOptions } from "../values/options.js";
import { readError } from "../wire/failures.js";
import type { Session, Ticket } from "./call.js";
import { RETRY } from "./errand.js";

/** An attempt that lasted this long was waiting for the job, and was not just failing again. */
const ATTACHED_MS = 2000;

export class Jobs implements JobKeeper {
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
    const asking = this.#session.connection.unary(PackcallService.method.getJob, { id }, this.#queryTimeoutMs);
    return jobInfo((await asking.catch(asNotFound)).job);
  }

  async cancel(id: string): Promise<JobInfo> {
    const asking = this.#session.connection.unary(PackcallService.method.cancelJob, { id }, this.#queryTimeoutMs);
    return jobInfo((await asking.catch(asNotFound)).job);
  }

  async list(): Promise<JobInfo[]> {
    const { jobs } = await this.#session.connection.unary(PackcallService.method.listJobs, {}, this.#queryTimeoutMs);
    return jobs.map(jobInfo);
  }

  async #attend(target: Target, args: readonly unknown[], options: CallOptions, request: Ticket["request"]) {
    const deadline = performance.now() + (this.#session.complete(options).timeoutMs ?? Infinity);
    let loss: { scope: string; at: number } | undefined;
    for (;;) {
      const began = performance.now();
      // The client's default timeout bounds only the wait.
      const timeoutSeconds = (options.timeoutMs ?? Infinity) < Infinity ? (deadline - began) / 1000 : 0;
      const ticket: Ticket = { request: request.id ? request : { ...request, timeoutSeconds, scope: loss?.scope } };
      try {
        const attempt = { ...options, timeoutMs: deadline - began };
        return await this.#session.start({ ...target, feature: "jobs" }, args, attempt, { ticket });
      } catch (error) {
        const now = performance.now();
        // With neither a key nor an id, asking again would start a second job.
        if (ticket.lostIn !== undefined && (request.key || request.id)) {
          if (!loss || now - began > ATTACHED_MS) loss = { scope: loss?.scope ?? ticket.lostIn, at: now };
        } else if (!loss || !(error instanceof Unavailable)) throw loss && request.key ? inDoubt(error) : error;
        if (now - loss.at > RETRY.forMs) throw request.key ? inDoubt(error) : error;
      }
      await delay(Math.min(RETRY.everyMs, deadline - performance.now()));
    }
  }
}

/** A refusal of the repeat says nothing of the first attempt. A bad argument would have stopped that one too. */
function inDoubt(error: unknown): unknown {
  if (!(error instanceof PackcallError) || error.ran !== false) return error;
  if (error instanceof BadArgument || error instanceof UnsupportedValue) return error;
  return new OutcomeUnknown(`the call may have run, and asking again failed: ${error.message}`, { cause: error });
}

/** That is how a server says that the id is another store's. This client has no other server to ask. */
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
