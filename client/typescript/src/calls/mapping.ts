/** `map`: reads its sources ahead, packs small calls into shared frames, and runs the frames side by side. */

import { Cancelled, OutcomeUnknown, PackcallError, RemoteError, Unavailable } from "../errors.js";
import { delay } from "../timers.js";
import { isSource, iteratorOf, type Source } from "../values/sources.js";
import type { Target } from "../values/functions.js";
import { Ref } from "../values/kinds.js";
import type { CallOptions } from "../values/options.js";
import { copyMapCall, joinMapCalls, type MapCall } from "../wire/encode.js";
import { Call, type Request, type Session } from "./call.js";
import type { Feed } from "./iterators.js";
import { Handles } from "./handles.js";
import { cancellationBy, onCancellation } from "./signals.js";
import { throwFromHere } from "../stacks.js";

const AHEAD = { calls: 2048, bytes: 64 << 20 };
const FRAME = { calls: 256, bytes: 256 << 10, ms: 20 };
const MAX_FRAMES = 16;

/** One call, from when its arguments are read until its outcome is. */
interface Item {
  /** These are unset if the arguments cannot travel, or the source failed. */
  readonly handles?: Handles;
  readonly target?: Request["target"];
  readonly call?: MapCall;
  outcome?: { value: unknown } | { error: unknown };
}

type Unsent = Item & Required<Pick<Item, "handles" | "target" | "call">>;

export class Mapping implements Feed {
  readonly #session: Session;
  readonly #target: Target;
  readonly #options: CallOptions;
  readonly #signals: readonly (AbortSignal | undefined)[];
  readonly #rows: AsyncGenerator<unknown[]>;
  /** In the sources' order. */
  readonly #items: Item[] = [];
  readonly #unsent: Unsent[] = [];
  readonly #frames = new Set<Call>();
  readonly #readers: (() => void)[] = [];
  #bytesAhead = 0;
  #frameCalls = 1;
  #source: "paused" | "reading" | "ended" = "paused";
  #stopped = false;

  constructor(session: Session, target: Target, sources: readonly Source[], options: CallOptions) {
    if (sources.length === 0 || !sources.every(isSource)) throw new TypeError("map takes one or more iterables");
    const unfit = (["out", "latest", "key"] as const).find((name) => options[name]);
    if (unfit) throw new TypeError(`map makes many calls, so it cannot take the option ${unfit}`);
    this.#session = session;
    // A wrong target is refused now, and not once for each call.
    new Handles(session).address(target);
    this.#target = target;
    this.#options = options;
    this.#signals = [session.closed, options.signal];
    this.#rows = zip(sources);
  }

