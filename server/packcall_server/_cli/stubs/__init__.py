"""Writing a typed module for a server's functions, in Python or TypeScript."""
