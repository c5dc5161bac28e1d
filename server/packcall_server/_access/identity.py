"""Who is calling, and what it may do. Every way in asks here."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from packcall._errors import PermissionDenied, Unauthenticated, Unavailable, refused
from packcall._protocol import names
from packcall._values.problems import quoted

# The right that each of these needs on the name that is its first argument. `list` shows the names that have it.
NAMED_RIGHTS = {
    **{names.NAMED_PREFIX + name: "read" for name in ("list", "versions", "watch", "open", "read", "close")},
    **{names.NAMED_PREFIX + name: "publish" for name in ("begin", "write", "restore", "commit", "abort", "delete")},
    **{names.NAMED_PREFIX + name: "publish" for name in ("tag", "untag")},
}


class Patterns:
    """As a shell's, with case, where `*` also crosses dots and slashes."""

    def __init__(self, patterns: Iterable[str] = ()) -> None:
        expression = "|".join(map(fnmatch.translate, patterns))
        self._expression = re.compile(expression) if expression else None

    def __bool__(self) -> bool:
        return self._expression is not None

    def __contains__(self, name: str) -> bool:
        return bool(self._expression and self._expression.match(name))


@dataclass(frozen=True, kw_only=True)
class Rights:
    """The fields are the access file's keys."""

    call: Patterns = field(default_factory=Patterns)
    read: Patterns = field(default_factory=Patterns)
    publish: Patterns = field(default_factory=Patterns)
    admin: bool = False
    upload: bool = False
    max_calls: int | None = None
    max_stored_bytes: int | None = None

    def may_call(self, name: str) -> bool:
        """No pattern reaches a built-in function. Those of named values check the name too, once they have it."""
        if not name.startswith(names.BUILTIN_PREFIX):
            return name in self.call
        if name == names.LOAD_LIBRARY:
            return self.upload
        if name in NAMED_RIGHTS:
            return bool(getattr(self, NAMED_RIGHTS[name]))
        # The others reach only what is the caller's own: its stored values and its jobs.
        return bool(self.call or self.upload or self.max_stored_bytes)


_ANY_NAME = Patterns(["*"])
ALL_RIGHTS = Rights(call=_ANY_NAME, read=_ANY_NAME, publish=_ANY_NAME, admin=True, upload=True)


class Identity:
    """One for each token. What a caller owns goes by its `name`, which outlasts tokens. The single token has none."""

    is_revoked = False

    def __init__(self, name: str | None = None, rights: Rights = ALL_RIGHTS) -> None:
        self.name = name
        # Its calls in flight, if it is limited. Only the server's loop changes this.
        self.calls: set[object] = set()
        self.grant(rights)

    def grant(self, rights: Rights) -> None:
        self.rights = rights
        self.is_limited = rights is not ALL_RIGHTS

    def revoke(self) -> None:
        self.is_revoked = True
        self.grant(Rights())

    def may_call(self, name: str) -> bool:
        return not self.is_limited or self.rights.may_call(name)

    def check_call(self, name: str) -> None:
        if self.is_limited and not self.rights.may_call(name):
            deed = f"{NAMED_RIGHTS[name]} named values" if name in NAMED_RIGHTS else f"call {quoted(name)}"
            raise self._refusal("upload libraries" if name == names.LOAD_LIBRARY else deed)

    def check_named(self, right: str, name: str) -> None:
        if name not in getattr(self.rights, right):
            raise self._refusal(f"{right} {quoted(name)}")

    def check_admin(self) -> None:
        if not self.rights.admin:
            raise self._refusal("see or end others' calls, as it is no admin")

    def check_valid(self) -> None:
        if self.is_revoked:
            raise revoked()

    def count_call(self, call: object, replaced: int = 0) -> None:
        """It takes the place of `replaced` calls that are counted already."""
        self.check_valid()
        most = self.rights.max_calls
        if most is not None and len(self.calls) - replaced >= most:
            why = f"the server is busy: {self.name} has {most} calls in flight, its max_calls; try again"
            raise refused(Unavailable(why), names.QUOTA)
        self.calls.add(call)

    def _refusal(self, deed: str) -> PermissionDenied | Unauthenticated:
        if self.is_revoked:
            return revoked()
        return PermissionDenied(f"{self.name} may not {deed}; the server's access file says who may")


def revoked() -> Unauthenticated:
    return Unauthenticated("the token has been revoked")


ANYONE = Identity()
