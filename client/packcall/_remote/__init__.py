"""The things on a server that a client holds: functions, refs and objects.

One set of classes serves both clients. With the asyncio client, whatever talks to the server returns an awaitable.
"""
