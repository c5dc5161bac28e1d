/** The package for browsers, on WebSockets. Nothing that it imports needs Node. */

import type { Caller, Callers } from "./calls/callbacks.js";
import { Client } from "./client.js";
import type { ConnectOptions as NodeOptions } from "./options.js";
import { WebSocketTransport } from "./transports/websocket.js";

export * from "./api.js";

export type ConnectOptions = Omit<NodeOptions, "tls">;

/** A page cannot ask how much there is. */
const MEMORY_BYTES = 16 * 2 ** 30;

/**
 * A browser has no async context, so a callback is known for sure only until its first `await`. While one is open,
 * any other call may be its own too, and so is not kept waiting.
 */
function followCallbacks(): Callers {
  const open = new Set<Caller>();
  const unknown: Caller = { id: "", replica: "", running: true };
  let current: Caller | undefined;
  return {
    bind: (callback) => async (caller, args) => {
      open.add((current = caller));
      const result = new Promise((resolve) => resolve(callback(...args)));
      current = undefined;
      return await result.finally(() => open.delete(caller));
    },
    current: () => current ?? (open.size > 0 ? unknown : undefined),
  };
}

/**
 * Makes a client for the URL of a server's HTTP port, or for an array of replicas' URLs. It connects on its first
 * call, and again whenever it has to.
 */
export function connect(address: string | readonly string[], options: ConnectOptions = {}): Client {
  if ((options as NodeOptions | null)?.tls !== undefined) throw new TypeError("there is no option tls here; use https");
  return new Client(address, options, {
    dial: (each) => new WebSocketTransport(each, options),
    callers: followCallbacks(),
    memoryBytes: MEMORY_BYTES,
    // A new stream costs a whole handshake.
    idleStreamMs: 30_000,
  });
}
