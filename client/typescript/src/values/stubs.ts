/** What a module written by `packcall stubs` is made of. */

import type { RemoteFunction } from "./functions.js";
import type { Job } from "./jobs.js";
import type { Ref } from "./kinds.js";
import type { CallOptions } from "./options.js";
import type { Source } from "./sources.js";
import type { Timing } from "./timing.js";

/** A RemoteFunction that is called as a function, with types. Only the server checks them. */
export interface Stub<Args extends unknown[], Result> {
  (...args: Args): Promise<Result>;
  options(options: CallOptions & { readonly keep: true }): Stub<Args, Kept<Result>>;
  options(options: CallOptions): Stub<Args, Result>;
  spawn(...args: Args): Promise<Job<Result>>;
  map(...sources: [Source, ...Source[]]): AsyncIterableIterator<Result>;
  timer(repeat?: number): (...args: Args) => Promise<Timing>;
}

type Kept<Result> = Result extends AsyncIterableIterator<unknown> ? AsyncIterableIterator<Ref> : Ref;

export function stub<Args extends unknown[], Result>(remote: RemoteFunction): Stub<Args, Result> {
  return Object.assign((...args: Args) => remote.call<Result>(...args), {
    options: (options: CallOptions) => stub<Args, never>(remote.options(options)),
    spawn: (...args: Args) => remote.spawn<Result>(...args),
    map: (...sources: [Source, ...Source[]]) => remote.map<Result>(...sources),
    timer: (repeat?: number) => remote.timer(repeat),
  });
}
