import assert from "node:assert/strict";
import { randomUUID } from "node:crypto";
import { after, test } from "node:test";
import { setTimeout as delay } from "node:timers/promises";
import { inspect } from "node:util";

import { connect, Engine, FunctionRef, ObjectRef, Ref, StaleRef, Tensor, TensorRef } from "../src/index.js";
import { clientFor, collectGarbage, eventually, ownServer, sharedServer } from "./servers.js";

const server = await sharedServer();
const client = connect(server.address);
after(() => client.close().then(() => server.stop()));

const untilActive = (tag: string, count: number) => eventually(() => client.call("active", tag), count);

test("a tensor stays on the server, passes as its value and is written in place", async () => {
  const ref = await client.put(new Tensor(new Float32Array(6), [2, 3]), { engine: "cpu:0" });
  assert.ok(ref instanceof TensorRef);
  assert.deepEqual([ref.dtype, ref.shape, ref.engine], ["float32", [2, 3], new Engine("cpu", 0)]);
  await client.call("fill", ref, 7);
  const sevens = new Tensor(new Float32Array(6).fill(7), [2, 3]);
  assert.deepEqual(await ref.fetch(), sevens);
  assert.deepEqual(await client.call("echo", { nested: [ref] }), { nested: [sevens] });
});

test("keep returns a ref, which shows no secret", async () => {
  const ref = await client.function("add").options({ keep: true }).call(1, 2);
  assert.ok(ref instanceof Ref);
  assert.equal(await client.call("add", ref, 10), 13);
  assert.equal(inspect(ref, { showHidden: true }), "Ref { typeName: 'int' }");
});

test("a returned function can be called and passed on", async () => {
  const addTen = await client.call("adder", 10);
  assert.ok(addTen instanceof FunctionRef);
  assert.equal(await addTen.call(1), 11);
  assert.equal(await client.call("apply", addTen, 2), 12);
});

test("an object keeps its state until it is released", async () => {
  const tag = randomUUID();
  {
    await using counter = await client.call<ObjectRef>("Counter", 10, tag);
    assert.ok(counter instanceof ObjectRef && counter.methods.includes("increment"));
    assert.equal(await counter.call("increment"), 11);
    assert.equal(await counter.method("increment").options({ timeoutMs: 60_000 }).call(4), 15);
    await untilActive(tag, 1);
  }
  await untilActive(tag, 0);
});

test("a released ref and another client's are stale", async (t) => {
  const ref = await client.put(1);
  await assert.rejects(clientFor(t, server.address).call("echo", ref), StaleRef);
  await Promise.all([ref.release(), ref.release()]);
  await assert.rejects(ref.fetch(), StaleRef);
});

test("garbage collection and closing release refs", async () => {
  const [tag, owner] = [randomUUID(), connect(server.address)];
  const kept = await owner.call<ObjectRef>("Counter", 0, tag);
  await Promise.all(Array.from({ length: 50 }, () => owner.call("Counter", 0, tag).then(() => undefined)));
  await eventually(() => (collectGarbage(), client.call("active", tag)), 1);
  assert.equal(await kept.call("increment"), 1);
  await owner.close();
  await untilActive(tag, 0);
});

test("leaving a loop frees the refs that were never read, and only those", async () => {
  const tag = randomUUID();
  const read: ObjectRef[] = [];
  for await (const counter of await client.call<AsyncIterable<ObjectRef>>("counters", 1000, tag)) {
    if (read.push(counter) === 5) break;
  }
  await untilActive(tag, 5);
  assert.deepEqual(await Promise.all(read.map((counter) => counter.call("increment"))), [1, 2, 3, 4, 5]);
});

test("refs in a result that is too large to take are freed", async (t) => {
  const tag = randomUUID();
  const small = clientFor(t, server.address, { maxResultBytes: 1 << 20 });
  const counter = await small.call<ObjectRef>("Counter", 0, tag);
  await assert.rejects(small.call("echo", [counter, new Uint8Array(2 << 20)]), {
    name: "RemoteError",
    kind: "LimitExceeded",
    message: /maxResultBytes/,
  });
  await counter.release();
  await untilActive(tag, 0);
});

test("a lease opens with the first ref, and an idle client keeps it", async (t) => {
  const idle = clientFor(t, (await ownServer(t, ["--lease-seconds", "3"])).address);
  await idle.call("add", 1);
  assert.equal((await idle.status()).leases, 0);
  const ref = await idle.put("kept");
  await delay(7000);
  assert.equal(await ref.fetch(), "kept");
});
