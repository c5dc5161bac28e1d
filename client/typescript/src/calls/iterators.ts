/** What an iterator reads from. It must not refer to that iterator. */
export interface Feed {
  next(): Promise<IteratorResult<unknown>>;
  stop(): void;
}

const unread = new FinalizationRegistry<Feed>((feed) => feed.stop());

/** Dropping it unfinished stops the feed. */
export function iteratorOver(feed: Feed): AsyncIterableIterator<unknown> {
  const iterator: AsyncIterableIterator<unknown> = {
    // A waiting `next` holds the iterator, which its caller may not.
    next: () => feed.next().finally(() => iterator),
    return: () => {
      feed.stop();
      return Promise.resolve({ done: true, value: undefined });
    },
    [Symbol.asyncIterator]: () => iterator,
  };
  unread.register(iterator, feed);
  return iterator;
}
