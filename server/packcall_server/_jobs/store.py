"""Jobs in a store that outlives the server, and that other servers may share. docs/store-format.md has the layout.

A record changes only by compare-and-swap. So whoever declares that a waiting job did not run also keeps it from
starting, even if its server was only stalled. Every method blocks.
"""

from __future__ import annotations

import base64
import dataclasses
import hashlib
import json
import logging
import mmap
import re
import secrets
import threading
import time
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from packcall._errors import Cancelled, OutcomeUnknown, PackcallError, Unavailable
from packcall._protocol import failures
from packcall.v1.error_pb2 import Error
from packcall_server._jobs.results import Result
from packcall_server._store.blobs import Blobs, File

logger = logging.getLogger("packcall.store")

WAITING, RUNNING, DONE, FAILED, CANCELLED = "waiting", "running", "done", "failed", "cancelled"

_SCOPE = "jobs/scope.json"
# Whatever else is below jobs/ is a user's.
_OWN_KEY = re.compile(
    r"jobs/(callers/(anyone|[0-9a-f]{32})/[0-9a-f]{48}\.json|results/[0-9a-f]{32}"
    r"|runs/[0-9a-f]{16}\.(json|lock)|cancels/[0-9a-f]{16}/[0-9a-f]{32})"
)
_INLINE_BYTES = 16 << 10
_ERROR_TEXT_BYTES = 1 << 20
# A result's file is written a little before its record, from which its time counts.
_SWEEP_SLACK_SECONDS = 60.0
# How long a server may take to delete a record that it has marked.
_REMOVAL_SECONDS = 60.0


@dataclass(frozen=True, slots=True)
class Record:
    id: str
    caller: str | None
    function: str
    # What its caller must still have the right to call, to be given its outcome.
    rights: list[str]
    key: str
    # The digest of the arguments, if it has a key.
    arguments: str
    # The run of the server that has it, and what tells it from another job that had the same key.
    run: str
    ticket: str
    created: float
    state: str = WAITING
    started: float = 0.0
    ended: float = 0.0
    # Until it has ended, this counts from `created`.
    expires: float = 0.0
    # If so, its key is free again.
    did_not_run: bool = False
    # Its outcome made room for others, and only its key is remembered.
    is_dropped: bool = False
    # A serialized Error.
    error: bytes = b""
    # A small result. A larger one is in a file.
    result: bytes = b""
    # Its newest report, a serialized Value; the end of its output; and how many characters that had in all.
    report: bytes = b""
    logs: str = ""
    logged: int = 0

    @property
    def is_expired(self) -> bool:
        return bool(self.ended) and time.time() >= self.expires

    @property
    def is_being_removed(self) -> bool:
        return not self.ticket and time.time() < self.ended + _REMOVAL_SECONDS

    def ending(self, error: PackcallError | None, *, did_not_run: bool = False) -> Record:
        message, now = Error(), time.time()
        if error is not None:
            failures.write_error(error, message, _ERROR_TEXT_BYTES, tracebacks=True)
        state = DONE if error is None else CANCELLED if isinstance(error, Cancelled) else FAILED
        return dataclasses.replace(
            self, state=state, ended=now, expires=now + self.expires - self.created, did_not_run=did_not_run,
            error=message.SerializeToString(),
        )  # fmt: skip

    def without_outcome(self) -> Record:
        """That it did not run is short, and is what frees its key."""
        return self if self.did_not_run else dataclasses.replace(self, is_dropped=True, error=b"", report=b"", logs="")

    def failure(self) -> PackcallError:
        error = failures.read_error(Error.FromString(self.error))
        error.ran = False if self.did_not_run else error.ran
        return error


