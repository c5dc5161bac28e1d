import assert from "node:assert/strict";
import { AsyncLocalStorage } from "node:async_hooks";
import { execFile } from "node:child_process";
import { randomUUID } from "node:crypto";
import { getEventListeners } from "node:events";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { after, test } from "node:test";
import { promisify } from "node:util";

import * as packcall from "../src/index.js";
import { connect, keywords, Keywords, Tensor, type ObjectRef } from "../src/index.js";
import { clientFor, collect, collectGarbage, eventually, sharedServer } from "./servers.js";

const server = await sharedServer();
const client = connect(server.address);
after(() => client.close().then(() => server.stop()));

const ENDLESS = 2 ** 40;
const outside = AsyncLocalStorage.snapshot();
const untilActive = (tag: string, count: number) => eventually(() => client.call("active", tag), count);

test("the server describes itself", async () => {
  const add = (await client.functions()).find(({ name }) => name === "add");
  assert.deepEqual(add?.parameters[1], { name: "b", kind: "either", annotation: "int", defaultText: "1" });
  const info = await client.info();
  assert.equal(info.runtime, "packcall");
  assert.equal(String(info.engines[0]?.engine), "cpu:0");
  assert.equal((await client.status()).state, "serving");
});

test("errors have their classes", async () => {
  await assert.rejects(client.call("ad"), packcall.FunctionNotFound);
  await assert.rejects(client.call("add", 1.5), packcall.BadArgument);
  await assert.rejects(client.call("unsendable"), { name: "RemoteError", kind: "UnsupportedValue" });
  await assert.rejects(client.call("fail", "oops"), {
    name: "RemoteError",
    kind: "ConformanceError",
    builtin: "ValueError",
    message: "oops",
    traceback: /in fail/,
  });
});

test("an error's text arrives whole, however long", async () => {
  const whole = (error: Error) => error.message === "é".repeat(3 << 20);
  await assert.rejects(client.call("fail", "é", 3 << 20), whole);
});

test("a refusal during an upload leaves the client usable", async () => {
  await assert.rejects(client.call("missing", new Uint8Array(32 << 20)), packcall.FunctionNotFound);
  assert.equal(await client.call("add", 1, 2), 3);
});

test("more calls than the server has streams all succeed", async () => {
  const numbers = Array.from({ length: 2500 }, (_, index) => index);
  assert.deepEqual(await Promise.all(numbers.map((number) => client.call("add", number, 0))), numbers);
});

test("a timeout reaches the server and ends the call", async (t) => {
  assert.equal(await client.call("time_left"), null);
  const left = await clientFor(t, server.address, { timeoutMs: 100_000 }).call<number>("time_left");
  assert.ok(left > 50 && left <= 100);
  const sleep = client.function("sleep");
  await assert.rejects(sleep.options({ timeoutMs: 50 }).call(600), packcall.DeadlineExceeded);
  await assert.rejects(sleep.options({ timeoutMs: 0 }).call(600), packcall.DeadlineExceeded);
  await assert.rejects(sleep.options({ signal: AbortSignal.timeout(50) }).call(600), packcall.DeadlineExceeded);
  await assert.rejects(sleep.options({ timeoutMs: NaN }).call(0), RangeError);
});

test("a signal cancels running and waiting calls, and leaves no listener", async (t) => {
  const [tag, controller] = [randomUUID(), new AbortController()];
  const narrow = clientFor(t, server.address, { maxConcurrentCalls: 2 });
  const sleep = narrow.function("sleep").options({ signal: controller.signal });
  await sleep.call(0);
  assert.equal(getEventListeners(controller.signal, "abort").length, 0);
  const calls = [1, 2, 3].map(() => assert.rejects(sleep.call(600, tag), { name: "Cancelled", cause: "enough" }));
  await untilActive(tag, 2);
  controller.abort("enough");
  await Promise.all(calls);
  await untilActive(tag, 0);
  await assert.rejects(sleep.call(600), packcall.Cancelled);
  assert.equal(await narrow.call("add", 1), 2);
});

