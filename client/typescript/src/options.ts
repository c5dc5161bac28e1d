import { utf8 } from "./bytes.js";
import { checkKind } from "./values/checks.js";
import type { CallOptions } from "./values/options.js";
import { faultOf, Tensor } from "./values/tensor.js";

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
  /** Gives up on a server that has sent nothing for this long, not even its heartbeat. From 2,000; default 60,000. */
  readonly silenceMs?: number;
  /** More calls than this wait here, in order. Open iterators, streams and callbacks' calls don't count. Default 64. */
  readonly maxConcurrentCalls?: number;
  /** The most bytes in one result, item or callback's arguments. The default is half of the memory. */
  readonly maxResultBytes?: number;
  /** The most of those bytes that may be separate values, which take far more heap than wire. Default 32 MiB. */
  readonly maxTreeBytes?: number;
}

export interface Settings extends Required<
  Pick<ConnectOptions, "silenceMs" | "maxConcurrentCalls" | "maxResultBytes" | "maxTreeBytes">
> {
  /** How long a stream is kept for the next call. */
  readonly idleStreamMs: number;
}

/** Node fires a longer timer at once. */
export const MAX_TIMER_MS = 2 ** 31 - 1;

const MAX_METADATA_BYTES = 8192;

/** The server's heartbeats are a second apart, or a little more. */
const MIN_SILENCE_MS = 2000;

/** What each option may be, as `checkKind` takes it. One with no kinds has a check of its own. */
type Kinds<Options> = Record<keyof Options, readonly string[]>;

const CONNECT_KINDS: Kinds<ConnectOptions> = {
  token: ["String"],
  tls: ["Boolean", "Object"],
  insecure: ["Boolean"],
  timeoutMs: ["Number"],
  silenceMs: ["Number"],
  maxConcurrentCalls: ["Number"],
  maxResultBytes: ["Number"],
  maxTreeBytes: ["Number"],
};
const PEM = ["String", "Uint8Array"];
const TLS_KINDS: Kinds<TlsOptions> = { ca: PEM, cert: PEM, key: PEM };
const CALL_KINDS: Kinds<CallOptions> = {
  timeoutMs: ["Number"],
  signal: ["AbortSignal"],
  keep: ["Boolean"],
  out: [],
  metadata: ["Object"],
  latest: ["Boolean"],
  key: ["String"],
  logs: ["Boolean"],
  onReport: ["Function", "AsyncFunction"],
};

export function addressesFrom(given: string | readonly string[]): string[] {
  checkKind("the address", given, ["String", "Array"]);
  const addresses = [...new Set([given].flat())];
  if (addresses.length === 0) throw new TypeError("the array of addresses is empty");
  for (const address of addresses) checkKind("an address", address, ["String"]);
  return addresses;
}

export function isLoopback(host: string): boolean {
  return /^(localhost|::1|\[::1\]|127(\.(25[0-5]|2[0-4]\d|1?\d?\d)){3})$/.test(host);
}

/** The transport's own complaint would quote the token. */
export function checkToken(token: string, address: string, mayGo: boolean, remedy: string): void {
  if (!/^[ -~]+$/.test(token)) throw new TypeError("a token is printable ASCII, and not empty");
  if (!mayGo)
    throw new TypeError(`the token would go to ${address} in clear; ${remedy}, or insecure: true to allow that`);
}

export function checkConnectOptions(options: ConnectOptions): void {
  checkKinds(options, CONNECT_KINDS);
  checkTimeout(options.timeoutMs);
  if (typeof options.tls !== "object") return;
  checkKinds(options.tls, TLS_KINDS);
  for (const [name, pem] of Object.entries(options.tls) as [string, TlsOptions["ca"]][]) {
    if (pem !== undefined && !(typeof pem === "string" ? pem : new TextDecoder().decode(pem)).includes("-----BEGIN ")) {
      throw new TypeError(`tls.${name} is not in PEM format; pass a file's contents, not its path`);
    }
  }
  if (!options.tls.cert !== !options.tls.key) throw new TypeError("tls needs both cert and key, or neither");
}

export function checkCallOptions(options: CallOptions): void {
  checkKinds(options, CALL_KINDS);
  checkTimeout(options.timeoutMs);
  if (options.key === "") throw new RangeError("key is empty");
  if (options.key?.isWellFormed() === false) throw new TypeError("key has a lone surrogate");
  if (options.metadata) checkMetadata(options.metadata);
  if (options.out !== undefined) checkOut(options.out, options.keep);
}

function checkMetadata(metadata: Readonly<Record<string, string>>): void {
  for (const [key, value] of Object.entries(metadata)) checkKind(`metadata[${JSON.stringify(key)}]`, value, ["String"]);
  const texts = Object.entries(metadata).flat();
  if (!texts.every((text) => text.isWellFormed())) throw new TypeError("metadata has a lone surrogate");
  const size = utf8(texts.join("")).length;
  if (size > MAX_METADATA_BYTES) throw new RangeError(`metadata may have ${MAX_METADATA_BYTES} bytes, got ${size}`);
}

function checkOut(out: unknown, keep: boolean | undefined): void {
  if (!(out instanceof Tensor) || !ArrayBuffer.isView(out.data)) throw new TypeError("out takes a Tensor of numbers");
  const fault = keep ? "with keep the result stays on the server" : faultOf(out as Tensor);
  if (fault) throw new TypeError(`out cannot take the result: ${fault}`);
}

export function settingsFrom(
  options: ConnectOptions,
  { memoryBytes, idleStreamMs }: { memoryBytes: number; idleStreamMs: number },
): Settings {
  const settings = {
    idleStreamMs,
    silenceMs: options.silenceMs ?? 60_000,
    maxConcurrentCalls: options.maxConcurrentCalls ?? 64,
    maxResultBytes: options.maxResultBytes ?? Math.floor(memoryBytes / 2),
    maxTreeBytes: options.maxTreeBytes ?? 32 << 20,
  };
  for (const [name, value] of Object.entries(settings)) {
    const least = name === "silenceMs" ? MIN_SILENCE_MS : 1;
    if (!(value >= least)) throw new RangeError(`${name} must be at least ${least}, got ${value}`);
  }
  return settings;
}

/** Plain JavaScript has no compiler to catch a misspelt option, or a number that is still an environment's string. */
function checkKinds(options: object, kinds: Partial<Record<string, readonly string[]>>): void {
  checkKind("the options", options, ["Object"]);
  for (const [name, value] of Object.entries(options)) {
    const allowed = Object.hasOwn(kinds, name) ? kinds[name] : undefined;
    if (!allowed) {
      throw new TypeError(`no option is named ${JSON.stringify(name)}; choose from ${Object.keys(kinds).join(", ")}`);
    }
    if (value !== undefined && allowed.length > 0) checkKind(name, value, allowed);
  }
}

function checkTimeout(timeoutMs: number | undefined): void {
  if (timeoutMs !== undefined && timeoutMs !== Infinity && !(timeoutMs <= MAX_TIMER_MS)) {
    throw new RangeError(`timeoutMs must be Infinity or at most ${MAX_TIMER_MS}, got ${timeoutMs}`);
  }
}
