"""The gRPC listener, which is the only part of the server that imports grpc."""
