// Calls tests/stubs/served.py through the module that `packcall stubs` writes for it.

import assert from "node:assert/strict";

import { connect, keywords, Ref, Tensor } from "packcall";

import { apiOf } from "./api.js";

await using client = connect(process.argv[2]);
const api = apiOf(client);

const sums: number[] = [await api.add(1), await api.add(1, keywords({ b: 2 })), await api.add(await client.put(3), 1)];
for await (const sum of api.add.map([4])) sums.push(sum);
assert.deepEqual(sums, [2, 3, 4, 5]);

const scaled: Tensor<Float32Array> = await api["math.scale"]([1], keywords({ factor: 3 }));
assert.deepEqual(scaled.data, Float32Array.of(3));
const kept: Ref = await api.list.options({ keep: true })(["ab"]);
assert.deepEqual(await kept.fetch(), [2]);

const tree = await api.grow([{ size: 1, mode: "exact", children: [{ size: 2 }] }]);
assert.equal((await api.grow([tree])).children[0].children[0].mode, "exact");
for await (const day of await api.days("2026-10-25", 1)) assert.equal(day.value, "2026-10-25");

await using counter = await api.Counter(10);
const count: number = await counter.call("increment", keywords({ by: 2 }));
assert.deepEqual([count, await counter.call("count.get"), await api.read(counter)], [12, 12, 12]);

const awkward = [api.awkward.class(), api.awkward.__proto__(), api.awkward['q"); throw 1; // \\ é']()];
assert.deepEqual(await Promise.all(awkward), ["class", "__proto__", 'q"); throw 1; // \\ é']);
assert.equal(await api.spread(1, "a", "b", keywords({ new: true, other: 1 })), 2);

export async function refused(): Promise<void> {
  // @ts-expect-error: not a number
  await api.add("1");
  // @ts-expect-error: too few
  await api.add();
  // @ts-expect-error: no such keyword
  await api.add(1, keywords({ b: 2, c: 2 }));
  // @ts-expect-error: it is keyword-only
  await api["math.scale"]([1], 3);
  // @ts-expect-error: not a member of the enum
  await api.grow([{ size: 1, mode: "slow" }]);
  // @ts-expect-error: no such method
  await counter.call("decrement");
  // @ts-expect-error: a required keyword is missing
  await api.spread(1);
}
