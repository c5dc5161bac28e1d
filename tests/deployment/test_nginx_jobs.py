"""Jobs on two replicas with no store, behind a proxy that hashes the routing key."""

import pytest

import packcall
from tests.deployment.test_nginx import connect, deployment

pytestmark = pytest.mark.slow


def test_a_job_is_found_on_whichever_replica_has_it(tmp_path):
    with deployment(tmp_path) as proxy:
        ids = {}
        while len(ids) < 2:
            with connect(proxy) as client:
                job = client.function("pid").spawn()
                ids[job.result()] = job.id
        for pid, job_id in [*ids.items()] * 3:
            with connect(proxy) as client:
                assert client.job(job_id).result() == pid
        with connect(proxy) as client:
            job = client.function("nap").spawn(60)
            assert job.cancel()
            with pytest.raises(packcall.NotFound):
                client.job("0" * 48).result()
