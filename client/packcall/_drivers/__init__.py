"""The two ways to run the coroutines of `_calls`: on the calling thread, or on an event loop."""
