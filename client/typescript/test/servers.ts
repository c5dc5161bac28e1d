/** Real Python servers for the tests. */

import { spawn } from "node:child_process";
import { once } from "node:events";
import { createConnection, createServer, type AddressInfo, type Socket } from "node:net";
import { createInterface } from "node:readline";
import type { TestContext } from "node:test";
import { setTimeout as delay } from "node:timers/promises";
import { fileURLToPath } from "node:url";
import { inspect, isDeepStrictEqual } from "node:util";

import { connect, type Client, type ConnectOptions } from "../src/index.js";

/** From build/test, where these files run. */
export const REPOSITORY = new URL("../../../../", import.meta.url);
export const PYTHON = process.env.TEST_PYTHON ?? fileURLToPath(new URL(".venv/bin/python", REPOSITORY));

export interface Server {
  readonly address: string;
  readonly stop: (signal?: NodeJS.Signals) => Promise<void>;
}

export async function startServer(flags: string[] = [], listen = "127.0.0.1:0"): Promise<Server> {
  const command = ["-m", "packcall_server", "serve", "packcall_server.conformance", "--listen", listen, ...flags];
  const child = spawn(PYTHON, command, { stdio: ["ignore", "ignore", "pipe"] });
  const exited = once(child, "exit");
  const log: string[] = [];
  const address = await new Promise<string>((resolve, reject) => {
    createInterface(child.stderr).on("line", (line) => {
      log.push(line);
      const found = /listening on (\S+)/.exec(line)?.[1];
      if (found) resolve(found);
    });
    exited.then(() => reject(new Error(`the server did not start:\n${log.join("\n")}`)), reject);
  });
  const stop = async (signal: NodeJS.Signals = "SIGKILL") => {
    child.kill(signal);
    await exited;
  };
  return { address, stop };
}

/** The server at TEST_SERVER, or else a new one. */
export function sharedServer(): Promise<Server> {
  const address = process.env.TEST_SERVER;
  return address ? Promise.resolve({ address, stop: () => Promise.resolve() }) : startServer();
}

export async function ownServer(t: TestContext, flags: string[] = [], listen?: string): Promise<Server> {
  const server = await startServer(flags, listen);
  t.after(() => server.stop());
  return server;
}

/** Passes connections on to the servers in rotation. `mute` drops the bytes of those now open, and `cut` ends them. */
export async function relay(t: TestContext, ...to: string[]) {
  const sockets: Socket[] = [];
  let [bytes, cutAt, cuts, connections] = [0, Infinity, 0, 0];
  const count = ({ length }: Buffer) => {
    if ((bytes += length) < cutAt) return;
    [cutAt, cuts] = [Infinity, cuts + 1];
    cut();
  };
  const listener = createServer((near) => {
    const far = createConnection(Number(to[connections++ % to.length]?.split(":")[1]), "127.0.0.1");
    for (const socket of [near, far]) sockets.push(socket.on("error", () => undefined).on("data", count));
    near.pipe(far).pipe(near);
  });
  await once(listener.listen(0, "127.0.0.1"), "listening");
  const cut = () => sockets.splice(0).forEach((socket) => socket.destroy());
  t.after(() => {
    listener.close();
    cut();
  });
  const address = `127.0.0.1:${(listener.address() as AddressInfo).port}`;
  return {
    address,
    cut,
    cutAfter: (more: number) => (cutAt = bytes + more),
    cuts: () => cuts,
    connections: () => connections,
    bytes: () => bytes,
    mute: () => sockets.forEach((socket) => socket.unpipe()),
  };
}

export function clientFor(t: TestContext, address: string | string[], options?: ConnectOptions): Client {
  const client = connect(address, options);
  t.after(() => client.close());
  return client;
}

export async function eventually(probe: () => unknown, expected: unknown): Promise<void> {
  const end = Date.now() + 30_000;
  for (let seen; !isDeepStrictEqual((seen = await probe()), expected);) {
    if (Date.now() > end) throw new Error(`waited for ${inspect(expected)}, but still have ${inspect(seen)}`);
    await delay(20);
  }
}

export function collectGarbage(): void {
  if (!globalThis.gc) throw new Error("run node with --expose-gc");
  globalThis.gc();
}

export async function collect<Item>(items: AsyncIterable<Item>, into: Item[] = []): Promise<Item[]> {
  for await (const item of items) into.push(item);
  return into;
}
