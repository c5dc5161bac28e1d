/** Values that give their items one by one. */

export type Source = Iterable<unknown> | AsyncIterable<unknown> | ReadableStream<unknown>;

export type SourceIterator = Iterator<unknown> | AsyncIterator<unknown>;

export function isSource(value: unknown): boolean {
  return Symbol.iterator in Object(value) || isStream(Object(value) as object);
}

/** Whether it travels as a stream. A collection does not: it can be sent whole. */
export function isStream(value: object): value is Source {
  return (
    Symbol.asyncIterator in value || (Symbol.iterator in value && "next" in value) || value instanceof ReadableStream
  );
}

export function iteratorOf(source: Source): SourceIterator {
  if (source instanceof ReadableStream) {
    // Its own iterator, which not every browser has, could not be closed while it waits for an item.
    const reader = source.getReader();
    return {
      next: () => reader.read() as Promise<IteratorResult<unknown>>,
      return: () => reader.cancel().then(() => ({ done: true, value: undefined })),
    };
  }
  return Symbol.asyncIterator in Object(source)
    ? (source as AsyncIterable<unknown>)[Symbol.asyncIterator]()
    : (source as Iterable<unknown>)[Symbol.iterator]();
}
