import { PackcallError } from "./errors.js";

/** Not every browser has it. */
const engine = Error as { captureStackTrace?: (error: object, above: unknown) => void };

/** An error is made in a stream's handler, far from its call. Thrown again, its stack shows who awaits the call. */
export function throwFromHere(error: unknown): never {
  if (error instanceof PackcallError) engine.captureStackTrace?.(error, throwFromHere);
  throw error;
}
