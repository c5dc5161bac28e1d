export type Timer = ReturnType<typeof setTimeout>;

export function delay(ms: number): Promise<void> {
  return new Promise((resolve) => setTimeout(resolve, ms));
}

/** Keeps a timer from holding Node's process open. A browser's is a number. */
export function inBackground(timer: Timer): Timer {
  (timer as { unref?: () => void }).unref?.();
  return timer;
}
