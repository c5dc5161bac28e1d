import type { Tensor } from "./tensor.js";

/** A function's progress. */
// eslint-disable-next-line @typescript-eslint/no-explicit-any -- Only its function knows its fields.
export type Report = Record<string, any>;

export interface CallOptions {
  /** Covers the whole call, transfer and iteration included. The default is none. */
  readonly timeoutMs?: number;
  /** Cancels the call, on the server too. */
  readonly signal?: AbortSignal;
  /** Keep the result, or each of a generator's items, on the server, and return a Ref to it. */
  readonly keep?: boolean;
  /** Receive the result, a tensor of this shape and dtype, into this one's memory. A failure may leave part of it. */
  readonly out?: Tensor;
  /** For the function to read, as `current_call().metadata`. At most 8 KiB. */
  readonly metadata?: Readonly<Record<string, string>>;
  /** While this call waits to start, a newer one of this client with this option replaces it: it ends in Superseded. */
  readonly latest?: boolean;
  /** The function runs at most once for this key, and a repeat gets the first outcome. It outlasts a lost connection. */
  readonly key?: string;
  /** For `spawn`: the job keeps the end of what it prints and logs, for `job.logs()`. */
  readonly logs?: boolean;
  /** Gets what the function gives to `current_call().report`: perhaps not each report, but always the last. */
  readonly onReport?: (report: Report) => void;
}

/** For a request to the server that is not a call of one of its users' functions. */
export type WaitOptions = Pick<CallOptions, "timeoutMs" | "signal">;
