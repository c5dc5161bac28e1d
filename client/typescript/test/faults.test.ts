import assert from "node:assert/strict";
import { test } from "node:test";
import { setTimeout as delay } from "node:timers/promises";

import { Cancelled, DeadlineExceeded, OutcomeUnknown, ProtocolError, StaleRef, Unavailable } from "../src/index.js";
import { HELLO, scriptedServer } from "./scripted.js";
import { clientFor, eventually, ownServer, relay } from "./servers.js";

const payload = (value: object) => ({ payload: { values: [{ ...value }] } });
const ONE = { result: payload({ int64: "1" }) };

test("a killed server leaves the outcome unknown, and the client outlives it", async (t) => {
  const server = await ownServer(t);
  const client = clientFor(t, server.address);
  const ref = await client.put(1);
  const running = assert.rejects(client.call("sleep", 600, "running"), OutcomeUnknown);
  await eventually(() => client.call("active", "running"), 1);
  await server.stop();
  await running;
  await eventually(() => client.call("add", 1).catch((error: unknown) => error instanceof Unavailable), true);
  await ownServer(t, [], server.address);
  await eventually(() => client.call("add", 1).catch(String), 2);
  await assert.rejects(ref.fetch(), StaleRef);
  assert.equal(await (await client.put(3)).fetch(), 3);
});

test("a draining server finishes its calls, and refuses new ones as safe to retry", async (t) => {
  const server = await ownServer(t);
  const client = clientFor(t, server.address);
  let stopped: Promise<void> | undefined;
  const result = await client.call("apply", async () => {
    await client.call("add", 1);
    stopped = server.stop("SIGTERM");
    await eventually(() => client.call("add", 1).catch((error: unknown) => (error as Error).name), "Unavailable");
    return "finished";
  });
  assert.equal(result, "finished");
  await stopped;
});

test("calls share a warm stream, and one that Goodbye disowns goes again on a new one", async (t) => {
  const server = await scriptedServer(t, async (peer, stream) => {
    await peer.accept();
    peer.send(ONE);
    await peer.receive("call");
    peer.send({ goodbye: { callsStarted: stream === 0 ? "1" : "2" } });
  });
  const client = clientFor(t, server.address);
  assert.deepEqual([await client.call("f"), await client.call("f")], [1, 1]);
  await assert.rejects(client.call("f"), OutcomeUnknown);
  assert.equal(server.streams(), 2);
});

test("a stream that ends before Hello or during the upload ran nothing", async (t) => {
  const { address } = await scriptedServer(t, async (peer, stream) => {
    if (stream > 0) await peer.accept();
    peer.end("INTERNAL");
  });
  const client = clientFor(t, address);
  await assert.rejects(client.call("f"), Unavailable);
  await assert.rejects(client.call("f", new Uint8Array(512 << 20)), Unavailable);
});

test("a silent server is given up on, at the timeout if there is one", async (t) => {
  const { address } = await scriptedServer(t, (peer) => peer.accept());
  await assert.rejects(clientFor(t, address, { timeoutMs: 100 }).call("f"), DeadlineExceeded);
  await assert.rejects(clientFor(t, address, { silenceMs: 2000 }).call("f"), {
    name: "OutcomeUnknown",
    message: /sent nothing for 2000 ms/,
  });
});

test("heartbeats go both ways on a quiet call", async (t) => {
  const { address } = await scriptedServer(t, async (peer) => {
    await peer.accept();
    for (let beats = 0; beats < 3; beats++) {
      await peer.receive("heartbeat");
      peer.send({ heartbeat: {} });
    }
    peer.send(ONE);
  });
  assert.equal(await clientFor(t, address, { silenceMs: 4000 }).call("f"), 1);
});

