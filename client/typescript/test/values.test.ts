import assert from "node:assert/strict";
import { createHash, randomFillSync } from "node:crypto";
import { after, test } from "node:test";
import { runInNewContext } from "node:vm";

import {
  Complex,
  connect,
  DType,
  Engine,
  Extension,
  Float,
  keywords,
  registerType,
  Tensor,
  tuple,
} from "../src/index.js";
import { HELLO, scriptedServer } from "./scripted.js";
import { clientFor, collect, sharedServer } from "./servers.js";

const server = await sharedServer();
const client = connect(server.address);
after(() => client.close().then(() => server.stop()));

test("Python sees what a JavaScript user means", async () => {
  const values = [1, 1.5, new Float(1), -0, 2 ** 53, 2n ** 63n, undefined, Buffer.from("a"), tuple(1), { a: [true] }];
  const seen = "[1, 1.5, 1.0, -0.0, 9007199254740992.0, 9223372036854775808, None, b'a', (1,), {'a': [True]}]";
  assert.equal(await client.call("describe", values), seen);
  assert.equal(await client.call("describe", Int16Array.of(1, 2)), "array([1, 2], dtype=int16)");
});

test("a long list or a wide dict means what its items do", async () => {
  const kinds = [
    ...[1, -(2 ** 40), 0.5, -0, NaN, true, null, undefined, "", "\ufeffé", "a\0b", 2n ** 63n, new Float(2)],
    ...[[], [1, [2.5, "x"]], tuple(1), {}, { a: 1, b: [null] }, { b: 1, a: 2 }, new Date(0), Int8Array.of(1)],
    JSON.parse('{"__proto__": 1, "7": 2}') as unknown,
  ];
  const times = (count: number, make: (index: number) => unknown) => Array.from({ length: count }, (_, n) => make(n));
  const lists = [
    ...kinds.map((kind) => times(300, () => kind)),
    times(3000, (n) => kinds[n % kinds.length]),
    times(300, (n) => ({ id: n, tags: times(n % 3, String), score: n / 2, inner: { any: kinds[n % kinds.length] } })),
  ];
  for (const list of lists) {
    // Alone, each is too short for a column.
    const items = await collect(client.function("describe").map<string>(list));
    assert.equal(await client.call("describe", list), `[${items.join(", ")}]`);
    assert.deepEqual(await client.call("echo", list), await collect(client.function("echo").map(list)));
  }
  const wide = Object.fromEntries(times(500, (n) => [`key ${n}`, n % 2 ? n : [n]]) as [string, unknown][]);
  assert.deepEqual(await client.call("echo", wide), wide);

  const loop: unknown[] = [];
  loop.push(...times(100, () => loop));
  await assert.rejects(client.call("echo", loop), /holds itself/);
  const spoilt = times(100, (n) => ({ text: n === 70 ? "\ud800" : "" }));
  await assert.rejects(client.call("echo", spoilt), /at args\[0\]\[70\]\["text"\]: .*lone surrogate/);
});

test("columns go only to a server that reads them", async (t) => {
  for (const features of [[], ["columns"]]) {
    const { address } = await scriptedServer(t, async (peer) => {
      peer.send({ hello: { ...HELLO.hello, features } });
      const text = (await peer.receive("call")).arguments?.values[0]?.kind.case ?? "";
      peer.send({ result: { payload: { values: [{ text }] } } });
    });
    assert.equal(await clientFor(t, address).call("f", Array(100).fill(1)), features.length > 0 ? "column" : "list");
  }
});

test("dates, sets and big ints are Python's own", async () => {
  const values = [new Date("0001-02-03T04:05:06.007Z"), new Set([new Set([1])]), -(2n ** 64n)];
  const seen = "datetime.datetime(1, 2, 3, 4, 5, 6, 7000, tzinfo=datetime.timezone.utc), {frozenset({1})}";
  assert.equal(await client.call("describe", values), `[${seen}, -18446744073709551616]`);
  const others = [2n ** (2n ** 20n) - 1n, new Map([[new Date(-1), new Set([tuple(1, "a"), null, 2n ** 70n])]])];
  assert.deepEqual(await client.call("echo", [values, others]), [values, others]);
  await assert.rejects(client.call("echo", new Set([1, true])), { name: "UnsupportedValue" });
});

