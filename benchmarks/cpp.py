"""The C++ client beside the Python one, both over gRPC to one server, in interleaved rounds: `make bench-cpp`."""

import argparse
import statistics
import subprocess
from collections import defaultdict

from benchmarks.peers import PEERS
from benchmarks.rig import Child, listen
from benchmarks.workloads import Add, Echo, Session, expect

WORKLOADS: dict[str, Add | Echo] = {"add(1, 2)": Add("add", 400), "echo 64 MiB": Echo("echo", 64 << 20, 3)}


def cpp_turn(program: subprocess.Popen[str], workload: Add | Echo) -> list[float]:
    assert program.stdin and program.stdout
    warm_up = max(1, workload.calls // 10)
    print(workload.name, warm_up + workload.calls, file=program.stdin, flush=True)
    line = program.stdout.readline()
    expect(line.endswith("\n"), "the C++ client failed, or got a wrong result")
    return [float(seconds) for seconds in line.split()[warm_up:]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", help="cpp.cc, built")
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()
    peer = PEERS["packcall-grpc"]
    samples: dict[tuple[str, str], list[float]] = defaultdict(list)
    with Child("the server", listen, peer.serve) as server:
        address = server.receive()
        session = Session(lambda: peer.client_class()(address), server_pid=0)
        command = [arguments.program, address]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as program:
            for title, workload in WORKLOADS.items():
                for _ in range(arguments.rounds):
                    samples[title, "C++"] += cpp_turn(program, workload)
                    samples[title, "Python"] += workload.turn(session)[workload.name]
        session.close()
    print("| call | C++, ms | Python over gRPC, ms | ratio |\n| --- | --- | --- | --- |")
    for title in WORKLOADS:
        cpp, python = (1000 * statistics.median(samples[title, client]) for client in ("C++", "Python"))
        print(f"| {title} | {cpp:.3g} | {python:.3g} | {cpp / python:.2f} |")


if __name__ == "__main__":
    main()
