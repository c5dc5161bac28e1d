"""Which replica takes a call, on which link, and under which lease."""
