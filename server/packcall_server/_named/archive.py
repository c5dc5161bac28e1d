"""Names in the store. Each has an index, and replacing that is what commits a version. See docs/store-format.md."""

from __future__ import annotations

import dataclasses
import hashlib
import json
import logging
import re
import secrets
from collections.abc import Iterable
from dataclasses import dataclass

from packcall._errors import OutcomeUnknown, PackcallError, Unavailable
from packcall._values.manifest import Version
from packcall_server._store.blobs import Blob, Blobs

logger = logging.getLogger("packcall.named")

_INDEX_KEY = re.compile(r"names/([a-z0-9-]+)\.json")
_FILE_KEY = re.compile(r"values/([a-z0-9-]+)/[0-9a-f]+\.safetensors")


class Damaged(Unavailable):
    """Another replica may have it whole."""


@dataclass(frozen=True)
class Record:
    number: int
    digest: str
    size: int
    time: float
    file: str
    # Stands for the transfer that committed it, so that a commit can be repeated.
    publish: str

    def version(self, name: str) -> Version:
        return Version(name, self.number, self.digest, self.size, self.time)


@dataclass(frozen=True)
class Index:
    name: str
    # The highest number that was ever given.
    last: int = 0
    versions: tuple[Record, ...] = ()
    # Of the blob that this was read from.
    tag: str | None = None
    # How many versions to keep, if a server has been told.
    keep: int | None = None

    @property
    def newest(self) -> Record | None:
        return self.versions[-1] if self.versions else None

    @property
    def files(self) -> set[str]:
        return {record.file for record in self.versions}


class Archive:
    def __init__(self, blobs: Blobs) -> None:
        self.blobs = blobs

    def read(self, name: str) -> Index:
        return self._read(_folder(name)) or Index(name)

    def replace(self, old: Index, last: int, versions: tuple[Record, ...], keep: int | None = None) -> Index | None:
        """Return the new index, or None if `old` is no longer the one in the store."""
        keep = keep or old.keep
        records = [dataclasses.asdict(each) for each in versions]
        document = {"name": old.name, "last": last, "keep": keep, "versions": records}
        try:
            if not self.blobs.replace(_index_key(_folder(old.name)), json.dumps(document, indent=1).encode(), old.tag):
                return None
        except Unavailable as error:
            raise OutcomeUnknown(str(error)) from None
        return Index(old.name, last, versions, keep=keep)

    def read_to_publish(self, name: str) -> Index:
        while (index := self.check_writable(name)) is None:
            self.replace(Index(name), 0, ())
        return index

    def check_writable(self, name: str) -> Index | None:
        """A name gets its index before its first file, so a file with no index means that the index was lost."""
        folder = _folder(name)
        index = self._read(folder)
        if index is None and self.blobs.list(f"values/{folder}") and (index := self._read(folder)) is None:
            raise Damaged(
                f"{_index_key(folder)} is missing from {self.blobs.location}; restore it, or remove values/{folder}"
            )
        return index

    def new_file_key(self, name: str) -> str:
        return f"values/{_folder(name)}/{secrets.token_hex(8)}.safetensors"

    def names(self, prefix: str) -> list[str]:
        indexes = (
            self._read_if_whole(match[1]) for match in map(_INDEX_KEY.fullmatch, self.blobs.list("names")) if match
        )
        return sorted(index.name for index in indexes if index and index.versions and index.name.startswith(prefix))

    def discard(self, files: Iterable[str]) -> None:
        """What this leaves, `sweep` clears."""
        for key in files:
            try:
                self.blobs.delete(key)
            except PackcallError as error:
                logger.warning("could not remove %s: %s", key, error)

    def sweep(self) -> None:
        """Remove the files that a server died before committing, or before removing."""
        abandoned: dict[str, set[str]] = {}
        for key, written_at in self.blobs.list("values").items():
            if (match := _FILE_KEY.fullmatch(key)) and self.blobs.is_abandoned(key, written_at):
                abandoned.setdefault(match[1], set()).add(key)
        for folder, files in abandoned.items():
            if (index := self._read_if_whole(folder)) is not None:
                self.discard(files - index.files)

    def _read_if_whole(self, folder: str) -> Index | None:
        try:
            return self._read(folder)
        except Damaged as error:
            logger.warning("%s", error)
            return None

    def _read(self, folder: str) -> Index | None:
        blob = self.blobs.get(_index_key(folder))
        try:
            return None if blob is None else _parse(blob, folder)
        except (ValueError, LookupError, TypeError, AttributeError):
            raise Damaged(f"{_index_key(folder)} in {self.blobs.location} is damaged") from None


def _parse(blob: Blob, folder: str) -> Index:
    document = json.loads(blob.data)
    records = tuple(
        Record(int(each["number"]), each["digest"], int(each["size"]), each["time"], each["file"], each["publish"])
        for each in document["versions"]
    )
    index = Index(document["name"], int(document["last"]), records, blob.tag, int(document.get("keep") or 0) or None)
    numbers = [record.number for record in records]
    has_own_files = all((match := _FILE_KEY.fullmatch(file)) and match[1] == folder for file in index.files)
    is_ordered = numbers == sorted(set(numbers)) and all(0 < number <= index.last for number in numbers)
    if _folder(index.name) != folder or not has_own_files or not is_ordered:
        raise ValueError
    return index


def _folder(name: str) -> str:
    """The words are for people. The hash keeps names apart, whatever the file system makes of case and Unicode."""
    words = re.findall(r"[a-z0-9]+", name.encode("ascii", "replace").decode().lower())
    return "-".join([*filter(None, ["-".join(words)[:48]]), hashlib.sha256(name.encode()).hexdigest()[:32]])


def _index_key(folder: str) -> str:
    return f"names/{folder}.json"
