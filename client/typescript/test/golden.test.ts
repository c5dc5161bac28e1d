import assert from "node:assert/strict";
import { after, test, type TestContext } from "node:test";
import { inspect } from "node:util";

import { fromBinary, type JsonObject } from "@bufbuild/protobuf";

import { ValueSchema } from "../src/generated/packcall/v1/value_pb.js";
import { Extension, PackcallError, RemoteError } from "../src/index.js";
import { fromHex, load, native, resultFrame, valueBytes, type Case, type Message } from "./golden.js";
import { scriptedServer, type Peer } from "./scripted.js";
import { clientFor, collect, sharedServer } from "./servers.js";

const server = await sharedServer();
after(() => server.stop());

/** deepEqual ignores the order of keys, and printing does not. */
function assertSame(actual: unknown, expected: unknown): void {
  assert.deepEqual(actual, expected);
  assert.equal(inspect(actual, { depth: null }), inspect(expected, { depth: null }));
}

function codeOf(name: string): string {
  return name.replace(/(?<=[a-z])(?=[A-Z])/g, "_").toUpperCase();
}

/** Answers one call with `reply`, and checks the outcome. */
async function check(t: TestContext, golden: Case, aboutPayload: boolean, reply: (peer: Peer) => unknown) {
  const { address } = await scriptedServer(t, async (peer) => {
    await peer.accept();
    await reply(peer);
  });
  const items: unknown[] = [];
  const outcome = (async () => {
    const result = await clientFor(t, address).call<unknown>("anything");
    return Symbol.asyncIterator in Object(result) ? collect(result as AsyncIterable<unknown>, items) : result;
  })();
  const { errors, means } = golden;
  if (errors) {
    await assert.rejects(outcome, (error) => {
      assert.ok(error instanceof PackcallError);
      // A result that cannot be delivered is from a function that did run.
      const restated = aboutPayload && error.name !== "ProtocolError";
      const code = codeOf(restated && error instanceof RemoteError ? error.kind : error.name);
      assert.ok(errors.includes(code) && (!restated || error instanceof RemoteError), inspect(error));
      return true;
    });
    if (golden.remote) await assert.rejects(outcome, golden.remote);
  } else {
    const result = await outcome;
    if (means !== undefined) assertSame(result, native(means));
  }
  assertSame(items, native(golden.items ?? []));
}

for (const golden of load<{ wire: Message; receive_only?: boolean }>("values")) {
  const { name, wire, means } = golden;
  test(`receives ${name}`, (t) => check(t, golden, true, (peer) => peer.send(resultFrame(valueBytes(wire)))));
  if (means === undefined || golden.receive_only) continue;

  test(`sends ${name}`, async (t) => {
    let sent: unknown;
    const { address } = await scriptedServer(t, async (peer) => {
      sent = (await peer.accept()).arguments?.values;
      peer.send(resultFrame(valueBytes({ none: {} })));
    });
    await clientFor(t, address).call("anything", native(means, "sent"));
    assert.deepEqual(sent, [fromBinary(ValueSchema, Buffer.from(valueBytes(wire)))]);
  });

  test(`echoes ${name} through Python`, async (t) => {
    assertSame(await clientFor(t, server.address).call("echo", native(means, "sent")), native(means));
  });
}

interface Datetime {
  fields: [number, number, number, number, number, number, number];
  offset: number | null;
}
type WellKnown = Partial<{ int: string; set: string[]; frozenset: string[]; datetime: Datetime }>;

/** Undefined where this client keeps the Extension. */
function wellKnown({ int, set, frozenset, datetime }: WellKnown): unknown {
  if (int) return BigInt(int);
  if (set ?? frozenset) return new Set(set ?? frozenset);
  if (typeof datetime?.offset !== "number") return undefined;
  const [year, month, day, hour, minute, second, microsecond] = datetime.fields;
  return new Date(Date.UTC(year, month - 1, day, hour, minute, second - datetime.offset, microsecond / 1000));
}

for (const { name, wire, means, errors } of load<{ wire: Message }>("well_known")) {
  const reply = (peer: Peer) => peer.send(resultFrame(valueBytes(wire)));
  // A Date needs only the offset, so this client does not look a zone up.
  if (errors && /^(int|set|datetime) /.test(name) && !/zone's|unknown zone|zone is/.test(name)) {
    test(`refuses ${name}`, (t) => check(t, { name, errors }, true, reply));
  }
  if (!means) continue;

  test(`receives ${name}`, async (t) => {
    const { address } = await scriptedServer(t, (peer) => peer.accept().then(() => reply(peer)));
    const [result, expected] = [await clientFor(t, address).call("anything"), wellKnown(means as WellKnown)];
    if (expected === undefined) assert.ok(result instanceof Extension);
    else assert.deepEqual(result, expected);
  });
}

for (const golden of load<{ payload: JsonObject; chunks: JsonObject[] }>("payloads")) {
  const frames = [{ result: { payload: golden.payload } }, ...golden.chunks.map((chunk) => ({ chunk }))];
  test(`receives a payload: ${golden.name}`, (t) => check(t, golden, true, (peer) => peer.send(...frames)));
}

for (const golden of load<{ wire?: Message; payload: JsonObject; chunks: JsonObject[] }>("columns")) {
  const { wire, payload, chunks } = golden;
  const frames = wire
    ? [resultFrame(valueBytes(wire))]
    : [{ result: { payload } }, ...chunks.map((chunk) => ({ chunk }))];
  test(`receives a column: ${golden.name}`, (t) => check(t, golden, true, (peer) => peer.send(...frames)));
}

for (const golden of load<{ frames: Message[]; status?: "UNAVAILABLE" }>("server_frames")) {
  test(`is answered with ${golden.name}`, (t) =>
    check(t, golden, false, async (peer) => {
      let credit = Infinity;
      for (const frame of golden.frames) {
        if (typeof frame !== "string" && "iteration" in frame) credit = 0;
        if (typeof frame !== "string" && "items" in frame) {
          credit = (credit || (await peer.receive("credit")).items) - 1;
        }
        peer.send(typeof frame === "string" ? fromHex(frame) : frame);
      }
      peer.end(golden.status);
    }));
}
