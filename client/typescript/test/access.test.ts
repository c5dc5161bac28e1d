import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { mkdtempSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { after, test } from "node:test";

import { connect, Unauthenticated, Unavailable } from "../src/index.js";
import { clientFor, ownServer, PYTHON } from "./servers.js";

const folder = mkdtempSync(join(tmpdir(), "packcall-"));
after(() => rmSync(folder, { recursive: true }));
const path = (name: string) => join(folder, name);

// One certificate for localhost, which serves as the client's too. trustme names the authority's file client.pem.
execFileSync(PYTHON, ["-m", "trustme", "--quiet", "--dir", folder]);
const [ca, cert, key] = ["client.pem", "server.pem", "server.key"].map((name) => readFileSync(path(name)));
const TLS_FLAGS = ["--tls-cert", path("server.pem"), "--tls-key", path("server.key")];
const byName = (address: string) => address.replace("127.0.0.1", "localhost");

test("a token goes with every kind of RPC, over TLS", async (t) => {
  const token = "a-token-for-the-test";
  writeFileSync(path("token"), token);
  const address = byName((await ownServer(t, [...TLS_FLAGS, "--token-file", path("token")])).address);
  const client = clientFor(t, address, { token, tls: { ca } });
  const ref = await client.put(1);
  assert.equal((await client.status()).refs, 1);
  await ref.release();
  assert.equal((await client.status()).refs, 0);
  for (const stranger of [{}, { token: "wrong" }]) {
    const refused = clientFor(t, address, { ...stranger, tls: { ca } });
    await assert.rejects(refused.call("add", 1), Unauthenticated);
    await assert.rejects(refused.functions(), Unauthenticated);
  }
  await assert.rejects(clientFor(t, address, { token, tls: true }).call("add", 1), {
    name: "Unavailable",
    message: /certificate/,
  });
});

test("TLS to an IP address holds the certificate to that address", async (t) => {
  const { address } = await ownServer(t, TLS_FLAGS);
  assert.equal(await clientFor(t, address, { tls: { ca } }).call("add", 1), 2);
  const unnamed = (await ownServer(t, TLS_FLAGS, "127.0.0.2:0")).address;
  await assert.rejects(clientFor(t, unnamed, { tls: { ca } }).call("add", 1), /127\.0\.0\.2 is not in the cert/);
});

test("mutual TLS", async (t) => {
  const address = byName((await ownServer(t, [...TLS_FLAGS, "--tls-client-ca", path("client.pem")])).address);
  assert.equal(await clientFor(t, address, { tls: { ca, cert, key } }).call("add", 1), 2);
  await assert.rejects(clientFor(t, address, { tls: { ca } }).call("add", 1), Unavailable);
});

test("a Unix socket", async (t) => {
  const { address } = await ownServer(t, [], `unix:${path("socket")}`);
  assert.equal(await clientFor(t, address).call("add", 1), 2);
});

test("a token leaves this host in clear only when told to, and no error quotes it", async () => {
  // No call is made, so nothing is looked up or contacted.
  for (const address of ["server.invalid:1", "127.0.0.1.invalid:1"]) {
    assert.throws(() => connect(address, { token: "secret" }), /in clear/);
    await connect(address, { token: "secret", insecure: true }).close();
  }
  await connect("[::1]:1", { token: "secret" }).close();
  assert.throws(() => connect("localhost:1", { token: "secret\n" }), {
    message: "a token is printable ASCII, and not empty",
  });
});

test("TLS to a server without it is named as such", async (t) => {
  const address = byName((await ownServer(t)).address);
  await assert.rejects(clientFor(t, address, { tls: true }).call("add", 1), /does not speak TLS/);
});
