"""The cache on disk, under an engine whose backend checks every page that it reads."""

import errno
import os
import random
import shutil
import signal
import stat
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

from inferry.backends import prompt_store
from inferry.core.cache_layout import CacheLayout
from inferry.core.reports import BACKGROUND_KEYS
from tests.support.labels import FULL, RECURRENT, WINDOW, LabelEngine, TextRun, every_layout, words

TEXT = words(1100, 0)
WHOLE = 1088  # Its tokens that lie in full blocks.
HYBRID = [FULL, RECURRENT]

pytestmark = pytest.mark.usefixtures("own_cache")


def worker(groups=(FULL,), pages=400, quota=2**30, **more):
    return LabelEngine(list(groups), pages, 512, quota, **more)


def files():
    """Those of a prefix's beginning come first."""
    found = [path for path in prompt_store.root_folder().glob("*/*") if path.is_file()]
    return sorted(found, key=lambda path: -path.stat().st_mtime_ns)


def age(seconds):
    for path in files():
        earlier = path.stat().st_mtime - seconds
        os.utime(path, (earlier, earlier))


def hold_up(store, method):
    """Stops a method of the store until the second event is set. The first says that it has."""
    reached, released = threading.Event(), threading.Event()
    original = getattr(store, method)

    def held(*arguments):
        reached.set()
        assert released.wait(30)
        return original(*arguments)

    setattr(store, method, held)
    return reached, released


@every_layout
def test_a_new_worker_resumes_a_prompt_its_reply_and_an_edit(groups):
    reply = words(70, 1)
    assert worker(groups).run(TEXT, reply) == 0
    fewest = CacheLayout(32, 1, groups).pages_to_run(1200)
    restarted = worker(groups, fewest)
    assert restarted.run(TEXT) == WHOLE
    assert sum(step.disk_tokens for step in restarted.steps) == WHOLE
    assert worker(groups, fewest).run([*TEXT, *reply, 1, 2]) == 1152
    assert worker(groups, fewest).run(TEXT[:700] + words(400, 2)) in (512, 672)


def test_what_memory_lacks_is_joined_to_what_it_has():
    worker(HYBRID).run(TEXT)
    restarted = worker(HYBRID)
    assert restarted.run(TEXT[:600]) == 0  # It is too short to wait for a disk.
    assert restarted.run(TEXT) == WHOLE
    assert sum(step.disk_tokens for step in restarted.steps) == WHOLE - 576


def test_what_is_not_written():
    bench = worker(HYBRID)
    bench.run(TEXT[:1000], TEXT[1000:1023])
    bench.run(TEXT, disk_cache_seconds=0)
    bench.run(TEXT, keeps_cache=False)
    bench.add(BACKGROUND_KEYS, TextRun(TEXT))
    bench.finish()
    assert not prompt_store.root_folder().exists()
    bench.run(TEXT)  # It finds everything in memory.
    before = [(path, path.stat().st_mtime_ns) for path in files()]
    assert worker(HYBRID).run(TEXT + words(99, 1), disk_cache_seconds=0) == WHOLE
    assert [(path, path.stat().st_mtime_ns) for path in files()] == before


def test_a_long_reply_writes_few_snapshots():
    worker([RECURRENT]).run(TEXT, words(600, 1))
    assert len(files()) == 3 + 2 + 2  # The regular ones, and the last of the prompt and reply.


def test_only_the_owner_can_read_it():
    worker().run(TEXT)
    root = prompt_store.root_folder()
    assert {stat.S_IMODE(path.stat().st_mode) for path in files()} == {0o600}
    assert {stat.S_IMODE(path.stat().st_mode) for path in (root, *root.iterdir())} == {0o700}


def test_a_use_renews_a_prefix_and_rewrites_nothing():
    bench = worker([WINDOW, RECURRENT])
    bench.run(TEXT)
    inodes = {path: path.stat().st_ino for path in files()}
    for user in (bench, worker([WINDOW, RECURRENT])):  # From memory, and from the disk.
        age(3000)
        user.store.write = None
        assert user.run(TEXT) == WHOLE
    age(3000)
    prompt_store.sweep()
    assert {path: path.stat().st_ino for path in files()} == inodes
    age(601)
    assert worker([WINDOW, RECURRENT]).run(TEXT, keeps_cache=False) == 0
    prompt_store.sweep()
    assert files() == []


