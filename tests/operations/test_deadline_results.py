"""What a function hands over after it has seen its deadline may be partial, so it is never a result."""

import pytest

from packcall.v1.exchange_pb2 import ExchangeRequest
from packcall_server import current_call
from tests.safety.peers import RawStream


@pytest.mark.parametrize("is_map", [False, True])
def test_a_function_that_stops_at_its_deadline_has_no_result(app, server, is_map):
    @app.function
    def search():
        while not current_call().cancelled:
            pass
        return "the best so far"

    arguments = {"values": [{"tuple": {}}] * 2} if is_map else {}
    call = {"function": "search", "timeout_seconds": 0.05, "map": is_map, "arguments": arguments}
    with RawStream(server.address) as stream:
        for _ in range(5):
            stream.send(ExchangeRequest(call=call))
            assert stream.failure()[0] == "DEADLINE_EXCEEDED"
