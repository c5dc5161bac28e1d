/**
 * One Exchange stream, which carries one call after another.
 *
 * It keeps the rules that hold for every call: Hello comes first, bodies never interleave, and a call that breaks
 * off is Unavailable only where that is proved. What a frame means to its call is the listener's business.
 */

import { create, toBinary, type MessageInitShape } from "@bufbuild/protobuf";

import { OutcomeUnknown, ProtocolError, Unavailable, UnsupportedValue, type PackcallError } from "../errors.js";
import * as pb from "../generated/packcall/v1/exchange_pb.js";
import type { Settings } from "../options.js";
import { inBackground, type Timer } from "../timers.js";
import type { Transport, Writer } from "../transports/transport.js";
import type { Tensor } from "../values/tensor.js";
import { chunksOf, type Body } from "../wire/chunks.js";
import { parse, PayloadReader } from "../wire/decode.js";
import { readError, undeliverable } from "../wire/failures.js";
import { PROTOCOL_VERSION } from "../wire/limits.js";

const TICK_MS = 1000;
/** Two of the server's heartbeats, and a half. */
const STALE_MS = 2500;

export type Request = NonNullable<MessageInitShape<typeof pb.ExchangeRequestSchema>["frame"]>;
export type Reply = Extract<
  pb.ExchangeResponse["frame"],
  { case: "result" | "failure" | "iteration" | "items" | "callbackCall" }
>;

/** These have no body, and may come inside another frame's. */
export type Notice = Extract<pb.ExchangeResponse["frame"], { case: "streamCredit" | "report" }>;

/** The server at a stream's other end. */
export interface Peer {
  readonly address: string;
  readonly transport: Transport;
  readonly settings: Settings;
  /** A frame has come from it. */
  onHeard(): void;
}

/** The call that is using a stream. */
export interface Listener {
  /** Where its Result's tensor goes. */
  readonly out: Tensor | undefined;
  /** The server has said Hello: send the Call. */
  onReady(hello: pb.Hello): void;
  /** A payload that holds refs has begun to arrive. */
  onRefs(hello: pb.Hello): void;
  /** A frame has arrived, with all of its body. */
  onReply(reply: Reply, payload: PayloadReader): void;
  onNotice(notice: Notice): void;
  /** The stream has closed under the call. The error is Unavailable only if the call did not run. */
  onBreak(error: PackcallError): void;
}

export class Stream {
  readonly #peer: Peer;
  readonly #writer: Writer;
  readonly #ticker: Timer;
  #hello: pb.Hello | undefined;
  #listener: Listener | undefined;
  #closed = false;

  #callsSent = 0;
  /** Whether the listener's Call has gone out with its last byte. */
  #requestSent = false;
  /** Frames with their bodies, that are being sent or wait to be. */
  #unsent = 0;
  #sending = Promise.resolve();
  #wakeSender: (() => void) | undefined;
  #wroteThisTick = false;

  #arriving: { reply: Reply; payload: PayloadReader } | undefined;
  #silentTicks = 0;
  #heardAt = 0;