test("closing cancels unfinished calls and refuses new ones", async () => {
  const [tag, closing] = [randomUUID(), connect(server.address)];
  const call = assert.rejects(closing.call("sleep", 600, tag), packcall.Cancelled);
  await untilActive(tag, 1);
  await Promise.all([closing.close(), closing.close(), call]);
  await untilActive(tag, 0);
  await assert.rejects(closing.call("add", 1), /closed/);
});

test("a script that never closes its client exits, silently", async () => {
  const script = `
    import { connect } from ${JSON.stringify(new URL("../src/index.js", import.meta.url))};
    globalThis.held = await connect(process.argv[1]).put(1);`;
  const command = ["--input-type=module", "--eval", script, server.address];
  const output = await promisify(execFile)(process.execPath, command, { timeout: 30_000 });
  assert.deepEqual(output, { stdout: "", stderr: "" });
});

test("a generator gives its items, then its error", async () => {
  const items: number[] = [];
  const numbers = await client.call<AsyncIterable<number>>("count", 100, keywords({ then_fail: true }));
  await assert.rejects(collect(numbers, items), { name: "RemoteError", message: "after 100 items" });
  assert.deepEqual(items, [...Array(100).keys()]);
  assert.deepEqual(await collect(await client.call<AsyncIterable<number>>("count", 0)), []);
});

test("a generator with ahead=0 runs only when it is asked", async () => {
  const tag = randomUUID();
  const items = await client.call<Required<AsyncIterator<number>>>("on_demand", tag);
  assert.equal(await client.call("active", tag), 0);
  await items.next();
  assert.equal(await client.call("active", tag), 1);
  await Promise.all([items.next(), items.next()]);
  assert.equal(await client.call("active", tag), 3);
  await items.return();
});

test("leaving the loop ends the generator, and its body can make calls", async (t) => {
  const [tag, narrow] = [randomUUID(), clientFor(t, server.address, { maxConcurrentCalls: 1 })];
  for await (const number of await narrow.call<AsyncIterable<number>>("count", ENDLESS, tag)) {
    assert.equal(await narrow.call("active", tag), 1);
    if (number === 20) break;
  }
  await untilActive(tag, 0);
});

test("an iterator that is dropped or aborted ends its generator", async () => {
  const [tag, controller] = [randomUUID(), new AbortController()];
  const count = client.function("count").options({ signal: controller.signal });
  const kept = await count.call<AsyncIterator<number>>(ENDLESS, tag);
  await kept.next();
  await count.call<AsyncIterator<number>>(ENDLESS, tag).then((dropped) => dropped.next());
  await eventually(() => (collectGarbage(), client.call("active", tag)), 1);
  assert.deepEqual(await kept.next(), { done: false, value: 1 });
  controller.abort();
  await assert.rejects(kept.next(), packcall.Cancelled);
  await untilActive(tag, 0);
});

test("a callback takes keywords and large tensors, and returns them", async () => {
  const tensor = new Tensor(new Float64Array(1 << 20).fill(0.5));
  const result = await client.call(
    "apply",
    (...args: unknown[]) => [args[0], (args[1] as Keywords).values],
    tensor,
    keywords({ a: 1 }),
  );
  assert.deepEqual(result, [tensor, { a: 1 }]);
});

test("callbacks that are open together do not mix their bodies", async () => {
  let arrived = 0;
  const make = (fill: number) => new Uint8Array(3 << 20).fill(fill);
  const callback = async (fill: number) => {
    arrived++;
    await eventually(() => arrived, 4);
    return make(fill);
  };
  assert.deepEqual(await client.call("apply_together", callback, [1, 2, 3, 4]), [1, 2, 3, 4].map(make));
});

test("a generator can call back, in the caller's async context", async () => {
  const context = new AsyncLocalStorage<number>();
  const callback = (number: number) => number + (context.getStore() ?? 0);
  const items = await context.run(10, () => client.call<AsyncIterable<number>>("apply_each", callback, [1, 2]));
  assert.deepEqual(await collect(items), [11, 12]);
});

