import assert from "node:assert/strict";
import { randomUUID } from "node:crypto";
import { Readable } from "node:stream";
import { after, test } from "node:test";
import { setTimeout as delay } from "node:timers/promises";

import { connect, keywords, Tensor, UnsupportedValue } from "../src/index.js";
import { HELLO, scriptedServer } from "./scripted.js";
import { clientFor, collect, eventually, sharedServer } from "./servers.js";

const server = await sharedServer();
const client = connect(server.address);
after(() => client.close().then(() => server.stop()));

const HELLO_WITH_STREAMS = { hello: { ...HELLO.hello, features: ["streams", "reports", "jobs"] } };
const NONE = { result: { payload: { values: [{ none: {} }] } } };

/** Endless. It notes how far it has been read, and whether it has been closed. */
function watched(make: (index: number) => unknown = (index) => index) {
  const seen = { read: 0, isClosed: false };
  function* items() {
    try {
      for (;;) yield make(seen.read++);
    } finally {
      seen.isClosed = true;
    }
  }
  return { seen, items: items() };
}

const echoEach = (...args: unknown[]) => client.call<AsyncIterableIterator<unknown>>("echo_each", ...args);

test("each kind of source is a stream", async () => {
  const numbers = [...Array(1000).keys()];
  const sources = [
    numbers.values(),
    Readable.from(numbers),
    Readable.toWeb(Readable.from(numbers)),
    await client.call<unknown>("count", 1000),
  ];
  for (const source of sources) assert.equal(await client.call("total", source), 499_500);
  assert.equal(await client.call("total", keywords({ numbers: [].values() })), 0);
});

test("items are any values, and a source may fill one buffer again and again", async () => {
  const buffer = new Float32Array(1 << 20);
  await using stored = await client.put("stored");
  function* items() {
    for (let fill = 0; fill < 12; fill++) yield buffer.fill(fill);
    yield* [stored, null, Array<number>(5000).fill(0.5)];
  }
  const filled = Array.from({ length: 12 }, (_, fill) => new Tensor(new Float32Array(1 << 20).fill(fill)));
  assert.deepEqual(await collect(await echoEach(items())), [...filled, "stored", null, Array(5000).fill(0.5)]);
});

test("a source may wait for the call's own items, and make calls", async (t) => {
  const narrow = clientFor(t, server.address, { maxConcurrentCalls: 1 });
  const echoed: unknown[] = [];
  async function* inStep() {
    for (let count = 0; count < 5; count++) {
      await eventually(() => echoed.length, count);
      yield await narrow.call("add", count, 0);
    }
  }
  await collect(await narrow.call<AsyncIterable<unknown>>("echo_each", inStep()), echoed);
  assert.deepEqual(echoed, [0, 1, 2, 3, 4]);
  async function* calling() {
    yield await narrow.call("add", 1, 2);
  }
  assert.equal(await narrow.call("total", calling()), 3);
});

test("leaving the loop closes the source, even one that is waiting", async () => {
  const [tag, { seen, items }] = [randomUUID(), watched()];
  let isCancelled = false;
  const quiet = new ReadableStream({ start: (stream) => stream.enqueue(20), cancel: () => void (isCancelled = true) });
  for (const source of [items, quiet]) for await (const item of await echoEach(source, tag)) if (item === 20) break;
  await eventually(async () => [seen.isClosed, isCancelled, await client.call("active", tag)], [true, true, 0]);
});

test("a source that fails never looks like one that ended, or like a call that did not run", async () => {
  const mine = new RangeError("mine");
  const failing = (thrown: unknown) =>
    watched((index) => {
      if (index === 3) throw thrown;
      return index;
    }).items;
  await assert.rejects(client.call("total", failing(mine)), (error) => error === mine);
  const upstream = new UnsupportedValue("of another call");
  await assert.rejects(client.call("total", failing(upstream)), { name: "Cancelled", ran: undefined, cause: upstream });
  const { seen, items } = watched((index) => (index === 3 ? /text/ : index));
  await assert.rejects(client.call("total", items), { ran: undefined, message: /at item: .*RegExp/ });
  await eventually(() => seen.isClosed, true);
  await assert.rejects(client.call("total", [1, "two"].values()), { ran: true });
});

