import assert from "node:assert/strict";
import { after, test, type TestContext } from "node:test";
import { inspect } from "node:util";

import { fromBinary, type JsonObject } from "@bufbuild/protobuf";

import { ValueSchema } from "../src/generated/packcall/v1/value_pb.js";
import { PackcallError, RemoteError } from "../src/index.js";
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

for (const golden of load<{ payload: JsonObject; chunks: JsonObject[] }>("payloads")) {
  const frames = [{ result: { payload: golden.payload } }, ...golden.chunks.map((chunk) => ({ chunk }))];
  test(`receives a payload: ${golden.name}`, (t) => check(t, golden, true, (peer) => peer.send(...frames)));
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
