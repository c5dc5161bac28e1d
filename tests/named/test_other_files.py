"""A store deletes only what it wrote, and only by the rule under which that was written."""

import os

import numpy as np

import packcall
from packcall_server._jobs.store import JobStore
from packcall_server._store.opening import open_blobs


def test_a_users_files_in_the_folder_stay(tmp_path):
    names = ["scratch/notes.txt", "scratch/" + "a" * 32, "jobs/run-3/train.log", "jobs/results/scores.csv"]
    scraps = [f"scratch/packcall-{'b' * 32}.part", "jobs/results/" + "c" * 32]
    for name in names + scraps:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("the only copy")
        os.utime(tmp_path / name, (0, 0))
    JobStore(open_blobs(tmp_path), "0" * 16, 1, 1).sweep()
    assert [name for name in names + scraps if (tmp_path / name).exists()] == names


def test_a_server_with_no_flag_keeps_as_many_versions_as_the_store_records(serve, tmp_path):
    with packcall.connect(serve(store=tmp_path, keep_versions=7).address) as client:
        for step in range(6):
            client.named("policy").publish({"w": np.full(4, step)})
    with packcall.connect(serve(store=tmp_path).address) as client:
        policy = client.named("policy")
        policy.rollback(5)
        policy.rollback(6)
        assert [version.number for version in policy.versions()] == list(range(2, 9))
