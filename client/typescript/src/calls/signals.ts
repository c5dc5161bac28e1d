import { addAbortListener } from "node:events";

const watched = new WeakMap<AbortSignal, { watchers: Set<() => void>; listening: Disposable }>();

/** Returns what undoes it. All calls share one listener on a signal, since Node warns of a leak from the eleventh. */
export function onAbort(signal: AbortSignal, watcher: () => void): () => void {
  const entry = watched.get(signal) ?? watch(signal);
  entry.watchers.add(watcher);
  return () => {
    if (!entry.watchers.delete(watcher) || entry.watchers.size > 0) return;
    watched.delete(signal);
    entry.listening[Symbol.dispose]();
  };
}

function watch(signal: AbortSignal) {
  const watchers = new Set<() => void>();
  const entry = { watchers, listening: addAbortListener(signal, () => watchers.forEach((watcher) => watcher())) };
  watched.set(signal, entry);
  return entry;
}
