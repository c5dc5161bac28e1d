"""What is measured, and what packcall should achieve."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from benchmarks import kinds, values
from benchmarks.conditions import (
    AddApart,
    AddBeside,
    AddFromThreads,
    AddOnLoop,
    CpuAtRate,
    IdleClients,
    Recovery,
    Start,
)
from benchmarks.kinds import Kind
from benchmarks.rig import Setup
from benchmarks.values import EchoValue
from benchmarks.workloads import Add, AddFromMany, Download, Echo, EchoDict, Send, Sleep, Upload, UploadStream, Workload

KIB, MIB, GIB = 2**10, 2**20, 2**30
PAST_2_GIB = 2304 * MIB
TCP, GRPC = "packcall-tcp", "packcall-grpc"
BOTH = ("packcall", TCP)
OURS = (*BOTH, GRPC)
HOW = {"packcall": "on one host", TCP: "over TCP", GRPC: "over gRPC alone"}
OTHERS = ("pytorch", "pytorch-local", "zmq", "portal")
FLIGHTS = ("flight-action", "flight-exchange", "flight-warm")

# A peer, and the name of something measured on it.
Figure: TypeAlias = tuple[str, str]
Case: TypeAlias = tuple[Setup, Workload]


@dataclass(frozen=True)
class Target:
    """Bounds `top` divided by `bottom`. With no `bottom`, it bounds `top` itself, in its row's unit."""

    text: str
    top: Figure
    bottom: Figure | int | None
    bound: float
    relation: Literal["≤", "≥"] = "≤"


@dataclass(frozen=True)
class Row:
    title: str
    cases: list[Case]
    targets: list[Target] = field(default_factory=list)
    rounds: int = 5
    unit: Literal["seconds", "seconds per call", "bytes"] = "seconds"
    # Every turn gets new processes.
    fresh: bool = False
    note: str = ""
    charted: bool = False

    def peers_in_targets(self) -> set[str]:
        figures = (figure for target in self.targets for figure in (target.top, target.bottom))
        return {figure[0] for figure in figures if isinstance(figure, tuple)}


def on(peers: Iterable[str], *workloads: Workload) -> list[Case]:
    return [(Setup(peer), workload) for peer in peers for workload in workloads]


def against(text: str, name: str, ours: str, theirs: str, bound: float) -> Target:
    return Target(text, (ours, name), (theirs, name), bound)


def large_echo_targets(size: str) -> list[Target]:
    return [
        against(f"echo {size} {HOW[peer]} / PyTorch RPC's over TCP", "echo", peer, "pytorch", bound)
        for peer, bound in ((TCP, 1.0), ("packcall", 0.2))
    ]


