"""A call that is a job on its server: one that has a key, or is spawned."""

from __future__ import annotations

import contextlib
import math
import time

from packcall._calls.call import Call
from packcall._cluster.replica import Replica
from packcall._cluster.session import Session
from packcall._errors import (
    BadArgument,
    Cancelled,
    DeadlineExceeded,
    OutcomeUnknown,
    PackcallError,
    StaleRef,
    Unavailable,
    UnsupportedValue,
    copy_error,
)
from packcall._io.backoff import Backoff
from packcall._io.keeper_work import on_keeper
from packcall._io.link import Attempt, Link
from packcall._io.waiter import Waiter

# An attempt that lasted this long had reached its server, so its end is a new cut, and not the same outage.
_ATTACHED_SECONDS = 2.0
_SURVEY_SECONDS = 2.0
_OUTAGE_SECONDS = 20.0
_MOST_KEYS_REMEMBERED = 1 << 16


class JobCall(Call):
    _backoff: Backoff | None = None
    _begun_at = 0.0
    _went_to = ""
    # How often it may yet start over after a cut that came before its last byte.
    _uploads_left = 8

    async def start(self) -> None:
        """`job.scope` is set once the call may have run, and keeps it from running anywhere else."""
        if self._options.logs and not self._options.spawn:
            raise ValueError("key= goes with logs=True only for spawn; `job.logs()` then has the output")
        job = self.header.job
        job.key, job.spawn = self._options.key or "", self._options.spawn
        job.scope = self._core.key_scopes.get(self._key, "")
        if job.scope:
            self._avoid_other_scopes()
        elif job.key and self.exporter.owner is None:
            await self._check_one_scope()
        try:
            return await super().start()
        except PackcallError as error:
            if not job.scope:
                raise
            refusal = copy_error(error)
        await self._retry_repeat(refusal)

    @property
    def _key(self) -> tuple[str, str, str]:
        return self._target.name, self.header.ref, self._options.key or ""

    def _begin(self, attempt: Attempt, replica: Replica, link: Link) -> bool:
        self._begun_at = time.monotonic()
        if self._options.has_own_timeout and self.deadline is not None:
            self.header.job.timeout_seconds = self._time_left(self.deadline)
        self._went_to = replica.job_scope
        return super()._begin(attempt, replica, link)

    def _close(self, error: BaseException | None) -> None:
        scopes = self._core.key_scopes
        scope = self.header.job.scope or scopes.get(self._key, "")
        if not (isinstance(error, PackcallError) and error.ran is False):
            scope = scope or self._went_to
        elif scope:
            error.ran = None  # That this was refused says nothing of the earlier call with its key.
        if self._options.key and scope:
            scopes.pop(self._key, None)
            scopes[self._key] = scope
            if len(scopes) > _MOST_KEYS_REMEMBERED:
                scopes.popitem(last=False)
        super()._close(error)

    async def _check_one_scope(self) -> None:
        cluster = self._session.cluster
        if cluster.directory.may_name_others(len(cluster.up)) and not _share_a_store(cluster.up):
            await look_for_replicas(self._session, _SURVEY_SECONDS, self.waiter, self.deadline)
        if len({each.job_scope for each in cluster.up}) > 1:
            raise BadArgument(
                "these replicas share no store, so a key could run once on each; "
                "give them the same --store, or connect to one of them"
            )

    def _avoid_other_scopes(self) -> None:
        """With only others left, one of those says at once that the outcome is unknown."""
        up = self._session.cluster.up
        others = tuple(each for each in up if each.job_scope != self.header.job.scope)
        self._tried = others if len(others) < len(up) else ()

    async def _retry_or_raise(self, error: PackcallError) -> None:
        assert self.replica is not None
        was_cut = not self._is_read_to_the_end and bool(self._options.key)
        if was_cut and isinstance(error, OutcomeUnknown):
            self._note_cut(self.replica)
        elif not self.header.job.scope:
            # The first tries may meet a connection that gRPC has yet to find dead.
            backoff = backoff_for(self._session)
            while was_cut and isinstance(error, Unavailable) and self._uploads_left:
                self._let_go()
                self._uploads_left, self._tried = self._uploads_left - 1, ()
                await backoff.wait(self.waiter, self.deadline)
                with contextlib.suppress(Unavailable):
                    return await self._send()
            return await super()._retry_or_raise(error)
        else:
            return await self._retry_repeat(error)
        await self._attach_again(error)

    async def _retry_repeat(self, error: PackcallError) -> None:
        if not isinstance(error, Unavailable):
            raise _after_a_cut(error)
        await self._attach_again(error)

    def _note_cut(self, replica: Replica) -> None:
        replica.lease.abandon(self.header.number, 0)  # For the refs of a result that was on its way.
        if not self.header.job.scope:
            self.header.job.scope = replica.job_scope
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


async def look_for_replicas(session: Session, seconds: float, waiter: Waiter, deadline: float | None) -> None:
    """Those that have not answered in that time are left out."""
    with contextlib.suppress(DeadlineExceeded, Unavailable):
        await on_keeper(session.cluster.find_all, waiter, min(time.monotonic() + seconds, deadline or math.inf))


def _share_a_store(replicas: tuple[Replica, ...]) -> bool:
    return bool(replicas) and all(each.id != each.job_scope == replicas[0].job_scope for each in replicas)


def _after_a_cut(error: PackcallError) -> PackcallError:
    """That this attempt was refused says nothing of the earlier one, unless the fault is in the arguments."""
    if isinstance(error, BadArgument | UnsupportedValue) or error.ran is True:
        return copy_error(error)
    if isinstance(error, OutcomeUnknown | Cancelled | DeadlineExceeded):
        (error := copy_error(error)).ran = None
        return error
    advice = "The function may have run; call again with the same key"
    return OutcomeUnknown(
        f"this key was sent before, and sending it again ended in {type(error).__name__} ({error}). {advice}"
    )
