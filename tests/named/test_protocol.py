"""The built-in functions, called as docs/named-protocol.md tells another language to, and with bad input."""

import grpc
import numpy as np
import pytest
from blake3 import blake3

import packcall
from packcall.v1 import error_pb2, service_pb2
from packcall.v1 import value_pb2 as pb
from tests.named.test_patches import patch_of

TRANSFER = "t" * 16


def tensor(begin, end, length=None, code=pb.TYPE_CODE_UINT):
    shape = [end - begin if length is None else length]
    return pb.Value(
        tensor=pb.Tensor(dtype=pb.DType(code=code, bits=8), shape=shape, segment={"begin": begin, "end": end})
    )


def tree_of(*items):
    return pb.Value(list=pb.Sequence(items=items)).SerializeToString()


def digest_of(tree, *blocks):
    return "blake3:" + blake3(b"".join(blake3(data).digest() for data in (tree, *blocks))).hexdigest()


@pytest.fixture
def call(client):
    return lambda function, *args, transfer=TRANSFER: client.call(f"packcall.named.{function}", "x", transfer, *args)


def test_a_publish_by_hand(client, call):
    tree, first = tree_of(tensor(0, 4), tensor(4, 6), tensor(0, 4)), b"abcd"
    assert call("begin", tree, False) == {"last": 0, "missing": [0, 1], "hashes": b""}
    assert call("write", [[1, b"", b"ef"]]) == [] and call("begin", tree, False)["missing"] == [0]
    with pytest.raises(packcall.BadArgument, match="1 blocks have not been written"):
        call("commit", "", 1, False)
    call("write", [[0, b"", first], [1, b"", b"no"]])
    committed = call("commit", digest_of(tree, first, b"ef"), 1, False)
    assert committed == call("commit", digest_of(tree, first, b"ef"), 1, False) and committed["version"]["number"] == 1

    later = {"transfer": "u" * 16}
    hashes = call("begin", tree, True, **later)["hashes"]
    pieces = [[0, hashes[:32], patch_of(1, 1, bytes([0x20, 2]))], [1, b"?" * 32, b""]]
    assert call("write", pieces, **later) == [1] and call("write", [[1, hashes[32:], b""]], **later) == []
    call("commit", digest_of(tree, b"abCd", b"ef"), 7, False, **later)
    assert [each.tobytes() for each in client.named("x").at(7).fetch()] == [b"abCd", b"ef", b"abCd"]


@pytest.mark.parametrize(
    ("tree", "error", "message"),
    [
        (b"\xff", packcall.BadArgument, "not a serialized"),
        (tree_of(tensor(1, 4)), packcall.BadArgument, "gap or overlap"),
        (tree_of(tensor(0, 4), tensor(2, 6)), packcall.BadArgument, "gap or overlap"),
        (tree_of(tensor(0, -4)), packcall.BadArgument, "gap or overlap"),
        (tree_of(tensor(0, 4), pb.Value(binary_segment={"end": 4})), packcall.BadArgument, "share a segment"),
        (tree_of(tensor(0, 2**62)), packcall.LimitExceeded, "may have 524288 tensors"),
        (tree_of(tensor(0, 2**39)), packcall.LimitExceeded, "--max-stored-bytes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_tree_is_refused_at_once(client, call, tree, error, message):
    with pytest.raises(error, match=message):
        call("begin", tree, False)
    assert client.status().stored_bytes == 0


@pytest.mark.parametrize(
    "item",
    [
        tensor(0, 4, length=5),
        tensor(0, 4, code=pb.TYPE_CODE_BOOL),
        pb.Value(list={"items": [tensor(0, 4), {"ref": {}}]}),
    ],
    ids=["shape", "bool", "ref"],
)
def test_a_value_that_cannot_be_read_is_not_committed(client, call, item):
    call("begin", tree_of(item), False)
    call("write", [[0, b"", b"abcd"]])
    with pytest.raises(packcall.BadArgument, match="the value cannot be read"):
        call("commit", digest_of(tree_of(item), b"abcd"), 1, False)
    assert client.names() == []


def test_bad_blocks_and_a_wrong_digest_leave_the_earlier_version_whole(client, call):
    client.named("x").publish([np.frombuffer(b"abcd", np.uint8)])
    tree = tree_of(tensor(0, 4))
    base = call("begin", tree, True)["hashes"]
    for pieces, message in [
        ([[1, b"", b"abcd"]], "block 1 of a value that has 1"),
        ([[-1, b"", b"abcd"]], "block -1 of"),
        ([[0, b"", b"abc"]], "3 bytes for block 0"),
        ([[0, base, patch_of(1, 1, bytes([1, 4]))]], "points outside its tensor"),
        ([[0, base, patch_of(1, 1, bytes(9999))]], "unfolds past its declared size"),
        ([[0, b"", b"wxyz"], [0, base, b""]], "comes twice"),
    ]:
        with pytest.raises(packcall.BadArgument, match=message):
            call("write", pieces)
    with pytest.raises(packcall.BadArgument, match="begun with another value"):
        call("begin", tree_of(), False)
    with pytest.raises(packcall.BadArgument, match="what arrived has the digest"):
        call("commit", digest_of(tree, b"abcd"), 2, False)
    with pytest.raises(packcall.NotFound):
        call("commit", digest_of(tree, b"wxyz"), 2, False)
    assert len(client.named("x").versions()) == 1 and client.named("x").fetch()[0].tobytes() == b"abcd"


def test_a_fetch_by_hand_is_pinned_until_it_is_closed(client, call):
    client.named("x").publish(np.arange(4, dtype=np.uint8))
    opened = call("open", 0, 0)
    client.named("x").delete()
    ((number, base, data),) = call("read", [[0, b""]])
    assert (number, base, opened["version"]["digest"]) == (0, b"", digest_of(opened["tree"], data.tobytes()))
    for attempt in (lambda: call("read", [[1, b""]]), lambda: call("write", []), lambda: call("commit", "", 1, False)):
        with pytest.raises(packcall.BadArgument):
            attempt()
    call("close")
    with pytest.raises(packcall.NotFound, match="no such transfer"):
        call("read", [])


def test_the_unary_call_has_floors_versions_and_a_code_that_released_clients_know(app, server, client):
    app.function("echo")(lambda value: value)
    client.named("x").publish(5)
    with grpc.insecure_channel(server.address) as channel:
        rpc = channel.unary_unary("/packcall.v1.PackcallService/Call", None, service_pb2.CallResponse.FromString)

        def echo(name, floor):
            request = {"function": "echo", "args": [{"ref": {"named": {"name": name}}}], "floors": {name: floor}}
            return rpc(service_pb2.CallRequest(**request).SerializeToString())

        response = echo("x", 1)
        assert (response.result.int64, list(response.versions)) == (5, [pb.NamedVersion(name="x", number=1)])
        with pytest.raises(grpc.RpcError) as behind:
            echo("x", 2)
        with pytest.raises(grpc.RpcError) as missing:
            echo("y", 0)
    error = error_pb2.Error.FromString(dict(missing.value.trailing_metadata())["packcall-error-bin"])
    assert (behind.value.code(), missing.value.code()) == (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.NOT_FOUND)
    assert error.code == error_pb2.ERROR_CODE_NOT_FOUND and error.HasField("ran") and not error.ran
