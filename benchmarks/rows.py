"""What is measured, and what packcall should achieve."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from benchmarks.conditions import AddBeside, AddFromThreads, AddOnLoop, EchoValue, Start, ints
from benchmarks.rig import Setup
from benchmarks.workloads import (
    Add,
    AddByMap,
    AddFromMany,
    AddInLoop,
    Download,
    Echo,
    EchoDict,
    Embed,
    Sleep,
    Upload,
    Workload,
)

KIB, MIB, GIB = 2**10, 2**20, 2**30
PAST_2_GIB = 2304 * MIB
BOTH = ("packcall", "packcall-tcp")
OURS = (*BOTH, "packcall-grpc")
OTHERS = ("pytorch", "pytorch-local", "zmq", "portal")
FLIGHTS = ("flight-action", "flight-exchange", "flight-warm")

# A peer, and the name of something measured on it.
Figure: TypeAlias = tuple[str, str]
Case: TypeAlias = tuple[Setup, Workload]


@dataclass(frozen=True)
class Target:
    """Bounds `top` divided by `bottom`. Figures are times or sizes, so a ratio of rates has packcall at the bottom."""

    text: str
    top: Figure
    bottom: Figure | int
    relation: Literal["≤", "<", "≥", ">"]
    bound: float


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


def on(peers: Iterable[str], *workloads: Workload) -> list[Case]:
    return [(Setup(peer), workload) for peer in peers for workload in workloads]


def against(text: str, name: str, ours: str, theirs: str, bound: float) -> Target:
    return Target(text, (ours, name), (theirs, name), "≤", bound)


def large_echo_targets(size: str) -> list[Target]:
    return [
        against(f"echo {size} over TCP: time / PyTorch RPC's", "echo", "packcall-tcp", "pytorch", 1.0),
        against(f"echo {size} on one host: time / PyTorch RPC's over TCP", "echo", "packcall", "pytorch", 0.2),
    ]


def ten_times(what: str, peer: str, small: str, large: str) -> Target:
    return Target(f"ten times the {what}: time for {large} / for {small}", (peer, large), (peer, small), "≤", 12)


ROWS = {
    "add": Row(
        "`add(1, 2)`, one at a time",
        on((*OURS, "socket", "grpcio", "flight-action", "flight-warm", *OTHERS, "tvm"), Add("add", 400))
        + on(["packcall-aio"], AddOnLoop("add", 400)),
        [
            against(f"`add(1, 2)` {how}: time / Flight's (DoAction)", "add", peer, "flight-action", bound)
            for how, peer, bound in (
                ("over TCP", "packcall-tcp", 0.4),
                ("from asyncio", "packcall-aio", 0.55),
                ("over gRPC alone", "packcall-grpc", 1.5),
            )
        ],
        rounds=9,
        charted=True,
    ),
    "map": Row(
        "Adding 50,000 pairs",
        on(OURS, AddByMap("pairs", 50_000))
        + on(["flight-action"], AddInLoop("pairs", 1_000))
        + on(["tvm"], AddInLoop("pairs", 10_000)),
        [
            Target("`add.map`: rate / Flight's (DoAction)", ("flight-action", "pairs"), ("packcall", "pairs"), "≥", 33),
            Target("`add.map`: rate / TVM RPC's", ("tvm", "pairs"), ("packcall", "pairs"), ">", 1),
        ],
        rounds=3,
        unit="seconds per call",
        note="packcall uses `map`. Flight and TVM have none, and make 1,000 and 10,000 calls one at a time.",
    ),
    "echo-588k": Row(
        "Echo 588 KiB (one image)",
        on((*OURS, "socket", "grpcio", *FLIGHTS, *OTHERS), Echo("echo", 588 * KIB, 40))
        + on(["tvm"], Echo("echo", 588 * KIB, 4)),
        [
            against(
                "echo 588 KiB over TCP: time / Flight's (new DoExchange)",
                "echo",
                "packcall-tcp",
                "flight-exchange",
                0.7,
            )
        ],
        charted=True,
    ),
    "echo-64m": Row(
        "Echo 64 MiB",
        on((*BOTH, "socket"), Echo("echo", 64 * MIB, 3), Echo("echo with `out=`", 64 * MIB, 3, in_place=True))
        + on(("packcall-grpc", "flight-exchange", "flight-warm", *OTHERS), Echo("echo", 64 * MIB, 3))
        + on(("grpcio", "flight-action", "tvm"), Echo("echo", 64 * MIB, 1, warm_up=False)),
        [
            *large_echo_targets("64 MiB"),
            Target(
                "echo 64 MiB over TCP: time / a bare socket's into reused memory",
                ("packcall-tcp", "echo"),
                ("socket", "echo with `out=`"),
                "≤",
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
        on(BOTH, EchoDict("dict", 1_000, 64 * KIB, 3), Echo("one tensor of the same bytes", 1_000 * 64 * KIB, 3)),
        [
            Target(
                f"dict of 1,000 tensors {how}: time / one tensor's",
                (peer, "dict"),
                (peer, "one tensor of the same bytes"),
                "≤",
                1.8,
            )
            for peer, how in zip(BOTH, ("on one host", "over TCP"), strict=True)
        ],
        rounds=3,
    ),
    "memory": Row(
        "Growth of peak memory to move 2.25 GiB one way",
        on(OURS, Upload(PAST_2_GIB), Download(PAST_2_GIB)),
        [
            Target(f"{end} {verb} 2.25 GiB {how}: memory growth / {what}", (peer, f"{end} {verb}"), size, "≤", bound)
            for verb, what, size, bound in (
                ("receives", "the payload", PAST_2_GIB, 1.05),
                ("sends", "64 MiB", 64 * MIB, 1.0),
            )
            for peer, how in zip(OURS, ("on one host", "over TCP", "over gRPC alone"), strict=True)
            for end in ("client", "server")
        ],
        rounds=1,
        unit="bytes",
        fresh=True,
        note="The first large call of new processes. Resident size, shared pages included, as Linux reports it.",
    ),
    "scale-bytes": Row(
        "Ten times the bytes",
        on(BOTH, Echo("64 MiB", 64 * MIB, 3), Echo("640 MiB", 640 * MIB, 3)),
        [
            ten_times("bytes on one host", "packcall", "64 MiB", "640 MiB"),
            ten_times("bytes over TCP", "packcall-tcp", "64 MiB", "640 MiB"),
        ],
        rounds=2,
    ),
    "scale-items": Row(
        "Ten times the items",
        on(
            ["packcall"],
            EchoDict("2,000 tensors", 2_000, 64, 3),
            EchoDict("20,000 tensors", 20_000, 64, 1),
            AddByMap("5,000 pairs", 5_000, per_pair=False),
            AddByMap("50,000 pairs", 50_000, per_pair=False),
        ),
        [
            ten_times("items in a dict", "packcall", "2,000 tensors", "20,000 tensors"),
            ten_times("items in a `map`", "packcall", "5,000 pairs", "50,000 pairs"),
        ],
        rounds=3,
        note="An echo of a dict of 64-byte tensors, and `add.map`.",
    ),
    "scale-clients": Row(
        "Ten times the clients",
        on(["packcall"], AddFromMany("4 clients", 4, 50), AddFromMany("40 clients", 40, 50)),
        [ten_times("clients", "packcall", "4 clients", "40 clients")],
        rounds=3,
        note="Each client has its own `connect` and thread, in one process, and calls `add` 50 times.",
    ),
    "batching": Row(
        "Embedding one sentence a call",
        on(
            ["packcall"],
            Embed("16 clients", "embed", 16, 10),
            Embed("16 clients, `batch=32`", "embed_batched", 16, 10),
            Embed("1 client", "embed", 1, 50),
            Embed("1 client, `batch=32`", "embed_batched", 1, 50),
        ),
        [
            Target(
                "`batch=32` with 16 clients: rate / without it",
                ("packcall", "16 clients"),
                ("packcall", "16 clients, `batch=32`"),
                ">",
                1,
            )
        ],
        rounds=3,
        unit="seconds per call",
        note="The model of `examples/embeddings`. The lone client shows whether batching makes a call wait.",
    ),
    "callers": Row(
        "`add` from many threads of one client",
        on(OURS[1:], *(AddFromThreads(f"{count}", count, 4096) for count in (1, 16, 256))),
        rounds=2,
        unit="seconds per call",
    ),
    "tail": Row(
        "The 99th percentile of `add` beside other work",
        on(
            OURS[1:],
            AddBeside("alone", "nothing", 1000),
            AddBeside("beside 64 MiB echoes", "transfer", 400),
            AddBeside("beside a busy Python function", "python", 100),
        ),
        rounds=2,
        note="Beside pure Python, each step of a call waits up to Python's switch interval, 5 ms, for the global lock.",
    ),
    "tls": Row(
        "With TLS",
        on(
            ("packcall-tls", "packcall-grpc-tls"),
            Add("add", 400),
            Echo("echo 588 KiB", 588 * KIB, 40),
            Echo("echo 64 MiB", 64 * MIB, 2),
        ),
        rounds=3,
    ),
    "values": Row(
        "A worker process, and many small values",
        on(
            ["packcall"],
            EchoValue("one int", "echo", int, 1, 400),
            EchoValue("one int, `process=True`", "echo_in_worker", int, 1, 400),
            EchoValue("16 MiB", "echo", bytes, 16 * MIB, 3),
            EchoValue("16 MiB, `process=True`", "echo_in_worker", bytes, 16 * MIB, 3),
            EchoValue("100,000 ints", "echo", ints, 100_000, 2),
            EchoValue("1,000,000 ints", "echo", ints, 1_000_000, 1),
        ),
        [ten_times("ints in a list", "packcall", "100,000 ints", "1,000,000 ints")],
        rounds=2,
    ),
    "start": Row("Start-up", on(["packcall"], Start()), rounds=5),
    "replicas": Row(
        "Replicas of a function that sleeps",
        [
            (Setup("packcall"), Sleep("1 replica", 0.05, threads=24, calls=96)),
            (Setup("packcall", replicas=3), Sleep("3 replicas", 0.05, threads=24, calls=288)),
        ],
        [Target("three replicas: rate / one's", ("packcall", "1 replica"), ("packcall", "3 replicas"), "≥", 2.7)],
        rounds=3,
        unit="seconds per call",
        note="24 threads share one client. A replica runs four calls of 50 ms at a time, so at most 80 a second.",
    ),
    "delay": Row(
        "Echo 64 MiB over a link with delay",
        [
            (Setup(peer, delay=delay), Echo(name, 64 * MIB, 2))
            for peer in ("packcall-tcp", "packcall-grpc", "socket")
            for name, delay in (("no delay", 0.0), ("25 ms each way", 0.025))
        ],
        [
            Target(
                "echo 64 MiB with a 50 ms round trip: time / the same link's with none",
                ("packcall-tcp", "25 ms each way"),
                ("packcall-tcp", "no delay"),
                "≤",
                1.5,
            )
        ],
        rounds=3,
        note=(
            "The link is a relay with no limit on its buffer, so the delay should add one round trip, 50 ms, as it"
            " does for the bare socket. A 4 MiB flow-control window would make the call take at least 1.6 s."
        ),
    ),
}
