"""What a call means to a client, written once for the blocking and the asyncio driver."""
