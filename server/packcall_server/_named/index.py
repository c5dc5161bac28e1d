"""What the store records of one name, and how that changes. It has no I/O. See docs/store-format.md.

A name may keep thousands of versions, so a publish goes through them only in loops that run in C.
"""

from __future__ import annotations

import functools
import itertools
import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from operator import attrgetter

from packcall._errors import LimitExceeded, NotFound
from packcall._values.manifest import Version
from packcall._values.problems import quoted

_USUAL_KEEP = 4
_MOST_TAGS = 256
_REMEMBERED_DROPS = 64


@dataclass(frozen=True, eq=False)
class Entry:
    number: int
    digest: str
    size: int
    time: float
    file: str
    # Stands for the transfer that committed it, so that a commit can be repeated.
    publish: str

    def version(self, name: str) -> Version:
        return Version(name, self.number, self.digest, self.size, self.time)

    @functools.cached_property
    def line(self) -> str:
        return json.dumps(vars(self))


@dataclass(frozen=True)
class Index:
    name: str
    # The highest number that was ever given.
    last: int = 0
    versions: tuple[Entry, ...] = ()
    tags: Mapping[str, int] = field(default_factory=dict)
    keep: int = _USUAL_KEEP
    # Versions up to this number were written under a `keep` that is not known, so only a flag drops them.
    inherited: int = 0
    # The last few, so that a commit that comes late or again is still known.
    dropped: tuple[Entry, ...] = ()

    @classmethod
    def parse(cls, data: bytes) -> Index:
        """Raise ValueError, LookupError, TypeError or AttributeError if it is damaged."""
        document = json.loads(data)
        last, keep = int(document["last"]), int(document.get("keep") or 0)
        versions, dropped = (
            tuple(
                Entry(int(row["number"]), row["digest"], int(row["size"]), row["time"], row["file"], row["publish"])
                for row in rows
            )
            for rows in (document["versions"], document.get("dropped", ()))
        )
        numbers = [0, *(entry.number for entry in versions)]
        if numbers != sorted(set(numbers)) or numbers[-1] > last or keep < 0:
            raise ValueError
        inherited = int(document.get("inherited", 0)) if keep else last
        tags = {tag: int(number) for tag, number in document.get("tags", {}).items()}
        return cls(document["name"], last, versions, tags, keep or _USUAL_KEEP, inherited, dropped)

    @functools.cached_property
    def data(self) -> bytes:
        head = {key: getattr(self, key) for key in ("name", "last", "keep", "inherited", "tags")}
        versions, dropped = (",\n".join(map(attrgetter("line"), each)) for each in (self.versions, self.dropped))
        return f'{json.dumps(head)[:-1]},\n"versions": [\n{versions}\n],\n"dropped": [\n{dropped}\n]}}\n'.encode()

    @functools.cached_property
    def files(self) -> set[str]:
        return set(map(attrgetter("file"), self.versions))

    @property
    def newest(self) -> Entry | None:
        return self.versions[-1] if self.versions else None

    def find(self, wanted: int | str, digest: str = "") -> Entry:
        """By its number or its tag. Number 0 is the newest."""
        if not self.versions:
            raise no_such_name(self.name)
        if isinstance(wanted, str) and wanted not in self.tags:
            raise NotFound(f"no tag {quoted(wanted)} of {quoted(self.name)}; it has {', '.join(self.tags) or 'none'}")
        number = self.tags[wanted] if isinstance(wanted, str) else wanted
        entry = next((each for each in reversed(self.versions) if number in (0, each.number)), None)
        if entry is None:
            kept = ", ".join(str(each.number) for each in self.versions[-16:])
            raise NotFound(f"no version {number} of {quoted(self.name)}; it has {kept}")
        entry.version(self.name).check_digest(digest)
        return entry

    def committed_by(self, publish: str) -> Entry | None:
        entries = itertools.chain(reversed(self.versions), self.dropped) if publish.encode() in self.data else ()
        return next((each for each in entries if each.publish == publish), None)

    def adding(self, entry: Entry) -> Index:
        return replace(self, last=entry.number, versions=(*self.versions, entry))

    def tagging(self, tag: str, number: int) -> Index:
        if tag not in self.tags and len(self.tags) >= _MOST_TAGS:
            raise LimitExceeded(f"{quoted(self.name)} has {_MOST_TAGS} tags, which is the most; remove one")
        return replace(self, tags={**self.tags, tag: number})

    def untagging(self, tag: str) -> Index:
        return replace(self, tags={other: number for other, number in self.tags.items() if other != tag})

    def emptied(self, last: int) -> Index:
        return replace(self, last=max(last, self.last), tags={})._without(list(self.versions))

    def trimmed(self, flag: int | None) -> Index:
        """`flag` is the server's --keep-versions."""
        keep, inherited = (flag, 0) if flag else (self.keep, self.inherited)
        tagged = set(self.tags.values())
        old = [entry for entry in self.versions[:-keep] if entry.number > inherited and entry.number not in tagged]
        return replace(self, keep=keep, inherited=inherited)._without(old)

    def _without(self, entries: list[Entry]) -> Index:
        versions = tuple(itertools.filterfalse(set(entries).__contains__, self.versions))
        return replace(self, versions=versions, dropped=(*self.dropped, *entries)[-_REMEMBERED_DROPS:])


def no_such_name(name: str) -> NotFound:
    return NotFound(f"no value named {quoted(name)}")
