"""Generate the Python messages from `protos/`, or with --check, fail if the committed ones differ."""

import sys
import tempfile
from pathlib import Path

from grpc_tools import protoc

ROOT = Path(__file__).resolve().parent.parent
PROTOS = ROOT / "protos"
INFERENCE = Path("packcall_server/_inference/inference.proto")
INFERENCE_DESCRIPTORS = Path("server/packcall_server/_inference/inference.binpb")


def generate() -> dict[Path, bytes]:
    with tempfile.TemporaryDirectory() as scratch:
        sources = sorted(str(path) for path in (PROTOS / "packcall").rglob("*.proto"))
        run_protoc(f"--python_out={scratch}", f"--pyi_out={scratch}", *sources)
        outputs = Path(scratch).rglob("*_pb2.py*")
        generated = {ROOT / "client" / path.relative_to(scratch): path.read_bytes() for path in outputs}
        # A generated module would claim the names that tritonclient's does, so this one stays a descriptor set.
        descriptors = Path(scratch, "descriptors")
        run_protoc(f"--descriptor_set_out={descriptors}", str(PROTOS / INFERENCE))
        return {**generated, ROOT / INFERENCE_DESCRIPTORS: descriptors.read_bytes()}


def run_protoc(*arguments: str) -> None:
    if protoc.main(["protoc", f"-I{PROTOS}", *arguments]):
        sys.exit("protoc failed")


def main() -> None:
    stale = {path: text for path, text in generate().items() if not path.exists() or path.read_bytes() != text}
    if "--check" in sys.argv and stale:
        sys.exit(f"Run `make generate`. Out of date: {', '.join(str(path.relative_to(ROOT)) for path in stale)}")
    for path, text in stale.items():
        path.write_bytes(text)


if __name__ == "__main__":
    main()
