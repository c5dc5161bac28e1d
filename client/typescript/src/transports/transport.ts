/** All that the client needs of a network: gRPC gives it in Node, and WebSockets in a browser. */

import type { PackcallError } from "../errors.js";

/** The way to one address. It connects when it is used, and again whenever it has to. */
export interface Transport {
  /** As far as is known here. The server may have hung up while the event loop was blocked. */
  readonly isConnected: boolean;
  /** Opens an Exchange stream. */
  open(reader: Reader): Writer;
  /** Sends one of the service's RPCs that run no function. It fails with a PackcallError. */
  query(method: string, request: Uint8Array, timeoutMs: number): Promise<Uint8Array>;
  /** A stream has brought nothing for too long. */
  reportSilence(): void;
  close(): void;
}

export interface Reader {
  onMessage(bytes: Uint8Array): void;
  /** After the last message. `refusal` is the error if the server had not said Hello. */
  onEnd(details: string, refusal: PackcallError): void;
}

export interface Writer {
  /** Calls `onRoom` when more may be written. */
  write(bytes: Uint8Array<ArrayBuffer>, onRoom?: () => void): void;
  /** Cancels the stream's call. */
  close(): void;
}