  stop(): void {
    this.#stopped = true;
    this.#unsent.length = 0;
    for (const frame of this.#frames) frame.abort(new Cancelled("the iterator was closed"));
    for (const { outcome } of this.#items.splice(0)) {
      if (outcome && "value" in outcome && outcome.value instanceof Ref) void outcome.value.release();
    }
    // Not awaited: a source that is waiting for its next item closes only after that.
    this.#rows.return(undefined).catch(() => undefined);
    this.#wakeReaders();
  }

  async next(): Promise<IteratorResult<unknown>> {
    while (!this.#stopped) {
      const cancellation = cancellationBy(this.#signals);
      if (cancellation) {
        this.stop();
        throwFromHere(cancellation);
      }
      const [first] = this.#items;
      if (first?.outcome) {
        this.#items.shift();
        this.#bytesAhead -= first.call?.size ?? 0;
        void this.#readAhead();
        return "error" in first.outcome ? throwFromHere(first.outcome.error) : { done: false, ...first.outcome };
      }
      if (!first && this.#source === "ended") break;
      void this.#readAhead();
      await this.#change();
    }
    return { done: true, value: undefined };
  }

  /** Resolves when there may be more to tell a reader. A quiet source must not hide a cancellation. */
  async #change(): Promise<void> {
    let stopWatching: (() => void) | undefined;
    await new Promise<void>((wake) => {
      this.#readers.push(wake);
      stopWatching = onCancellation(this.#signals, () => wake());
    });
    stopWatching?.();
  }

  async #readAhead(): Promise<void> {
    if (this.#source !== "paused" || this.#items.length > AHEAD.calls / 2) return;
    this.#source = "reading";
    let ended = false;
    try {
      while (!ended && this.#items.length < AHEAD.calls && this.#bytesAhead < AHEAD.bytes) {
        const row = await this.#rows.next();
        if (row.done || this.#stopped) ended = true;
        else this.#add(row.value);
      }
    } catch (error) {
      ended = true;
      this.#items.push({ outcome: { error } });
    }
    this.#source = ended ? "ended" : "paused";
    this.#wakeReaders();
  }

  #add(args: unknown[]): void {
    try {
      const handles = new Handles(this.#session);
      const item = { handles, target: handles.address(this.#target), call: copyMapCall(args, handles) };
      this.#items.push(item);
      this.#bytesAhead += item.call.size;
      // By then all that the sources have ready has been read, and a slow source holds nothing back.
      if (this.#unsent.push(item) === 1) void delay(0).then(() => this.#send());
    } catch (error) {
      this.#items.push({ outcome: { error } });
      this.#wakeReaders();
    }
  }

  #send(): void {
    // Calls on one object keep their order.
    const mostFrames = this.#target.ref ? 1 : MAX_FRAMES;
    for (let first; this.#frames.size < mostFrames && (first = this.#unsent.shift());) {
      const items = [first];
      // A frame has one timeout, so a call that has one goes alone.
      const most = canShare(first) && (this.#options.timeoutMs ?? Infinity) === Infinity ? this.#frameCalls : 1;
      for (let bytes = first.call.size, next; items.length < most && (next = this.#unsent[0]);) {
        if (!canShare(next) || next.handles.owner !== first.handles.owner) break;
        if ((bytes += next.call.size) > FRAME.bytes) break;
        items.push(next);
        this.#unsent.shift();
      }
      this.#run(items, first);
    }
  }

  #run(waiting: Unsent[], { target, handles }: Unsent): void {
    const [count, started] = [waiting.length, performance.now()];
    const finish = (error?: Error, isVerdict = false) => {
      this.#frames.delete(frame);
      if (this.#stopped) return;
      if (error) blame(waiting, error, isVerdict);
      const inTime = Math.ceil((FRAME.ms * (count - waiting.length)) / (performance.now() - started));
      this.#frameCalls = Math.max(1, Math.min(inTime, count * 4, FRAME.calls));
      this.#unsent.unshift(...waiting);
      this.#wakeReaders();
      queueMicrotask(() => this.#send());
    };
    const take = (values: readonly unknown[]) => {
      for (const [index, item] of waiting.splice(0, values.length).entries()) item.outcome = { value: values[index] };
      this.#wakeReaders();
    };
    const outgoing = joinMapCalls(waiting.map(({ call }) => call));
    const request = { target, options: this.#options, handles, outgoing, map: { count, take } };
    const frame = new Call(this.#session, request, { resolve: () => finish(), reject: finish });
    this.#frames.add(frame);
    frame.start();
  }

  #wakeReaders(): void {
    for (const wake of this.#readers.splice(0)) wake();
  }
}

/** A frame has the body, callbacks and named values of its first call alone. */
function canShare({ call, handles }: Unsent): boolean {
  return call.body.length === 0 && handles.callbacks.isEmpty && handles.features.size === 0;
}

/** Fails the first call that has no result. The later ones stay in `waiting` only if they surely did not run. */
function blame(waiting: Item[], error: Error, isVerdict: boolean): void {
  const didNotRun = error instanceof PackcallError && error.ran === false;
  const stoppedThere = error instanceof Unavailable || (isVerdict && (error instanceof RemoteError || didNotRun));
  // A result that could not be taken may be that of any of them.
  const shared =
    !stoppedThere && waiting.length > 1 && error instanceof RemoteError
      ? new OutcomeUnknown(`this call, which may have run, shared a frame that failed: ${error.message}`)
      : error;
  for (const item of waiting.splice(0, stoppedThere ? 1 : Infinity)) item.outcome = { error: shared };
}

async function* zip(sources: readonly Source[]): AsyncGenerator<unknown[]> {
  const iterators = sources.map(iteratorOf);
  try {
    for (;;) {
      const row: unknown[] = [];
      for (const iterator of iterators) {
        const step = await iterator.next();
        if (step.done) return;
        row.push(step.value);
      }
      yield row;
    }
  } finally {
    for (const iterator of iterators) await iterator.return?.();
  }
}
