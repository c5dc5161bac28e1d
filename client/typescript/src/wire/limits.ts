import { LimitExceeded } from "../errors.js";

export const PROTOCOL_VERSION = 1;
export const MAX_MESSAGE_BYTES = 4 << 20;
export const CHUNK_BYTES = 1 << 20;
/** Of lists, tuples, dicts and extensions. */
export const MAX_DEPTH = 30;

/** What one payload from the server may make this process allocate. */
export interface ReceiveLimits {
  readonly maxResultBytes: number;
  readonly maxTreeBytes: number;
}

/** The least that a value takes in a tree. */
const ITEM_BYTES = 4;

/** Counts one payload's items that become objects on the heap, as values in the tree do, but are not in the tree. */
export function itemCounter({ maxTreeBytes }: ReceiveLimits): (items: number) => void {
  let count = 0;
  return (items) => {
    count += items;
    if (count * ITEM_BYTES > maxTreeBytes)
      throw new LimitExceeded(`${count} items are past maxTreeBytes, ${maxTreeBytes}`);
  };
}
