"""The part of a call that happens where its function runs: resolve refs, bind, run, marshal."""

from __future__ import annotations

import contextlib
import contextvars
import time
from collections.abc import Callable, Collection, Iterator
from typing import Any, cast

from packcall import _tracing
from packcall._errors import PackcallError, capture, copy_error, undeliverable
from packcall._io.waiter import timed_out
from packcall.v1.exchange_pb2 import Timings
from packcall_server._binding import StoredCopies, trees
from packcall_server._context import CarriedError, running_call
from packcall_server._dispatch.arguments import ArgumentImporter
from packcall_server._dispatch.call import Call
from packcall_server._dispatch.conversation import Reply, Signal
from packcall_server._dispatch.iteration import END, PLAIN, close_items, is_stream, next_item
from packcall_server._dispatch.mapping import MapResults
from packcall_server._dispatch.resources import Resources
from packcall_server._hosting.advice import with_advice
from packcall_server._refs.disposal import memory_has_destructor
from packcall_server._refs.exporter import ResultExporter
from packcall_server._refs.kept import Kept
from packcall_server._runners.contexts import run_in
from packcall_server._runners.runner import Runner
from packcall_server._runners.shedding import check_in_time


class Execution:
    """Calls `on_done` with an error, or with the sealed reply and the exporter of its refs."""

    _credit: Signal | None = None
    _credit_asked_at = 0.0
    _items_sent = 0
    _instances: Collection[int] = ()
    _copies: StoredCopies | None = None

    def __init__(self, resources: Resources, call: Call, on_done: Callable[[Call, Any], None]) -> None:
        self._resources = resources
        self.call = call
        self._on_done = on_done
        self._callee = call.callee
        self._conversation = call.conversation
        self._is_remote = call.callee.placement.is_remote
        self.runner = call.callee.placement.runner_for(call.callee.routine)

    async def __call__(self) -> None:
        call = self.call
        call.started_at = time.perf_counter()
        call.is_running = True
        running_call.set(call)
        outcome: Any
        try:
            if _tracing.is_active():
                with _tracing.server_span(self._callee.label, call.request.trace_context or {}):
                    outcome = await self._execute()
            else:
                outcome = await self._execute()
        except BaseException as error:
            outcome = own_or_captured(error)
            if self._copies is not None:
                with contextlib.suppress(Exception):
                    self._copies.write_back()  # What it wrote before it failed stands, as in a local call.
        if call._output is not None:
            call._output.close()
        call.is_over = True
        now = time.perf_counter()
        call.finished_at = call.finished_at or now
        self._callee.routine.forecast.note(now - call.started_at)
        self._on_done(call, outcome)

    async def _execute(self) -> tuple[Any, ResultExporter]:
        call, conversation = self.call, self._conversation
        if call._deadline is not None and self._callee.routine.is_async:
            # Functions that block their loop make a queue of it, from which nothing can be taken back.
            check_in_time(call, self._callee.routine.run_seconds, call.started_at - call.received_at)
        self._check_wanted()
        if self._resources.named.shelf.in_use:
            self._resources.named.note_loaded(call)
        importer = ArgumentImporter(self._resources, call, call.claim)
        self._instances = importer.instances
        exporter = self._resources.exporter_for(call)
        reply = conversation.new_reply(exporter)
        if call.request.is_map:
            reply, exporter = await self._map(conversation.read_each(importer), reply, exporter)
            self._check_wanted()
        else:
            if conversation.is_large or call.request.floors:  # A version may have to be read from the store.
                args, kwargs = await self.runner.offload(lambda: conversation.read_arguments(importer))
            else:
                args, kwargs = conversation.read_arguments(importer)
            result = await self._run(args, kwargs)
            del args, kwargs
            if (
                type(result) not in PLAIN
                and not self._resources.ref_maker.is_object(result)
                and is_stream(result, is_kept=call.request.keep)
            ):
                await self._stream(result)
                self._check_wanted()
            else:
                call.finished_at = time.perf_counter()
                if not call.request.time_repeat:
                    self._callee.routine.run_seconds.append(call.finished_at - call.started_at)
                self._marshal(result, reply, exporter, None if call.request.time_repeat else "result")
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
        call, callee = self.call, self._callee
        signature = callee.routine.signature
        bound = (args, kwargs) if self._is_remote else signature.bind(args, kwargs, call._in_place, self._instances)
        bound_args, bound_kwargs = bound
        if call._in_place and not self._is_remote:
            self._copies = StoredCopies(callee.label, (args, kwargs), bound, call._in_place)
            call._originals = self._copies.originals
        self._check_wanted()
        try:
            if repeat := call.request.time_repeat:
                discard = self._resources.ref_maker.close_objects_in
                return await self.runner.measure(call, callee.function, bound_args, bound_kwargs, repeat, discard)
            return await self.runner.invoke(call, callee.function, bound_args, bound_kwargs)
        except BaseException as error:
            if type(error) is CarriedError:
                raise copy_error(error.error) from None
            raise with_advice(signature.capture(error, bound_args, bound_kwargs)) from None

    def _marshal(self, value: Any, reply: Reply, exporter: ResultExporter, role: str | None) -> None:
        minted = len(exporter.minted)
        try:
            self._check_and_add(value, reply, exporter, role)
        except PackcallError:
            self._resources.ref_maker.close_objects_in(value)
            exporter.take_back(minted)
            raise
        if reply.body_size and any(map(memory_has_destructor, getattr(reply, "parts", ()))):
            reply.snapshot()  # Or the network's loop would be the last to let go of it.
        # A function that saw its deadline may have cut its work short. It is marshalled first, to close its objects.
        self._check_wanted()

    def _check_and_add(self, value: Any, reply: Reply, exporter: ResultExporter, role: str | None) -> None:
        callee = self._callee
        if self._copies is not None:
            self._copies.write_back()
        if role is not None and not self._is_remote:
            signature = callee.routine.signature
            value = signature.check_item(value) if role == "item" else signature.check_result(value)
        if self.call.request.keep and not isinstance(value, Kept):
            may_be_reused = role == "item" or callee.owner is not None or callee.placement.gate is not None
            value = Kept(trees.copy_arrays(value, self._resources.ref_maker.is_object) if may_be_reused else value)
        try:
            reply.add(value, "result")
        except PackcallError as error:
            raise (copy_error(error) if callee.is_builtin else undeliverable(error)) from None

    async def _map(
        self, calls: Iterator[tuple[list[Any], bool]], reply: Reply, exporter: ResultExporter
    ) -> tuple[Reply, ResultExporter]:
        results = MapResults(self.call, reply, exporter, self._resources.exporter_for)
        del reply
        try:
            for args, is_last in calls:
                result = await run_in(contextvars.copy_context(), self._run(args, {}))
                with results.lock:
                    self._marshal(result, results.reply, results.exporter, "result")
                    del result
                    results.unsent += 1
                    if is_last or results.must_stop():
                        break
                    sent = results.flush() if results.must_flush() else None
                if sent is not None:
                    await self._until(sent, self.runner)
        except PackcallError:
            results.close()
            if results.unsent and not self.call.cancelled:
                await self._until(results.flush(), self.runner)
            raise
        finally:
            results.close()
        return results.reply, results.exporter

    async def _stream(self, items: Any) -> None:
        """A generator keeps one thread, or one task, for its whole life, so what it sets survives its yields."""
        if isinstance(items, Iterator):
            error = await self._iterate(items, self.runner)
        else:
            error = await self.runner.resolve(self._iterate(items, self.runner.on_loop), None)
        if error is not None:
            raise copy_error(error)

    async def _iterate(self, items: Any, runner: Runner) -> PackcallError | None:
        call, conversation = self.call, self._conversation
        try:
            try:
                conversation.begin_iteration()
            except PackcallError as error:
                raise undeliverable(error) from None
            while True:
                self._credit_asked_at, self._credit = time.perf_counter(), conversation.await_credit()
                await self._until(self._credit, runner)
                self._credit = None
                try:
                    item = await next_item(items, runner, call)
                except BaseException as error:
                    return _as_outcome(error)
                if item is END:
                    if self._copies is not None:
                        self._copies.write_back()
                    return None
                exporter = self._resources.exporter_for(call)
                reply = conversation.new_reply(exporter)
                self._marshal(item, reply, exporter, "item")
                self._items_sent += 1
                await self._until(conversation.send_items(reply, exporter), runner)
                del item, reply
        except BaseException as error:
            return own_or_captured(error)
        finally:
            await close_items(items, runner, self._callee.label)

    def is_paused(self, since: float, most_items: int) -> bool:
        """Whether it is a generator that has waited for credit since then, having sent no more than so many items."""
        credit = self._credit
        return (
            credit is not None
            and not credit.done()
            and self._credit_asked_at < since
            and self._items_sent <= most_items
        )

    async def _until(self, signal: Signal, runner: Runner) -> None:
        if (error := await runner.wait_for_client(signal)) is not None:
            raise copy_error(error)
        self._check_wanted()

    def _check_wanted(self) -> None:
        call = self.call
        if call._error is not None or (call._deadline is not None and time.monotonic() >= call._deadline):
            raise copy_error(call._error or timed_out())


def own_or_captured(error: BaseException) -> PackcallError:
    """A value's own code, such as a Mapping's, may raise anything while it is bound or marshalled."""
    is_own = issubclass(type(error), PackcallError) and type(error).__module__.startswith("packcall")
    return copy_error(cast(PackcallError, error)) if is_own else capture(error)


def _as_outcome(error: BaseException) -> PackcallError:
    return copy_error(error.error) if type(error) is CarriedError else with_advice(capture(error))
