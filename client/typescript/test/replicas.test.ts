import assert from "node:assert/strict";
import { mkdtempSync, rmSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { test, type TestContext } from "node:test";

import * as packcall from "../src/index.js";
import { scriptedServer } from "./scripted.js";
import { clientFor, collect, eventually, ownServer, relay, type Server } from "./servers.js";

const range = (count: number) => [...Array(count).keys()];

async function twoReplicas(t: TestContext, flags: string[] = []) {
  const servers = await Promise.all([ownServer(t, flags), ownServer(t, flags)]);
  const addresses = servers.map(({ address }) => address);
  const each = addresses.map((address) => clientFor(t, address));
  /** How often `tally` has run with the tag on each. Asking counts too. */
  const tallies = (tag: string) => Promise.all(each.map(async (one) => (await one.call<number>("tally", tag)) - 1));
  return { servers, addresses, client: clientFor(t, addresses), tallies };
}

/** A running call keeps it draining. */
async function drain(t: TestContext, server: Server) {
  const own = clientFor(t, server.address);
  own.call("sleep", 600, "draining").catch(() => undefined);
  await eventually(() => own.call("active", "draining"), 1);
  void server.stop("SIGTERM");
  await eventually(async () => (await own.status()).state, "draining");
}

test("two replicas", async (t) => {
  const { servers, addresses, client, tallies } = await twoReplicas(t);

  await t.test("both get calls", async () => {
    await eventually(async () => {
      const tag = crypto.randomUUID();
      for (let calls = 0; calls < 4; calls++) await client.call("tally", tag);
      return tallies(tag);
    }, [2, 2]);
  });

  await t.test("a call follows its refs, and stored values stay together", async () => {
    const counters = await Promise.all([0, 10].map((start) => client.call<packcall.ObjectRef>("Counter", start)));
    for (const step of [1, 2, 3]) {
      assert.deepEqual(await Promise.all(counters.map((counter) => counter.call("increment"))), [step, 10 + step]);
    }
    await assert.rejects(client.call("echo", counters), { name: "BadArgument", message: /cannot go to another/ });
    const stored = await Promise.all(range(6).map((number) => client.put(number)));
    assert.deepEqual(await client.call("echo", stored), range(6));
    const kept = await Promise.all(range(6).map((n) => client.function("echo").options({ keep: true }).call(n)));
    assert.deepEqual(await collect(client.function("add").map(kept, range(6))), [0, 2, 4, 6, 8, 10]);
  });

  await t.test("a key is refused, since they share no store, but a job is found", async (t) => {
    await assert.rejects(client.function("add").options({ key: "k" }).call(1), /share no store/);
    const jobs = await Promise.all(addresses.map((address, n) => clientFor(t, address).function("add").spawn(n)));
    assert.deepEqual(await Promise.all(jobs.map(({ id }) => clientFor(t, addresses).job(id).result())), [1, 2]);
    const listed = (await client.jobs()).map(({ id }) => id);
    for (const { id } of jobs) assert.ok((await client.job(id).status()).state === "done" && listed.includes(id));
    await assert.rejects(client.job("nothing").result(), packcall.NotFound);
    await assert.rejects(client.job("nothing").status(), packcall.NotFound);
  });

  await t.test("a publish reaches both under one number", async (t) => {
    const [first, second] = addresses.map((address) => clientFor(t, address).named("policy"));
    await second?.publish("ahead");
    assert.equal((await client.named("policy").publish("both")).number, 2);
    assert.deepEqual([await first?.at(2).fetch(), await second?.at(2).fetch()], ["both", "both"]);
    const large = new packcall.Tensor(new Uint8Array(40 << 20).fill(1));
    await client.named("policy").publish(large);
    assert.deepEqual(await client.named("policy").fetch(), large);
    await client.named("policy").delete();
    for (const named of [first, second]) await assert.rejects(async () => named?.versions(), packcall.NotFound);
    await second?.publish("on one");
    await client.named("policy").delete();
  });

  await t.test("no call fails while one drains, or after it has gone", async (t) => {
    const state = { isBusy: true };
    const loops = range(4).map(async () => {
      while (state.isBusy) assert.deepEqual(await collect(client.function("add").map(range(50), range(50))), doubles);
    });
    const doubles = range(50).map((number) => number * 2);
    await drain(t, servers[0]);
    for (const number of range(140)) assert.equal(await client.call("add", number), number + 1);
    state.isBusy = false;
    await Promise.all(loops);
    await servers[0].stop();
    assert.equal(await (await client.put(1)).fetch(), 1);
    assert.equal((await clientFor(t, addresses).status()).state, "serving");
  });

  await t.test("a publish says where it is missing", async () => {
    await assert.rejects(client.named("policy").publish(1), (error) => {
      assert.ok(error instanceof packcall.PartlyDone);
      assert.deepEqual([error.done, Object.keys(error.failed)], [[servers[1].address], [servers[0].address]]);
      return error.version?.number === 5;
    });
  });

  await t.test("one that has come back gets calls again", async (t) => {
    const again = clientFor(t, (await ownServer(t, [], servers[0].address)).address);
    await eventually(async () => {
      await client.call("Counter", 0, "again");
      return (await again.status()).leases;
    }, 1);
  });
});

test("behind one address, a new connection leads past a replica that drains", async (t) => {
  const servers = await Promise.all([ownServer(t), ownServer(t)]);
  const proxy = await relay(t, ...servers.map(({ address }) => address));
  const client = clientFor(t, proxy.address);
  const ref = await client.put(1);
  await drain(t, servers[0]);
  assert.deepEqual(await Promise.all(range(140).map((number) => client.call("add", number, 0))), range(140));
  await assert.rejects(ref.fetch(), { name: "Unavailable", reason: "draining", ran: false });
  await ref.release();
  assert.equal((await clientFor(t, servers[0].address).status()).refs, 0);
});

test("a lone server that drains is not sent a crowd of connections for each call", async (t) => {
  const server = await ownServer(t);
  const link = await relay(t, server.address);
  const client = clientFor(t, link.address);
  await drain(t, server);
  for (const number of range(30)) await assert.rejects(client.call("add", number), { reason: "draining" });
  assert.ok(link.connections() < 100, `${link.connections()} connections`);
});

test("a replica that is mute delays no call, and one that freezes is left", async (t) => {
  const { addresses } = await twoReplicas(t);
  const mute = await scriptedServer(t, () => undefined);
  const link = await relay(t, addresses[1] ?? "");
  const client = clientFor(t, [mute.address, addresses[0] ?? "", link.address], { timeoutMs: 20_000 });
  await eventually(async () => (await client.call("add", 1)) === 2 && link.bytes() > 2000, true);
  link.mute();
  const add = client.function("add").options({ timeoutMs: 500 });
  await eventually(() => Promise.all(range(8).map((n) => add.call(n, 0).catch(String))), range(8));
});

test("only a call that did not run goes to another replica", async (t) => {
  const calls: string[] = [];
  const errors = {
    busy: { code: "ERROR_CODE_UNAVAILABLE", reason: "busy", ran: false },
    crashed: { code: "ERROR_CODE_WORKER_CRASHED" },
    ran: { code: "ERROR_CODE_UNAVAILABLE", ran: true },
  };
  const replicas = await Promise.all(
    range(2).map(() =>
      scriptedServer(t, async (peer) => {
        let call = await peer.accept();
        for (; calls.push(call.function) && call.function !== "cut"; call = await peer.receive("call")) {
          peer.send({ failure: { error: errors[call.function as keyof typeof errors] } });
        }
        peer.end("INTERNAL");
      }),
    ),
  );
  const client = clientFor(
    t,
    replicas.map(({ address }) => address),
  );
  await assert.rejects(client.call("busy"), { name: "Unavailable", reason: "busy", ran: false });
  await assert.rejects(client.call("crashed"), { name: "WorkerCrashed", ran: undefined });
  await assert.rejects(client.call("ran"), { ran: true });
  await assert.rejects(client.call("cut"), packcall.OutcomeUnknown);
  assert.deepEqual(calls, ["busy", "busy", "crashed", "ran", "cut"]);
});

test("among replicas with one store, a key runs once, and a named value is changed once", async (t) => {
  const store = mkdtempSync(join(tmpdir(), "packcall-"));
  const { client, tallies } = await twoReplicas(t, ["--store", store]);
  t.after(() => rmSync(store, { recursive: true }));
  const tally = client.function("tally").options({ key: "k" });
  for (let calls = 0; calls < 4; calls++) assert.equal(await tally.call("keyed"), 1);
  assert.deepEqual((await tallies("keyed")).sort(), [0, 1]);
  const policy = client.named("policy");
  const version = await policy.publish("one");
  await policy.tag("best", version);
  assert.deepEqual(await policy.versions(), [{ ...version, tags: ["best"] }]);
  await policy.untag("best");
  await policy.delete();
});
