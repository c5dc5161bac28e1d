import assert from "node:assert/strict";
import { randomBytes, randomUUID } from "node:crypto";
import { mkdtempSync, rmSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { after, test } from "node:test";

import { connect, NotFound, Tensor, UnsupportedValue } from "../src/index.js";
import { scriptedServer } from "./scripted.js";
import { clientFor, eventually, ownServer, relay, sharedServer } from "./servers.js";

const server = await sharedServer();
const client = connect(server.address);
after(() => client.close().then(() => server.stop()));

const newName = () => `test/${randomUUID()}`;
const noise = (mebibytes: number) => new Tensor(new Uint8Array(randomBytes(mebibytes << 20)));

test("versions are published, fetched, passed to calls and deleted", async () => {
  const named = client.named(newName());
  await assert.rejects(named.fetch(), NotFound);
  const first = {
    w: noise(9),
    b: new Tensor(Float32Array.of(1, 2)),
    none: new Tensor(new Int8Array()),
    note: "é".repeat(2000),
  };
  const published = [await named.publish(first), await named.publish(7)];
  assert.deepEqual(
    published.map(({ number }) => number),
    [1, 2],
  );
  assert.deepEqual(await named.versions(), published);
  assert.deepEqual([await named.at(1).fetch(), await named.fetch()], [first, 7]);
  assert.deepEqual(await named.at(1).fetch({ keys: ["note", "b"] }), { note: first.note, b: first.b });
  await assert.rejects(named.at(1).fetch({ keys: ["c"] }), NotFound);
  assert.deepEqual(await client.call("echo", [named, named.at(1)]), [7, first]);
  await assert.rejects(named.publish({ f: () => 1 }), UnsupportedValue);
  await named.delete();
  await assert.rejects(client.call("echo", named), NotFound);
});

test("a tag names a version, and a Version is held to its digest", async () => {
  const named = client.named(newName());
  const [first] = [await named.publish("one"), await named.publish("two")];
  assert.equal((await named.tag("best", first)).number, 1);
  assert.deepEqual([await named.at("best").fetch(), await client.call("echo", named.at("best"))], ["one", "one"]);
  await named.tag("best", 2);
  assert.deepEqual(
    (await named.versions()).map(({ tags = [] }) => tags),
    [[], ["best"]],
  );
  await named.untag("best");
  const other = { ...first, digest: `blake3:${"0".repeat(64)}` };
  for (const missing of [named.at("best"), named.at(other)]) {
    await assert.rejects(missing.fetch(), NotFound);
    await assert.rejects(client.call("echo", missing), NotFound);
  }
  await assert.rejects(named.tag("best", other), NotFound);
  await assert.rejects(named.untag("best"), NotFound);
  assert.throws(() => named.at("7"), RangeError);
  await named.delete();
});

test("only what is new or wanted travels", async (t) => {
  const link = await relay(t, server.address);
  const named = clientFor(t, link.address).named(newName());
  const [frozen, head] = [noise(12), noise(1)];
  await named.publish({ frozen, head: noise(1) });
  const before = link.bytes();
  await named.publish({ head, frozen });
  assert.deepEqual(await named.fetch({ keys: ["head"] }), { head });
  assert.ok(link.bytes() - before < 3 << 20, `${link.bytes() - before} bytes`);
  assert.deepEqual(await named.fetch(), { head, frozen });
  await assert.rejects(
    clientFor(t, server.address, { maxResultBytes: 1 << 20 })
      .named(named.name)
      .fetch(),
    /some keys/,
  );
  await named.delete();
});

test("a transfer that is cut goes on, and makes one version", async (t) => {
  const link = await relay(t, server.address);
  const named = clientFor(t, link.address).named(newName());
  const value = noise(96);
  const cutMidway = async <Result>(transfer: Promise<Result>) => {
    link.cutAfter(60 << 20);
    const result = await transfer;
    assert.equal(link.cuts(), ++cuts);
    return result;
  };
  let cuts = 0;
  const version = await cutMidway(named.publish(value));
  assert.deepEqual(await named.versions(), [version]);
  assert.deepEqual(await cutMidway(named.fetch()), value);
  await named.delete();
});

test("a watch gives the newest, then each newer one, across a restart", async (t) => {
  const store = mkdtempSync(join(tmpdir(), "packcall-"));
  t.after(() => rmSync(store, { recursive: true }));
  const first = await ownServer(t, ["--store", store]);
  const named = clientFor(t, first.address).named("policy");
  for (const value of [1, 2]) await named.publish(value);
  const [controller, seen] = [new AbortController(), [] as number[]];
  const watching = (async () => {
    for await (const { number } of named.watch({ signal: controller.signal })) seen.push(number);
  })();
  await eventually(() => seen, [2]);
  await first.stop();
  await ownServer(t, ["--store", store], first.address);
  const other = clientFor(t, first.address).named("policy");
  for (const value of [3, 4]) await other.publish(value);
  await eventually(() => seen, [2, 3, 4]);
  controller.abort();
  await assert.rejects(watching, { name: "Cancelled" });
});

test("a server without named values is not sent one", async (t) => {
  const old = clientFor(t, (await scriptedServer(t, (peer) => peer.accept())).address);
  for (const use of [() => old.call("f", old.named("a")), () => old.named("a").publish(1)]) {
    await assert.rejects(use(), { name: "BadArgument", message: /does not support "named"/ });
  }
});