test("an abandoned call reports how many payloads arrived", async (t) => {
  let number: bigint | undefined;
  const { address, releases } = await scriptedServer(t, async (peer) => {
    ({ number } = await peer.accept());
    peer.send({ iteration: {} });
    await peer.receive("credit");
    const unfinished = { payload: { values: [{ binarySegment: { end: "1" } }], bodySize: "1" } };
    peer.send({ items: payload({ none: {} }) }, { items: payload({ none: {} }) }, { items: unfinished });
  });
  const items = await clientFor(t, address).call<Required<AsyncIterator<null>>>("f");
  await Promise.all([items.next(), items.next()]);
  await items.return();
  const reported = () =>
    releases.flatMap(({ abandoned }) => abandoned.map((call) => [call.number, call.payloadsReceived]));
  await eventually(reported, [[number, 2n]]);
});

test("a broken server cannot pile up items, callbacks or values", async (t) => {
  const texts = { tensor: { dtype: { code: "TYPE_CODE_TEXT" }, shape: ["1000"], segment: { end: "4000" } } };
  const { address, releases } = await scriptedServer(t, async (peer) => {
    const call = await peer.accept();
    if (call.function === "items") peer.send({ iteration: {} }, { items: payload({ none: {} }) });
    if (call.function === "callbacks")
      peer.send(...Array.from({ length: 5000 }, () => ({ callbackCall: { callback: 1 } })));
    if (call.function === "tree") peer.send({ result: { payload: { treeSize: "2000" } } });
    if (call.function === "texts") peer.send({ result: { payload: { values: [texts], bodySize: "4000" } } });
    if (call.function === "message") peer.send({ result: payload({ text: "x".repeat(5 << 20) }) });
  });
  const client = clientFor(t, address, { maxTreeBytes: 1000 });
  const items = await client.call<AsyncIterator<null>>("items");
  await eventually(() => releases.length, 1);
  await assert.rejects(items.next(), /without credit/);
  await assert.rejects(
    client.call("callbacks", () => new Promise(() => undefined)),
    /callbacks open/,
  );
  await assert.rejects(client.call("tree"), { kind: "LimitExceeded", message: /maxTreeBytes/ });
  await assert.rejects(client.call("texts"), { kind: "LimitExceeded", message: /maxTreeBytes/ });
  await assert.rejects(client.call("message"), OutcomeUnknown);
});

test("a server of another protocol is named as such", async (t) => {
  const { address } = await scriptedServer(t, (peer) => peer.send({ hello: { ...HELLO.hello, protocolVersion: 2 } }));
  const client = clientFor(t, address);
  await assert.rejects(client.call("f"), { name: "ProtocolError", message: /speaks protocol 2/ });
  await assert.rejects(client.info(), ProtocolError);
});

test("a connection that has gone mute is replaced", async (t) => {
  const { address, mute } = await relay(t, (await ownServer(t)).address);
  const patient = clientFor(t, address, { silenceMs: 2000 });
  const hasty = clientFor(t, address, { silenceMs: 2000, timeoutMs: 1000 });
  const bothAnswer = () =>
    Promise.all([patient, hasty].map((client) => eventually(() => client.call("add", 1).catch(String), 2)));
  await bothAnswer();
  mute();
  await bothAnswer();
});

test("closing cancels a query that has no answer", async (t) => {
  const { address, mute } = await relay(t, (await ownServer(t)).address);
  const client = clientFor(t, address);
  await client.info();
  mute();
  await Promise.all([assert.rejects(client.info(), Cancelled), client.close()]);
});

test("nothing is lost to a connection that the server ended while the event loop was blocked", async (t) => {
  const { address, cut } = await relay(t, (await ownServer(t)).address);
  const client = clientFor(t, address);
  for (const ask of [() => client.call("add", 1), () => client.info().then(() => 2)]) {
    await client.call("add", 1);
    await delay(50);
    const early = ask();
    cut();
    Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, 3000);
    assert.deepEqual(await Promise.all([early, ask()]), [2, 2]);
  }
});

test("an option that the server would ignore is refused unsent", async (t) => {
  let calls = 0;
  const { address } = await scriptedServer(t, (peer) => peer.accept().then(() => calls++));
  const f = clientFor(t, address).function("f");
  for (const options of [{ key: "k" }, { latest: true }, { metadata: { run: "7" } }]) {
    await assert.rejects(f.options(options).call(), { name: "BadArgument", message: /does not support/ });
  }
  assert.equal(calls, 0);
});
