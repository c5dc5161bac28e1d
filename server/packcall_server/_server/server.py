"""A server's life, seen from any thread. Its network and dispatch run on a loop in a thread of its own."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import sys
import threading
from collections.abc import Coroutine, Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from typing_extensions import Self

from packcall._protocol import names
from packcall._values import buffers
from packcall_server._access.tls import read_certificates
from packcall_server._access.tokens import read_callers
from packcall_server._dispatch.dispatch import Dispatcher, State
from packcall_server._hosting import exits
from packcall_server._jobs.queries import JobQueries
from packcall_server._jobs.requests import JobRequests
from packcall_server._loaders.registry import Registry
from packcall_server._named.in_calls import NamedValues
from packcall_server._registry.async_hooks import SharedLoop
from packcall_server._registry.catalog import Catalog
from packcall_server._registry.hooks import Startup
from packcall_server._registry.registry import BaseRegistry, hooks_of
from packcall_server._runners.loop import LoopRunner
from packcall_server._runners.placements import Placements
from packcall_server._runners.pool import StartThread
from packcall_server._server.host import Host
from packcall_server._settings import Settings
from packcall_server._store.opening import open_blobs
from packcall_server._transports.monitor import Monitor
from packcall_server._workers.placing import Workers
from packcall_server._workers.uploads import Uploads

if TYPE_CHECKING:
    from packcall_server._transports.grpc.listener import GrpcListener

if sys.platform == "win32":
    from asyncio import new_event_loop
else:
    from uvloop import new_event_loop

logger = logging.getLogger("packcall.serve")

T = TypeVar("T")

_is_importing_for_worker = False


@contextlib.contextmanager
def refuse_to_start() -> Iterator[None]:
    """Without this, a script that starts a server as it is imported would start workers without end."""
    global _is_importing_for_worker
    _is_importing_for_worker = True
    try:
        yield
    finally:
        _is_importing_for_worker = False


def new_startup(registries: Sequence[BaseRegistry], argv: list[str]) -> Startup:
    return Startup(list(map(hooks_of, registries)), argv, SharedLoop(LoopRunner))


class Server:
    """Serves registries over gRPC. Each flag of `packcall serve` is a keyword, and `argv` goes to the init hooks."""

    # In a worker process: how to get the one thread that runs its functions.
    _worker_thread: StartThread | None = None

    def __init__(self, *registries: Registry, argv: Sequence[str] = (), **settings: Any) -> None:
        self._settings = Settings(**settings)
        self._catalog = Catalog(registries)
        self._argv = list(argv)
        self._lock = threading.RLock()
        self._stopped = threading.Event()
        self._undo = contextlib.ExitStack()
        self._grace = self._settings.grace
        self._host: Host | None = None
        self._loop: asyncio.AbstractEventLoop | None = None
        self.metrics_address: str | None = None

    @property
    def address(self) -> str:
        """Where it listens, with the real port."""
        return self._grpc().address

    @property
    def health_address(self) -> str | None:
        return self._grpc().health_address

    @property
    def direct_address(self) -> str | None:
        """Where the direct lane listens for TCP, if it does."""
        lane = self._listening().lane
        return lane.address if lane else None

    @property
    def http_address(self) -> str | None:
        """Where it serves HTTP and the page, if it does."""
        http = self._listening().http
        return http.address if http else None

    def start(self) -> Self:
        """Run the early hooks, listen, run the other hooks, and return once it is ready."""
        self._start(new_startup(self._catalog.registries, self._argv))
        return self

    def reload_credentials(self) -> None:
        """Read the tokens and the TLS files again, as SIGHUP does. Where one is wrong, the old stays: ValueError."""
        problems = []
        for what, reload in (("rights", self._reload_callers), ("certificates", self._reload_certificates)):
            try:
                reload(self._listening(), self._settings)
            except (OSError, ValueError) as error:
                problems.append(f"the old {what} stay, because of {error}")
        if problems:
            raise ValueError("; and ".join(problems))

    def wait(self, timeout: float | None = None) -> bool:
        """Block until it has stopped. Return False if `timeout` passed first."""
        return self._stopped.wait(timeout)

    def stop(self, grace: float | None = None) -> None:
        """Refuse new calls, give running ones `grace` seconds, then close objects and finish the hooks."""
        with self._lock:
            if grace is not None:
                self._grace = grace
            try:
                self._undo.close()
            finally:
                self._stopped.set()

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def _start(self, startup: Startup) -> None:
        if _is_importing_for_worker:
            raise RuntimeError(
                "a worker process imports this script to find its process=True functions, "
                'so start the Server under `if __name__ == "__main__":`'
            )
        if self._loop is not None or self._stopped.is_set():
            raise RuntimeError("a Server starts only once; make a new one")
        try:
            self._undo.callback(exits.stop_at_exit(lambda: self.stop(0)))
            self._undo.callback(self._catalog.close)
            self._undo.callback(startup.shut_down)
            self._catalog.open()
            startup.run_early()
            with self._lock:
                host, workers = self._listen(startup.given_argv, startup.functions_loop())
            startup.run_normal()
            self._named.start()
            workers.start()
            with self._lock:
                if not self._stopped.is_set():
                    self._on_loop(host.set_state(State.SERVING))
        except BaseException:
            self.stop(0)
            raise

    def _listen(self, argv: Sequence[str], functions_loop: LoopRunner) -> tuple[Host, Workers]:
        self._loop = loop = new_event_loop()
        thread = threading.Thread(target=_run_loop, args=[loop], name="packcall-server", daemon=True)
        thread.start()
        self._undo.callback(thread.join)
        self._undo.callback(loop.call_soon_threadsafe, loop.stop)
        monitor = Monitor()
        self._undo.callback(monitor.close)
        self._undo.callback(buffers.drop_all)
        placements = Placements(self._catalog, self._settings, monitor.batch_ran, functions_loop, self._worker_thread)
        self._undo.callback(placements.close)
        workers = Workers(placements, self._catalog, self._settings, argv)
        host = self._on_loop(self._assemble(placements, workers, monitor))
        self._undo.callback(lambda: self._on_loop(host.drain(self._grace)))
        self._on_loop(self._open_listeners(host))
        self._host = host
        if self._settings.metrics:
            self.metrics_address = monitor.serve_metrics(self._settings.metrics, host.streams.queries.status)
        return host, workers

    async def _assemble(self, placements: Placements, workers: Workers, monitor: Monitor) -> Host:
        """Plug the features into the core."""
        settings, blobs = self._settings, open_blobs(self._settings.store)
        dispatcher = Dispatcher(self._catalog, placements, settings, monitor)
        dispatcher.resources.named = self._named = NamedValues(dispatcher, workers, blobs)
        dispatcher.jobs = jobs = JobRequests(dispatcher, blobs)
        host = Host(dispatcher)
        host.on_close += jobs.table.close, self._named.close
        host.streams.queries.methods |= JobQueries(dispatcher, jobs).methods
        if settings.allow_upload:
            uploads = Uploads(workers)
            dispatcher.callees.add_builtin(names.LOAD_LIBRARY, uploads.load_library, makes_ref=True)
            host.streams.queries.more_artifacts = uploads.artifacts
        return host

    async def _open_listeners(self, host: Host) -> None:
        await host.listen()

    def _reload_callers(self, host: Host, settings: Settings) -> None:
        if settings.has_tokens:
            self._on_loop(host.use_callers(callers := read_callers(settings)))
            logger.info("read the tokens again; there are %d", len(callers))

    def _reload_certificates(self, host: Host, settings: Settings) -> None:
        if (certificates := read_certificates(settings)) is not None:
            self._on_loop(host.use_certificates(certificates))
            logger.info("read the TLS certificates again")

    def _grpc(self) -> GrpcListener:
        listener = self._listening().grpc
        assert listener is not None
        return listener

    def _listening(self) -> Host:
        if self._host is None:
            raise RuntimeError("the server has no address until it has started")
        return self._host

    def _on_loop(self, work: Coroutine[Any, Any, T]) -> T:
        assert self._loop is not None
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()


def start_after_early_hooks(server: Server, startup: Startup) -> None:
    """For a program that had to run them before it knew the server's settings."""
    server._start(startup)


def _run_loop(loop: asyncio.AbstractEventLoop) -> None:
    loop.run_forever()
    leftovers = asyncio.all_tasks(loop)
    for task in leftovers:
        task.cancel()
    if leftovers:
        loop.run_until_complete(asyncio.wait(leftovers, timeout=1))
    loop.close()
