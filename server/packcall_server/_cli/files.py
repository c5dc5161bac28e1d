"""Reading `@FILE` arguments and writing `--out`. A result is written whole or not at all, and is never dropped."""

from __future__ import annotations

import contextlib
import importlib
import io
import itertools
import os
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from packcall._values.problems import ValueProblem
from packcall_server._cli import rendering
from packcall_server._cli.formats import NEEDS, WRITERS, read_pb
from packcall_server._formats import files
from packcall_server._formats.codec import Trusting
from packcall_server._formats.expected import ANYTHING, Expected
from packcall_server._formats.tensor_files import DoesNotFit

SUFFIXES = ", ".join(WRITERS)
_READABLE = (*files.BY_SUFFIX, ".pb")


def expanded(text: str) -> Path:
    """A shell leaves the ~ in `@~/x.npy` and `--out=~/y.npy` alone."""
    return Path(os.path.expanduser(text))


def read(path: Path) -> Any:
    """A file of a known format."""
    if path.suffix.lower() not in _READABLE:
        raise click.ClickException(f"cannot read {path}: its name must end in one of {', '.join(_READABLE)}")
    return read_argument(path, ANYTHING)


def read_argument(path: Path, expected: Expected) -> Any:
    try:
        if path.suffix.lower() == ".pb" and not expected.kinds <= {"bytes", "str"}:
            return read_pb(path)
        with path.open("rb") as file:
            whole = file if file.seekable() else io.BytesIO(file.read())
            return files.read(whole, files.format_of(path.name), expected, Trusting())
    except OSError as error:
        advice = "" if path.suffix else """. Text that starts with @ goes in a JSON string: '"@text"'"""
        reason = f"{error.strerror or error}{advice}"
    except ValueProblem as problem:
        reason = problem.describe("value") if problem.steps else "; ".join(filter(None, (problem.what, problem.advice)))
    except Exception as error:  # Each library has errors of its own for a damaged file.
        reason = str(error)
    raise click.ClickException(f"cannot read {path}: {reason}")


def writable(text: str) -> Path:
    """Refuse now what would otherwise fail after the function has run."""
    path = expanded(text)
    try:
        if (suffix := path.suffix.lower()) not in WRITERS:
            raise OSError(f"its name must end in one of {SUFFIXES}")
        if suffix in NEEDS:
            importlib.import_module(NEEDS[suffix])
        if path.exists() and not (path.is_file() and os.access(path, os.W_OK)):
            raise OSError("it is not a writable file")
        with _draft_of(path):
            return path
    except (ImportError, OSError) as error:
        raise click.ClickException(f"cannot write {path}: {getattr(error, 'strerror', None) or error}") from None


def write(result: Any, path: Path) -> None:
    try:
        _write_whole(result, path)
    except (DoesNotFit, OSError) as error:
        try:
            where = f"it is in {rescue(result, path, 'rescued')}"
        except OSError:
            click.echo(rendering.to_json(result))
            where = "it was printed as JSON"
        raise click.ClickException(f"cannot write {path}: {error}. The result is not lost: {where}") from None


def rescue(result: Any, beside: Path, label: str) -> Path:
    """Write to a new file, in the format of `beside` or else the first that fits. JSON, the last, always does."""
    for suffix in dict.fromkeys((beside.suffix.lower(), *WRITERS)):
        labels = itertools.chain([label], (f"{label}-{number}" for number in itertools.count(2)))
        paths = (beside.with_suffix(f".{each}{suffix}") for each in labels)
        path = next(each for each in paths if not os.path.lexists(each))
        with contextlib.suppress(DoesNotFit, ImportError):
            _write_whole(result, path)
            break
    return path


def _write_whole(result: Any, path: Path) -> None:
    with _draft_of(path) as (draft, target):
        mode = (target if target.exists() else draft).stat().st_mode
        WRITERS[path.suffix.lower()](result, draft)
        draft.chmod(mode)
        draft.replace(target)


@contextlib.contextmanager
def _draft_of(path: Path) -> Iterator[tuple[Path, Path]]:
    """A new file, and the one that it is to replace, which is not `path` if that is a link."""
    target = Path(os.path.realpath(path))
    draft = target.with_name(f".packcall-{secrets.token_hex(8)}")
    draft.touch(exist_ok=False)
    try:
        yield draft, target
    finally:
        draft.unlink(missing_ok=True)
