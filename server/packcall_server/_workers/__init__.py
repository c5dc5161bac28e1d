"""Functions in supervised processes. A worker is a packcall server of its own, and we are its only client."""
