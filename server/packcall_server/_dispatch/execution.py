"""The part of a call that happens where its function runs: resolve refs, bind, run, marshal."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from packcall import _tracing
from packcall._errors import PackcallError, ProtocolError, capture, copy_error, own_or_captured, undeliverable
from packcall.v1.exchange_pb2 import Timings
from packcall_server._binding import StoredCopies
from packcall_server._context import CarriedError, running_call
from packcall_server._dispatch.arguments import ArgumentImporter
from packcall_server._dispatch.call import Call, Outcome
from packcall_server._dispatch.conversation import Reply, Signal
from packcall_server._dispatch.iteration import END, PLAIN, close_items, is_stream, next_item
from packcall_server._dispatch.mapping import MapResults
from packcall_server._hosting.advice import with_advice
from packcall_server._refs.disposal import memory_has_destructor
from packcall_server._refs.exporter import NO_REFS, ResultExporter
from packcall_server._refs.kept import Kept
from packcall_server._registry.run_times import NOTICEABLE_SECONDS, too_late
from packcall_server._runners.contexts import run_in
from packcall_server._runners.runner import Runner


class Execution:
    """Make it under the queue's lock, once the call is through. Then `run` and `end` it, or have its runner do so."""

    _credit: Signal | None = None
    _credit_asked_at = 0.0
    _items_sent = 0
    _copies: StoredCopies | None = None
    _outcome: Any = None

    def __init__(self, call: Call, on_end: Callable[[Call, Outcome], None]) -> None:
        self._on_end = on_end
        self._call, call.execution = call, self
        self._callee = call.callee
        self._conversation = call.conversation

    async def run(self) -> None:
        call = self._call
        call.started_at = time.perf_counter()
        call.has_run = self._callee.runner.batch_gate is None
        call.thread = call.code_thread = threading.get_ident()
        running_call.set(call)
        try:
            if _tracing.MODULE in sys.modules:
                with _tracing.server_span(call.label, call.request.trace_context or {}):
                    self._outcome = await self._execute()
            else:
                self._outcome = await self._execute()
        except BaseException as error:
            self._outcome = own_or_captured(error)
            if isinstance(self._outcome, ProtocolError) and not (call.request.is_map or self._credit_asked_at):
                self._outcome.ran = False  # It was in the arguments. The function's own would be a RemoteError.
            if self._copies is not None:
                with contextlib.suppress(Exception):
                    self._copies.write_back()  # What it wrote before it failed stands, as in a local call.
        if call.output is not None:
            call.output.close()
        call.is_over = True
        if call.nested_calls:
            call.count_nested(0)
        call.finished_at = call.finished_at or time.perf_counter()
        self._copies = None

    def end(self) -> None:
        outcome, self._outcome = self._outcome, None
        self._on_end(self._call, outcome)

    async def _execute(self) -> tuple[Any, ResultExporter]:
        call, callee, conversation = self._call, self._callee, self._conversation
        request, resources = call.request, call.admission.resources
        if call.timeout is not None and callee.routine.is_async:
            self._check_in_time(call.timeout)
        if call.error is not None:
            call.check_wanted()
        if resources.named.in_use:
            resources.named.note_loaded(call)
        if request.is_map:
            reply, exporter = await self._map(conversation.read_each(ArgumentImporter(call)))
            call.check_wanted()
            return self._seal(reply), exporter
        kwargs: dict[str, Any] = {}
        if (args := conversation.read_scalars(resources.limits.max_values)) is None:
            read = functools.partial(conversation.read_arguments, ArgumentImporter(call))
            # A version may have to be read from the store.
            args, kwargs = await callee.runner.offload(read) if conversation.is_large or request.floors else read()
        result = await self._call_function(args, kwargs)
        del args, kwargs
        is_value = type(result) in PLAIN or resources.ref_maker.is_object(result)
        if not is_value and is_stream(result, is_kept=request.keep):
            await self._stream(result)
            call.check_wanted()
            return self._seal(conversation.new_reply(exporter := call.new_exporter())), exporter
        call.finished_at = time.perf_counter()
        if not request.time_repeat:
            call.run_times.append(call.finished_at - call.started_at)
        result = self._check(result, None if request.time_repeat else "result")
        if (sealed := conversation.seal_scalar(result)) is not None:
            if call.error is not None or call.deadline is not None:
                call.check_wanted()
            return sealed, NO_REFS
        reply = conversation.new_reply(exporter := call.new_exporter())
        self._marshal(result, reply, exporter)
        return self._seal(reply), exporter

    def _seal(self, reply: Reply) -> Any:
        callee = self._callee
        if reply.body_size and callee.placement.gate and callee.owner is None and not callee.placement.is_remote:
            # Its slot passes on before the result is sent, and the next call may reuse its buffer.
            reply.snapshot()
        self._call.write_timings(timings := Timings())
        return self._conversation.seal(reply, timings)

    async def _call_function(self, args: list[Any], kwargs: dict[str, Any]) -> Any:
        call, callee = self._call, self._callee
        bound_args: Sequence[Any]
        signature, bound_args, bound_kwargs = callee.routine.signature, args, kwargs
        if not callee.placement.is_remote:
            bound_args, bound_kwargs = signature.bind(args, kwargs, call.in_place, reserve=call.reserve)
            if call.in_place:
                given, bound = (args, kwargs), (bound_args, bound_kwargs)
                has_validators = signature.parameters.has_validators
                self._copies = StoredCopies(callee.label, given, bound, call.in_place, has_validators)
                call.originals = self._copies.originals
        if call.error is not None or call.deadline is not None:
            call.check_wanted()
        try:
            if repeat := call.request.time_repeat:
                discard = call.admission.resources.ref_maker.close_objects_in
                return await callee.runner.measure(call, callee.function, bound_args, bound_kwargs, repeat, discard)
            return await callee.runner.invoke(call, callee.function, bound_args, bound_kwargs)
        except BaseException as error:
            if type(error) is CarriedError:
                raise copy_error(error.error) from None
            raise with_advice(signature.capture(error, bound_args, bound_kwargs)) from None

    def _check_in_time(self, timeout: float) -> None:
        """Functions that block their loop make a line of it, from which nothing can be taken back."""
        call = self._call
        if call.started_at - call.received_at > NOTICEABLE_SECONDS and call.run_times.is_too_late(call, timeout, call):
            raise too_late()

    def _check(self, value: Any, role: str | None) -> Any:
        """Return what is to be sent for a result or an item."""
        call, callee = self._call, self._callee
        try:
            if self._copies is not None:
                self._copies.write_back()
            if role is not None and not callee.placement.is_remote:
                signature = callee.routine.signature
                value = signature.check_item(value) if role == "item" else signature.check_result(value)
            if call.request.keep and not isinstance(value, Kept):
                may_be_reused = role == "item" or callee.owner is not None or callee.placement.gate is not None
                return Kept(call.admission.resources.ref_maker.copy(value, call.identity) if may_be_reused else value)
        except PackcallError:
            call.admission.resources.ref_maker.close_objects_in(value)
            raise
        return value

    def _marshal(self, value: Any, reply: Reply, exporter: ResultExporter) -> None:
        call, minted = self._call, len(exporter.minted)
        try:
            reply.add(value, "result")
        except PackcallError as error:
            call.admission.resources.ref_maker.close_objects_in(value.value if isinstance(value, Kept) else value)
            exporter.take_back(minted)
            raise (copy_error(error) if self._callee.is_builtin else undeliverable(error)) from None
        if reply.body_size and any(map(memory_has_destructor, getattr(reply, "parts", ()))):
            reply.snapshot()  # Or the network's loop would be the last to let go of it.
        # A function that saw its deadline may have cut its work short. It is marshalled first, to close its objects.
        if call.error is not None or call.deadline is not None:
            call.check_wanted()

    async def _map(self, calls: Iterator[tuple[list[Any], bool]]) -> tuple[Reply, ResultExporter]:
        results = MapResults(self._call)
        try:
            for args, is_last in calls:
                result = await run_in(contextvars.copy_context(), self._call_function(args, {}))
                with results.lock:
                    self._marshal(self._check(result, "result"), results.reply, results.exporter)
                    del result
                    results.unsent += 1
                    if is_last or results.must_stop():
                        break
                    sent = results.flush() if results.must_flush() else None
                if sent is not None:
                    await self._until(sent, self._callee.runner)
        except PackcallError:
            results.close()
            if results.unsent and not self._call.cancelled:
                await self._until(results.flush(), self._callee.runner)
            raise
        finally:
            results.close()
        return results.reply, results.exporter

    async def _stream(self, items: Any) -> None:
        """A generator keeps one thread, or one task, for its whole life, so what it sets survives its yields."""
        if isinstance(items, Iterator):
            error = await self._iterate(items, self._callee.runner)
        else:
            error = await self._callee.runner.resolve(self._iterate(items, self._callee.runner.on_loop), None)
        if error is not None:
            raise copy_error(error)

    async def _iterate(self, items: Any, runner: Runner) -> PackcallError | None:
        call, conversation = self._call, self._conversation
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
                item = self._check(item, "item")
                self._items_sent += 1
                if call.cancelled or not conversation.send_scalar(item):
                    reply = conversation.new_reply(exporter := call.new_exporter())
                    self._marshal(item, reply, exporter)
                    await self._until(conversation.send_items(reply, exporter), runner)
                    del reply
                del item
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

    async def _until(self, signal: Signal | None, runner: Runner) -> None:
        call = self._call
        error = await call.await_client(signal) if runner.on_loop is runner else call.wait_for_client(signal)
        if error is not None:
            raise copy_error(error)
        if call.error is not None or call.deadline is not None:
            call.check_wanted()


def _as_outcome(error: BaseException) -> PackcallError:
    return copy_error(error.error) if type(error) is CarriedError else with_advice(capture(error))
