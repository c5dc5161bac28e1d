/** Every error that a call can end in, sorted by what the caller should do next. */

import type { Version } from "./named/versions.js";

/** The base of all of packcall's errors. */
export class PackcallError extends Error {
  override name = "PackcallError";
  /** Whether the function ran. Undefined if it may have. */
  ran: boolean | undefined;
  /** Why it was refused, where the class does not say: "starting", "draining", "busy", "quota" and others. */
  reason = "";
}

/** A value cannot travel. The function did not run. */
export class UnsupportedValue extends PackcallError {
  override name = "UnsupportedValue";
  override ran: boolean | undefined = false;
}

/** The arguments do not fit the function. It did not run. */
export class BadArgument extends PackcallError {
  override name = "BadArgument";
  override ran: boolean | undefined = false;
}

/** The server has no function of that name. */
export class FunctionNotFound extends PackcallError {
  override name = "FunctionNotFound";
  override ran: boolean | undefined = false;
}

/** There is no such name, version, key or job. */
export class NotFound extends PackcallError {
  override name = "NotFound";
  override ran: boolean | undefined = false;
}

/** A ref was released, is another client's, or its server is gone. The function did not run. */
export class StaleRef extends PackcallError {
  override name = "StaleRef";
  override ran: boolean | undefined = false;
}

/** The call is past one of the server's limits. The function did not run. */
export class LimitExceeded extends PackcallError {
  override name = "LimitExceeded";
  override ran: boolean | undefined = false;
}

/** The credentials are missing or wrong. The function did not run. */
export class Unauthenticated extends PackcallError {
  override name = "Unauthenticated";
  override ran: boolean | undefined = false;
}

/** The caller lacks the right to do this. The function did not run. */
export class PermissionDenied extends PackcallError {
  override name = "PermissionDenied";
  override ran: boolean | undefined = false;
}

/** A newer call with `latest` took this one's place. The function did not run. */
export class Superseded extends PackcallError {
  override name = "Superseded";
  override ran: boolean | undefined = false;
}

/** No server, or one that is starting, draining or overloaded. The function did not run: safe to retry. */
export class Unavailable extends PackcallError {
  override name = "Unavailable";
  override ran: boolean | undefined = false;
}

/** The function ran, and raised or returned what cannot be delivered. */
export class RemoteError extends PackcallError {
  override name = "RemoteError";
  override ran: boolean | undefined = true;

  constructor(
    /** The name of the remote exception's class. */
    readonly kind: string,
    message: string,
    /** Empty if the server hides tracebacks. */
    readonly traceback = "",
    /** The nearest common Python exception, such as "KeyError", or empty. */
    readonly builtin = "",
  ) {
    super(message);
  }
}

/** The connection broke after the call was sent. The function may have run. */
export class OutcomeUnknown extends PackcallError {
  override name = "OutcomeUnknown";
}

/** The worker process died during the call. The function may have run. */
export class WorkerCrashed extends PackcallError {
  override name = "WorkerCrashed";
}

/** The timeout passed. The function may have run. */
export class DeadlineExceeded extends PackcallError {
  override name = "DeadlineExceeded";
}

/** The call was cancelled. The function may have run. */
export class Cancelled extends PackcallError {
  override name = "Cancelled";
}

/** A change to a named value reached only some replicas. */
export class PartlyDone extends PackcallError {
  override name = "PartlyDone";
  /** The version that was published, if it was a publish. */
  version: Version | undefined;

  constructor(
    /** The addresses that have the change. */
    readonly done: readonly string[],
    /** The errors of the others, by address. */
    readonly failed: Readonly<Record<string, unknown>>,
  ) {
    const failures = Object.entries(failed).map(([address, error]) => `${address}: ${String(error)}`);
    super(`done only on ${done.join(", ")}; ${failures.join("; ")}`);
  }
}

/** The peer broke the contract. */
export class ProtocolError extends PackcallError {
  override name = "ProtocolError";
}
