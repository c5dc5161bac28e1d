"""The gRPC services. Each adapts its messages to dispatch."""
