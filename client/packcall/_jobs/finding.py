"""Finding a job by its id, among replicas too, and what can then be asked of it."""

from __future__ import annotations

import asyncio
import functools
from dataclasses import dataclass, field
from typing import Any

from packcall._calls.call import Call, Target
from packcall._calls.core import ClientCore
from packcall._calls.invoke import conduct
from packcall._calls.job_call import backoff_for, look_for_replicas
from packcall._calls.options import Options
from packcall._calls.readiness import on_keeper_when_ready
from packcall._cluster.cluster import Cluster
from packcall._cluster.endpoint import Endpoint
from packcall._cluster.lease import RPC_SECONDS
from packcall._cluster.replica import KEYS_TO_FIND_OWNER, Replica, new_route
from packcall._errors import (
    DeadlineExceeded,
    NotFound,
    OutcomeUnknown,
    PackcallError,
    StaleRef,
    Unavailable,
    copy_error,
)
from packcall._io.keeper import KEEPER
from packcall._io.keeper_work import on_keeper
from packcall._io.loop import LoopDriver
from packcall._io.waiter import Waiter, deadline_after, pause, seconds_until
from packcall._protocol import failures
from packcall._values.decode import Decoder
from packcall.v1 import service_pb2 as pb
from packcall.v1.exchange_pb2 import Payload

Located = tuple[Replica, pb.GetJobResponse]

# A server has this long to answer, or one who polls with a timeout shorter than a round trip would never get a result.
_LEAST_ANSWER_SECONDS = 1.0
# A server that is connected but does not answer may be overloaded, or in a function that holds the global lock.
_MOST_UNANSWERED = 12
_WATCH_SECONDS = 0.1
_SURVEY_SECONDS = 1.0
_AMBIGUOUS = (Unavailable, OutcomeUnknown)
# Waits have places of their own, so that many long ones do not hold up the client's calls.
_WAITS = LoopDriver()


@dataclass(frozen=True)
class JobStatus:
    id: str
    function: str
    key: str | None
    # "waiting", "running", "done", "failed" or "cancelled".
    state: str
    # In seconds since the epoch, by the server's clock.
    created: float
    started: float | None
    ended: float | None
    # What `result` would raise, in short.
    error: str | None
    # Its newest report. `client.jobs()` leaves it out.
    report: dict[str, Any] | None = field(default=None, hash=False)


async def status(core: ClientCore, job_id: str) -> JobStatus:
    return _status((await _locate(core, job_id, core.session.timeout))[1].job)


async def logs(core: ClientCore, job_id: str) -> str:
    return (await _locate(core, job_id, core.session.timeout, with_logs=True))[1].logs


async def next_change(core: ClientCore, job_id: str, seen: pb.GetJobResponse, with_logs: bool) -> pb.GetJobResponse:
    """Wait for its end, or for another report or more output than was `seen`."""
    backoff = backoff_for(core.session)
    while True:
        await pause(core.driver, _WATCH_SECONDS if seen.replica else 0)
        try:
            _, now = await _locate(core, job_id, core.session.timeout, with_logs)
        except Unavailable as error:
            if not await backoff.wait(core.driver, None):
                raise _out_of_reach(error) from None
            continue
        if now.job.ended or (now.job.report, now.logged) != (seen.job.report, seen.logged):
            return now
        seen = now
        backoff.reset()


def report_in(info: pb.JobInfo) -> dict[str, Any] | None:
    return Decoder(Payload(), {}).value(info.report, "report") if info.HasField("report") else None


async def cancel(core: ClientCore, job_id: str) -> bool:
    deadline = deadline_after(core.session.timeout)
    replica, found = await _locate(core, job_id, core.session.timeout)
    if not (info := found.job).ended:
        request = pb.CancelJobRequest(id=job_id)
        ask = functools.partial(replica.ask, "CancelJob", request, pb.CancelJobResponse, RPC_SECONDS)
        info = (await on_keeper(ask, core.driver, deadline)).job
    if not info.ended:
        raise DeadlineExceeded("the job's server has been asked to cancel it, and has not done so yet")
    return info.state == "cancelled"


async def jobs(core: ClientCore, waiter: Waiter) -> list[JobStatus]:
    core.session.check_usable()
    found = await on_keeper(
        functools.partial(_list, core.session.cluster), waiter, deadline_after(core.session.timeout)
    )
    return [_status(info) for info in sorted(found, key=lambda info: -info.created)]


