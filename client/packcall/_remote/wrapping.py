"""Which class a ref arrives as."""

from __future__ import annotations

from collections.abc import Callable

from packcall._calls.core import ClientCore
from packcall._calls.handles import Handle
from packcall._cluster.replica import Replica
from packcall._remote.proxy import Proxy
from packcall._remote.ref import FunctionRef, Ref
from packcall.v1 import value_pb2 as pb


def wrap_ref(core: ClientCore, replica: Replica, message: pb.Ref) -> Ref | Proxy:
    classes = {pb.REF_KIND_OBJECT: Proxy, pb.REF_KIND_FUNCTION: FunctionRef}
    wrapper: Callable[[Handle, pb.Ref], Ref | Proxy] = classes.get(message.kind, Ref)  # type: ignore[assignment]
    return wrapper(Handle(core, replica, message.id), message)
