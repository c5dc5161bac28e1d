import { PackcallError } from "../errors.js";

/** An error is made in a stream's handler, far from its call. Thrown again, its stack shows who awaits the call. */
export function throwFromHere(error: unknown): never {
  if (error instanceof PackcallError) Error.captureStackTrace(error, throwFromHere);
  throw error;
}
