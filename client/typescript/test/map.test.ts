import assert from "node:assert/strict";
import { randomUUID } from "node:crypto";
import { after, test } from "node:test";
import { setTimeout as delay } from "node:timers/promises";

import type { Call } from "../src/generated/packcall/v1/exchange_pb.js";
import { Cancelled, connect, Tensor, type ObjectRef, type Ref } from "../src/index.js";
import { scriptedServer } from "./scripted.js";
import { clientFor, collect, eventually, ownServer, sharedServer } from "./servers.js";

const server = await sharedServer();
const client = connect(server.address);
after(() => client.close().then(() => server.stop()));

const range = (length: number) => Array.from({ length }, (_, index) => index);
const integers = (numbers: number[]) => ({ payload: { values: numbers.map((number) => ({ int64: String(number) })) } });
const argumentsOf = (call: Call) =>
  (call.arguments?.values ?? []).map(({ kind }) => Number(kind.case === "tuple" && kind.value.items[0]?.kind.value));
const TIMED_OUT = { failure: { error: { code: "ERROR_CODE_DEADLINE_EXCEEDED" } } };

/** Each result, or its error's name. */
async function outcomes(results: AsyncIterator<unknown>): Promise<unknown[]> {
  for (const all: unknown[] = []; ;) {
    const step = await results.next().catch((error: unknown) => ({ done: false, value: (error as Error).name }));
    if (step.done) return all;
    all.push(step.value);
  }
}

test("results come in order, until the shortest source ends", async () => {
  const sums = await collect(client.function("add").map(range(5000), range(6000).values()));
  assert.deepEqual(
    sums,
    range(5000).map((number) => 2 * number),
  );
  assert.deepEqual(await collect(client.function("add").map([])), []);
  assert.throws(() => client.function("add").map(1 as never), /iterables/);
});

test("a failing call fails alone, and every other runs once", async () => {
  await using counter = await client.call<ObjectRef>("Counter");
  const steps = range(1000).map((index) => ({ 300: "text", 301: Symbol(), 900: 0.5 })[index] ?? 1);
  const seen = await outcomes(counter.method("increment").map(steps));
  assert.deepEqual([seen[300], seen[301], seen[900]], ["BadArgument", "UnsupportedValue", "BadArgument"]);
  assert.equal(new Set(seen.filter(Number.isInteger)).size, 997);
  assert.equal(await counter.call("increment", 0), 997);
  assert.deepEqual(await outcomes(client.function("fail").map(["a", "b"])), ["RemoteError", "RemoteError"]);
  assert.deepEqual(await outcomes(client.function("count").map([1])), ["BadArgument"]);
});

test("calls on one object run in order", async (t) => {
  let [open, mostOpen] = [0, 0];
  const ran: number[] = [];
  const object = { result: { payload: { values: [{ ref: { id: "object", kind: "REF_KIND_OBJECT" } }] } } };
  const { address } = await scriptedServer(t, async (peer) => {
    for (let call = await peer.accept(); ; call = await peer.receive("call")) {
      const numbers = argumentsOf(call).slice(0, 2);
      mostOpen = Math.max(mostOpen, ++open);
      await delay(20);
      open--;
      ran.push(...numbers);
      peer.send(call.map ? { result: integers(numbers) } : object);
    }
  });
  const counter = await clientFor(t, address).call<ObjectRef>("Counter");
  await collect(counter.method("add").map(range(20)));
  assert.deepEqual([ran, mostOpen], [range(20), 1]);
});

test("a source may fill one buffer again and again", async () => {
  for (const size of [4, 100_000]) {
    const buffer = new Float32Array(size);
    const frames = function* () {
      for (const number of range(40)) yield buffer.fill(number);
    };
    const echoed = await collect(client.function("echo").map<Tensor<Float32Array>>(frames()));
    assert.deepEqual(
      echoed.map(({ data }) => data.at(-1)),
      range(40),
    );
  }
});

test("each call has its own callbacks", async () => {
  const callbacks = range(100).map((number) => () => number);
  assert.deepEqual(await collect(client.function("apply").map(callbacks)), range(100));
});

