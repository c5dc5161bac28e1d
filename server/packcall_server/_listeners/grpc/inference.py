"""inference.GRPCInferenceService, the Open Inference Protocol: its table of methods, and those that run no function."""

from __future__ import annotations

import functools
from typing import Any

import grpc

from packcall._errors import FunctionNotFound, UnsupportedValue
from packcall._version import __version__
from packcall_server._dispatch.dispatch import Dispatcher, State
from packcall_server._listeners.grpc.status import Context
from packcall_server._listeners.grpc.streams import Streams
from packcall_server._listeners.grpc.unary import call_handler, query_handler
from packcall_server._services.inference import messages
from packcall_server._services.inference.infer import prepare_infer
from packcall_server._services.inference.models import Model

# Triton's names for them.
_EXTENSIONS = "model_configuration", "parameters"


class InferenceService:
    def __init__(self, dispatcher: Dispatcher, streams: Streams) -> None:
        self._dispatcher = dispatcher
        self._streams = streams

    def handler(self) -> grpc.GenericRpcHandler:
        dispatcher = self._dispatcher
        most_bytes = dispatcher.settings.max_message_bytes
        prepare = functools.partial(prepare_infer, dispatcher.catalog, most_bytes)
        return grpc.method_handlers_generic_handler(
            messages.SERVICE,
            {
                # These two need no token, so they never read their request, which is empty or else of any size.
                "ServerLive": grpc.stream_stream_rpc_method_handler(self._server_live),
                "ServerReady": grpc.stream_stream_rpc_method_handler(self._server_ready),
                "ModelReady": query_handler(messages.ModelReadyRequest, self._model_ready, dispatcher),
                "ServerMetadata": query_handler(messages.ServerMetadataRequest, self._server_metadata, dispatcher),
                "ModelMetadata": query_handler(messages.ModelMetadataRequest, self._model_metadata, dispatcher),
                "ModelConfig": query_handler(messages.ModelConfigRequest, self._model_config, dispatcher),
                "ModelInfer": call_handler(prepare, most_bytes, dispatcher, self._streams),
            },
        )

    async def _server_live(self, requests: object, context: Context) -> None:
        await context.write(messages.ServerLiveResponse(live=True).SerializeToString())

    async def _server_ready(self, requests: object, context: Context) -> None:
        await context.write(messages.ServerReadyResponse(ready=self._is_serving()).SerializeToString())

    async def _model_ready(self, request: Any) -> Any:
        try:
            Model(self._dispatcher.catalog, request.name, request.version)
        except (FunctionNotFound, UnsupportedValue):
            return messages.ModelReadyResponse(ready=False)
        return messages.ModelReadyResponse(ready=self._is_serving())

    async def _server_metadata(self, request: Any) -> Any:
        return messages.ServerMetadataResponse(name="packcall", version=__version__, extensions=_EXTENSIONS)

    async def _model_metadata(self, request: Any) -> Any:
        return Model(self._dispatcher.catalog, request.name, request.version).describe()

    async def _model_config(self, request: Any) -> Any:
        return Model(self._dispatcher.catalog, request.name, request.version).config()

    def _is_serving(self) -> bool:
        return self._dispatcher.state is State.SERVING
