"""Messages to dispatch and back, whichever listener they came by. Nothing here imports grpc."""
