"""inference.GRPCInferenceService, the Open Inference Protocol: its table of methods, and those that run no function."""

from __future__ import annotations

import functools
from typing import Any

import grpc

from packcall._errors import FunctionNotFound, UnsupportedValue
from packcall._version import __version__
from packcall_server._access.identity import Identity
from packcall_server._access.tokens import Access
from packcall_server._dispatch.dispatch import Dispatcher
from packcall_server._inference import messages
from packcall_server._inference.function_as_model import FunctionAsModel
from packcall_server._inference.infer import prepare_infer
from packcall_server._transports.grpc.status import Context, rpc_handler
from packcall_server._transports.grpc.unary import call_handler, query_handler
from packcall_server._transports.streams import Streams

# Triton's names for them.
_EXTENSIONS = "model_configuration", "parameters"


class InferenceService:
    def __init__(self, dispatcher: Dispatcher, streams: Streams) -> None:
        self._dispatcher = dispatcher
        self._streams = streams

    def handler(self, access: Access) -> grpc.GenericRpcHandler:
        dispatcher = self._dispatcher
        most_bytes = dispatcher.settings.max_message_bytes
        prepare = functools.partial(prepare_infer, dispatcher.catalog, most_bytes)
        return grpc.method_handlers_generic_handler(
            messages.SERVICE,
            {
                # These two need no token, so they never read their request, which is empty or else of any size.
                "ServerLive": rpc_handler(self._server_live),
                "ServerReady": rpc_handler(self._server_ready),
                "ModelReady": query_handler(messages.ModelReadyRequest, self._model_ready, dispatcher, access),
                "ServerMetadata": query_handler(
                    messages.ServerMetadataRequest, self._server_metadata, dispatcher, access
                ),
                "ModelMetadata": query_handler(messages.ModelMetadataRequest, self._model_metadata, dispatcher, access),
                "ModelConfig": query_handler(messages.ModelConfigRequest, self._model_config, dispatcher, access),
                "ModelInfer": call_handler(prepare, most_bytes, dispatcher, self._streams, access),
            },
        )

    async def _server_live(self, context: Context) -> None:
        await context.write(messages.ServerLiveResponse(live=not self._dispatcher.is_stuck).SerializeToString())

    async def _server_ready(self, context: Context) -> None:
        await context.write(messages.ServerReadyResponse(ready=self._dispatcher.is_ready).SerializeToString())

    async def _model_ready(self, request: Any, identity: Identity) -> Any:
        try:
            self._model(request, identity)
        except (FunctionNotFound, UnsupportedValue):
            return messages.ModelReadyResponse(ready=False)
        return messages.ModelReadyResponse(ready=self._dispatcher.is_ready)

    async def _server_metadata(self, request: Any, identity: Identity) -> Any:
        return messages.ServerMetadataResponse(name="packcall", version=__version__, extensions=_EXTENSIONS)

    async def _model_metadata(self, request: Any, identity: Identity) -> Any:
        return self._model(request, identity).describe()

    async def _model_config(self, request: Any, identity: Identity) -> Any:
        return self._model(request, identity).config()

    def _model(self, request: Any, identity: Identity) -> FunctionAsModel:
        self._dispatcher.callees.find_served(identity, request.name)
        return FunctionAsModel(self._dispatcher.catalog, request.name, request.version)
