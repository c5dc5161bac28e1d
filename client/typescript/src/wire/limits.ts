export const PROTOCOL_VERSION = 1;
export const MAX_MESSAGE_BYTES = 4 << 20;
export const CHUNK_BYTES = 1 << 20;
/** Of lists, tuples, dicts and extensions. */
export const MAX_DEPTH = 30;

/** What one payload from the server may make this process allocate. */
export interface ReceiveLimits {
  readonly maxResultBytes: number;
  readonly maxTreeBytes: number;
}
