"""What must hold for any bytes from a peer. `make fuzz` and tests/safety/test_frames.py search for a breach."""
