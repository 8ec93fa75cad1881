"""The weight cache's folder stays within its bounds, and cleans up after writers that failed."""

import errno
import os
import shutil
from unittest.mock import Mock

import pytest

from tests.support.client import wait_for
from workers.weight_cache.folder import CacheFolder

PLENTY = 1 << 30
A, B, C, D = (letter * 32 for letter in "abcd")


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


def put(folder, name, size=1000):
    with folder.create(name, size) as file:
        file.write(bytes(size))
        file.flush()


def names(cache):
    return sorted(entry.stem for entry in cache.glob("*.weights"))


def test_the_entry_used_longest_ago_is_evicted_unless_it_is_in_use(cache):
    folder = CacheFolder(cache, limit=3000)
    for age, name in enumerate([A, B, C]):
        put(folder, name)
        os.utime(cache / f"{name}.used", (age, age))
    folder.open(A).close()
    put(folder, D)
    assert names(cache) == [A, C, D]
    with folder.open(C):
        os.utime(cache / f"{C}.used", (0, 0))
        with pytest.raises(OSError, match="has no room"):
            put(folder, B, size=2500)
        assert names(cache) == [A, C, D]
        CacheFolder(cache, limit=1).trim()
        assert names(cache) == [C]


def test_the_disk_is_left_some_room(cache, monkeypatch):
    usage = shutil.disk_usage("/")._replace(used=8000, free=2000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    put(CacheFolder(cache, PLENTY), A, size=400)
    with pytest.raises(OSError) as raised:
        put(CacheFolder(cache, PLENTY), B, size=1000)
    assert (raised.value.errno, names(cache)) == (errno.ENOSPC, [A])


def test_in_kubernetes_a_large_disk_keeps_its_share_free(cache, monkeypatch):
    usage = shutil.disk_usage("/")._replace(used=900 << 30, free=100 << 30)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    put(CacheFolder(cache, PLENTY), A)
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "kubernetes")
    with pytest.raises(OSError, match="of the disk free"):
        put(CacheFolder(cache, PLENTY), B)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
def test_another_users_entry_is_not_trusted(cache):
    put(CacheFolder(cache, PLENTY), A)
    os.chown(cache / f"{A}.weights", 12345, -1)
    with pytest.raises(PermissionError, match="belongs to another user"):
        CacheFolder(cache, PLENTY).open(A)


def test_an_entry_that_never_reaches_the_disk_is_emptied(cache, monkeypatch):
    monkeypatch.setattr(os, "fsync", Mock(side_effect=OSError(errno.ENOSPC, "No space left on device")))
    put(CacheFolder(cache, PLENTY), A)
    wait_for(lambda: (cache / f"{A}.weights").stat().st_size == 0)


def test_what_a_killed_writer_left_is_removed_and_other_files_are_not(cache):
    cache.mkdir()
    for name in (f"{A}.partial", f"{B}.partial", f"{B}.used", "mine.weights", "mine.partial"):
        (cache / name).write_bytes(bytes(900))
    put(CacheFolder(cache, limit=1000), A)
    assert {file.name for file in cache.iterdir()} == {
        f"{A}.weights",
        f"{A}.used",
        "mine.weights",
        "mine.partial",
        "muntin.lock",
    }
