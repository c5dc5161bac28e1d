/** The package for Node, on gRPC. */

import { AsyncLocalStorage, AsyncResource } from "node:async_hooks";
import { totalmem } from "node:os";

import type { Caller, Callers } from "./calls/callbacks.js";
import { Client } from "./client.js";
import type { ConnectOptions } from "./options.js";
import { GrpcTransport } from "./transports/grpc.js";

export * from "./api.js";
export type { ConnectOptions, TlsOptions } from "./options.js";

const running = new AsyncLocalStorage<Caller>();

/** A callback runs in the async context of the code that passed it, not the stream's. */
const callers: Callers = {
  bind: (callback) => AsyncResource.bind((caller, args) => running.run(caller, () => callback(...args))),
  current: () => (running.getStore()?.running ? running.getStore() : undefined),
};

/**
 * Makes a client for "HOST:PORT" or "unix:PATH", or for an array of replicas' addresses. It connects on its first
 * call, and again whenever it has to.
 */
export function connect(address: string | readonly string[], options: ConnectOptions = {}): Client {
  return new Client(address, options, {
    dial: (each, { silenceMs }) => new GrpcTransport(each, options, silenceMs),
    callers,
    memoryBytes: Math.min(totalmem(), process.constrainedMemory() || Infinity),
    // An open stream keeps Node running, so this is also how long a script that never closes its client lingers.
    idleStreamMs: 1000,
  });
}
