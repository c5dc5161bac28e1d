"""A server that kills itself, as `kill -9` would, just before the Nth step of its work on the disk."""

import itertools
import os
import signal

from packcall_server import Registry

app = Registry()


@app.function
def die_at(step):
    steps = itertools.count()

    def counted(operation):
        def run(*args, **kwargs):
            if next(steps) == step:
                os.kill(os.getpid(), signal.SIGKILL)
            return operation(*args, **kwargs)

        return run

    for name in ("pwrite", "fsync", "replace", "unlink"):
        setattr(os, name, counted(getattr(os, name)))
