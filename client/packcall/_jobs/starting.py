"""A call that is a job on its server: one that has a key, or is spawned."""

from __future__ import annotations

import contextlib
import hashlib
import time

from packcall._calls.call import Call
from packcall._cluster.replica import Replica
from packcall._cluster.session import Session
from packcall._errors import (
    BadArgument,
    DeadlineExceeded,
    OutcomeUnknown,
    PackcallError,
    StaleRef,
    Unavailable,
    UnsupportedValue,
    copy_error,
)
from packcall._io.backoff import Backoff
from packcall._io.keeper_work import errand
from packcall._io.link import Attempt, Link

# An attempt that lasted this long had reached its server, so its end is a new cut, and not the same outage.
_ATTACHED_SECONDS = 2.0
_SURVEY_SECONDS = 2.0
_OUTAGE_SECONDS = 20.0


class JobCall(Call):
    # The replica that the call may have reached before it was first cut.
    _first: Replica | None = None
    _backoff: Backoff | None = None
    _begun_at = 0.0
    # How often it may yet start over after a cut that came before its last byte.
    _uploads_left = 8

    async def start(self) -> None:
        job = self.header.job
        job.key, job.spawn = self._options.key or "", self._options.spawn
        await super().start()

    def _begin(self, attempt: Attempt, replica: Replica, link: Link) -> bool:
        self._begun_at = time.monotonic()
        if self._options.has_own_timeout and self.deadline is not None:
            self.header.job.timeout_seconds = self._time_left(self.deadline)
        return super()._begin(attempt, replica, link)

    async def _send(self) -> None:
        if self._tried or self.exporter.owner is not None or not self._options.key:
            return await super()._send()
        while True:
            home, self._tried = await self._home_of_key()
            try:
                return await super()._send()
            except Unavailable:
                if home is None or home.down_since is None:
                    raise
            self._let_go()

    async def _home_of_key(self) -> tuple[Replica | None, tuple[Replica, ...]]:
        """Replicas that share no store each have their own keys, so a key goes to one, and avoids the others."""
        cluster = self._session.cluster
        if cluster.directory.may_name_others(len(cluster.up)) and not _share_a_store(cluster.up):
            with contextlib.suppress(DeadlineExceeded, Unavailable):
                deadline = min(time.monotonic() + _SURVEY_SECONDS, self.deadline or float("inf"))
                await errand(cluster.find_all, self.waiter, deadline)
        if len(up := cluster.up) < 2 or _share_a_store(up):
            return None, ()
        home = max(up, key=lambda each: hashlib.sha256(f"{each.job_scope} {self._options.key}".encode()).digest())
        return home, tuple(each for each in up if each.job_scope != home.job_scope)

    async def _retry_or_raise(self, error: PackcallError) -> None:
        assert self.replica is not None
        was_cut = not self._is_read_to_the_end and bool(self._options.key)
        if was_cut and isinstance(error, OutcomeUnknown):
            self._note_cut(self.replica)
        elif self._first is None:
            # The first tries may meet a connection that gRPC has yet to find dead.
            backoff = backoff_for(self._session)
            while was_cut and isinstance(error, Unavailable) and self._uploads_left:
                self._let_go()
                self._uploads_left, self._tried = self._uploads_left - 1, ()
                await backoff.wait(self.waiter, self.deadline)
                with contextlib.suppress(Unavailable):
                    return await self._send()
            return await super()._retry_or_raise(error)
        elif not isinstance(error, Unavailable):
            raise _after_a_cut(error)
        await self._attach_again(error)

    def _note_cut(self, replica: Replica) -> None:
        replica.lease.abandon(self.header.number, 0)  # For the refs of a result that was on its way.
        if self._first is None:
            self._first, self.header.job.scope = replica, replica.job_scope
            if not _share_a_store((replica,)):
                self.exporter.owner = replica
        if time.monotonic() - self._begun_at >= _ATTACHED_SECONDS:
            self._backoff = None

    async def _attach_again(self, error: PackcallError) -> None:
        self._let_go()
        self._backoff = backoff = self._backoff or backoff_for(self._session)
        while await backoff.wait(self.waiter, self.deadline):
            self._session.check_usable()
            self._tried = tuple(each for each in self._session.cluster.up if each.job_scope != self.header.job.scope)
            try:
                return await super()._send()
            except Unavailable as refusal:
                error = copy_error(refusal)
            except StaleRef:
                raise OutcomeUnknown("the call's server is gone, and the function may have run there") from None
            except PackcallError as refusal:
                raise _after_a_cut(refusal) from None
            self._let_go()
        raise _after_a_cut(error)


def backoff_for(session: Session) -> Backoff:
    """How long a client keeps trying to get back to a job."""
    return Backoff(0.005, 0.5, max(_OUTAGE_SECONDS, session.config.wait or 0.0))


def _share_a_store(replicas: tuple[Replica, ...]) -> bool:
    return bool(replicas) and all(each.id != each.job_scope == replicas[0].job_scope for each in replicas)


def _after_a_cut(error: PackcallError) -> PackcallError:
    """That this attempt was refused says nothing of the earlier one, unless the fault is in the arguments."""
    if error.ran is not False or isinstance(error, BadArgument | UnsupportedValue):
        return copy_error(error)
    advice = "The function may have run; call again with the same key"
    return OutcomeUnknown(f"the call was cut, and trying again ended in {type(error).__name__} ({error}). {advice}")