test("a callback's error comes back through the function", async () => {
  const throwing = (thrown: unknown) => () => {
    throw thrown;
  };
  await assert.rejects(client.call("apply", throwing(new TypeError("no"))), { kind: "TypeError", message: "no" });
  await assert.rejects(client.call("apply", throwing(7)), { kind: "Error", message: "7" });
  await assert.rejects(
    client.call("apply", () => /text/),
    { kind: "UnsupportedValue", message: /at result: .*RegExp/ },
  );
  const long = "x".repeat(5 << 20);
  await assert.rejects(client.call("apply", throwing(new Error(long))), (error: Error) => error.message === long);
});

test("a callback can call the server, but not the object that waits for it", async (t) => {
  const narrow = clientFor(t, server.address, { maxConcurrentCalls: 1, timeoutMs: 30_000 });
  const counter = await narrow.call<ObjectRef>("Counter", 5);
  assert.equal(await counter.call("visit", (count: number) => narrow.call("add", count, 10)), 15);
  await assert.rejects(
    counter.call("visit", () => counter.call("increment")),
    packcall.RemoteError,
  );
  assert.equal(await counter.call("increment"), 6);
});

test("a callback's error that cannot be read still ends the call", async () => {
  const unreadable = Object.defineProperty(new Error(), "message", { get: () => assert.fail() });
  const oddStack = Object.assign(new Error("odd"), { stack: Object.create(null) as unknown });
  const apply = (thrown: Error) => client.call("apply", () => Promise.reject(thrown));
  await assert.rejects(apply(unreadable), { name: "RemoteError", message: /cannot be read/ });
  await assert.rejects(apply(oddStack), { name: "RemoteError", message: "odd" });
});

test("an error's stack shows who made the call", async (t) => {
  const nobody = clientFor(t, `unix:${join(tmpdir(), randomUUID())}`);
  const failing = await client.call<AsyncIterable<number>>("count", 1, keywords({ then_fail: true }));
  for (const start of [() => client.call("fail"), () => collect(failing), () => nobody.info()]) {
    async function theCaller() {
      await start();
    }
    await assert.rejects(theCaller(), { stack: /theCaller/ });
  }
});

test("any number of calls share one listener on their signal", async () => {
  const controller = new AbortController();
  const sleep = client.function("sleep").options({ signal: controller.signal });
  const calls = Array.from({ length: 20 }, () => assert.rejects(sleep.call(600), packcall.Cancelled));
  await sleep.call(0);
  assert.equal(getEventListeners(controller.signal, "abort").length, 1);
  controller.abort();
  await Promise.all(calls);
  assert.equal(getEventListeners(controller.signal, "abort").length, 0);
});

test("a misspelt or mistyped option is refused, not ignored", async () => {
  const add = (options: object) => client.function("add").options(options).call(1);
  await assert.rejects(add({ timeout: 5 }), /no option is named "timeout"; choose from timeoutMs, signal, keep/);
  await assert.rejects(add({ timeoutMs: "5000" }), /expected Number for timeoutMs, got String/);
  await assert.rejects(add({ signal: new AbortController() }), /expected AbortSignal for signal, got AbortController/);
  await assert.rejects(client.call(undefined as never), /expected String for the function's name/);
  assert.throws(() => add(new AbortController().signal), /expected Object for the options, got AbortSignal/);
  assert.equal(await add({ timeoutMs: undefined, signal: undefined }), 2);
  const wrong: [object, RegExp][] = [
    [{ TLS: true }, /no option is named "TLS"/],
    [{ insecure: "false" }, /expected Boolean for insecure, got String/],
    [{ token: null }, /expected String for token, got Null/],
    [{ tls: { ca: "ca.pem" } }, /tls.ca is not in PEM format/],
    [{ tls: { cert: "-----BEGIN " } }, /both cert and key/],
    [{ tls: Buffer.from("-----BEGIN ") }, /expected Boolean or Object for tls/],
    [{ silenceMs: 1000 }, /at least 2000/],
  ];
  for (const [options, message] of wrong) assert.throws(() => connect(server.address, options), message);
  for (const address of [
    "",
    "localhost",
    "http://localhost:1",
    "localhost:65536",
    "localhost:1,localhost:2",
    "unix:",
  ]) {
    assert.throws(() => connect(address), /is not an address; write HOST:PORT/);
  }
});

test("a blocked event loop here is not blamed on the server", async (t) => {
  const busy = clientFor(t, server.address, { silenceMs: 5000 });
  const before = busy.call("add", 1);
  Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, 5100);
  assert.deepEqual(await Promise.all([before, busy.call("add", 2)]), [2, 3]);
});

