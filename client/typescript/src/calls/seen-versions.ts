/** The highest version of each named value that a client has seen, so that no call of its runs on an older one. */
export class SeenVersions {
  readonly #numbers = new Map<string, number>();
  /** The names that a hook loads on the server, on which any call may depend. */
  readonly #hooked = new Set<string>();

  of(name: string): number {
    return this.#numbers.get(name) ?? 0;
  }

  raise(name: string, number: number, hooked: boolean): void {
    this.#numbers.set(name, Math.max(this.of(name), number));
    if (hooked) this.#hooked.add(name);
  }

  drop(name: string): void {
    this.#numbers.delete(name);
    this.#hooked.delete(name);
  }

  /** For a call that passes the newest version of these names. */
  forCall(names: Iterable<string>): Record<string, bigint> {
    return Object.fromEntries([...this.#hooked, ...names].map((name) => [name, BigInt(this.of(name))]));
  }
}
