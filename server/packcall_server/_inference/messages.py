"""The messages of inference.proto.

They have a descriptor pool of their own: the default one takes each name once, and tritonclient puts these there.
"""

from __future__ import annotations

from importlib import resources
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

SERVICE = "inference.GRPCInferenceService"

POOL = descriptor_pool.DescriptorPool()
_DESCRIPTORS = resources.files("packcall_server._inference").joinpath("inference.binpb").read_bytes()
POOL.Add(descriptor_pb2.FileDescriptorSet.FromString(_DESCRIPTORS).file[0])


def _message(name: str) -> Any:
    return message_factory.GetMessageClass(POOL.FindMessageTypeByName(f"inference.{name}"))


ServerLiveResponse = _message("ServerLiveResponse")
ServerReadyResponse = _message("ServerReadyResponse")
ServerMetadataRequest = _message("ServerMetadataRequest")
ServerMetadataResponse = _message("ServerMetadataResponse")
ModelReadyRequest = _message("ModelReadyRequest")
ModelReadyResponse = _message("ModelReadyResponse")
ModelMetadataRequest = _message("ModelMetadataRequest")
ModelMetadataResponse = _message("ModelMetadataResponse")
ModelConfigRequest = _message("ModelConfigRequest")
ModelConfigResponse = _message("ModelConfigResponse")
ModelInferRequest = _message("ModelInferRequest")
ModelInferResponse = _message("ModelInferResponse")
InferInputTensor = _message("ModelInferRequest.InferInputTensor")
InferTensorContents = _message("InferTensorContents")
