/** A gRPC server whose frames a test chooses, for what a correct server never sends. */

import { on } from "node:events";
import type { TestContext } from "node:test";
import { promisify } from "node:util";

import { fromBinary, fromJson, toBinary, type JsonValue } from "@bufbuild/protobuf";
import * as grpc from "@grpc/grpc-js";

import * as pb from "../src/generated/packcall/v1/exchange_pb.js";
import { ReleaseRequestSchema, type ReleaseRequest } from "../src/generated/packcall/v1/service_pb.js";

type Frame = pb.ExchangeRequest["frame"];

export const HELLO = { hello: { protocolVersion: 1, replica: "scripted", leaseSeconds: 60 } };

/** The server's end of one stream. */
export class Peer {
  readonly #duplex: grpc.ServerDuplexStream<Buffer, Buffer>;
  readonly #messages: AsyncIterator<Buffer[], Buffer[]>;

  constructor(duplex: grpc.ServerDuplexStream<Buffer, Buffer>) {
    this.#duplex = duplex;
    this.#messages = on(duplex, "data") as AsyncIterator<Buffer[], Buffer[]>;
  }

  /** Each frame is protobuf's JSON, or its bytes. */
  send(...frames: (JsonValue | Uint8Array)[]): void {
    const schema = pb.ExchangeResponseSchema;
    for (const frame of frames) {
      this.#duplex.write(Buffer.from(frame instanceof Uint8Array ? frame : toBinary(schema, fromJson(schema, frame))));
    }
  }

  /** The next frame of this kind. Others are skipped. */
  async receive<Kind extends Frame["case"]>(kind: Kind): Promise<Extract<Frame, { case: Kind }>["value"]> {
    for (;;) {
      const { value } = await this.#messages.next();
      const { frame } = fromBinary(pb.ExchangeRequestSchema, Buffer.concat(value));
      if (frame.case === kind) return frame.value as never;
    }
  }

  accept(): Promise<pb.Call> {
    this.send(HELLO);
    return this.receive("call");
  }

  end(status: keyof typeof grpc.status = "OK"): void {
    if (status === "OK") this.#duplex.end();
    else this.#duplex.emit("error", { code: grpc.status[status], details: "as scripted" });
  }
}

/** Runs `script` for each stream, which it also numbers from 0. */
export async function scriptedServer(t: TestContext, script: (peer: Peer, stream: number) => unknown) {
  const server = new grpc.Server();
  const same = (bytes: Buffer) => bytes;
  const releases: ReleaseRequest[] = [];
  let streams = 0;
  const exchange: grpc.handleBidiStreamingCall<Buffer, Buffer> = (duplex) => void script(new Peer(duplex), streams++);
  const release: grpc.handleUnaryCall<Buffer, Buffer> = ({ request }, answer) => {
    releases.push(fromBinary(ReleaseRequestSchema, request));
    answer(null, Buffer.alloc(0));
  };
  server.register("/packcall.v1.PackcallService/Exchange", exchange, same, same, "bidi");
  server.register("/packcall.v1.PackcallService/Release", release, same, same, "unary");
  const port = await promisify(server.bindAsync.bind(server))("127.0.0.1:0", grpc.ServerCredentials.createInsecure());
  t.after(() => server.forceShutdown());
  return { address: `127.0.0.1:${port}`, releases, streams: () => streams };
}