# Each with its target, over pyzmq's `add`.
KINDS = {
    Kind("one item of a generator", kinds.generator, 3, items=2000): 0.5,
    Kind("a callback", kinds.callback, 3, items=200): 2,
    Kind("an `async def`", kinds.async_def): 2.5,
    Kind("`submit` and `result`", kinds.submitted): 3,
    Kind("`process=True`", kinds.in_worker): 5,
    Kind("`put`, `fetch` and `release`", kinds.ref, 100): 6,
    Kind("one call of a `map`", kinds.mapped, 1, items=20_000): 0.12,
}
STREAMED_ITEM = Kind("one item of a stream", kinds.stream, 3, items=2000)
# Each with its target, over pickle's.
LISTS = {
    EchoValue("400 ragged lists of token ids", values.token_ids, 400): 2,
    EchoValue("10,000 records", values.records, 10_000): 2,
    EchoValue("20,000 pairs", values.pairs, 20_000): 2,
    EchoValue("a dict of 20,000 counts", values.counts, 20_000): 2,
    EchoValue("20,000 floats with gaps", values.gaps, 20_000): 2,
    EchoValue("1,000 steps with small tensors", values.steps, 1000): 2,
    EchoValue("records through `list[dict[...]]`", values.records, 10_000, function="echo_dicts"): 3,
    EchoValue("records through a TypedDict", values.records, 10_000, function="echo_typed_dicts"): 3,
    EchoValue("records through a dataclass", values.instances, 10_000, function="echo_instances"): 3,
}
OTHER_LISTS = (
    EchoValue("5,000 chat messages", values.chat, 5000),
    EchoValue("10,000 records with a `datetime`", values.events, 10_000),
)
BULKY = {
    "a tensor": values.tensor,
    "a `bytearray`": bytearray,
    "an RGB image": values.image,
    "an Arrow table": values.table,
    "a DataFrame": values.frame,
}
# Each pair is some work, and ten times as much.
SCALES: dict[str, tuple[Any, Any]] = {
    "bytes": (Echo("64 MiB", 64 * MIB, 3), Echo("640 MiB", 640 * MIB, 2)),
    "tensors in a dict": (EchoDict("2,000 tensors", 2000, 64, 3), EchoDict("20,000 tensors", 20_000, 64, 2)),
    "ints in a list": (EchoValue("100,000 ints", values.ints, 10**5), EchoValue("1,000,000 ints", values.ints, 10**6)),
    "clients": (AddFromMany("4 clients", 4, 50), AddFromMany("40 clients", 40, 50)),
}

