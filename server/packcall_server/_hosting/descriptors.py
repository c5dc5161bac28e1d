"""The process's limit of open files. Past it gRPC leaves a new client waiting, so other limits must come first."""

from __future__ import annotations

import contextlib
import sys

# A stream may take two, for its socket and its shared memory. gRPC's connections get as many as there are streams,
# and the rest are for the store, the workers and the user's code.
_FOR_EACH_STREAM = 4
# Of a system that states no limit, or one that it would not grant.
_OPEN_MAX_ON_MACOS, _PLENTY = 10240, 1 << 20


def most_streams() -> int:
    """How many streams fit, once the soft limit has been raised as far as it can be."""
    return _limits()[1] // _FOR_EACH_STREAM


def make_room(streams: int) -> int:
    """Raise the soft limit to twice what these streams need, if it may. Return how many connections gRPC may have."""
    soft, most = _limits()
    wanted = min(2 * _FOR_EACH_STREAM * streams, most)
    if sys.platform != "win32" and soft < wanted:
        import resource

        with contextlib.suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    return _limits()[0] // _FOR_EACH_STREAM


def _limits() -> tuple[int, int]:
    if sys.platform == "win32":
        return _PLENTY, _PLENTY
    import resource

    soft, hard = (each if 0 < each < _PLENTY else _PLENTY for each in resource.getrlimit(resource.RLIMIT_NOFILE))
    return soft, max(soft, min(hard, _OPEN_MAX_ON_MACOS)) if sys.platform == "darwin" else hard
