/** One version of a named value, as the server describes it. */
export interface Version {
  /** Counts from 1. */
  readonly number: number;
  /** "blake3:" and a hash of the whole value. */
  readonly digest: string;
  /** In bytes. */
  readonly size: number;
  /** When it was published, in seconds since the epoch. */
  readonly time: number;
  /** From `versions()`, if it has any. */
  readonly tags?: readonly string[];
}

export interface Versioned {
  readonly version: Version;
  /** Whether a hook loads this name on the server. */
  readonly hooked: boolean;
}
