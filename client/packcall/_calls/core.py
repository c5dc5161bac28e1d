"""What a client shares with all of its functions, refs and iterators. When the last of them goes, it closes."""

from __future__ import annotations

import collections
import sys
import weakref
from collections.abc import Callable
from typing import Any

from packcall._calls.seen_versions import SeenVersions
from packcall._cluster.config import Config
from packcall._cluster.replica import Replica
from packcall._cluster.session import Session
from packcall._io import forks
from packcall._io.blocking import BlockingDriver
from packcall._io.credentials import Credentials
from packcall._io.waiter import Driver
from packcall.v1.value_pb2 import Ref

_cores: weakref.WeakSet[ClientCore] = weakref.WeakSet()


class ClientCore:
    def __init__(
        self, config: Config, new_driver: Callable[[], Driver], wrap_ref: Callable[[ClientCore, Replica, Ref], Any]
    ) -> None:
        self.config = config
        self.driver = new_driver()
        self.is_blocking = isinstance(self.driver, BlockingDriver)
        self.wrap_ref = wrap_ref
        self._new_driver = new_driver
        self._credentials = Credentials(config.token, config.tls, config.insecure)
        self.session = Session(config, self._credentials)
        self.named = SeenVersions()
        # The scope of the servers that each key may have run on, with the one that was used last at the end.
        self.key_scopes: collections.OrderedDict[tuple[str, str, str], str] = collections.OrderedDict()
        _cores.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return ClientCore, (self.config, self._new_driver, self.wrap_ref)

    def __deepcopy__(self, memo: object) -> ClientCore:
        return self

    def __del__(self) -> None:
        if hasattr(self, "session") and not sys.is_finalizing():
            self.session.close_soon()


@forks.in_child
def _start_new_sessions() -> None:
    for core in list(_cores):
        if core.session.is_inherited or not core.session.cluster.is_closed:
            core.session, core.driver = Session(core.config, core._credentials), core._new_driver()
