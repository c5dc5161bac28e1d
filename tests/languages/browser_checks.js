// Runs in Chromium, against packcall_server.conformance. Each check returns what the test compares.

import * as packcall from "packcall/web";

const { connect, keywords, Tensor } = packcall;

async function collect(iterable) {
  const items = [];
  for await (const item of iterable) items.push(item);
  return items;
}

async function untilActive(client, tag, count) {
  while ((await client.call("active", tag)) !== count) await new Promise((resolve) => setTimeout(resolve, 20));
}

const failure = (promise) => promise.then(String, ({ name, ran }) => [name, ran ?? null]);

const checks = {
  async values(client) {
    const value = { text: "\ufeffé😀".repeat(500), big: 2n ** 70n, when: new Date(0), list: [...Array(5000).keys()] };
    const echoed = await client.call("echo", value);
    return [
      await client.call("add", 1, keywords({ b: 2 })),
      Object.keys(value).filter((key) => `${echoed[key]}` !== `${value[key]}`),
    ];
  },

  async tensors(client) {
    const numbers = new Float32Array(16 << 20).map((_, index) => index % 1000);
    const { shape, data } = await client.call("scale", new Tensor(numbers, [4096, 4096]), 2);
    return [shape, data.every((number, index) => number === 2 * numbers[index])];
  },

  async generators(client) {
    const items = await collect(await client.call("count", 100));
    for await (const item of await client.call("count", 2 ** 40, "endless")) if (item === 20) break;
    await untilActive(client, "endless", 0);
    return [items.length, await failure(collect(await client.call("count", 3, "", true)))];
  },

  async objects(client) {
    const counter = await client.call("Counter", 10, "object");
    // Longer than the lease.
    await client.call("sleep", 4);
    const count = await counter.call("increment");
    await counter.release();
    await untilActive(client, "object", 0);
    return [count, await failure(counter.call("increment"))];
  },

  async callbacks(_, url, token) {
    const narrow = connect(url, { token, maxConcurrentCalls: 1 });
    const counter = await narrow.call("Counter", 5);
    const later = async (count) => narrow.call("add", await narrow.call("add", count, 10), 100);
    return [await counter.call("visit", later), await failure(counter.call("visit", () => counter.call("increment")))];
  },

  async deadlocks(client) {
    const counter = await client.call("Counter", 5);
    const own = async () => failure(Promise.resolve().then(() => counter.call("increment")));
    let beside;
    const bystander = async () => {
      await client.call("add", 1, 2);
      beside = counter.call("increment");
    };
    return [await counter.call("visit", own), await counter.call("visit", bystander).then(() => beside)];
  },

  async cancelling(client) {
    const controller = new AbortController();
    const call = failure(client.function("sleep").options({ signal: controller.signal }).call(600, "cancel"));
    await untilActive(client, "cancel", 1);
    controller.abort();
    await untilActive(client, "cancel", 0);
    return [await call, await failure(client.function("sleep").options({ timeoutMs: 50 }).call(600))];
  },

  async crowds(client) {
    const numbers = [...Array(500).keys()];
    const sums = await Promise.all(numbers.map((number) => client.call("add", number, 0)));
    return [`${sums}` === `${numbers}`, `${await collect(client.function("echo").map(numbers))}` === `${numbers}`];
  },

  async features(client) {
    const named = client.named("from/browser");
    await named.publish({ weights: new Float32Array(2 << 20).fill(3) });
    const job = await client.function("add").spawn(1, 2);
    return [(await named.fetch()).weights.data.at(-1), await job.result(), (await job.status()).state];
  },

  async refusals(_, url) {
    const stranger = connect(url, { token: "wrong" });
    // The page's own server speaks no WebSocket.
    const nobody = connect(location.origin);
    return Promise.all([stranger.call("add", 1), stranger.info(), nobody.call("add", 1), nobody.info()].map(failure));
  },

  async replicas(_, url, token) {
    return connect([location.origin, url], { token }).call("add", 1);
  },
};

globalThis.check = async (name, url, token) => {
  const client = connect(url, { token });
  try {
    return await checks[name](client, url, token);
  } finally {
    await client.close();
  }
};
