/** The gRPC channel. Credentials go in here, and gRPC's statuses come out as packcall's errors. */

import { isIP } from "node:net";
import { checkServerIdentity, type PeerCertificate } from "node:tls";

import * as grpc from "@grpc/grpc-js";

import { randomId } from "../bytes.js";
import * as errors from "../errors.js";
import { ErrorSchema } from "../generated/packcall/v1/error_pb.js";
import { PackcallService } from "../generated/packcall/v1/service_pb.js";
import { checkToken, isLoopback, type ConnectOptions } from "../options.js";
import { parse } from "../wire/decode.js";
import { readError } from "../wire/failures.js";
import { MAX_MESSAGE_BYTES } from "../wire/limits.js";
import type { Reader, Transport, Writer } from "./transport.js";

const CHANNEL_OPTIONS: grpc.ChannelOptions = {
  "grpc.max_receive_message_length": MAX_MESSAGE_BYTES,
  // Only this client can tell whether a call is safe to send again.
  "grpc.enable_retries": 0,
  // The default backoff grows to two minutes, far longer than a restart.
  "grpc.initial_reconnect_backoff_ms": 100,
  "grpc.max_reconnect_backoff_ms": 1000,
  "grpc.use_local_subchannel_pool": 1,
  // A new channel to a name with several addresses may then lead past a replica that is draining.
  "grpc.service_config": JSON.stringify({ loadBalancingConfig: [{ pick_first: { shuffleAddressList: true } }] }),
  // Node's default of 64 KiB would cost a round trip for each sixteenth of a chunk.
  "grpc-node.flow_control_window": 16 << 20,
};

/** grpc-js always gives TLS a server name, and new versions of Node refuse an IP address as one. */
const NO_NAME = { "grpc.ssl_target_name_override": "ip-address.invalid" };

const BY_STATUS: Partial<Record<grpc.status, typeof errors.PackcallError>> = {
  [grpc.status.NOT_FOUND]: errors.FunctionNotFound,
  [grpc.status.FAILED_PRECONDITION]: errors.StaleRef,
  [grpc.status.UNAUTHENTICATED]: errors.Unauthenticated,
  [grpc.status.DEADLINE_EXCEEDED]: errors.DeadlineExceeded,
  [grpc.status.UNIMPLEMENTED]: errors.ProtocolError,
};

export class GrpcTransport implements Transport {
  readonly #address: string;
  readonly #metadata = new grpc.Metadata();
  readonly #silenceMs: number;
  readonly #dial: () => grpc.Client;
  readonly #unaryCalls = new Set<grpc.ClientUnaryCall>();
  #client: grpc.Client;
  /** Left open, as its silence may only have been a blocked event loop here, and its RPCs sound. */
  #replaced: grpc.Client | undefined;
  /** When the first RPC began that nothing from the server has followed. */
  #unansweredSince = Infinity;
  #closed = false;

  constructor(address: string, { token, tls, insecure }: ConnectOptions, silenceMs: number) {
    const host = hostOf(address);
    const local = address.startsWith("unix:") || isLoopback(host);
    if (token !== undefined) {
      checkToken(token, address, Boolean(tls) || local || Boolean(insecure), "pass tls");
      this.#metadata.set("authorization", `Bearer ${token}`);
    }
    // Behind a proxy that hashes this, all of these RPCs reach one server.
    this.#metadata.set("packcall-route", randomId());
    this.#address = address;
    this.#silenceMs = silenceMs;
    const secrets = credentials(tls, host);
    const options = { ...CHANNEL_OPTIONS, "grpc.enable_http_proxy": local ? 0 : 1, ...(tls && isIP(host) && NO_NAME) };
    this.#dial = () => new grpc.Client(address, secrets, options);
    this.#client = this.#dial();
  }

  get isConnected(): boolean {
    return !this.#closed && this.#client.getChannel().getConnectivityState(false) === grpc.connectivityState.READY;
  }

