"""What to do about the errors that code gets in a server, and would not get in its own script."""

from __future__ import annotations

from packcall._errors import RemoteError, nearest_builtin, remote_error

_MAIN_THREAD = "a plain def with process=True runs on a main thread, and so does a plain init hook"
_ONE_LOOP = "open what `async def` functions use in an `async def` init hook, which runs on their loop"
_NO_TERMINAL = "the debugger was quit, or had no input; a worker process has none, so debug without process=True"
_ADVICE = {
    "only works in main thread": _MAIN_THREAD,
    "There is no current event loop in thread": "make the function `async def`, or use asyncio.run",
    "attached to a different loop": _ONE_LOOP,
    "is bound to a different event loop": _ONE_LOOP,
    "Event loop is closed": _ONE_LOOP,
}


def with_advice(error: RemoteError) -> RemoteError:
    if error.kind == "BdbQuit" and not error.message:
        return remote_error(error.kind, _NO_TERMINAL, error.traceback)
    if error.kind in ("ValueError", "RuntimeError"):
        for symptom, advice in _ADVICE.items():
            if symptom in error.message and advice not in error.message:
                return remote_error(error.kind, f"{error.message}; {advice}", error.traceback, nearest_builtin(error))
    return error
