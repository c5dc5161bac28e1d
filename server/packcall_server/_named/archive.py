"""Names in the store. Each has an index, and replacing that is what commits a version. See docs/store-format.md."""

from __future__ import annotations

import hashlib
import logging
import re
import secrets
from collections.abc import Iterable

from packcall._errors import OutcomeUnknown, PackcallError, Unavailable
from packcall._protocol import names
from packcall_server._named.index import Index
from packcall_server._store.blobs import Blobs
from packcall_server._store.opening import allow_tags

logger = logging.getLogger("packcall.named")

_INDEX_KEY = re.compile(r"names/((?:[a-z0-9-]+-)?[0-9a-f]{32})\.json")
_FILE_KEY = re.compile(r"values/([a-z0-9-]+)/[0-9a-f]{16}\.safetensors")


class Damaged(Unavailable):
    """Another replica may have it whole."""


class Archive:
    def __init__(self, blobs: Blobs) -> None:
        self.blobs = blobs

    def read(self, known: Index) -> tuple[Index, str | None]:
        """The store's index of that name, and the condition for replacing it. `known` spares the parsing."""
        folder = _folder(known.name)
        if (blob := self.blobs.get(_index_key(folder))) is None:
            return Index(known.name), None
        return known if blob.data == known.data else self._parse(blob.data, folder), blob.tag

    def replace(self, index: Index, condition: str | None) -> bool:
        """After False it may be in the store all the same, if the answer to a first try was lost."""
        try:
            if index.tags:
                allow_tags(self.blobs)
            return self.blobs.replace(_index_key(_folder(index.name)), index.data, condition)
        except Unavailable as error:
            if error.reason == names.BUSY:
                raise
            raise OutcomeUnknown(str(error)) from None

    def check_writable(self, known: Index) -> None:
        """A name gets its index before its first file, so a file with no index means that the index was lost."""
        folder = _folder(known.name)
        if self.blobs.is_durable and self.read(known)[1] is None:
            has_files = any(map(_FILE_KEY.fullmatch, self.blobs.list(f"values/{folder}")))
            if has_files and self.read(known)[1] is None:
                where = self.blobs.location
                raise Damaged(f"{_index_key(folder)} is missing from {where}; restore it, or remove values/{folder}")

    def create(self, name: str) -> None:
        self.check_writable(empty := Index(name))
        if self.read(empty)[1] is None:
            self.replace(empty, None)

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
            if (index := self._read_if_whole(folder)) is not None and (scraps := files - index.files):
                logger.info("removing %s, which no version has", ", ".join(sorted(scraps)))
                self.discard(scraps)

    def _read_if_whole(self, folder: str) -> Index | None:
        try:
            blob = self.blobs.get(_index_key(folder))
            return None if blob is None else self._parse(blob.data, folder)
        except Damaged as error:
            logger.warning("%s", error)
            return None

    def _parse(self, data: bytes, folder: str) -> Index:
        try:
            index = Index.parse(data)
            matches = (_FILE_KEY.fullmatch(entry.file) for entry in (*index.versions, *index.dropped))
            if _folder(index.name) == folder and all(match and match[1] == folder for match in matches):
                return index
        except (ValueError, LookupError, TypeError, AttributeError):
            pass
        raise Damaged(f"{_index_key(folder)} in {self.blobs.location} is damaged")


def _folder(name: str) -> str:
    """The words are for people. The hash keeps names apart, whatever the file system makes of case and Unicode."""
    words = re.findall(r"[a-z0-9]+", name.encode("ascii", "replace").decode().lower())
    return "-".join([*filter(None, ["-".join(words)[:48]]), hashlib.sha256(name.encode()).hexdigest()[:32]])


def _index_key(folder: str) -> str:
    return f"names/{folder}.json"
