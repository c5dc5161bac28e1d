/** The server's `/ws`: a WebSocket for each stream, whose binary messages are its frames. */

import { create, toBinary } from "@bufbuild/protobuf";
import { base64Encode } from "@bufbuild/protobuf/wire";

import { utf8 } from "../bytes.js";
import { Cancelled, DeadlineExceeded, ProtocolError, Unavailable, type PackcallError } from "../errors.js";
import { ExchangeRequestSchema, ExchangeResponseSchema } from "../generated/packcall/v1/exchange_pb.js";
import { checkToken, isLoopback, type ConnectOptions } from "../options.js";
import { parse } from "../wire/decode.js";
import { readError } from "../wire/failures.js";
import type { Reader, Transport, Writer } from "./transport.js";

const CALLS = "packcall.v1";
const QUERIES = "packcall.v1.queries";
/** A WebSocket takes any amount and never says when it has room again, so a writer that is this far ahead polls. */
const MAX_BUFFERED_BYTES = 16 << 20;
const POLL_MS = 4;

export class WebSocketTransport implements Transport {
  /** Its streams share no connection. */
  readonly isConnected = false;
  readonly #url: string;
  readonly #credentials: string[] = [];
  readonly #queries = new Set<(error: PackcallError) => void>();

  constructor(address: string, { token, insecure }: ConnectOptions) {
    const url = socketUrl(address);
    this.#url = url.href;
    if (token === undefined) return;
    checkToken(token, url.host, url.protocol === "wss:" || isLoopback(url.hostname) || Boolean(insecure), "use https");
    // A browser lets a page set no other header, and a URL would be logged.
    this.#credentials.push(`packcall.bearer.${base64Encode(utf8(token), "url")}`);
  }

  open(reader: Reader): Writer {
    return this.#open(CALLS, reader);
  }

  /** Each has a socket of its own, so none waits for another, and none finds that its socket has died. */
  query(method: string, request: Uint8Array, timeoutMs: number): Promise<Uint8Array> {
    return new Promise((resolve, reject) => {
      const end = (outcome: Uint8Array | PackcallError) => {
        this.#queries.delete(end);
        clearTimeout(timer);
        writer.close();
        if (outcome instanceof Error) reject(outcome);
        else resolve(outcome);
      };
      const query = create(ExchangeRequestSchema, { frame: { case: "query", value: { method, request } } });
      const onMessage = (bytes: Uint8Array) => {
        try {
          const { frame } = parse(ExchangeResponseSchema, bytes);
          if (frame.case === "hello") writer.write(toBinary(ExchangeRequestSchema, query));
          if (frame.case === "reply") end(frame.value.response);
          if (frame.case === "failure") end(readError(frame.value.error));
        } catch (error) {
          end(error as ProtocolError);
        }
      };
      const writer = this.#open(QUERIES, { onMessage, onEnd: (_, refusal) => end(refusal) });
      const timer = setTimeout(() => end(new DeadlineExceeded(`${this.#url} did not answer in time`)), timeoutMs);
      this.#queries.add(end);
    });
  }

  reportSilence(): void {
    // The next stream has a new connection anyway.
  }

  close(): void {
    for (const end of this.#queries) end(new Cancelled("the client was closed"));
  }

  #open(protocol: string, reader: Reader): Writer {
    let socket: WebSocket;
    try {
      socket = new WebSocket(this.#url, [protocol, ...this.#credentials]);
    } catch (cause) {
      // Such as from an https page to plain http.
      const refusal = new Unavailable(`${this.#url}: ${String(cause)}`, { cause });
      queueMicrotask(() => reader.onEnd("", refusal));
      return { write: () => undefined, close: () => undefined };
    }
    socket.binaryType = "arraybuffer";
    socket.onmessage = ({ data }: MessageEvent<ArrayBuffer | string>) => {
      if (typeof data !== "string") reader.onMessage(new Uint8Array(data));
      else reader.onEnd("it sent text", new ProtocolError(`${this.#url} sent text, so it is no packcall server`));
    };
    socket.onclose = ({ code }) => {
      const causes = "is the server running with --http, and does --http-origins allow this page?";
      reader.onEnd(`its WebSocket closed with code ${code}`, new Unavailable(`${this.#url} gave no stream; ${causes}`));
    };
    const whenRoom = (onRoom: () => void) => {
      if (socket.bufferedAmount < MAX_BUFFERED_BYTES) onRoom();
      else if (socket.readyState === WebSocket.OPEN) setTimeout(whenRoom, POLL_MS, onRoom);
    };
    return {
      write: (bytes, onRoom) => {
        if (socket.readyState === WebSocket.OPEN) socket.send(bytes);
        if (onRoom && socket.readyState === WebSocket.OPEN) whenRoom(onRoom);
      },
      close: () => {
        socket.onmessage = socket.onclose = null;
        socket.close();
      },
    };
  }
}

function socketUrl(address: string): URL {
  const url = /^(http|ws)s?:\/\//.test(address) && URL.canParse(address) ? new URL(address) : undefined;
  if (!url || url.username || url.password || url.search || url.hash) {
    // It is not quoted, since it may hold a secret.
    throw new TypeError(
      "an address is the URL of the server's --http port, such as http://127.0.0.1:8080, and no more",
    );
  }
  const path = url.pathname.replace(/\/(ws\/?)?$/, "");
  return new URL(`${url.protocol.replace("http", "ws")}//${url.host}${path}/ws`);
}
