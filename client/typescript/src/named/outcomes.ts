import { NotFound, OutcomeUnknown, PartlyDone } from "../errors.js";
import type { Version } from "./versions.js";

/** How a change to a named value went on each replica. */
export class Outcomes<Result> {
  /** That of the first on which it was done. */
  result: Result | undefined;
  readonly #done: string[] = [];
  readonly #failed = new Map<string, unknown>();

  hasFailed(address: string): boolean {
    return this.#failed.has(address);
  }

  failureOf(address: string): (error: unknown) => void {
    return (error) => this.#failed.set(address, error);
  }

  async record(address: string, change: Promise<Result>): Promise<void> {
    await change.then((result) => {
      this.result ??= result;
      this.#done.push(address);
    }, this.failureOf(address));
  }

  /** For a removal: where there was nothing to remove, all is as it should be, if it was found elsewhere. */
  excuseNotFound(): void {
    for (const [address, error] of this.#done.length > 0 ? this.#failed : []) {
      if (error instanceof NotFound) this.#failed.delete(address);
    }
  }

  /** Throws unless it was done on all. `version` goes in a PartlyDone. */
  orThrow(version?: Version): Result {
    if (this.#failed.size === 0) return this.result as Result;
    const errors = [...this.#failed.values()];
    if (this.#done.length === 0) throw errors.find((error) => error instanceof OutcomeUnknown) ?? errors[0];
    throw Object.assign(new PartlyDone(this.#done, Object.fromEntries(this.#failed)), { version });
  }
}