async def result(core: ClientCore, job_id: str, timeout: float | None) -> Any:
    patience = None if timeout is None else max(timeout, _LEAST_ANSWER_SECONDS)
    end_by, deadline = deadline_after(timeout), deadline_after(patience)
    backoff, unanswered, is_running = None, 0, False
    while seconds_until(deadline) != 0:
        problem: PackcallError
        try:
            replica, found = await _locate(core, job_id, seconds_until(deadline))
        except (Unavailable, DeadlineExceeded) as error:
            problem = copy_error(error)
        else:
            info, backoff, unanswered = found.job, backoff or backoff_for(core.session), 0
            # These could as well come of the way to the job, so they are believed only from here.
            if info.HasField("error") and isinstance(own := failures.read_error(info.error), _AMBIGUOUS):
                raise own
            # A result that is ready is not cut short, or one who polls over a slow link would never get it.
            until = end_by if (is_running := not info.ended) else None
            if seconds_until(until) == 0:
                break
            try:
                return await _wait(core, replica, job_id, until)
            except (Unavailable, OutcomeUnknown, StaleRef) as error:
                problem = copy_error(error)
            except DeadlineExceeded:
                if seconds_until(until) != 0:
                    raise
                break
            if is_running:
                backoff.reset()
        if isinstance(problem, DeadlineExceeded) and (unanswered := unanswered + 1) < _MOST_UNANSWERED:
            continue
        if backoff is None or not await backoff.wait(core.driver, deadline):
            raise _out_of_reach(problem)
        await look_for_replicas(core.session, _SURVEY_SECONDS, core.driver, deadline)
    if is_running:
        raise TimeoutError(f"the job has not ended within {timeout} seconds; it goes on")
    raise TimeoutError(f"the job's server has not answered within {patience} seconds; ask again, or for longer")


async def _wait(core: ClientCore, replica: Replica, job_id: str, deadline: float | None) -> Any:
    async def attach(waiter: Waiter) -> Any:
        call = Call(core, waiter, Target("", replica=replica), Options(), deadline)
        try:
            call.header.job.id = job_id
            return await conduct(call, core)
        except BaseException as error:
            call.close(error)
            raise

    return await (attach(core.driver) if core.is_blocking else _WAITS.run(attach, deadline))


async def _locate(core: ClientCore, job_id: str, timeout: float | None, with_logs: bool = False) -> Located:
    seek = functools.partial(_seek, core.session.cluster, pb.GetJobRequest(id=job_id, logs=with_logs))
    try:
        return await on_keeper_when_ready(core.session, seek, core.driver, deadline_after(timeout))
    except PackcallError as error:
        error.ran = None  # That the job was not found says nothing of whether it ran.
        raise


async def _seek(cluster: Cluster, request: pb.GetJobRequest) -> Located:
    """A server that has not the job's scope says so. Behind a proxy, another routing key may lead to one that has."""

    async def ask(endpoint: Endpoint, route: str) -> Located | PackcallError:
        try:
            answer = await endpoint.ask("GetJob", request, pb.GetJobResponse, route, RPC_SECONDS)
        except PackcallError as error:
            return copy_error(error)
        return cluster.replica_named(answer.replica, endpoint, route), answer

    async def search(endpoint: Endpoint) -> Located | PackcallError:
        is_alone = any(each.endpoint is endpoint and each.pool.is_lane_proven for each in cluster.up)
        for _ in range(1 if is_alone else KEYS_TO_FIND_OWNER):
            if not isinstance(outcome := await ask(endpoint, new_route()), StaleRef) or is_over:
                break
        return outcome

    likely = next((each for each in cluster.up if each.job_scope and request.id.startswith(each.job_scope)), None)
    if likely and not likely.is_silent and isinstance(located := await ask(likely.endpoint, likely.route), tuple):
        return located
    is_over = False
    problem: PackcallError = NotFound("no such job: the id is wrong, or its server has restarted. It may have run")
    searches = [KEEPER.spawn(search(endpoint)) for endpoint in await cluster.directory.refreshed()]
    try:
        for searched in asyncio.as_completed(searches):
            outcome: Located | PackcallError = await searched
            if not isinstance(outcome, PackcallError):
                return outcome
            if isinstance(outcome, NotFound):
                raise copy_error(outcome)
            if not isinstance(outcome, StaleRef):
                problem = outcome  # The job may be with the server that did not answer.
    finally:
        is_over = True
    raise copy_error(problem)


async def _list(cluster: Cluster) -> list[pb.JobInfo]:
    replicas, unreachable = await cluster.find_all()
    if not replicas:
        raise copy_error(next(iter(unreachable.values()), Unavailable("no server answers")))
    found: dict[str, pb.JobInfo] = {}
    for replica in {each.job_scope: each for each in replicas}.values():
        answer = await replica.ask("ListJobs", pb.ListJobsRequest(), pb.ListJobsResponse, None)
        found |= {info.id: info for info in answer.jobs}
    return list(found.values())


def _out_of_reach(problem: PackcallError) -> OutcomeUnknown:
    return OutcomeUnknown(f"cannot reach the job, which this does not disturb; ask again ({problem})")


def _status(info: pb.JobInfo) -> JobStatus:
    error = None
    if info.HasField("error"):
        error = f"{info.error.kind or type(failures.read_error(info.error)).__name__}: {info.error.message}"
    times = info.created, info.started or None, info.ended or None
    return JobStatus(info.id, info.function, info.key or None, info.state, *times, error, report_in(info))