test("an endless source is read only so far, and closed with the loop", async () => {
  let [read, closed] = [0, false];
  const endless = function* () {
    try {
      for (;;) yield read++;
    } finally {
      closed = true;
    }
  };
  for await (const sum of client.function("add").map(endless())) if (sum === 100) break;
  await eventually(() => closed, true);
  assert.ok(read <= 2048 + 100, `read ${read}`);
});

test("a source may wait for the map's own results, and its error comes in its place", async () => {
  let answer: (sum: number) => void = () => undefined;
  const dialogue = async function* () {
    for (let number = 0; number < 3;) {
      const reply = new Promise<number>((resolve) => (answer = resolve));
      yield number;
      number = await reply;
    }
    throw new RangeError("no more");
  };
  const sums: number[] = [];
  await assert.rejects(async () => {
    for await (const sum of client.function("add").map<number>(dialogue())) answer(sums.push(sum));
  }, RangeError);
  assert.deepEqual(sums, [1, 2, 3]);
});

test("a timeout is for one call", async (t) => {
  let now = 0;
  t.mock.method(performance, "now", () => now);
  const frames = new Set<string>();
  const { address } = await scriptedServer(t, async (peer) => {
    for (let call = await peer.accept(); ; call = await peer.receive("call")) {
      const numbers = argumentsOf(call);
      frames.add(`${numbers.length} in ${call.timeoutSeconds} s`);
      peer.send(numbers[0] === 50 ? TIMED_OUT : { result: integers(numbers) });
    }
  });
  const results = clientFor(t, address).function("f").options({ timeoutMs: 600_000 }).map(range(100));
  now += 3_600_000;
  assert.deepEqual(
    await outcomes(results),
    range(100).map((index) => (index === 50 ? "DeadlineExceeded" : index)),
  );
  assert.deepEqual([...frames], ["1 in 600 s"]);
});

test("a signal or a closed client ends it, though the source is quiet", async (t) => {
  const quiet = async function* () {
    yield await new Promise(() => undefined);
  };
  const [controller, tag] = [new AbortController(), randomUUID()];
  const sleep = client.function("sleep").options({ signal: controller.signal });
  const ends = [sleep.map([600, 600], [tag, tag]), sleep.map(quiet())].map(outcomes);
  await eventually(() => client.call("active", tag), 2);
  controller.abort();
  assert.deepEqual(await Promise.all(ends), [["Cancelled"], ["Cancelled"]]);
  await eventually(() => client.call("active", tag), 0);
  const other = clientFor(t, server.address);
  await Promise.all([assert.rejects(other.function("add").map(quiet()).next(), Cancelled), other.close()]);
});

test("kept results that were never read are released", async (t) => {
  const own = clientFor(t, (await ownServer(t)).address);
  const results = own.function("echo").options({ keep: true }).map<Ref>(range(300));
  const first = (await results.next()).value as Ref;
  await results.return?.();
  await eventually(async () => (await own.status()).refs, 1);
  assert.equal(await first.fetch(), 0);
});

test("small calls share frames, and only those that did not run are sent again", async (t) => {
  // A frame grows with the speed of the last, and on a clock that stands still every one is quick.
  t.mock.method(performance, "now", () => 0);
  const ran: number[] = [];
  let [frames, lost] = [0, 0];
  const { address } = await scriptedServer(t, async (peer) => {
    for (let call = await peer.accept(); ; call = await peer.receive("call")) {
      frames++;
      const numbers = argumentsOf(call);
      const taken = numbers.slice(0, Math.ceil(numbers.length / 2));
      ran.push(...taken);
      if (lost > 0 || numbers.length < 4) peer.send({ result: integers(taken) });
      else {
        lost = numbers.length - 1;
        peer.send({ items: integers(taken.slice(0, 1)) });
        peer.end();
        return;
      }
    }
  });
  const seen = await outcomes(clientFor(t, address).function("f").map(range(3000)));
  assert.equal(new Set(ran).size, ran.length);
  assert.equal(seen.filter((outcome, index) => outcome === index).length, 3000 - lost);
  assert.equal(seen.filter((outcome) => outcome === "OutcomeUnknown").length, lost);
  assert.ok(lost > 0 && frames < 3000, `${frames} frames`);
});
