"""The process around users' code, made to behave as their own script would. It imports nothing else of the server."""
