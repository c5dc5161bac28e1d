import { Cancelled, DeadlineExceeded, type PackcallError } from "../errors.js";

/** The reason with which a client aborts its own signal. */
export const CLOSED = Symbol("closed");

type Signals = readonly (AbortSignal | undefined)[];

const watched = new WeakMap<AbortSignal, { watchers: Set<() => void>; listener: () => void }>();

/** The error of the first signal that has aborted, if one has. */
export function cancellationBy(signals: Signals): PackcallError | undefined {
  const aborted = signals.find((signal) => signal?.aborted);
  return aborted && abortError(aborted);
}

/** Returns what undoes it. */
export function onCancellation(signals: Signals, watcher: (error: PackcallError) => void): () => void {
  const undoings = signals.map((signal) => signal && onAbort(signal, () => watcher(abortError(signal))));
  return () => undoings.forEach((undo) => undo?.());
}

function abortError({ reason }: { reason: unknown }): PackcallError {
  if (reason === CLOSED) return new Cancelled("the client was closed");
  return reason instanceof DOMException && reason.name === "TimeoutError"
    ? new DeadlineExceeded("the call's signal timed out", { cause: reason })
    : new Cancelled("the call was aborted", { cause: reason });
}

/** All calls share one listener on a signal, since Node warns of a leak from the eleventh. */
function onAbort(signal: AbortSignal, watcher: () => void): () => void {
  const entry = watched.get(signal) ?? watch(signal);
  entry.watchers.add(watcher);
  return () => {
    if (!entry.watchers.delete(watcher) || entry.watchers.size > 0) return;
    watched.delete(signal);
    signal.removeEventListener("abort", entry.listener);
  };
}

function watch(signal: AbortSignal) {
  const watchers = new Set<() => void>();
  const entry = { watchers, listener: () => watchers.forEach((watcher) => watcher()) };
  signal.addEventListener("abort", entry.listener);
  watched.set(signal, entry);
  return entry;
}
