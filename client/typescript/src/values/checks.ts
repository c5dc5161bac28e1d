/** What a value is. `instanceof` fails for one that was made in another context, as it is under Jest or `node:vm`. */

/** A built-in's class, such as "Number", "Null" or "Float32Array". A user's own classes are all "Object". */
export function kindOf(value: unknown): string {
  return Object.prototype.toString.call(value).slice("[object ".length, -1);
}

export function isBytes(value: unknown): value is Uint8Array {
  return ArrayBuffer.isView(value) && kindOf(value) === "Uint8Array";
}

/** The message never quotes the value, which may be a secret. */
export function checkKind(name: string, value: unknown, allowed: readonly string[]): void {
  if (!allowed.includes(kindOf(value))) {
    throw new TypeError(`expected ${allowed.join(" or ")} for ${name}, got ${kindOf(value)}`);
  }
}

export function isPlain(value: object): boolean {
  const prototype = Object.getPrototypeOf(value) as object | null;
  return prototype === null || (Object.getPrototypeOf(prototype) === null && Object.hasOwn(prototype, "isPrototypeOf"));
}