class JobStore:
    def __init__(self, blobs: Blobs, run: str, keep_seconds: float, lease_seconds: float) -> None:
        self._blobs = blobs
        self._run = run
        self._keep_seconds = keep_seconds
        self._lease_seconds = lease_seconds
        self._renewing = threading.Lock()
        self._renewed_at = 0.0
        self._held: File | None = None
        # The lease lists these, since the records of long jobs are not among the newest.
        self._unfinished_keys: set[str] = set()
        self._listed_keys: set[str] = set()
        while (found := blobs.get(_SCOPE)) is None:
            fields = {"scope": secrets.token_hex(8), "secret": secrets.token_hex(32)}
            blobs.put_if_absent(_SCOPE, json.dumps(fields).encode())
        try:
            fields = json.loads(found.data)
            self.scope, self.secret = bytes.fromhex(fields["scope"]).hex(), bytes.fromhex(fields["secret"])
        except (ValueError, TypeError, KeyError):
            raise Unavailable(f"{_SCOPE} in {blobs.location} is damaged") from None

    def claim(self, record: Record) -> Record | None:
        """Write a new job's record. If a job that counts has its id already, return that instead."""
        self.renew_lease(lists_jobs=False)
        key = _record_key(record.caller, record.id)
        while True:
            found, tag = self._read_judged(key)
            if found is not None and found.ticket == record.ticket:
                break
            if found is not None and not (found.did_not_run or found.is_expired):
                return found
            if found is not None and found.is_being_removed:
                time.sleep(0.05)
            elif self._blobs.replace(key, _to_json(record), tag):
                break
        self._unfinished_keys.add(key)
        return None

    def update(self, record: Record) -> bool:
        """Return False if the job is no longer this server's to change."""
        key = _record_key(record.caller, record.id)
        while True:
            found, tag = self._read(key)
            if found is None or found.ticket != record.ticket or found.did_not_run:
                return False
            if found.ended and not record.ended:
                return False
            if self._blobs.replace(key, _to_json(record), tag):
                return True

    def finish(self, record: Record, result: Iterable[Any], size: int) -> None:
        """`result` yields buffers, of `size` bytes together."""
        self._unfinished_keys.discard(_record_key(record.caller, record.id))
        if size <= _INLINE_BYTES:
            record = dataclasses.replace(record, result=b"".join(result))
        else:
            with self._blobs.explaining(), self._blobs.new_file() as file:
                with open(file.fileno(), "wb", closefd=False) as writer:
                    writer.writelines(result)
                self._blobs.put_file(_result_key(record), file)
        self.update(record)

    def drop(self, record: Record) -> None:
        if record.key:
            self.update(record)
        else:
            self._blobs.delete(_record_key(record.caller, record.id))
        self._blobs.delete(_result_key(record))

    def find(self, caller: str | None, job_id: str) -> Record | None:
        found = self._read_judged(_record_key(caller, job_id))[0]
        return None if found is None or found.is_expired else found

    def newest(self, caller: str | None, count: int, known: Iterable[str]) -> list[Record]:
        """Of a caller's records that were written last or are unfinished, those that are not `known`."""
        written = self._blobs.list(_folder_of(caller))
        keys = set(sorted(written, key=written.__getitem__)[-count:])
        if len(written) > count:
            leases = (self._lease_at(key) for key in self._blobs.list("jobs/runs") if key.endswith(".json"))
            keys |= written.keys() & {key for _, unfinished in leases for key in unfinished}
        keys -= {_record_key(caller, each) for each in known}
        return [found for key in keys if (found := self._read_judged(key)[0]) and not found.is_expired]

    def result_of(self, record: Record) -> Result | None:
        if record.result:
            return Result.from_stored(memoryview(record.result))
        if (file := self._blobs.open_file(_result_key(record))) is None:
            return None
        with self._blobs.explaining(), file:
            return Result.from_stored(memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)))

    def ask_to_cancel(self, record: Record) -> None:
        self._blobs.put(f"jobs/cancels/{record.run}/{record.ticket}", b"")

    def take_cancels(self) -> set[str]:
        """The tickets of this server's jobs that were cancelled at another."""
        keys = self._blobs.list(f"jobs/cancels/{self._run}")
        for key in keys:
            self._blobs.delete(key)
        return {key.rpartition("/")[2] for key in keys}

    def renew_lease(self, lists_jobs: bool = True) -> None:
        with self._renewing:
            now, keys = time.time(), self._unfinished_keys.copy()
            is_due = not 0 <= now - self._renewed_at < self._lease_seconds / 4
            if not (is_due or (lists_jobs and keys - self._listed_keys)):
                return
            if self._held is None and self._blobs.is_local:
                # The kernel drops its lock when this process dies, so that nobody need wait for the lease to end.
                held = self._blobs.new_file()
                self._blobs.put_file(f"jobs/runs/{self._run}.lock", held)
                self._held = held
            lease = {"until": now + self._lease_seconds, "jobs": list(keys)}
            self._blobs.put(f"jobs/runs/{self._run}.json", json.dumps(lease).encode())
            self._renewed_at, self._listed_keys = now, keys

    def sweep(self) -> None:
        """Remove what has expired by its own record, whichever server wrote it."""
        ages = {key: time.time() - at for key, at in self._blobs.list("jobs").items() if _OWN_KEY.fullmatch(key)}
        old = {key for key, age in ages.items() if age >= self._keep_seconds}
        strays = {
            key
            for key in old
            if key.startswith("jobs/results/") and ages[key] >= self._keep_seconds + _SWEEP_SLACK_SECONDS
        }
        # A result is a stray only if no record at all has it.
        for key in sorted(ages if strays else old):
            _, folder, first, *_ = key.split("/")
            try:
                if folder == "callers":
                    found, tag = self._read_judged(key)
                    if found is not None and found.is_expired:
                        self._remove(found, tag, "has expired")
                    strays.discard(_result_key(found) if found else "")
                elif folder in ("runs", "cancels") and key in old and not self._is_alive(first.partition(".")[0]):
                    self._blobs.delete(key)
            except Unavailable as error:
                logger.warning("the sweep of jobs passes over %s: %s", key, error)
                strays.clear()
        for key in strays:
            logger.info("removing %s, which belongs to no job", key)
            self._blobs.delete(key)

    def clear(self, caller: str | None) -> set[str]:
        """Remove a caller's ended jobs, and return their ids."""
        keys = filter(_OWN_KEY.fullmatch, self._blobs.list(_folder_of(caller)))
        records = map(self._read_judged, keys)
        return {each.id for each, tag in records if each and each.ended and self._remove(each, tag, "was cleared")}

    def close(self) -> None:
        with self._renewing:
            if self._renewed_at:
                for suffix in ("json", "lock"):
                    self._blobs.delete(f"jobs/runs/{self._run}.{suffix}")
            if self._held is not None:
                self._held.close()

    def _is_alive(self, run: str) -> bool:
        if run == self._run:
            return True
        if self._blobs.is_abandoned(f"jobs/runs/{run}.lock", time.time()):
            return False
        return time.time() < self._lease_at(f"jobs/runs/{run}.json")[0]

    def _lease_at(self, key: str) -> tuple[float, list[str]]:
        """When it ends, and the keys of that run's unfinished jobs."""
        blob = self._blobs.get(key)
        try:
            lease = json.loads(blob.data if blob else b"")
            return float(lease["until"]), list(map(str, lease.get("jobs", ())))
        except (ValueError, TypeError, KeyError):
            return 0.0, []

    def _remove(self, record: Record, tag: str | None, why: str) -> bool:
        """A delete takes no condition, so a mark first keeps the key from being claimed again meanwhile."""
        key, now = _record_key(record.caller, record.id), time.time()
        mark = dataclasses.replace(record, ticket="", ended=now, expires=0.0)
        if record.is_being_removed or (record.key and not self._blobs.replace(key, _to_json(mark), tag)):
            return False
        logger.info("removing the job %s of %s, which %s", record.id, record.function, why)
        if time.time() < now + _REMOVAL_SECONDS / 2:
            self._blobs.delete(key)
        if record.ticket:
            self._blobs.delete(_result_key(record))
        return True

    def _read_judged(self, key: str) -> tuple[Record | None, str | None]:
        """A job whose server is gone ends here."""
        while True:
            found, tag = self._read(key)
            if found is None or found.ended or self._is_alive(found.run):
                return found, tag
            error: PackcallError = Unavailable("the job's server stopped before it began; the function did not run")
            if found.state == RUNNING:
                error = OutcomeUnknown("the job's server stopped while it was running; it is not run again")
            if not found.expires:  # An earlier release wrote it.
                found = dataclasses.replace(found, expires=found.created + self._keep_seconds)
            ended = found.ending(error, did_not_run=found.state == WAITING)
            self._blobs.replace(key, _to_json(ended), tag)

    def _read(self, key: str) -> tuple[Record | None, str | None]:
        if (blob := self._blobs.get(key)) is None:
            return None, None
        try:
            fields = {"report": "", "logs": "", "logged": 0} | json.loads(blob.data)
            fields |= {name: base64.b64decode(fields[name]) for name in ("error", "result", "report")}
            return Record(**{field.name: fields[field.name] for field in dataclasses.fields(Record)}), blob.tag
        except (ValueError, TypeError, KeyError):
            raise Unavailable(f"a job's record in {self._blobs.location} is damaged: {key}") from None


def _to_json(record: Record) -> bytes:
    return json.dumps(dataclasses.asdict(record), default=lambda data: base64.b64encode(data).decode()).encode()


def _folder_of(caller: str | None) -> str:
    return "jobs/callers/" + ("anyone" if caller is None else hashlib.sha256(caller.encode()).hexdigest()[:32])


def _record_key(caller: str | None, job_id: str) -> str:
    return f"{_folder_of(caller)}/{job_id}.json"


def _result_key(record: Record) -> str:
    return f"jobs/results/{record.ticket}"