test("out takes the result in place, or says why not", async () => {
  const scale = client.function("scale");
  for (const size of [0, 3, 1 << 20]) {
    const memory = new Float32Array(size + 2).fill(-1);
    const out = new Tensor(memory.subarray(1, -1));
    assert.equal(await scale.options({ out }).call(new Float32Array(size).fill(2)), out);
    assert.deepEqual(memory, new Float32Array(size + 2).fill(-1).fill(4, 1, -1));
  }
  const out = new Tensor(Float32Array.of(7, 7));
  const refusal = (message: RegExp) => ({ name: "RemoteError", kind: "BadArgument", message });
  await assert.rejects(scale.options({ out }).call(Float64Array.of(1, 2)), refusal(/float32\[2\].*float64\[2\]/));
  await assert.rejects(client.function("add").options({ out }).call(1), refusal(/no tensor/));
  await assert.rejects(client.function("count").options({ out }).call(1), refusal(/generator/));
  await assert.rejects(scale.options({ out, keep: true }).call(out), TypeError);
  await assert.rejects(scale.options({ out: out.data as never }).call(out), /takes a Tensor/);
  assert.deepEqual(out.data, Float32Array.of(7, 7));
  await using stored = await client.put(Float32Array.of(1, 2));
  assert.deepEqual((await stored.fetch<Tensor>({ out })).data, Float32Array.of(1, 2));
});

test("the timer sends once, warms up, and times each run", async () => {
  await using counter = await client.call<ObjectRef>("Counter");
  const { results, min, median, mean, max, std } = await counter.method("increment").timer(4)(10);
  assert.equal(await counter.call("increment", 0), 50);
  const [a = 0, b = 0, c = 0, d = 0, ...more] = results.toSorted((left, right) => left - right);
  assert.deepEqual([min, median, max, more], [a, (b + c) / 2, d, []]);
  assert.ok(min > 0 && Math.abs(mean - (a + b + c + d) / 4) < 1e-9 && std <= max - min);
  assert.throws(() => client.function("add").timer(0), RangeError);
});

test("the function sees a call's metadata, and only that call's", async () => {
  const metadata = { run: "7", "Ünïcode key": "" };
  const tagged = client.function("metadata").options({ metadata });
  assert.deepEqual([await tagged.call(), await client.call("metadata")], [metadata, {}]);
  await assert.rejects(tagged.options({ metadata: { run: 7 as never } }).call(), /String for metadata\["run"\]/);
  await assert.rejects(tagged.options({ metadata: { run: "é".repeat(4095) } }).call(), RangeError);
});

test("of the calls with latest that wait, only the newest runs", async () => {
  await using counter = await client.call<ObjectRef>("Counter");
  const increment = counter.method("increment").options({ latest: true });
  let outcomes: Promise<unknown>[] = [];
  await counter.call("visit", async () => {
    // Out of the callback's context, in which a call to this Counter would be refused.
    outcomes = outside(() =>
      [1, 10, 100].map((by) => increment.call(by).catch((error: unknown) => (error as Error).name)),
    );
    await Promise.all(outcomes.slice(0, 2));
  });
  assert.deepEqual(await Promise.all(outcomes), ["Superseded", "Superseded", 100]);
  assert.throws(() => increment.map([1]), /cannot take the option latest/);
});
