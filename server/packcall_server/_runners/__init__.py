"""Where a function runs: a pool of threads, a pinned thread, an event loop, a batch or the baton's thread."""
