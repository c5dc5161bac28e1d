"""The process's limit of open files. Past it gRPC leaves a new client waiting, so other limits must come first."""

from __future__ import annotations

import contextlib
import sys

from packcall import _resources
from packcall_server._settings import FILES_FOR_EACH_STREAM, SPARE_FILES, streams_within


def make_room(streams: int) -> int:
    """Raise the soft limit to twice what these streams need, if it may. Return how many connections gRPC may have."""
    soft, most = _resources.open_files()
    wanted = min(2 * FILES_FOR_EACH_STREAM * streams + SPARE_FILES, most)
    if sys.platform != "win32" and soft < wanted:
        import resource

        with contextlib.suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    return streams_within(_resources.open_files()[0])
