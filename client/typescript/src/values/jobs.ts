import type { PackcallError } from "../errors.js";
import { checkKind } from "./checks.js";
import type { Value } from "./kinds.js";
import type { CallOptions, Report } from "./options.js";

export interface JobInfo {
  id: string;
  function: string;
  /** Empty if it has none. */
  key: string;
  /** "waiting", "running", "done", "failed" or "cancelled". */
  state: string;
  created: Date | undefined;
  started: Date | undefined;
  ended: Date | undefined;
  /** Its newest. `client.jobs()` leaves it out. */
  report: Report | undefined;
  /** Of a job that failed or was cancelled, with its texts cut short. */
  error: PackcallError | undefined;
}

/** What a job needs of its client. */
export interface JobOwner {
  result(id: string, options: CallOptions): Promise<unknown>;
  status(id: string): Promise<JobInfo>;
  cancel(id: string): Promise<JobInfo>;
  logs(id: string): Promise<string>;
  watch(id: string): AsyncGenerator<Report, void>;
}

/** A call that goes on without this client. Any client of the same caller finds it again by its `id`. */
export class Job<Result = Value> {
  readonly id: string;
  readonly #owner: JobOwner;

  /** @internal */
  constructor(owner: JobOwner, id: string) {
    checkKind("a job's id", id, ["String"]);
    if (!id) throw new TypeError("a job's id is empty");
    this.#owner = owner;
    this.id = id;
  }

  /** Waits for its end, across lost connections. The timeout and the signal end only the wait. */
  result(options: Pick<CallOptions, "timeoutMs" | "signal" | "out"> = {}): Promise<Result> {
    return this.#owner.result(this.id, options) as Promise<Result>;
  }

  status(): Promise<JobInfo> {
    return this.#owner.status(this.id);
  }

  /** Its newest report whenever there is another, until it ends. */
  watch(): AsyncGenerator<Report, void> {
    return this.#owner.watch(this.id);
  }

  /** The end of what it has printed and logged, if it was spawned with the option `logs`. */
  logs(): Promise<string> {
    return this.#owner.logs(this.id);
  }

  /** Ends it, unless it has ended, and returns its status afterwards. */
  cancel(): Promise<JobInfo> {
    return this.#owner.cancel(this.id);
  }
}
