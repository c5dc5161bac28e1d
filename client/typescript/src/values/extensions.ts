import { Extension, type Value } from "./kinds.js";
import { unpackWellKnown } from "./well-known.js";

interface Registration {
  readonly prototype: unknown;
  readonly pack: (instance: never) => unknown;
  readonly unpack: (packed: never) => unknown;
}

const registrations = new Map<string, Registration>();

/** Carries instances of `type` by value, as what `pack` returns. The server registers the same name. */
export function registerType<Instance extends object, Packed = Value>(
  name: string,
  type: abstract new (...args: never[]) => Instance,
  pack: (instance: Instance) => Packed,
  unpack: (packed: Packed) => Instance,
): void {
  const prototype: unknown = type.prototype;
  if ((registrations.get(name)?.prototype ?? prototype) !== prototype) {
    throw new TypeError(`another type is already registered as ${JSON.stringify(name)}`);
  }
  registrations.set(name, { prototype, pack, unpack });
}

/** Packs an instance as the nearest of its classes that is registered. */
export function packRegistered(instance: object): Extension | undefined {
  for (let base: unknown = Object.getPrototypeOf(instance); base; base = Object.getPrototypeOf(base)) {
    for (const [name, { prototype, pack }] of registrations) {
      if (prototype === base) return new Extension(name, pack(instance as never));
    }
  }
  return undefined;
}

export function unpackRegistered(extension: Extension): unknown {
  const registration = registrations.get(extension.name);
  return registration ? registration.unpack(extension.value as never) : unpackWellKnown(extension);
}
