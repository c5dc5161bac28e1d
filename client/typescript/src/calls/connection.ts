/** The gRPC channel. Credentials go in here, and gRPC's statuses come out as packcall's errors. */

import { randomUUID } from "node:crypto";
import { isIP, isIPv4 } from "node:net";
import { checkServerIdentity, type PeerCertificate } from "node:tls";

import { create, toBinary } from "@bufbuild/protobuf";
import type { DescMessage, DescMethodUnary, MessageInitShape, MessageShape } from "@bufbuild/protobuf";
import * as grpc from "@grpc/grpc-js";

import * as errors from "../errors.js";
import { ErrorSchema } from "../generated/packcall/v1/error_pb.js";
import { PackcallService } from "../generated/packcall/v1/service_pb.js";
import type { ConnectOptions } from "../options.js";
import { parse } from "../wire/decode.js";
import { readError } from "../wire/failures.js";
import { MAX_MESSAGE_BYTES } from "../wire/limits.js";
import { throwFromHere } from "./stacks.js";

export type Duplex = grpc.ClientDuplexStream<Uint8Array, Buffer>;

const CHANNEL_OPTIONS: grpc.ChannelOptions = {
  "grpc.max_receive_message_length": MAX_MESSAGE_BYTES,
  // Only this client can tell whether a call is safe to send again.
  "grpc.enable_retries": 0,
  // The default backoff grows to two minutes, far longer than a restart.
  "grpc.initial_reconnect_backoff_ms": 100,
  "grpc.max_reconnect_backoff_ms": 1000,
  "grpc.use_local_subchannel_pool": 1,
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

export class Connection {
  readonly address: string;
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
    const local = isLocal(address);
    if (token !== undefined) {
      // Checked here because gRPC's own complaint would quote the token.
      if (!/^[ -~]+$/.test(token)) throw new TypeError("a token is printable ASCII, and not empty");
      if (!tls && !local && !insecure) {
        throw new TypeError(`the token would go to ${address} in clear; pass tls, or insecure: true to allow that`);
      }
      this.#metadata.set("authorization", `Bearer ${token}`);
    }
    // Behind a proxy that hashes this, all of a client's RPCs reach the server that has its refs.
    this.#metadata.set("packcall-route", randomUUID());
    this.address = address;
    this.#silenceMs = silenceMs;
    const host = address.replace(/^\[?(.*?)\]?:\d+$/, "$1");
    const secrets = credentials(tls, host);
    const options = { ...CHANNEL_OPTIONS, "grpc.enable_http_proxy": local ? 0 : 1, ...(tls && isIP(host) && NO_NAME) };
    this.#dial = () => new grpc.Client(address, secrets, options);
    this.#client = this.#dial();
  }

  /** As far as is known here. The server may have hung up while the event loop was blocked. */
  get isUp(): boolean {
    return !this.#closed && this.#client.getChannel().getConnectivityState(false) === grpc.connectivityState.READY;
  }

  exchange(): Duplex {
    return this.#channel()
      .makeBidiStreamRequest(path("Exchange"), toBuffer, toBuffer, this.#metadata.clone())
      .on("data", () => (this.#unansweredSince = Infinity));
  }

  /** The next RPC gets a new connection, unless the server speaks first. */
  reportSilence(): void {
    this.#unansweredSince = -Infinity;
  }

  /** For an RPC that is safe to repeat. */
  unary<Input extends DescMessage, Output extends DescMessage>(
    method: DescMethodUnary<Input, Output>,
    request: MessageInitShape<Input>,
    timeoutMs: number,
  ): Promise<MessageShape<Output>> {
    if (this.#closed) return Promise.reject(new errors.Cancelled("the client is closed"));
    const deadline = Date.now() + timeoutMs;
    const wasUp = this.isUp;
    return this.#unaryOnce(method, request, deadline).catch((error: unknown) =>
      wasUp && error instanceof errors.Unavailable ? this.#unaryOnce(method, request, deadline) : throwFromHere(error),
    );
  }

  async #unaryOnce<Input extends DescMessage, Output extends DescMessage>(
    method: DescMethodUnary<Input, Output>,
    request: MessageInitShape<Input>,
    deadline: number,
  ): Promise<MessageShape<Output>> {
    const response = await new Promise<Buffer>((resolve, reject) => {
      const call = this.#channel().makeUnaryRequest(
        path(method.name),
        toBuffer,
        toBuffer,
        toBinary(method.input, create(method.input, request)),
        this.#metadata.clone(),
        { deadline },
        (error, bytes) => {
          this.#unaryCalls.delete(call);
          if (error?.code !== grpc.status.DEADLINE_EXCEEDED) this.#unansweredSince = Infinity;
          if (error) reject(this.refusal(error));
          else resolve(bytes ?? Buffer.alloc(0));
        },
      );
      this.#unaryCalls.add(call);
    }).catch(throwFromHere);
    return parse(method.output, response);
  }

  /** The error for an RPC that failed and cannot have run a function. */
  refusal({ code, details, metadata }: grpc.StatusObject): errors.PackcallError {
    if (this.#closed) return new errors.Cancelled("the client was closed");
    const [detail] = metadata.get("packcall-error-bin");
    if (!Buffer.isBuffer(detail)) {
      return new (BY_STATUS[code] ?? errors.Unavailable)(`${this.address}: ${readable(details)}`);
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

function isLocal(address: string): boolean {
  const host = address.replace(/:\d+$/, "");
  return (
    address.startsWith("unix:") || ["localhost", "[::1]"].includes(host) || (isIPv4(host) && host.startsWith("127."))
  );
}

function path(method: string): string {
  return `/${PackcallService.typeName}/${method}`;
}

function toBuffer(bytes: Uint8Array): Buffer {
  return Buffer.from(bytes.buffer, bytes.byteOffset, bytes.length);
}
