"""The part of a call that happens where its function runs: resolve refs, bind, run, marshal."""

from __future__ import annotations

import logging
import time
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any

import numpy as np

from packcall import _tracing
from packcall._errors import PackcallError, capture, fresh, undeliverable
from packcall._io.waiter import timed_out
from packcall.v1.exchange_pb2 import Timings
from packcall_server import _trees as trees
from packcall_server._context import CarriedError, running_call
from packcall_server._dispatch.arguments import ArgumentImporter
from packcall_server._dispatch.call import Call
from packcall_server._dispatch.conversation import Reply, Signal
from packcall_server._dispatch.resources import Resources
from packcall_server._refs.exporter import ResultExporter
from packcall_server._refs.kept import Kept

logger = logging.getLogger("packcall.calls")

_END = object()
_MAP_FLUSH_SECONDS = 0.05
# With less than this share of the timeout left, the rest of a frame is left for the client to send again.
_MAP_LEAST_TIME_LEFT = 0.9


class Execution:
    """Calls `on_done` with an error, or with the sealed reply and the exporter of its refs."""

    def __init__(self, resources: Resources, call: Call, on_done: Callable[[Call, Any], None]) -> None:
        self._resources = resources
        self._call = call
        self._on_done = on_done
        self._callee = call.callee
        self._conversation = call.conversation
        self._is_remote = call.callee.placement.is_remote
        self.runner = call.callee.placement.runner_for(call.callee.routine)

    async def __call__(self) -> None:
        call = self._call
        call.started_at = time.perf_counter()
        call.is_running = True
        token = running_call.set(call)
        outcome: Any
        try:
            if _tracing.is_active():
                with _tracing.server_span(self._callee.label, call.request.trace_context):
                    outcome = await self._execute()
            else:
                outcome = await self._execute()
        except PackcallError as error:
            outcome = fresh(error)
        except BaseException as error:
            # A result's own code, such as a Mapping's, may raise while it is marshalled.
            outcome = capture(error)
        running_call.reset(token)
        call.is_over = True
        call.finished_at = call.finished_at or time.perf_counter()
        self._on_done(call, outcome)

    async def _execute(self) -> tuple[Any, ResultExporter]:
        call, conversation = self._call, self._conversation
        self._check_wanted()
        importer = ArgumentImporter(self._resources, call, call.claim)
        exporter = self._resources.exporter_for(call)
        reply = conversation.new_reply(exporter)
        if call.request.is_map:
            reply, exporter = await self._map(conversation.read_each(importer), reply, exporter)
        else:
            if conversation.is_large:
                args, kwargs = await self.runner.offload(lambda: conversation.read_arguments(importer))
            else:
                args, kwargs = conversation.read_arguments(importer)
            result = await self._run(args, kwargs)
            del args, kwargs
            if type(result) not in _PLAIN and isinstance(result, Iterator | AsyncIterator) and self._streams(result):
                await self._iterate(result)
            else:
                call.finished_at = time.perf_counter()
                self._marshal(result, reply, exporter, None if call.request.time_repeat else "result")
        self._check_wanted()
        if self._callee.placement.gate is not None and self._callee.owner is None and not self._is_remote:
            # Its slot passes on before the result is sent, and the next call may reuse its buffer.
            reply.snapshot()
        timings = Timings(
            receive_seconds=call.received_at - call.admitted_at,
            queue_seconds=call.started_at - call.received_at,
            run_seconds=(call.finished_at or time.perf_counter()) - call.started_at,
        )
        return conversation.seal(reply, timings), exporter

    async def _run(self, args: list[Any], kwargs: dict[str, Any]) -> Any:
        call, callee = self._call, self._callee
        bound_args, bound_kwargs = (
            (args, kwargs) if self._is_remote else callee.routine.signature.bind(args, kwargs, call._in_place)
        )
        self._check_wanted()
        try:
            if repeat := call.request.time_repeat:
                discard = self._resources.ref_maker.close_objects_in
                return await self.runner.measure(call, callee.function, bound_args, bound_kwargs, repeat, discard)
            return await self.runner.invoke(call, callee.function, bound_args, bound_kwargs)
        except BaseException as error:
            raise _as_outcome(error) from None

    def _marshal(self, value: Any, reply: Reply, exporter: ResultExporter, role: str | None) -> None:
        minted = len(exporter.minted)
        try:
            self._check_and_add(value, reply, exporter, role)
        except PackcallError:
            self._resources.ref_maker.close_objects_in(value)
            exporter.take_back(minted)
            raise
        # A function that saw its deadline may have cut its work short. It is marshalled first, to close its objects.
        self._check_wanted()

    def _check_and_add(self, value: Any, reply: Reply, exporter: ResultExporter, role: str | None) -> None:
        callee = self._callee
        if role is not None and not self._is_remote:
            signature = callee.routine.signature
            value = signature.check_item(value) if role == "item" else signature.check_result(value)
        if self._call.request.keep and not isinstance(value, Kept):
            may_be_reused = role == "item" or callee.owner is not None or callee.placement.gate is not None
            value = Kept(trees.copy_arrays(value, self._resources.ref_maker.is_object) if may_be_reused else value)
        try:
            reply.add(value, "result")
        except PackcallError as error:
            raise (fresh(error) if callee.is_builtin else undeliverable(error)) from None

    async def _map(
        self, calls: Iterator[tuple[Any, ...]], reply: Reply, exporter: ResultExporter
    ) -> tuple[Reply, ResultExporter]:
        unsent, flushed_at = 0, time.perf_counter()
        timeout = self._call.request.timeout
        try:
            for args in calls:
                # A result that borrows memory must be gone before the function runs again.
                if unsent and (reply.body_size or time.perf_counter() - flushed_at > _MAP_FLUSH_SECONDS):
                    unsent, flushed_at = 0, time.perf_counter()
                    await self._until(self._conversation.send_items(reply, exporter))
                    exporter = self._resources.exporter_for(self._call)
                    reply = self._conversation.new_reply(exporter)
                self._marshal(await self._run(list(args), {}), reply, exporter, "result")
                unsent += 1
                if timeout is not None and (self._call.time_left or 0) < timeout * _MAP_LEAST_TIME_LEFT:
                    break
        except PackcallError:
            if unsent and not self._call.cancelled:
                await self._until(self._conversation.send_items(reply, exporter))
            raise
        return reply, exporter

    def _streams(self, iterator: Any) -> bool:
        return not self._resources.ref_maker.is_object(iterator)

    async def _iterate(self, items: Any) -> None:
        """A plain generator keeps this thread for its whole life, so thread-local state survives its yields."""
        conversation = self._conversation
        try:
            try:
                conversation.begin_iteration()
            except PackcallError as error:
                raise undeliverable(error) from None
            while True:
                await self._until(conversation.await_credit())
                item = await self._next(items)
                if item is _END:
                    return
                exporter = self._resources.exporter_for(self._call)
                reply = conversation.new_reply(exporter)
                self._marshal(item, reply, exporter, "item")
                await self._until(conversation.send_items(reply, exporter))
                del item, reply
        finally:
            await self._close(items)

    async def _next(self, items: Any) -> Any:
        try:
            if isinstance(items, Iterator):
                return next(items, _END)
            return await self.runner.resolve(anext(items, _END), self._call)
        except BaseException as error:
            raise _as_outcome(error) from None

    async def _close(self, items: Any) -> None:
        try:
            if hasattr(items, "aclose"):
                await self.runner.resolve(items.aclose(), None)
            elif hasattr(items, "close"):
                items.close()
        except BaseException:
            logger.exception("%s raised while it was being closed", self._callee.label)

    async def _until(self, signal: Signal) -> None:
        if (error := await self.runner.wait(signal)) is not None:
            raise fresh(error)
        self._check_wanted()

    def _check_wanted(self) -> None:
        if self._call.cancelled:
            raise fresh(self._call._error or timed_out())


_PLAIN = frozenset((type(None), bool, int, float, str, bytes, list, tuple, dict, np.ndarray))


def _as_outcome(error: BaseException) -> PackcallError:
    return fresh(error.error) if isinstance(error, CarriedError) else capture(error)
