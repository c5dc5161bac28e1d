import { create, toBinary } from "@bufbuild/protobuf";
import type { DescMessage, DescMethodUnary, MessageInitShape, MessageShape } from "@bufbuild/protobuf";

import { Cancelled, Unavailable } from "../errors.js";
import type { Transport } from "../transports/transport.js";
import { parse } from "../wire/decode.js";

/** The service's RPCs that run no function. All are safe to repeat. */
export class Queries {
  readonly #transport: Transport;
  #pending = 0;
  #closed = false;

  constructor(transport: Transport) {
    this.#transport = transport;
  }

  get isIdle(): boolean {
    return this.#pending === 0;
  }

  async ask<Input extends DescMessage, Output extends DescMessage>(
    method: DescMethodUnary<Input, Output>,
    request: MessageInitShape<Input>,
    timeoutMs: number,
  ): Promise<MessageShape<Output>> {
    const bytes = toBinary(method.input, create(method.input, request));
    const deadline = performance.now() + timeoutMs;
    // A connection that was open before may have died unnoticed.
    for (let mayRetry = this.#transport.isConnected; ; mayRetry = false) {
      this.#checkOpen();
      this.#pending++;
      try {
        return parse(method.output, await this.#transport.query(method.name, bytes, deadline - performance.now()));
      } catch (error) {
        this.#checkOpen();
        if (!mayRetry || !(error instanceof Unavailable)) throw error;
      } finally {
        this.#pending--;
      }
    }
  }

  close(): void {
    this.#closed = true;
  }

  #checkOpen(): void {
    if (this.#closed) throw new Cancelled("the client is closed");
  }
}