test("reports come in order, and the last for sure", async () => {
  const steps: number[] = [];
  const report = client.function("report");
  assert.equal(await report.options({ onReport: ({ step }) => steps.push(step as number) }).call(2000), 2000);
  assert.deepEqual([steps.at(-1), steps], [2000, steps.toSorted((left, right) => left - right)]);
  await assert.rejects(report.options({ onReport: () => assert.fail("enough") }).call(600, 1), /enough/);
});

test("a source is read only as far as there is credit, of items and of bytes", async (t) => {
  const { seen, items } = watched(() => new Uint8Array(2000));
  const readAfter: number[] = [];
  const { address } = await scriptedServer(t, async (peer) => {
    peer.send(HELLO_WITH_STREAMS);
    await peer.receive("call");
    const steps = [
      [{}, 0],
      [{ items: 2, bytes: "4001" }, 2],
      [{ items: 10 }, 1],
      [{ bytes: "1999" }, 0],
      [{ bytes: "1" }, 1],
    ] as const;
    for (const [credit, due] of steps) {
      peer.send({ streamCredit: { stream: 1, ...credit } });
      for (let count = 0; count < due; count++) await peer.receive("streamItems");
      await delay(30);
      readAfter.push(seen.read);
    }
    peer.send(NONE);
  });
  await clientFor(t, address).call("f", items);
  assert.deepEqual(readAfter, [0, 2, 3, 3, 4]);
  await eventually(() => seen.isClosed, true);
});

test("a call whose source has been read goes to no other replica", async (t) => {
  let calls = 0;
  const script: Parameters<typeof scriptedServer>[1] = async (peer) => {
    peer.send(HELLO_WITH_STREAMS);
    await peer.receive("call");
    calls++;
    peer.send({ streamCredit: { stream: 1, items: 1, bytes: "1" } });
    await peer.receive("streamItems");
    peer.send({ failure: { error: { code: "ERROR_CODE_UNAVAILABLE", reason: "busy", ran: false } } });
  };
  const replicas = await Promise.all([scriptedServer(t, script), scriptedServer(t, script)]);
  const both = clientFor(
    t,
    replicas.map(({ address }) => address),
  );
  await assert.rejects(both.call("f", watched().items), { name: "Unavailable" });
  assert.equal(calls, 1);
});

test("an iterator is refused, unread, where it could not be sent once", async (t) => {
  const { seen, items } = watched();
  const f = clientFor(t, (await scriptedServer(t, (peer) => peer.send(HELLO))).address).function("f");
  await assert.rejects(f.call(items), { name: "BadArgument", message: /does not support "streams"/ });
  await assert.rejects(f.call(items, [items]), /passed twice/);
  await assert.rejects(f.spawn(items), UnsupportedValue);
  await assert.rejects(f.options({ key: "k" }).call(items), UnsupportedValue);
  await assert.rejects(f.timer()(items), UnsupportedValue);
  await assert.rejects(f.map([items]).next(), UnsupportedValue);
  assert.deepEqual(seen, { read: 0, isClosed: false });
});

test("a report may come inside a body, and one that is not a dict is an error", async (t) => {
  const { address } = await scriptedServer(t, async (peer) => {
    peer.send(HELLO_WITH_STREAMS);
    const call = await peer.receive("call");
    const entries = [{ key: { text: "asked" }, value: { boolean: call.reports } }];
    peer.send(
      { result: { payload: { values: [{ binarySegment: { end: "1" } }], bodySize: "1" } } },
      { report: { fields: { dict: { entries } } } },
      { chunk: { segment: { end: "1" }, data: "AQ==" } },
    );
    await peer.receive("call");
    peer.send({ report: { fields: { none: {} } } });
  });
  const reports: unknown[] = [];
  const f = clientFor(t, address)
    .function("f")
    .options({ onReport: (report) => reports.push(report) });
  assert.deepEqual([await f.call(), reports], [Uint8Array.of(1), [{ asked: true }]]);
  await assert.rejects(f.call(), { name: "ProtocolError" });
});
