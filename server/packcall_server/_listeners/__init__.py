"""Bytes, TLS and who may enter. A listener hands what it has let in to a service."""
