"""Generate the Python messages from `protos/`, or with --check, fail if the committed ones differ."""

import sys
import tempfile
from pathlib import Path

from grpc_tools import protoc

ROOT = Path(__file__).resolve().parent.parent
PROTOS = ROOT / "protos"
# Which folder holds the package that each top-level proto folder generates into.
SOURCE_ROOTS = {"packcall": ROOT / "client", "packcall_server": ROOT / "server"}


def generate() -> dict[Path, bytes]:
    with tempfile.TemporaryDirectory() as scratch:
        sources = sorted(str(path) for name in SOURCE_ROOTS for path in (PROTOS / name).rglob("*.proto"))
        if protoc.main(["protoc", f"-I{PROTOS}", f"--python_out={scratch}", f"--pyi_out={scratch}", *sources]):
            sys.exit("protoc failed")
        outputs = [path.relative_to(scratch) for path in Path(scratch).rglob("*_pb2.py*")]
        return {SOURCE_ROOTS[path.parts[0]] / path: Path(scratch, path).read_bytes() for path in outputs}


def main() -> None:
    stale = {path: text for path, text in generate().items() if not path.exists() or path.read_bytes() != text}
    if "--check" in sys.argv and stale:
        sys.exit(f"Run `make generate`. Out of date: {', '.join(str(path.relative_to(ROOT)) for path in stale)}")
    for path, text in stale.items():
        path.write_bytes(text)


if __name__ == "__main__":
    main()
