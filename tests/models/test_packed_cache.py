"""Damage to packed weights, and the lock under which they are written."""

import os
import threading
import weakref

import filelock
import numpy as np
import pytest

import inferry
from inferry.backends.native import packed_cache
from inferry.system import checked_maps, locks
from tests.support import eventually

WEIGHTS = np.random.default_rng(0).integers(0, 256, 2 * checked_maps.PART_BYTES + 999, np.uint8)


class Packer:
    def __init__(self):
        self.packings = 0
        self.tasks = []

    def pack(self):
        self.packings += 1
        yield from np.array_split(WEIGHTS, 5)

    def load(self):
        def hear(progress):
            self.tasks.append(progress.task)

        return packed_cache.load("model", "q8", len(WEIGHTS), None, self.pack, 2**30, (), hear)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("INFERRY_CACHE", str(tmp_path))
    (tmp_path / "packed").mkdir()
    return tmp_path / "packed"


def overwrite(path, offset, change):
    """Changes some bytes in place, and puts the file's times back."""
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(offset)
        data = change(file.read(8192))
        file.seek(offset)
        file.write(data)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def flip_a_bit(data):
    return bytes([data[0] ^ 1]) + data[1:]


def swap_pages(data):
    return data[4096:] + data[:4096]


@pytest.mark.parametrize(
    ("offset", "change"),
    [
        (0, flip_a_bit),
        (checked_maps.PART_BYTES - 1, flip_a_bit),
        (len(WEIGHTS) - 1, flip_a_bit),
        (len(WEIGHTS) + 70, flip_a_bit),  # In the checksum itself.
        (checked_maps.PART_BYTES, swap_pages),
    ],
)
def test_damage_that_leaves_no_trace_in_the_times_is_packed_again(monkeypatch, offset, change):
    monkeypatch.setattr(checked_maps, "_stamp", lambda _: ())
    packer = Packer()
    packer.load()
    packer.load()
    assert packer.packings == 1
    (path,) = packed_cache.entries()
    overwrite(path, offset, change)
    assert np.array_equal(packer.load(), WEIGHTS)
    packer.load()
    assert packer.packings == 2


def test_a_mapped_file_is_read_again_only_when_its_times_change(monkeypatch):
    monkeypatch.setattr(checked_maps, "_watches", weakref.WeakKeyDictionary())  # Other tests' maps.
    weights = Packer().load()
    (path,) = packed_cache.entries()
    checks = []
    is_intact = checked_maps._is_intact
    monkeypatch.setattr(checked_maps, "_is_intact", lambda *a: checks.append(1) or is_intact(*a))
    assert (checked_maps.find_changed(), len(checks)) == (None, 0)
    os.utime(path, (1, 1))
    assert [checked_maps.find_changed(), checked_maps.find_changed(), len(checks)] == [
        None,
        None,
        1,
    ]
    os.truncate(path, 1000)
    assert checked_maps.find_changed() == path
    del weights
    assert checked_maps.find_changed() is None


def test_a_loaded_model_never_answers_from_weights_that_were_changed(session, tiny):
    model = session.text(tiny)
    expected = model.logits([5, 6, 7])
    ((path, info),) = packed_cache.entries().items()
    with path.open("r+b") as file:
        file.write(bytes(info.size))
    assert np.array_equal(model.logits([5, 6, 7]), expected)
    assert model.statistics().crashes == 1


def test_a_worker_that_waits_for_the_packing_lock_is_heard_from(tiny, folder):
    waits = []
    with (
        inferry.Session(on_progress=waits.append) as session,
        filelock.FileLock(folder / "lock") as lock,
    ):
        job = session.text(tiny).submit([5], max_tokens=1)
        eventually(lambda: waits)
        worker = session._supervisor.served_model(str(tiny)).worker
        first_heard = worker.stall_clock.since  # A stall is counted from this.
        eventually(lambda: len(waits) > 2 and worker.stall_clock.since > first_heard)
        assert {each.task for each in waits} == {"Waiting for another process to pack weights"}
        lock.release()
        assert len(job.result().tokens) == 1


def test_a_lock_whose_holder_writes_nothing_is_not_waited_for(folder, monkeypatch, caplog):
    monkeypatch.setattr(locks, "PATIENCE_SECONDS", 0)
    monkeypatch.setattr(locks, "POLL_SECONDS", 0)
    loaded = []
    with filelock.FileLock(folder / "lock"):
        thread = threading.Thread(target=lambda: loaded.append(Packer().load()))
        thread.start()
        thread.join()
    assert np.array_equal(loaded[0], WEIGHTS)
    assert "writes nothing" in caplog.text
    assert not packed_cache.entries()
