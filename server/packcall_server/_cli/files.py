"""Reading `@FILE` arguments and writing `--out`. A result is written whole or not at all, and is never dropped."""

from __future__ import annotations

import contextlib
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
from packcall_server._cli.formats import FORMATS, Format, read_pb
from packcall_server._formats import files
from packcall_server._formats.codec import Trusting
from packcall_server._formats.expected import ANYTHING, Expected
from packcall_server._formats.tensor_files import DoesNotFit

SUFFIXES = ", ".join(FORMATS)
_READABLE = (*files.BY_SUFFIX, ".pb")


def read(path: Path) -> Any:
    """A file of a known format."""
    if path.suffix.lower() not in _READABLE:
        raise click.ClickException(f"cannot read {path}: its name must end in one of {', '.join(_READABLE)}")
    return read_argument(path, ANYTHING)


def read_argument(path: Path, expected: Expected) -> Any:
    try:
        if path.suffix.lower() == ".pb" and not expected.kinds <= {"bytes", "str"}:
            return read_pb(_expanded(path))
        with _expanded(path).open("rb") as file:
            whole = file if file.seekable() else io.BytesIO(file.read())
            return files.read(whole, files.format_of(path.name), expected, Trusting())
    except OSError as error:
        advice = "" if path.suffix else """. Text that starts with @ goes in a JSON string: '"@text"'"""
        raise click.ClickException(f"cannot read {path}: {error.strerror or error}{advice}") from None
    except ValueProblem as problem:
        reason = problem.describe("value") if problem.steps else "; ".join(filter(None, (problem.what, problem.advice)))
        raise click.ClickException(f"cannot read {path}: {reason}") from None
    except Exception as error:  # Each library has errors of its own for a damaged file.
        raise click.ClickException(f"cannot read {path}: {error}") from None


def check_writable(path: Path) -> None:
    """Refuse now what would otherwise fail after the function has run."""
    _format_of(path)
    target = _target(path)
    if target.exists() and not (target.is_file() and os.access(target, os.W_OK)):
        raise click.ClickException(f"cannot write {path}: it is not a writable file")
    try:
        with _draft_beside(target):
            pass
    except OSError as error:
        raise click.ClickException(f"cannot write {path}: {error.strerror}") from None


def write(result: Any, path: Path) -> None:
    try:
        _write_whole(result, _target(path), _format_of(path))
    except (DoesNotFit, OSError) as error:
        try:
            where = f"it is in {rescue(result, path, 'rescued')}"
        except OSError:
            click.echo(rendering.to_json(result))
            where = "it was printed as JSON"
        raise click.ClickException(f"cannot write {path}: {error}. The result is not lost: {where}") from None


def rescue(result: Any, beside: Path, label: str) -> Path:
    """Write to a new file, in the format of `beside` or else the first that fits. JSON, the last, always does."""
    for suffix in dict.fromkeys((beside.suffix.lower(), *FORMATS)):
        labels = itertools.chain([label], (f"{label}-{number}" for number in itertools.count(2)))
        paths = (_expanded(beside).with_suffix(f".{each}{suffix}") for each in labels)
        path = next(each for each in paths if not os.path.lexists(each))
        with contextlib.suppress(DoesNotFit, ImportError):
            _write_whole(result, path, FORMATS[suffix])
            break
    return path


def _format_of(path: Path) -> Format:
    file_format = FORMATS.get(path.suffix.lower())
    if file_format is None:
        raise click.ClickException(f"cannot write {path}: its name must end in one of {SUFFIXES}")
    try:
        file_format.check_installed()
    except ImportError as error:
        raise click.ClickException(f"cannot write {path}: {error}") from None
    return file_format


def _expanded(path: Path) -> Path:
    """A shell leaves the ~ in `@~/x.npy` and `--out=~/y.npy` alone."""
    return Path(os.path.expanduser(path))


def _target(path: Path) -> Path:
    return Path(os.path.realpath(_expanded(path)))


def _write_whole(result: Any, target: Path, file_format: Format) -> None:
    with _draft_beside(target) as draft:
        mode = (target if target.exists() else draft).stat().st_mode
        file_format.write(result, draft)
        draft.chmod(mode)
        draft.replace(target)


@contextlib.contextmanager
def _draft_beside(target: Path) -> Iterator[Path]:
    draft = target.with_name(f".packcall-{secrets.token_hex(8)}")
    draft.touch(exist_ok=False)
    try:
        yield draft
    finally:
        draft.unlink(missing_ok=True)
