import collections
import os
import shutil

import pytest

from warptune_schemas.errors import HostFaultError
from warptune_schemas.trial import Candidate
from warptune_schemas.workload import Matmul
from warptune_tuner.devices import device_for
from warptune_tuner.measure.cache import BuildCache, build_key


def put(cache, key, content=b"code"):
    with cache.staging() as folder:
        (folder / "kernel.so").write_bytes(content)
        return cache.put(key, folder, 64)


def test_the_key_follows_workload_schedule_and_device():
    cpu, workload = device_for("cpu"), Matmul(m=1, n=2, k=3, dtype="int8")

    def key(workload=workload, device=cpu, **schedule):
        return build_key(workload, [Candidate(workload=workload, schedule=schedule)], device)

    assert key(a=1, b=2) == key(b=2, a=1)
    other_workload, other_cpu = workload.model_copy(update={"k": 4}), cpu.model_copy(update={"isa": "other"})
    assert len({key(a=1), key(a=2), key(other_workload, a=1), key(device=other_cpu, a=1)}) == 4


def test_the_first_writer_wins_and_nothing_is_left_over(tmp_path):
    cache = BuildCache(tmp_path)
    first = put(cache, "key", b"first")
    assert put(cache, "key", b"second") == first == cache.get("key")
    assert [path.name for path in cache.root.iterdir()] == ["key"]


@pytest.mark.parametrize(
    "damage",
    [
        lambda built: built.library.write_bytes(b"cope"),
        lambda built: built.library.unlink(),
        lambda built: (built.folder / "extra").touch(),
        lambda built: (built.folder.parent / "entry.json").write_text("[]"),
        lambda built: (built.folder.parent / "entry.json").write_bytes(b"\xff{"),
        lambda built: (built.folder.parent / "entry.json").write_text(
            f'{{"digest": "{built.folder.name}", "workspace_bytes": 1}}'
        ),
    ],
)
def test_damage_is_a_miss_and_new_code_gets_a_new_path(tmp_path, damage):
    cache = BuildCache(tmp_path)
    old = put(cache, "key")
    damage(old)
    assert cache.get("key") is None
    new = put(cache, "key", b"rebuilt")
    assert (cache.get("key"), new.library.read_bytes()) == (new, b"rebuilt")
    assert new.library != old.library


def test_the_least_recently_used_entries_go_first(tmp_path):
    cache = BuildCache(tmp_path, limit_bytes=2500)
    for key in "abcd":
        put(cache, key, bytes(1000))
    for age, key in enumerate("abcd"):
        os.utime(cache.root / key, (age, age))
    cache.get("a")
    cache.trim()
    assert sorted(path.name for path in cache.root.iterdir()) == ["a", "d"]


def test_a_full_or_unwritable_disk_is_the_hosts_fault(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    with pytest.raises(HostFaultError, match="cannot write the build cache"):
        put(BuildCache(tmp_path / "file"), "key")
    cache = BuildCache(tmp_path)
    with pytest.raises(HostFaultError, match="is full"), cache.staging() as folder:
        (folder / "kernel.so").write_bytes(b"cut sh")
        monkeypatch.setattr(shutil, "disk_usage", lambda _: collections.namedtuple("Usage", "free")(0))
        cache.put("key", folder, 0)
    assert list(cache.root.iterdir()) == []