test("a Date goes back with its zone and microseconds, unless it was changed", async () => {
  const paris = tuple("1900-01-01T00:00:00.000999+00:09:21", "Europe/Paris", false, null);
  const date = await client.call<Date>("echo", new Extension("packcall.datetime", paris));
  assert.equal(date.toISOString(), "1899-12-31T23:50:39.000Z");
  assert.match(await client.call("describe", date), /\(1900, 1, 1, 0, 0, 0, 999, .*Paris/);
  date.setUTCFullYear(2000);
  assert.match(await client.call("describe", date), /\(2000, 12, 31, 23, 50, 39, .*utc/);
});

test("keywords go last", async () => {
  assert.deepEqual(await client.call("arguments", 1, { a: 2 }, keywords({ b: 3 })), [tuple(1, { a: 2 }), { b: 3 }]);
});

test("a view sends only its own elements", async () => {
  const view = Float32Array.from({ length: 1000 }, (_, index) => index).subarray(100, 700);
  const doubled = view.map((element) => element * 2);
  assert.deepEqual(await client.call("scale", new Tensor(view, [20, 30])), new Tensor(doubled, [20, 30]));
});

test("a 64 MiB tensor goes both ways", async () => {
  const data = randomFillSync(new Uint32Array((16 << 20) + 3));
  const hash = (array: Uint32Array) => createHash("sha256").update(array).digest("hex");
  assert.equal(await client.call("sha256", data), hash(data));
  assert.equal(hash((await client.call<Tensor<Uint32Array>>("echo", data)).data), hash(data));
});

const large: Record<string, () => unknown> = {
  "a long text": () => "\ufeffé中😀".repeat(1 << 19),
  "long bytes": () => randomFillSync(new Uint8Array(5 << 20)),
  "a tensor of many texts": () => new Tensor(Array.from({ length: 200_000 }, (_, index) => `é${index}`)),
  "5,000 tensors of 2 KiB": () =>
    Array.from({ length: 5000 }, (_, index) => new Tensor(new Int32Array(512).fill(index))),
  "a tree past the largest message, with a body": () => [
    Array.from({ length: 500_000 }, (_, index) => index + 0.5),
    new Uint8Array(2000).fill(7),
  ],
};
for (const [name, make] of Object.entries(large)) {
  test(`${name} comes back equal`, async () => {
    const value = make();
    assert.deepEqual(await client.call("echo", value), value);
  });
}

test("a registered type travels by value", async () => {
  class Point {
    constructor(readonly x: number) {}
  }
  const unpack = (x: number) => {
    if (x < 0) throw new RangeError("negative");
    return new Point(x);
  };
  registerType("test.point", Point, (point) => point.x, unpack);
  assert.deepEqual(await client.call("echo", [new Point(1)]), [new Point(1)]);
  await assert.rejects(client.call("echo", new Extension("test.point", -1)), {
    name: "RemoteError",
    kind: "UnsupportedValue",
    message: /unpacking "test.point" failed: RangeError: negative/,
  });
  assert.throws(() => registerType("test.point", Date, Number, () => new Date()), /already registered/);
});

const cycle: unknown[] = [];
cycle.push({ again: cycle });
const transferred = new Tensor(new Float32Array(2));
structuredClone(transferred.data, { transfer: [transferred.data.buffer] });
const unsupported: [unknown, RegExp][] = [
  [{ when: [/now/] }, /^at args\[0\]\["when"\]\[0\]: cannot send an instance of RegExp; .*registerType/],
  [-(2n ** (2n ** 20n)), /more than 1048576 bits/],
  [new Date(NaN), /Date is invalid/],
  [new Date("+010000-01-01"), /years 1 to 9999/],
  [new Set([{}]), /member or a Map's key cannot/],
  [Symbol(), /symbol/],
  ["\ud800", /lone surrogate/],
  [new Tensor(["\ud800"]), /lone surrogate/],
  [cycle, /^at args\[0\]\[0\]\["again"\]: the value holds itself/],
  [Array.from({ length: 31 }).reduce((inner) => [inner], null), /more than 30 deep/],
  [new Map([[tuple([1]), 2]]), /key cannot be or hold an instance of Array/],
  [new ArrayBuffer(1), /Uint8Array/],
  [Promise.resolve(), /await it/],
  [[keywords({})], /keywords go last/],
  [new Engine("cpu", -1), /index/],
  [new Tensor(Uint8Array.of(2), [1], "bool"), /0 and 1/],
  [new Tensor(Uint8Array.of(0x11), [1], "int4"), /padded/],
  [transferred, /needs 8 bytes, got 0/],
];
test("what cannot travel is refused with its path, and the client stays usable", async () => {
  for (const [value, message] of unsupported) {
    await assert.rejects(client.call("echo", value), { name: "UnsupportedValue", message });
  }
  assert.equal(await client.call("add", 1), 2);
});

test("a Tensor checks its data against its shape and dtype", () => {
  assert.throws(() => new Tensor(new Float32Array(5), [2, 3]), /needs 24 bytes, got 20/);
  assert.throws(() => new Tensor(new Float32Array(1), [-1, -1]), /whole number/);
  assert.throws(() => new Tensor(new Float32Array(1), [2], "float16"), /needs a Uint16Array/);
  assert.throws(() => new Tensor(["a"], [2]), /needs 2 elements/);
  assert.throws(() => new Tensor([1, 2] as never), /typed array/);
  assert.throws(() => new DType("toString" as never), /no dtype is named/);
});

test("values from another context, as under Jest, are what they look like", async () => {
  const source = "({ a: [new Map([[1, Uint8Array.of(97)]]), Int16Array.of(1)] })";
  assert.equal(await client.call("describe", runInNewContext(source)), "{'a': [{1: b'a'}, array([1], dtype=int16)]}");
  const tensors = ["Float32Array.of(1)", "[Uint8Array.of(1)]"].map(
    (data) => new Tensor(runInNewContext(data) as never),
  );
  assert.deepEqual(await client.call("echo", tensors), [
    new Tensor(Float32Array.of(1)),
    new Tensor([Uint8Array.of(1)]),
  ]);
  await assert.rejects(client.call("echo", runInNewContext("new (class Own {})()")), /instance of Own/);
});

test("a canvas's pixels are a uint8 tensor", async () => {
  const pixels = Uint8ClampedArray.of(1, 2, 3, 4);
  const expected = [[4], [1, 1, 4]].map((shape) => new Tensor(Uint8Array.from(pixels), shape));
  assert.deepEqual(await client.call("echo", [pixels, new Tensor(pixels, [1, 1, 4])]), expected);
});

test("a buffer that is transferred fails its call, before it or during it", async () => {
  const transfer = ({ buffer }: { buffer: ArrayBuffer }) => structuredClone(buffer, { transfer: [buffer] });
  const refused = { name: "UnsupportedValue", message: /transferred/ };
  for (const array of [new Uint8Array(5), new Uint8Array(5 << 20), new Float32Array(5), new Float32Array(1 << 20)]) {
    const call = client.call("echo", [array, new Uint8Array(2000)]);
    transfer(array);
    await assert.rejects(call, refused);
    await assert.rejects(client.call("echo", array), refused);
  }
  assert.equal(await client.call("add", 1), 2);
});

test("a wrapper refuses contents that would arrive as something else", () => {
  assert.throws(() => keywords(new Map([["b", 2]]) as never), { message: "expected Object for keywords, got Map" });
  assert.throws(() => new Float("one" as never), /expected Number for a Float, got String/);
  assert.throws(() => new Complex(1, undefined as never), /imaginary part, got Undefined/);
  assert.throws(() => new Engine(0 as never), /an Engine's kind/);
  assert.throws(() => new Extension(null as never, 1), /an Extension's name/);
});
