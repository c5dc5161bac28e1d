"""The parts of a server that every call uses."""

from __future__ import annotations

from dataclasses import dataclass, field

from packcall._values.decode import ValueLimits
from packcall_server._dispatch.budget import Budget
from packcall_server._dispatch.call import Call
from packcall_server._named.in_calls import NamedValues
from packcall_server._refs.exporter import RefMaker, ResultExporter
from packcall_server._refs.table import RefTable


@dataclass(frozen=True)
class Resources:
    budget: Budget
    refs: RefTable
    ref_maker: RefMaker
    limits: ValueLimits
    named: NamedValues
    # The calls that have called back, by their tokens.
    waiting_calls: dict[str, Call] = field(default_factory=dict)

    def exporter_for(self, call: Call) -> ResultExporter:
        request, callee = call.request, call.callee
        exporter = ResultExporter(self.ref_maker, request.identity, request.lease, callee.placement, callee.owner)
        call.exporters.append(exporter)
        return exporter
