"""Annotations, compiled into converters that check a call's arguments and its result."""

from packcall_server._binding.converter import Converter
from packcall_server._binding.description import Description, Kind
from packcall_server._binding.signature import Signature
from packcall_server._binding.stored import StoredCopies
from packcall_server._binding.streams import IncomingStream
from packcall_server._binding.tensor_spec import TensorSpec

__all__ = ["Converter", "Description", "IncomingStream", "Kind", "Signature", "StoredCopies", "TensorSpec"]
