"""Runs the Python blocks of the README and of docs/, each page in a folder and a process of its own.

- Blocks whose first line is `# NAME.py` make up that file, which `packcall serve` serves in place of 127.0.0.1:50051.
- A page's other blocks run in order, as one script.
- `<!-- serve: ARGUMENTS -->` adds to the server's command line, and `<!-- before: COMMAND -->` runs ahead of it.
- So does a `$ g++` line, on the blocks whose first line is `// NAME.cc`. Such a page is slow.
- `<!-- needs: WHAT -->` just before a block says why it cannot run here, such as a GPU. It is only compiled.
"""

import collections
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.support import ROOT, ServerProcess

ADDRESS = "127.0.0.1:50051"
SCRIPT = "page.py"
BLOCK = re.compile(r"^(?P<needs><!-- needs: [^\n]* -->\n+)?(?P<indent> *)```python\n(?P<code>.*?)^ *```$", re.M | re.S)

COMPILATION = re.compile(r"^\$ (g\+\+ .*)", re.M)


class Block(NamedTuple):
    line: int
    code: str
    file: str
    can_run: bool


def blocks_of(text):
    for match in BLOCK.finditer(text):
        code = re.sub(f"^{match['indent']}", "", match["code"], flags=re.M)
        file = re.match(r"# (\w+\.py)\n", code)
        yield Block(text.count("\n", 0, match.start("code")), code, file[1] if file else SCRIPT, not match["needs"])


def run(command, folder):
    environment = {**os.environ, "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    finished = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=150)
    assert finished.returncode == 0, finished.stderr


def prepare(text, folder):
    for source, name in re.findall(r"^```cpp\n(// (\w+\.cc)\n.*?)^```$", text, re.M | re.S):
        (folder / name).write_text(source, "utf-8")
    for command in (*re.findall(r"<!-- before: (.*) -->", text), *COMPILATION.findall(text)):
        run(["sh", "-c", command], folder)


def run_page(text, folder):
    sources = collections.defaultdict(str)
    for block in blocks_of(text):
        compile("\n" * block.line + block.code, "the page", "exec")
        if block.can_run:
            # Each line keeps its number, so a traceback points into the page.
            sources[block.file] += "\n" * (block.line - sources[block.file].count("\n")) + block.code
    script = sources.pop(SCRIPT, "")
    for name, source in sources.items():
        (folder / name).write_text(source, "utf-8")
    prepare(text, folder)
    words = [*sources, *shlex.split(" ".join(re.findall(r"<!-- serve: (.*) -->", text)))]
    arguments = [folder / word if (folder / word).exists() else word for word in words]
    server = ServerProcess(arguments, folder / "server.log") if arguments else None
    try:
        # A script with no server of its own must not find somebody else's.
        address = server.wait_until_ready().address if server else f"unix:{folder}/no-server"
        (folder / SCRIPT).write_text(script.replace(ADDRESS, address), "utf-8")
        run([sys.executable, SCRIPT], folder)
    finally:
        if server:
            server.stop(signal.SIGKILL)


def pages():
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))):
        text = page.read_text("utf-8")
        if "```python" in text:
            marks = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")]
            yield pytest.param(text, id=page.name, marks=marks if COMPILATION.search(text) else [])


@pytest.mark.parametrize("text", list(pages()))
def test_a_pages_python_blocks_run(text, tmp_path):
    if "to_segments(" in text:
        pytest.importorskip("onnx")
    assert len(list(blocks_of(text))) == text.count("```python")
    run_page(text, tmp_path)


def test_a_wrong_block_fails_at_its_line_in_the_page(tmp_path):
    page = "<!-- needs: a GPU -->\n```python\nx = 2\n```\n```python\nx = 1\n```\nText.\n```python\nassert x == 2\n```\n"
    with pytest.raises(AssertionError, match="line 10"):
        run_page(page, tmp_path)
