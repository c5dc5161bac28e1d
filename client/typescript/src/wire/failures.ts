/** Errors to and from the wire's Error and Failure. */

import { create } from "@bufbuild/protobuf";

import * as errors from "../errors.js";
import { ErrorCode, type Error as WireError } from "../generated/packcall/v1/error_pb.js";
import { FailureSchema, type Failure } from "../generated/packcall/v1/exchange_pb.js";
import { kindOf } from "../values/checks.js";
import type { Body } from "./chunks.js";
import { encodeResults, type Naming } from "./encode.js";

const FRAME_TEXT_LENGTH = 1 << 16;

const CLASSES: Partial<Record<ErrorCode, typeof errors.PackcallError>> = {
  [ErrorCode.UNSUPPORTED_VALUE]: errors.UnsupportedValue,
  [ErrorCode.BAD_ARGUMENT]: errors.BadArgument,
  [ErrorCode.FUNCTION_NOT_FOUND]: errors.FunctionNotFound,
  [ErrorCode.STALE_REF]: errors.StaleRef,
  [ErrorCode.LIMIT_EXCEEDED]: errors.LimitExceeded,
  [ErrorCode.UNAUTHENTICATED]: errors.Unauthenticated,
  [ErrorCode.UNAVAILABLE]: errors.Unavailable,
  [ErrorCode.WORKER_CRASHED]: errors.WorkerCrashed,
  [ErrorCode.DEADLINE_EXCEEDED]: errors.DeadlineExceeded,
  [ErrorCode.CANCELLED]: errors.Cancelled,
  [ErrorCode.PROTOCOL_ERROR]: errors.ProtocolError,
  [ErrorCode.NOT_FOUND]: errors.NotFound,
  [ErrorCode.PERMISSION_DENIED]: errors.PermissionDenied,
  [ErrorCode.SUPERSEDED]: errors.Superseded,
};

/** `fullText` is the values of a Failure's `full_text`, if it has one. */
export function readError(error: WireError | undefined, fullText: readonly unknown[] = []): errors.PackcallError {
  if (!error) return new errors.OutcomeUnknown("the call failed, and the server did not say why");
  const [message, traceback, ...extra] = fullText.length > 0 ? fullText : [error.message, error.traceback];
  if (typeof message !== "string" || typeof traceback !== "string" || extra.length > 0) {
    return new errors.ProtocolError("a failure's full text is not two texts");
  }
  const read =
    error.code === ErrorCode.REMOTE_ERROR
      ? new errors.RemoteError(error.kind, message, traceback, error.builtin)
      : new (CLASSES[error.finerCode] ?? CLASSES[error.code] ?? errors.OutcomeUnknown)(message);
  if (!(read instanceof errors.RemoteError)) read.ran = error.ran;
  read.reason = error.reason;
  return read;
}

/** Describes what a callback threw, which can be anything. */
export function writeFailure(thrown: unknown, naming: Naming): { failure: Failure; bodies: readonly Body[] } {
  const { kind, message, traceback, builtin } = describe(thrown);
  const outgrown = Math.max(message.length, traceback.length) > FRAME_TEXT_LENGTH;
  const fullText = outgrown ? encodeResults([message, traceback], naming) : undefined;
  const failure = create(FailureSchema, {
    error: {
      code: ErrorCode.REMOTE_ERROR,
      kind: cut(kind),
      message: cut(message),
      traceback: cut(traceback),
      builtin: cut(builtin),
    },
    fullText: fullText?.payload,
  });
  return { failure, bodies: fullText?.bodies ?? [] };
}

function describe(thrown: unknown): Pick<WireError, "kind" | "message" | "traceback" | "builtin"> {
  const plain = { kind: "Error", traceback: "", builtin: "" };
  try {
    if (!(thrown instanceof Error) && kindOf(thrown) !== "Error") return { ...plain, message: textOf(thrown) };
    const { name, message, stack } = thrown as Error;
    const remote = thrown instanceof errors.RemoteError ? thrown : undefined;
    return {
      kind: textOf(remote?.kind ?? name),
      message: textOf(message),
      traceback: [remote?.traceback, stack].filter(Boolean).map(textOf).join("\n"),
      builtin: textOf(remote?.builtin ?? (thrown instanceof TypeError ? "TypeError" : "")),
    };
  } catch {
    return { ...plain, message: "the callback threw what cannot be read" };
  }
}

/** Restates an error about what the server sent. Its own class would claim that the function did not run. */
export function undeliverable(error: unknown): errors.PackcallError {
  if (error instanceof errors.ProtocolError) return error;
  return error instanceof Error
    ? new errors.RemoteError(error.name, `the result cannot be delivered: ${error.message}`)
    : new errors.ProtocolError(String(error));
}

function textOf(thing: unknown): string {
  return (kindOf(thing) === "Object" ? JSON.stringify(thing) : String(thing)).toWellFormed();
}

function cut(text: string): string {
  return text.slice(0, FRAME_TEXT_LENGTH).toWellFormed();
}
