"""A store deletes only what it wrote, and only by the rule under which that was written."""

import json
import os

import numpy as np

import packcall
from packcall_server._jobs.store import JobStore
from packcall_server._store.opening import open_blobs
from tests.named.values import numbers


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


def test_versions_whose_rule_is_not_recorded_are_dropped_only_by_a_flag(serve, tmp_path):
    with packcall.connect(serve(store=tmp_path, keep_versions=20).address) as client:
        for step in range(3):
            client.named("policy").publish(step)
    (index,) = tmp_path.glob("names/*")
    fields = json.loads(index.read_text())
    index.write_text(json.dumps({key: fields[key] for key in ("name", "last", "versions")}))
    with packcall.connect(serve(store=tmp_path).address) as client:
        for step in range(6):
            client.named("policy").publish(step)
        assert numbers(client.named("policy")) == [1, 2, 3, 6, 7, 8, 9]
    with packcall.connect(serve(store=tmp_path, keep_versions=2).address) as client:
        assert client.named("policy").publish(0) and numbers(client.named("policy")) == [9, 10]


def test_stray_keys_stay_and_stop_nothing(serve, store):
    with packcall.connect(serve(store=store).address) as client:
        client.named("policy").publish(1)
    blobs = open_blobs(store)
    folder = next(iter(blobs.list("values"))).rpartition("/")[0]
    strays = ["names/notes.json", "names/a/b.json", "values/readme", f"{folder}/1.safetensors", "jobs/x", "scratch/x"]
    for key in strays:
        blobs.put(key, b"the only copy")
    with packcall.connect(serve(store=store).address) as client:
        assert client.names() == ["policy"] and client.named("policy").publish(2).number == 2
        client.named("policy").delete()
    assert all(map(blobs.get, strays)) and len(blobs.list("values")) == 2


def test_a_link_in_the_store_is_never_followed_to_delete(serve, tmp_path):
    store, own = tmp_path / "store", tmp_path / "own"
    with packcall.connect(serve(store=store).address) as client:
        client.named("policy").publish(1)
    (file,) = store.glob("values/*/*")
    own.mkdir()
    file.symlink_to(file.rename(own / file.name))
    (file.parent / "more").symlink_to(own)
    (store / f"scratch/packcall-{'a' * 32}.part").symlink_to(own / file.name)
    with packcall.connect(serve(store=store).address) as client:
        assert client.named("policy").fetch() == 1
        client.named("policy").delete()
    assert (own / file.name).exists()


def test_a_write_whose_answer_is_lost_is_made_once_and_leaves_no_file(serve, store, monkeypatch):
    blobs = open_blobs(store)
    replace = type(blobs).replace
    with packcall.connect(serve(store=store, keep_versions=1).address) as client:
        monkeypatch.setattr(type(blobs), "replace", lambda *args: replace(*args) and replace(*args))
        policy = client.named("policy")
        assert [policy.publish(step).number for step in range(2)] == [1, 2] and len(blobs.list("values")) == 1
        policy.delete()
    assert blobs.list("values") == {}
