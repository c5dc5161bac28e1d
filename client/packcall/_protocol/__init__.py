"""The call protocol, as state machines. There is no socket, thread, lock, clock or grpc here.

Invariants:
- A payload's chunks follow its frame in order, without gap or overlap, and only control frames come between them.
- No frame is larger than MAX_FRAME_BYTES.
- Nothing is allocated for a body until its owner has seen the declared size and called `plan`.
- A payload is decoded only when all of its declared bytes have arrived.
- A call may have run from the moment that the message with its last byte is handed to the link.
"""