@pytest.mark.parametrize(("asked", "kept"), [(60, 60), (86400, 3600)])
def test_a_request_may_shorten_the_time_but_not_lengthen_it(asked, kept):
    before = time.time()
    worker().run(TEXT, disk_cache_seconds=asked)
    assert before - 1 < files()[0].stat().st_mtime - kept <= time.time()


def test_the_quota_cuts_the_end_of_the_least_recently_used_prefix():
    worker().run(TEXT)
    quota = 50 * files()[0].stat().st_size
    other = words(1100, 1)
    worker(quota=quota).run(other)
    assert sum(path.stat().st_size for path in files()) <= quota
    assert worker().run(other, keeps_cache=False) == WHOLE
    assert worker().run(TEXT, keeps_cache=False) == 32 * (len(files()) - 34) >= 32 * 12


DAMAGE = {
    "a changed bit": lambda data: data[:200] + bytes([data[200] ^ 1]) + data[201:],
    "cut short": lambda data: data[:-1],
    "made longer": lambda data: data + b"\0",
    "empty": lambda data: b"",
    "zeroed": lambda data: bytes(len(data)),
    "another version": lambda data: data[:4] + b"\2" + data[5:],
    "another block": lambda data: files()[0].read_bytes(),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_costs_only_what_follows_it_and_is_mended(damage):
    worker().run(TEXT)
    for path in files()[20], files()[25]:
        status = path.stat()
        path.write_bytes(DAMAGE[damage](path.read_bytes()))
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert worker().run(TEXT) == 20 * 32
    assert worker().run(TEXT) == WHOLE


def test_a_damaged_snapshot_that_cannot_be_deleted_gives_way_to_an_earlier_one(monkeypatch):
    worker([RECURRENT]).run(TEXT)
    last = files()[-1]
    last.write_bytes(b"damaged")
    os.utime(last, (time.time() + 99, time.time() + 99))

    def refuse(*_, **__):
        raise OSError(errno.EROFS, "Read-only file system")

    monkeypatch.setattr(Path, "unlink", refuse)
    assert worker([RECURRENT]).run(TEXT) == WHOLE - 32


@pytest.mark.parametrize("fault", ["no folder", "no space", "little space", "a tiny quota"])
def test_a_disk_that_cannot_be_written_is_named_once(monkeypatch, caplog, fault):
    def no_space(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    if fault == "no folder":
        prompt_store.root_folder().write_text("A file is in the way.")
    elif fault == "no space":
        monkeypatch.setattr(Path, "replace", no_space)
    elif fault == "little space":
        monkeypatch.setattr(prompt_store, "FREE_BYTES_KEPT", 2**60)
    bench = worker(quota=10 if fault == "a tiny quota" else 2**30)
    assert bench.run(TEXT) == 0
    assert bench.run(TEXT) == WHOLE
    assert files() == []
    assert ["cannot cache prompts" in message for message in caplog.messages] == [True]


def test_a_folder_that_vanishes_under_a_read_is_filled_again():
    worker(HYBRID).run(TEXT)
    bench = worker(HYBRID)
    reached, released = hold_up(bench.store, "read")
    bench.add(1, TextRun(TEXT))
    bench.engine.step()
    assert reached.wait(30)
    shutil.rmtree(prompt_store.root_folder())
    released.set()
    bench.finish()
    assert (bench.cached, bench.failures) == ({1: 0}, {})
    assert worker(HYBRID).run(TEXT) == WHOLE


def test_others_decode_during_a_read_which_serves_all_who_want_it():
    worker().run(TEXT)
    bench = worker(pages=40)  # There is room for the prefix only once.
    read, names = bench.store.read, []
    bench.store.read = lambda name, parts: names.append(name) or read(name, parts)
    _, released = hold_up(bench.store, "read")
    for key in (1, 2, 3):
        bench.add(key, TextRun([*TEXT, key]))
    chat = bench.add(4, TextRun(words(10, 1), words(20, 2)))
    assert bench.step_until(lambda: chat.done) == 21
    bench.cancel(1)  # It began the read.
    released.set()
    bench.finish()
    assert min(bench.cached[2], bench.cached[3]) == WHOLE
    assert len(names) == 34


def test_a_stuck_writer_holds_up_nobody_and_never_saves_anothers_pages():
    bench = worker(pages=40)
    reached, released = hold_up(bench.store, "write")
    bench.add(1, TextRun(TEXT))
    bench.step_until(lambda: not bench.unfinished)
    assert reached.wait(30)  # It has chosen the first block, whose page the next job takes.
    bench.add(2, TextRun(words(1280, 1), disk_cache_seconds=0))
    bench.step_until(lambda: not bench.unfinished)
    released.set()
    bench.finish()
    assert files() == []


def test_a_trim_waits_for_the_writer():
    bench = worker()
    _, released = hold_up(bench.store, "write")
    bench.add(1, TextRun(TEXT))
    bench.step_until(lambda: not bench.unfinished)
    bench.engine.trim()
    released.set()
    bench.step_until(lambda: bench.scheduler.cache.use().cached == 0)
    assert bench.run(TEXT) == WHOLE


def test_a_step_that_fails_saves_none_of_its_blocks():
    bench = worker()
    forward = bench.backend.forward
    bench.backend.forward = lambda chunks: 1 / 0 if chunks[0].start >= 1024 else forward(chunks)
    bench.add(1, TextRun(TEXT))
    bench.finish()
    assert list(bench.failures) == [1]
    assert worker().run(TEXT) <= 1024


def test_nothing_is_saved_once_the_packed_weights_have_changed(monkeypatch):
    monkeypatch.setattr("inferry.system.checked_maps.find_changed", lambda: Path("weights"))
    worker().run(TEXT)
    assert files() == []


KILLED_WRITER = """
import os, signal
from tests.engine.test_disk_tier import TEXT, worker

def killed_within(pieces):
    yield next(pieces)
    os.kill(os.getpid(), signal.SIGKILL)

bench = worker()
write, count = bench.store.write, iter(range(34))
bench.store.write = lambda name, pieces, *more: write(
    name, killed_within(pieces) if next(count) == 20 else pieces, *more
)
bench.run(TEXT)
"""


def test_a_kill_during_a_write_loses_nothing_else():
    earlier = words(1100, 1)
    worker().run(earlier)
    killed = subprocess.run([sys.executable, "-c", KILLED_WRITER], cwd=Path(__file__).parents[2])
    assert killed.returncode == -signal.SIGKILL
    assert worker().run(earlier) == WHOLE
    assert worker().run(TEXT) == 20 * 32
    assert [path.suffix for path in files()].count(".partial") == 1
    age(prompt_store.ABANDONED_SECONDS + 1)
    prompt_store.sweep()
    assert [path.suffix for path in files()] == [".block"] * 68


@pytest.mark.parametrize("groups", [[WINDOW, FULL], HYBRID], ids=str)
def test_workers_that_share_a_small_folder_under_pressure(groups):
    rng, fewest = random.Random(0), CacheLayout(32, 1, groups).pages_to_run(1300)
    workers = [worker(groups, fewest * room, quota=200_000) for room in (1, 2)]
    texts = [words(1200, seed) for seed in range(3)]
    workers[1].run(texts[0])
    assert workers[0].run(texts[0]) > 1000  # From here on, what is found depends on the threads.
    for key in range(24):
        bench = rng.choice(workers)
        prompt = rng.choice(texts)[: rng.randint(1000, 1200)] + words(rng.randint(1, 60), key)
        bench.add(key, *(TextRun(prompt, words(2, seed)) for seed in range(rng.choice([1, 2]))))
        if rng.random() < 0.2:
            bench.cancel(rng.choice(sorted(bench.unfinished)))
        for _ in range(rng.randrange(8)):
            rng.choice(workers).engine.step()
    for bench in workers:
        bench.finish()
        assert not bench.failures
