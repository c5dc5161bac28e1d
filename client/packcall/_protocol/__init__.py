"""Payloads as frames, and frames as payloads. There is no I/O here: the server and both clients run this one copy.

Invariants:
- A payload's chunks follow its frame in order, without gap or overlap, and only control frames come between them.
- No frame is larger than MAX_FRAME_BYTES.
- Nothing is allocated for a body until its owner has seen the declared size and called `plan`.
- A payload is decoded only when all of its declared bytes have arrived.
"""
