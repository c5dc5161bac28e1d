"""Channels, streams, replicas and leases: how a client reaches its servers."""
