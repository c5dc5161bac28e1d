"""A gRPC client that is not packcall's, with the service config that the manual gives."""

import re
import threading

import grpc

import packcall
from packcall.v1.service_pb2 import CallRequest, CallResponse
from packcall_server import Registry
from tests.support import ROOT, wait_until

# The balancer's own health checks carry none.
TOKEN = "a-secret-of-some-length"


def test_a_round_robin_channel_leaves_a_draining_replica(serve):
    [config] = re.findall(r"^```json\n(.*healthCheckConfig.*)\n```", (ROOT / "docs/deployment.md").read_text(), re.M)
    held, finish = threading.Event(), threading.Event()
    servers = []
    for number in (1, 2):
        app = Registry()
        app.function("which")(lambda number=number: number)
        app.function("hold")(lambda: (held.set(), finish.wait(60)))
        servers.append(serve(app, grace=60, token=TOKEN))
    target = "ipv4:" + ",".join(server.address for server in servers)

    def answers(channel):
        call = channel.unary_unary("/packcall.v1.PackcallService/Call", None, CallResponse.FromString)
        request = CallRequest(function="which").SerializeToString()
        futures = [call.future(request, 20, [("authorization", f"Bearer {TOKEN}")]) for _ in range(8)]
        return {each.code().name if each.exception() else each.result().result.int64 for each in futures}

    with (
        grpc.insecure_channel(target, [("grpc.service_config", config)]) as checking,
        grpc.insecure_channel(target, [("grpc.lb_policy_name", "round_robin")]) as trusting,
        packcall.connect(servers[0].address, token=TOKEN) as client,
    ):
        wait_until(lambda: answers(checking) == answers(trusting) == {1, 2})
        running = client.function("hold").submit()
        assert held.wait(20)
        stopping = threading.Thread(target=servers[0].stop)
        stopping.start()
        try:
            wait_until(lambda: answers(checking) == {2})
            assert [answers(checking), answers(trusting)] == [{2}, {2, "UNAVAILABLE"}]
        finally:
            finish.set()
            stopping.join()
        assert running.result() == (None, True)
