import { totalmem } from "node:os";

/** PEM contents, not paths. */
export interface TlsOptions {
  /** Trust these authorities in place of Node's. */
  readonly ca?: string | Uint8Array;
  /** With `key`, this client's own certificate. */
  readonly cert?: string | Uint8Array;
  readonly key?: string | Uint8Array;
}

export interface ConnectOptions {
  readonly token?: string;
  readonly tls?: boolean | TlsOptions;
  /** Allows a token to go beyond this host without TLS. */
  readonly insecure?: boolean;
  /** For calls that set none of their own. The default is none. */
  readonly timeoutMs?: number;
  /** Gives up on a server that has sent nothing for this long, not even its heartbeat. The default is a minute. */
  readonly silenceMs?: number;
  /** More calls than this wait here for their turn. Open iterators and callbacks' calls don't count. Default 64. */
  readonly maxConcurrentCalls?: number;
  /** The most bytes in one result, item or callback's arguments. The default is half of the memory. */
  readonly maxResultBytes?: number;
  /** The most of those bytes that may be separate values, which take far more heap than wire. Default 32 MiB. */
  readonly maxTreeBytes?: number;
}

export type Settings = Required<
  Pick<ConnectOptions, "silenceMs" | "maxConcurrentCalls" | "maxResultBytes" | "maxTreeBytes">
>;

/** Node fires a longer timer at once. */
export const MAX_TIMER_MS = 2 ** 31 - 1;

export function settingsFrom(options: ConnectOptions): Settings {
  const memory = Math.min(totalmem(), process.constrainedMemory() || Infinity);
  const settings = {
    silenceMs: options.silenceMs ?? 60_000,
    maxConcurrentCalls: options.maxConcurrentCalls ?? 64,
    maxResultBytes: options.maxResultBytes ?? Math.floor(memory / 2),
    maxTreeBytes: options.maxTreeBytes ?? 32 << 20,
  };
  for (const [name, value] of Object.entries(settings)) {
    if (!(value >= 1)) throw new RangeError(`${name} must be at least 1, got ${value}`);
  }
  checkTimeout(options.timeoutMs);
  return settings;
}

export function checkTimeout(timeoutMs: number | undefined): void {
  if (timeoutMs !== undefined && timeoutMs !== Infinity && !(timeoutMs <= MAX_TIMER_MS)) {
    throw new RangeError(`timeoutMs must be Infinity or at most ${MAX_TIMER_MS}, got ${timeoutMs}`);
  }
}
