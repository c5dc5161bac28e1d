"""gRPC and the direct lane: their ports, their streams, and the queries that run no function."""
