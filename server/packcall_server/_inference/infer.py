"""ModelInfer as a conversation with dispatch."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from packcall._errors import BadArgument, LimitExceeded, UnsupportedValue
from packcall._protocol.source import LARGE_TREE_BYTES
from packcall._values.decode import Importer
from packcall._values.encode import Exporter
from packcall._values.problems import ValueProblem, quoted
from packcall.v1.exchange_pb2 import Timings
from packcall_server._dispatch.call import Request
from packcall_server._dispatch.conversation import Conversation
from packcall_server._inference.fields import SplitRequest
from packcall_server._inference.function_as_model import FunctionAsModel
from packcall_server._inference.inputs import InputReader
from packcall_server._inference.outputs import Response, check_requested
from packcall_server._registry.catalog import Catalog

# Triton's extensions that change what a request means, by the parameter that asks for each. Others are hints.
_UNSUPPORTED = {
    "shared_memory_region": "shared memory; send the tensor in the request",
    "classification": "classification; ask for the tensor itself",
    "sequence_id": "sequences; a packcall client can keep state in an object",
}


def prepare_infer(catalog: Catalog, most_bytes: int, data: bytes) -> tuple[Request, Conversation]:
    if len(data) > most_bytes:
        raise LimitExceeded(f"a request of {len(data)} bytes, past --max-message-bytes ({most_bytes})")
    request = SplitRequest(data)
    return Request(request.header.model_name, size=len(data), wire_size=len(data)), Infer(catalog, request, len(data))


class Infer(Conversation):
    _model: FunctionAsModel

    def __init__(self, catalog: Catalog, request: SplitRequest, size: int) -> None:
        self.is_large = size > LARGE_TREE_BYTES
        self._catalog = catalog
        self._request = request
        self._header = request.header

    def read_arguments(self, importer: Importer) -> tuple[list[Any], dict[str, Any]]:
        header, requested = self._header, [output.name for output in self._header.outputs]
        self._model = model = FunctionAsModel(self._catalog, header.model_name, header.model_version)
        given = {name: _value_of(name, each) for name, each in header.parameters.items() if model.takes(name)}
        _refuse_extensions(item for item in header.parameters.items() if item[0] not in given)
        _refuse_extensions(item for part in (*header.inputs, *header.outputs) for item in part.parameters.items())
        if len(set(requested)) < len(requested):
            raise BadArgument("an output is requested twice")
        if requested and (declared := model.outputs()) is not None:
            check_requested(requested, declared)
        self._read_inputs(given, InputReader(importer))
        return model.arguments(given)

    def new_reply(self, exporter: Exporter) -> Response:
        return Response(self._model, self._header)

    def seal(self, reply: Response, timings: Timings) -> bytes:
        return reply.data

    def _read_inputs(self, given: dict[str, Any], reader: InputReader) -> None:
        request, described = self._request, self._header.inputs
        del self._request  # The message is freed before the function runs.
        if request.raw and len(request.raw) != len(described):
            raise BadArgument(f"{len(request.raw)} raw_input_contents for {len(described)} inputs; send one for each")
        for index, each in enumerate(described):
            if each.name in given:
                raise BadArgument(f"{quoted(each.name)} is given twice among the request's inputs and parameters")
            try:
                array = reader.read(each, request.raw[index] if request.raw else None, request.typed[index])
                given[each.name] = self._model.adapt(each.name, array, reader)
            except ValueProblem as problem:
                problem.within(each.name)
                raise problem.at("inputs") from None


def _value_of(name: str, parameter: Any) -> Any:
    if (choice := parameter.WhichOneof("parameter_choice")) is None:
        raise BadArgument(f"the request's parameter {quoted(name)} has no value")
    return getattr(parameter, choice)


def _refuse_extensions(parameters: Iterable[tuple[str, Any]]) -> None:
    for name, parameter in parameters:
        if name in _UNSUPPORTED and any(value for _, value in parameter.ListFields()):
            raise UnsupportedValue(f"this server does not support Triton's {_UNSUPPORTED[name]}")
