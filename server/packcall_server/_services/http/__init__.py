"""HTTP bodies to dispatch and back, and the descriptions of what is served. No ASGI, and no socket."""
