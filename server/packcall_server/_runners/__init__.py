"""Where a call waits, and where its function runs: on a thread, on an event loop, or in a batch."""