  open(reader: Reader): Writer {
    const duplex = this.#channel().makeBidiStreamRequest(path("Exchange"), toBuffer, toBuffer, this.#metadata.clone());
    let status: grpc.StatusObject;
    duplex.on("data", (bytes: Buffer) => {
      this.#unansweredSince = Infinity;
      reader.onMessage(bytes);
    });
    // The status can overtake the last frames, and Goodbye may be among them. "end" comes after all of them.
    duplex.on("status", (received: grpc.StatusObject) => (status = received));
    duplex.on("error", () => undefined);
    duplex.on("end", () => reader.onEnd(status.details, this.#refusal(status)));
    return { write: (bytes, onRoom) => duplex.write(bytes, onRoom), close: () => duplex.cancel() };
  }

  /** The next RPC gets a new connection, unless the server speaks first. */
  reportSilence(): void {
    this.#unansweredSince = -Infinity;
  }

  query(method: string, request: Uint8Array, timeoutMs: number): Promise<Uint8Array> {
    return new Promise((resolve, reject) => {
      const call = this.#channel().makeUnaryRequest(
        path(method),
        toBuffer,
        toBuffer,
        request,
        this.#metadata.clone(),
        { deadline: Date.now() + timeoutMs },
        (error, bytes) => {
          this.#unaryCalls.delete(call);
          if (error?.code !== grpc.status.DEADLINE_EXCEEDED) this.#unansweredSince = Infinity;
          if (error) reject(this.#refusal(error));
          else resolve(bytes ?? new Uint8Array());
        },
      );
      this.#unaryCalls.add(call);
    });
  }

  /** The error for an RPC that failed and cannot have run a function. */
  #refusal({ code, details, metadata }: grpc.StatusObject): errors.PackcallError {
    const [detail] = metadata.get("packcall-error-bin");
    if (!Buffer.isBuffer(detail)) {
      return new (BY_STATUS[code] ?? errors.Unavailable)(`${this.#address}: ${readable(details)}`);
    }
    try {
      return readError(parse(ErrorSchema, detail));
    } catch (error) {
      return error as errors.ProtocolError;
    }
  }

  close(): void {
    this.#closed = true;
    for (const call of this.#unaryCalls) call.cancel();
    this.#replaced?.close();
    this.#client.close();
  }

  /**
   * A connection that a firewall has forgotten stays open, and mute, for many minutes. gRPC's pings would find that,
   * but would also break a sound connection whenever the event loop here is blocked.
   */
  #channel(): grpc.Client {
    const now = performance.now();
    if (now - this.#unansweredSince > this.#silenceMs) {
      this.#replaced?.close();
      this.#replaced = this.#client;
      this.#client = this.#dial();
      this.#unansweredSince = now;
    }
    this.#unansweredSince = Math.min(this.#unansweredSince, now);
    return this.#client;
  }
}

function readable(details: string): string {
  if (/wrong.version.number/i.test(details)) return "the server does not speak TLS; connect without tls";
  return details.replace(/\s*\. Resolution note: $/, "");
}

function credentials(tls: ConnectOptions["tls"], host: string): grpc.ChannelCredentials {
  if (!tls) return grpc.credentials.createInsecure();
  const { ca, cert, key } = tls === true ? {} : tls;
  const [roots, privateKey, chain] = [ca, key, cert].map((pem) => (pem === undefined ? null : Buffer.from(pem)));
  const checkAddress = (_: string, certificate: PeerCertificate) => checkServerIdentity(host, certificate);
  return grpc.credentials.createSsl(roots, privateKey, chain, isIP(host) ? { checkServerIdentity: checkAddress } : {});
}

function hostOf(address: string): string {
  const [, name, ipv6, port] = /^(?:dns:\/\/\/)?(?:([^\s/,:]+)|\[(\S+)\]):(\d+)$/.exec(address) ?? [];
  if (!(Number(port) < 65536) && !/^unix:./.test(address)) {
    throw new TypeError(
      `${JSON.stringify(address)} is not an address; write HOST:PORT, such as 127.0.0.1:50051, or unix:PATH, ` +
        "and several as an array",
    );
  }
  return name ?? ipv6 ?? address;
}

function path(method: string): string {
  return `/${PackcallService.typeName}/${method}`;
}

function toBuffer(bytes: Uint8Array): Buffer {
  return Buffer.from(bytes.buffer, bytes.byteOffset, bytes.length);
}
