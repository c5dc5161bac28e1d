"""What each kind of store promises to the layers above it."""

import fcntl
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

import packcall
from packcall_server._store.opening import open_blobs
from tests.named import s3


def check_blobs(blobs):
    assert blobs.get("a/b") is None and blobs.open_file("a/b") is None and blobs.list("a") == {}
    assert blobs.put_if_absent("a/b", b"one") and not blobs.put_if_absent("a/b", b"two")
    first = blobs.get("a/b")
    assert blobs.replace("a/b", b"three", first.tag) and not blobs.replace("a/b", b"four", first.tag)
    blobs.put("a/c/d", b"")
    blobs.put("ab/c", b"beside")
    assert (first.data, blobs.get("a/b").data, blobs.get("a/c/d").data) == (b"one", b"three", b"")
    assert sorted(blobs.list("a")) == ["a/b", "a/c/d"]

    data = os.urandom(1000) * 20_000
    with blobs.new_file() as file:
        file.write(data)
        blobs.put_file("big/file", file)
    with blobs.open_file("big/file") as file:
        blobs.delete("big/file")
        blobs.delete("big/file")
        assert os.pread(file.fileno(), len(data) + 1, 0) == data
    assert blobs.list("big") == {}


def test_blobs_in_memory():
    check_blobs(open_blobs(None))


def test_durable_blobs(store):
    check_blobs(open_blobs(store))
    assert open_blobs(store).get("a/b").data == b"three"


def test_conditional_writes_lose_no_update(store):
    open_blobs(store).put("count", b"0")

    def count(_):
        blobs = open_blobs(store)
        for _ in range(10):
            while not blobs.replace("count", b"%d" % (int((seen := blobs.get("count")).data) + 1), seen.tag):
                pass

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(count, range(4)))
    assert open_blobs(store).get("count").data == b"40"


def test_a_newer_format_is_refused_by_name(store):
    open_blobs(store).put("packcall-store.json", b'{"format": 3}')
    with pytest.raises(packcall.Unavailable, match="has format 3, and this packcall reads up to format 2"):
        open_blobs(store)


def test_scraps_are_cleared_but_not_another_servers_work(tmp_path):
    working = open_blobs(tmp_path).new_file()
    (tmp_path / "scratch" / f"packcall-{'a' * 32}.part").write_bytes(b"half")
    open_blobs(tmp_path)
    assert [str(path) for path in (tmp_path / "scratch").iterdir()] == [str(working.name)]
    working.close()


def test_a_new_store_is_its_owners_alone_and_later_files_follow_its_marker(tmp_path):
    def modes(folder):
        return {path.stat().st_mode & 0o777 for path in (tmp_path / folder).rglob("*")}

    before = os.umask(0o002)
    try:
        open_blobs(tmp_path / "store").put_if_absent("a/b/c", b"secret")
        assert modes(".") == {0o600, 0o700}
        (tmp_path / "store/packcall-store.json").chmod(0o660)
        open_blobs(tmp_path / "store").put("shared/b/c", b"")
        assert modes("store/shared") == {0o660, 0o770}
    finally:
        os.umask(before)


def test_a_frozen_writer_holds_up_only_its_own_key_and_not_for_long(tmp_path, monkeypatch):
    monkeypatch.setattr("packcall_server._store.folder._LOCK_SECONDS", 0.05)
    blobs = open_blobs(tmp_path)
    others = set((tmp_path / "locks").iterdir())
    blobs.put_if_absent("a", b"one")
    (own,) = set((tmp_path / "locks").iterdir()) - others
    with open(tmp_path / "lock") as shared, open(own) as held:
        fcntl.flock(shared, fcntl.LOCK_SH), fcntl.flock(held, fcntl.LOCK_EX)
        assert open_blobs(tmp_path).put_if_absent("b", b"two")
        with pytest.raises(packcall.Unavailable, match="may be frozen") as raised:
            blobs.replace("a", b"three", blobs.get("a").tag)
    assert raised.value.reason == "busy" and blobs.get("a").data == b"one"


def test_a_location_that_cannot_be_a_store(tmp_path):
    with pytest.raises(ValueError, match="a folder or s3://BUCKET/PREFIX"):
        open_blobs("gs://bucket")
    (tmp_path / "file").touch()
    with pytest.raises(packcall.Unavailable, match="cannot use the store .*file"):
        open_blobs(tmp_path / "file")


@pytest.mark.slow
def test_an_unreachable_s3_is_named(use_s3):
    pytest.importorskip("obstore")
    use_s3(s3.variables(*s3.free_ports(1)))
    with pytest.raises(packcall.Unavailable, match="cannot use the store s3://weights/a"):
        open_blobs("s3://weights/a")


@pytest.mark.slow
def test_s3_lists_past_one_page_and_past_a_folders_marker(s3_url):
    blobs, keys = open_blobs(s3_url), {f"names/{number}" for number in range(1100)}
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(lambda key: blobs.put(key, b""), keys))
    s3.put_empty(f"{s3_url}/names/")
    assert blobs.list("names").keys() == keys