ROWS = {
    "add": Row(
        "`add(1, 2)`, one at a time",
        on((*OURS, "socket", "grpcio", "flight-action", "flight-warm", *OTHERS, "tvm"), Add("add", 400))
        + on(["packcall-aio"], AddOnLoop("add", 400)),
        [
            against("`add` over TCP / pyzmq's", "add", TCP, "zmq", 1.1),
            against("`add` from asyncio / pyzmq's", "add", "packcall-aio", "zmq", 2),
            against("`add` over gRPC alone / Flight's DoAction", "add", GRPC, "flight-action", 1.5),
        ],
        rounds=9,
        charted=True,
    ),
    "paced": Row(
        "`add` in a control loop",
        on((TCP, GRPC, "zmq"), AddApart("5 ms apart", 0.005, 100), CpuAtRate("CPU at 2,000 a second", 2000, 1000)),
        [
            against("`add`, 5 ms apart / pyzmq's", "5 ms apart", TCP, "zmq", 1.0),
            against("CPU of both ends at 2,000 calls a second / pyzmq's", "CPU at 2,000 a second", TCP, "zmq", 1.1),
        ],
        note="The CPU time is that of both ends, for each call.",
    ),
    "kinds": Row(
        "Other kinds of call",
        on([TCP, GRPC, "zmq"], Add("add", 400)) + on([TCP, GRPC], *KINDS, STREAMED_ITEM),
        [
            *(
                Target(f"{kind.name} / pyzmq's `add`", (TCP, kind.name), ("zmq", "add"), at)
                for kind, at in KINDS.items()
            ),
            Target(
                "one item of a stream / a generator's", (TCP, STREAMED_ITEM.name), (TCP, "one item of a generator"), 1
            ),
        ],
    ),
    "lists": Row(
        "Echoes of many small values",
        on([TCP, "pickle"], *LISTS, *OTHER_LISTS),
        [against(f"echo {echo.name} / pickle's", echo.name, TCP, "pickle", bound) for echo, bound in LISTS.items()],
        rounds=3,
    ),
    "echo-588k": Row(
        "Echo 588 KiB (one image)",
        on((*OURS, "socket", "grpcio", *FLIGHTS, *OTHERS), Echo("echo", 588 * KIB, 40))
        + on(["tvm"], Echo("echo", 588 * KIB, 4)),
        [against("echo 588 KiB over TCP / pyzmq's", "echo", TCP, "zmq", 0.9)],
        rounds=9,
        charted=True,
    ),
    "echo-64m": Row(
        "Echo 64 MiB",
        on((*BOTH, "socket"), Echo("echo", 64 * MIB, 3), Echo("with `out=`", 64 * MIB, 3, in_place=True))
        + on((GRPC, "flight-exchange", "flight-warm", *OTHERS), Echo("echo", 64 * MIB, 3))
        + on(("grpcio", "flight-action", "tvm"), Echo("echo", 64 * MIB, 1, warm_up=False)),
        [
            *large_echo_targets("64 MiB"),
            Target(
                "echo 64 MiB over TCP / a bare socket's, into reused memory",
                (TCP, "echo"),
                ("socket", "with `out=`"),
                1.1,
            ),
        ],
        rounds=3,
        note="For `out=`, the bare socket reuses its memory at both ends.",
        charted=True,
    ),
    "echo-1g": Row(
        "Echo 1 GiB",
        on((*OURS, "socket", "flight-exchange", "pytorch", "pytorch-local", "zmq"), Echo("echo", GIB, 1)),
        large_echo_targets("1 GiB"),
        rounds=2,
        note="Left out, since a call would take them from seconds to minutes: grpcio, DoAction, portal and TVM.",
        charted=True,
    ),
    "dict": Row(
        "Echo a dict of 1,000 tensors of 64 KiB",
        on(BOTH, EchoDict("dict", 1_000, 64 * KIB, 3), Echo("one tensor", 1_000 * 64 * KIB, 3)),
        [Target("64 MiB as 1,000 tensors on one host / as one", ("packcall", "dict"), ("packcall", "one tensor"), 1.6)],
    ),
    "bulky": Row(
        "Echo 64 MiB as other values",
        on([TCP], *(EchoValue(name, make, 64 * MIB, 3) for name, make in BULKY.items())),
        [
            Target(f"echo {name} / a tensor of its size", (TCP, name), (TCP, "a tensor"), 2)
            for name in ("an RGB image", "a `bytearray`")
        ],
        rounds=2,
    ),
    "tls": Row(
        "With TLS",
        on(("packcall-tls", "packcall-grpc-tls", "socket-tls"), Add("add", 400), Echo("echo 64 MiB", 64 * MIB, 2)),
        [against("echo 64 MiB with TLS / a bare TLS socket's", "echo 64 MiB", "packcall-tls", "socket-tls", 1.05)],
    ),
    "stream": Row(
        "Send 1 GiB one way",
        on(OURS, Send("one tensor", GIB), Send("a stream of 1 MiB tensors", GIB, MIB)),
        [
            Target(
                "1 GiB as a stream over TCP / as one tensor",
                (TCP, "a stream of 1 MiB tensors"),
                (TCP, "one tensor"),
                1.3,
            )
        ],
        rounds=2,
    ),
    "memory": Row(
        "Growth of peak memory to move 2.25 GiB one way, or to stream 1 GiB",
        on(OURS, Upload(PAST_2_GIB), Download(PAST_2_GIB), UploadStream(GIB, MIB)),
        [
            Target(f"memory growth as the {name} {what}, {HOW[peer]}{over}", (peer, name), bottom, bound)
            for names, what, over, bottom, bound in (
                (("client receives", "server receives"), "2.25 GiB", " / that", PAST_2_GIB, 1.1),
                (("client sends", "server sends"), "2.25 GiB", "", None, 64 * MIB),
                (("client streams", "server is streamed"), "1 GiB", "", None, 100 * MIB),
            )
            for peer in OURS
            for name in names
        ],
        rounds=1,
        unit="bytes",
        fresh=True,
        note="The first large call of new processes. Resident size, shared pages included, as Linux reports it.",
    ),
    "scale": Row(
        "Ten times the work",
        on([TCP], *(workload for pair in SCALES.values() for workload in pair)),
        [
            Target(f"ten times the {what}: {large.name} / {small.name}", (TCP, large.name), (TCP, small.name), 12)
            for what, (small, large) in SCALES.items()
        ],
        rounds=2,
        note="Echoes, but for the clients. Each of those has its own `connect` and thread, and calls `add` 50 times.",
    ),
    "callers": Row(
        "`add` from many threads of one client",
        on((TCP, GRPC), *(AddFromThreads(f"{count}", count, 4096) for count in (1, 16, 256))),
        rounds=2,
        unit="seconds per call",
    ),
    "idle": Row(
        "1,000 clients in one process",
        on([TCP], IdleClients(1000, 5)),
        [
            Target("1,000 idle clients: CPU in each second", (TCP, "CPU in each idle second"), None, 0.05),
            Target(
                "a new client's first call, beside them and four busy threads",
                (TCP, "a new client's first call"),
                None,
                2,
            ),
        ],
        rounds=1,
        note="Each holds a ref, and none may be lost. The first call is made beside four busy Python threads.",
    ),
    "recovery": Row(
        "A 30 Hz loop whose connection goes silent",
        on((TCP, GRPC), Recovery("answered again after", 15)),
        [
            Target(f"a silent link: answered again, {HOW[peer]}", (peer, "answered again after"), None, 3)
            for peer in (TCP, GRPC)
        ],
        rounds=2,
        fresh=True,
        note="New connections work all along. A turn gives up after 15 s, and reports that.",
    ),
    "tail": Row(
        "The 99th percentile of `add` beside other work",
        on(
            (TCP, GRPC),
            AddBeside("alone", "nothing", 1000),
            AddBeside("beside 64 MiB echoes", "transfer", 400),
            AddBeside("beside a busy Python function", "python", 100),
        ),
        rounds=2,
        note="Beside pure Python, each step of a call waits up to Python's switch interval, 5 ms, for the global lock.",
    ),
    "features": Row(
        "`add` with an access file, as a job, and as JSON",
        on((TCP, "packcall-access", "packcall-json", "starlette"), Add("add", 400))
        + on((TCP, "packcall-store"), Kind("with a new key", kinds.keyed, 20), Kind("spawned", kinds.spawned, 20)),
        [
            against("`add` with an access file / without", "add", "packcall-access", TCP, 1.05),
            against("`add` as JSON / written directly on Starlette", "add", "packcall-json", "starlette", 1.5),
        ],
        rounds=9,
    ),
    "openpi": Row(
        "A robot's step, with three frames of 224 x 224",
        on(("packcall-openpi", "websockets"), Kind("step", kinds.robot_step)),
        [against("a step by openpi's protocol / a bare server's", "step", "packcall-openpi", "websockets", 1.2)],
        rounds=9,
    ),
    "start": Row("Start-up", on(["packcall"], Start())),
    "replicas": Row(
        "Replicas of a function that sleeps",
        [
            (Setup("packcall"), Sleep("1 replica", 0.05, threads=24, calls=96)),
            (Setup("packcall", replicas=3), Sleep("3 replicas", 0.05, threads=24, calls=288)),
        ],
        [Target("three replicas' rate / one's", ("packcall", "1 replica"), ("packcall", "3 replicas"), 2.7, "≥")],
        rounds=2,
        unit="seconds per call",
        note="24 threads share one client. A replica runs four calls of 50 ms at a time, so at most 80 a second.",
    ),
    "delay": Row(
        "Echo 64 MiB over a link with delay",
        [
            (Setup(peer, delay=delay), Echo(name, 64 * MIB, 2))
            for peer in (TCP, GRPC, "socket")
            for name, delay in (("no delay", 0.0), ("25 ms each way", 0.025))
        ],
        [Target("echo 64 MiB with a 50 ms round trip / with none", (TCP, "25 ms each way"), (TCP, "no delay"), 1.5)],
        rounds=3,
        note=(
            "The link is a relay with no limit on its buffer, so the delay should add one round trip, 50 ms, as it"
            " does for the bare socket. A 4 MiB flow-control window would make the call take at least 1.6 s."
        ),
    ),
}
