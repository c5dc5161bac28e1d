import assert from "node:assert/strict";
import { randomUUID } from "node:crypto";
import { after, test } from "node:test";

import * as packcall from "../src/index.js";
import { clientFor, collect, eventually, ownServer, relay, sharedServer } from "./servers.js";

const server = await sharedServer();
const client = packcall.connect(server.address);
after(() => client.close().then(() => server.stop()));

const untilActive = (tag: string, count: number) => eventually(() => client.call("active", tag), count);

test("a keyed call runs once, for any client, and only with the same arguments", async (t) => {
  const [tag, key] = [randomUUID(), randomUUID()];
  const tallies = [client, client, clientFor(t, server.address)].map((each) => each.function("tally").options({ key }));
  assert.deepEqual(await Promise.all(tallies.map((tally) => tally.call(tag))), [1, 1, 1]);
  assert.equal(await client.call("tally", tag), 2);
  const keyed = client.function("tally").options({ key });
  await assert.rejects(keyed.call("another"), packcall.BadArgument);
  await assert.rejects(keyed.options({ key: "" }).call(tag), RangeError);
  assert.throws(() => keyed.timer(), /key/);
  assert.throws(() => keyed.map([tag]), /key/);
});

test("a keyed call and a wait for a job outlast a cut link", async (t) => {
  const link = await relay(t, server.address);
  const tally = clientFor(t, link.address).function("tally");
  const [keyed, spawned] = [randomUUID(), randomUUID()];
  const results = [tally.options({ key: keyed }).call(keyed, 3), (await tally.spawn(spawned, 3)).result()];
  await untilActive(keyed, 1);
  link.cut();
  assert.deepEqual(await Promise.all(results), [1, 1]);
});

test("a server that has restarted with no store does not run a keyed call again", async (t) => {
  const first = await ownServer(t);
  const own = clientFor(t, first.address);
  const lost = assert.rejects(own.function("tally").options({ key: "k" }).call("tag", 600), packcall.OutcomeUnknown);
  await eventually(() => own.call("active", "tag"), 1);
  await first.stop();
  await ownServer(t, [], first.address);
  await lost;
  await assert.rejects(own.function("tally").options({ key: "k" }).call("tag", 600), packcall.OutcomeUnknown);
  assert.equal(await clientFor(t, first.address).call("tally", "tag"), 1);
});

test("a job outlives its client, and is found by its id", async (t) => {
  const maker = clientFor(t, server.address);
  const { id } = await maker.function("add").spawn(1, 2);
  const failing = await maker.function("fail").spawn("oops");
  await maker.close();
  assert.equal(await client.job(id).result(), 3);
  const { state, function: name, ended, error } = await client.job(id).status();
  assert.deepEqual([state, name, ended instanceof Date, error], ["done", "add", true, undefined]);
  assert.ok((await client.jobs()).some((job) => job.id === id));
  await assert.rejects(client.job(failing.id).result(), { name: "RemoteError", message: "oops" });
  for (const unknown of ["nothing", id.slice(0, -4) + "0000"].map((other) => client.job(other))) {
    await assert.rejects(unknown.status(), { name: "NotFound", ran: undefined });
    await assert.rejects(unknown.result(), { name: "NotFound", ran: undefined });
  }
});

test("a job shows its reports, and keeps logs if it is asked to", async () => {
  const job = await client.function("report").options({ logs: true }).spawn(5, 0.1);
  const steps = (await collect(job.watch())).map(({ step }) => step as number);
  assert.deepEqual([steps.at(-1), steps], [5, [...new Set(steps)].sort()]);
  assert.deepEqual([(await job.status()).report, await job.logs()], [{ step: 5 }, ""]);
  await assert.rejects(client.function("add").options({ logs: true }).call(1), /use spawn/);
  await assert.rejects(
    client
      .function("report")
      .options({ onReport: () => undefined })
      .spawn(3),
    /use job.watch/,
  );
});

test("a wait's timeout leaves the job alone, and cancelling or its own timeout ends it", async () => {
  const tag = randomUUID();
  const job = await client.function("sleep").spawn(600, tag);
  await untilActive(tag, 1);
  await assert.rejects(job.result({ timeoutMs: 100 }), packcall.DeadlineExceeded);
  assert.equal((await job.status()).state, "running");
  assert.equal((await job.cancel()).state, "cancelled");
  await assert.rejects(job.result(), packcall.Cancelled);
  await untilActive(tag, 0);
  const limited = client.function("sleep").options({ timeoutMs: 3000 }).spawn(600);
  await assert.rejects(async () => (await limited).result(), packcall.DeadlineExceeded);
  const keyed = client.function("sleep").options({ key: tag, timeoutMs: 1000 });
  await assert.rejects(keyed.call(600, tag), packcall.DeadlineExceeded);
  await untilActive(tag, 0);
});