  constructor(peer: Peer) {
    this.#peer = peer;
    this.#ticker = inBackground(setInterval(() => this.#tick(), TICK_MS));
    this.#writer = peer.transport.open({
      onMessage: (bytes) => this.#onMessage(bytes),
      onEnd: (details, refusal) => this.#break(this.#hello ? this.#lost(details || "it ended the stream") : refusal),
    });
  }

  /** Whether it can take a call at once. */
  get warm(): boolean {
    return this.#hello !== undefined && !this.#closed && this.#unsent === 0;
  }

  attach(listener: Listener): void {
    this.#listener = listener;
    this.#requestSent = false;
    if (this.#hello) listener.onReady(this.#hello);
  }

  /** For a stream that is opened before there is a call for it. */
  awaitHello(onReady: Listener["onReady"], onBreak: Listener["onBreak"]): void {
    const ignore = () => undefined;
    this.attach({ out: undefined, onReady, onBreak, onRefs: ignore, onReply: ignore, onNotice: ignore });
  }

  detach(): void {
    this.#listener = undefined;
  }

  /** Cancels the call that it carries, if any. */
  close(): void {
    this.#closed = true;
    this.#listener = this.#arriving = undefined;
    clearInterval(this.#ticker);
    this.#wakeSender?.();
    this.#writer.close();
  }

  /** Sends a frame and its bodies, after those given earlier. It resolves when their memory is no longer needed. */
  send(frame: Request, bodies: readonly Body[]): Promise<void> {
    this.#unsent++;
    this.#sending = this.#sending
      .then(() => this.#sendNow(frame, bodies))
      .catch((error: unknown) => this.#break(this.#unsendable(error)));
    return this.#sending;
  }

  /** Sends a frame that may come between a body's chunks. */
  interject(frame: Extract<Request, { case: "credit" | "heartbeat" }>): void {
    this.#write(frame);
  }

  async #sendNow(first: Request, bodies: readonly Body[]): Promise<void> {
    let frame = first;
    if (first.case === "call") {
      // While the event loop was blocked the server may have hung up, and a Call sent now would be of unknown outcome.
      if (performance.now() - this.#heardAt > STALE_MS) {
        this.#break(this.#lost("its stream had gone quiet"));
        return;
      }
      this.#callsSent++;
    }
    for (const body of bodies) {
      for (const chunk of chunksOf(body)) {
        if (this.#closed) return;
        await new Promise<void>((resolve) => this.#write(frame, (this.#wakeSender = resolve)));
        frame = { case: "chunk", value: chunk };
      }
    }
    // The answer can come before the transport reports the last write as done, so that one is not awaited.
    this.#write(frame);
    this.#unsent--;
    this.#requestSent = true;
  }

  #write(frame: Request, done?: () => void): void {
    if (this.#closed) return;
    this.#wroteThisTick = true;
    this.#writer.write(toBinary(pb.ExchangeRequestSchema, create(pb.ExchangeRequestSchema, { frame })), done);
  }

  #onMessage(bytes: Uint8Array): void {
    if (this.#closed) return;
    this.#silentTicks = 0;
    this.#heardAt = performance.now();
    this.#peer.onHeard();
    try {
      this.#onFrame(parse(pb.ExchangeResponseSchema, bytes).frame);
    } catch (error) {
      this.#break(undeliverable(error));
    }
  }

  #onFrame(frame: pb.ExchangeResponse["frame"]): void {
    // That is how a WebSocket is refused, since a browser cannot read the status of a handshake.
    if (frame.case === "failure" && !this.#hello) return this.#break(readError(frame.value.error));
    switch (frame.case) {
      case "heartbeat":
        return;
      case "hello":
        return this.#onHello(frame.value);
      case "goodbye":
        if (frame.value.callsStarted < this.#callsSent) this.#requestSent = false;
        return this.#break(this.#lost("it said goodbye"));
      case "streamCredit":
      case "report":
        if (!this.#hello || !this.#listener) throw new ProtocolError(`a ${frame.case} frame came outside a call`);
        return this.#listener.onNotice(frame);
      case "chunk":
        if (!this.#arriving) throw new ProtocolError("a chunk came outside a body");
        this.#arriving.payload.add(frame.value);
        return this.#deliver();
      case "result":
      case "failure":
      case "iteration":
      case "items":
      case "callbackCall":
        if (!this.#hello || !this.#listener) throw new ProtocolError(`a ${frame.case} frame came outside a call`);
        if (this.#arriving) throw new ProtocolError(`a ${frame.case} frame came inside a body`);
        this.#arriving = {
          reply: frame,
          payload: new PayloadReader(
            payloadOf(frame),
            this.#peer.settings,
            frame.case === "result" ? this.#listener.out : undefined,
          ),
        };
        return this.#deliver();
      default:
        throw new ProtocolError(`a frame is of ${frame.case ? "a kind that was not asked for" : "no known kind"}`);
    }
  }

  #onHello(hello: pb.Hello): void {
    if (this.#hello) throw new ProtocolError("the server said Hello twice");
    if (hello.protocolVersion !== PROTOCOL_VERSION) {
      throw new ProtocolError(`the server speaks protocol ${hello.protocolVersion}, this client ${PROTOCOL_VERSION}`);
    }
    this.#hello = hello;
    this.#listener?.onReady(hello);
  }

  #deliver(): void {
    if (!this.#arriving || !this.#hello) return;
    const { reply, payload } = this.#arriving;
    if (payload.hasRefs) this.#listener?.onRefs(this.#hello);
    if (!payload.complete) return;
    this.#arriving = undefined;
    this.#listener?.onReply(reply, payload);
  }

  /** Counts ticks, not time, so that a blocked event loop here is not blamed on the server. */
  #tick(): void {
    if (this.#silentTicks++ * TICK_MS >= this.#peer.settings.silenceMs) {
      this.#peer.transport.reportSilence();
      this.#break(this.#lost(`it sent nothing for ${this.#peer.settings.silenceMs} ms`));
    } else if (this.#hello && this.#listener && !this.#wroteThisTick) {
      this.interject({ case: "heartbeat", value: {} });
    }
    this.#wroteThisTick = false;
  }

  #lost(reason: string): PackcallError {
    return this.#requestSent
      ? new OutcomeUnknown(`lost ${this.#peer.address} during the call, which may have run: ${reason}`)
      : new Unavailable(`${this.#peer.address} did not start the call: ${reason}`);
  }

  /** The values were sound when they were encoded, so only their borrowed memory can fail. */
  #unsendable(cause: unknown): PackcallError {
    const reason = "an array's buffer was transferred or shrunk before it had been sent";
    return this.#requestSent ? this.#lost(reason) : new UnsupportedValue(reason, { cause });
  }

  #break(error: PackcallError): void {
    const listener = this.#listener;
    this.close();
    listener?.onBreak(error);
  }
}

function payloadOf(reply: Reply): pb.Payload {
  const none = create(pb.PayloadSchema);
  switch (reply.case) {
    case "result":
    case "items":
      return reply.value.payload ?? none;
    case "failure":
      return reply.value.fullText ?? none;
    case "callbackCall":
      return reply.value.arguments ?? none;
    case "iteration":
      return none;
  }
}
