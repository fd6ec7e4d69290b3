"""What changes a model's fingerprint, and what does not."""

import asyncio
import hashlib
import os
import shutil
import threading

import pytest

from inferry.api.session import supervisor_of
from inferry.checkpoints import hub_cache
from inferry.core.options import ModelOptions
from inferry.service.catalog import CatalogConfig
from inferry.service.fingerprints import fingerprint, served_fingerprint
from inferry.system import digests
from inferry.targets.identity import catalog_fingerprints
from tests.support.rows import change_one_weight


@pytest.fixture
def model(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


@pytest.fixture
def reads(monkeypatch):
    """The names of the weight files that are read, with every file counting as large."""
    names, file_digest = [], digests.file_digest

    def counted(path):
        if path.stat().st_size > 100_000:
            names.append(path.name)
        return file_digest(path)

    monkeypatch.setattr(digests, "SMALL_BYTES", 0)
    monkeypatch.setattr(digests, "file_digest", counted)
    return names


def of(source, wait=True, **options):
    return fingerprint(ModelOptions.of(source, options), wait=wait)


def test_only_bytes_and_options_that_shape_a_reply_count(model, tmp_path):
    first = of(model)
    (model / "out.jsonl").write_text("{}")
    (model / "model.safetensors").touch()
    model = model.rename(tmp_path / "moved")
    assert of(model, threads=1) == first
    seen = [first, of(model, quant="f32"), of(model, upscale=False)]
    change_one_weight(model)
    seen.append(of(model))
    (model / "chat_template.jinja").write_text("Another")
    seen.append(of(model))
    assert len(set(filter(None, seen))) == 5
    (model / "model.safetensors").unlink()
    assert (of(model), of(tmp_path / "absent"), of("owner/absent")) == (None, None, None)


def test_a_large_file_is_read_once_until_it_changes(model, reads):
    assert (of(model, wait=False), reads) == (None, [])
    first = of(model)
    digests._known.clear()  # As in another process.
    assert (of(model, wait=False), reads.count("model.safetensors")) == (first, 1)
    before = (model / "model.safetensors").stat()
    change_one_weight(model)
    os.utime(model / "model.safetensors", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert of(model) not in (first, None)


def test_the_hubs_weights_are_not_read(model, reads, tmp_path, monkeypatch):
    monkeypatch.setattr(hub_cache, "cache_root", lambda: tmp_path)
    repository = hub_cache.repository_folder("owner/model")
    weights = shutil.copytree(model, repository / "snapshots" / ("0" * 40)) / "model.safetensors"
    blob = weights.rename(repository / hashlib.sha256(weights.read_bytes()).hexdigest())
    weights.symlink_to(blob)
    from_hub = of("owner/model@" + "0" * 40)
    assert blob.name not in reads
    assert from_hub == of(model)


@pytest.mark.parametrize("was_seen", [True, False])
def test_a_worker_keeps_the_fingerprint_of_what_it_loaded(session, model, was_seen):
    handle = session.text(model)
    served = supervisor_of(session).served_model(handle.name)
    old = served_fingerprint(served, wait=True) if was_seen else None
    handle.tokenize("Load")
    change_one_weight(model)
    assert served_fingerprint(served, wait=True) not in (of(model), None)
    assert (served_fingerprint(served, wait=True) == old) == was_seen
    supervisor_of(session).unload(handle.name, force=False)
    assert served_fingerprint(served, wait=True) == of(model)


def test_an_interrupted_run_does_not_read_its_weights_to_the_end(model):
    config, found = CatalogConfig({"m": ModelOptions.of(model, {})}), []
    begun, interrupted = threading.Event(), threading.Event()

    def fingerprint_of(name, options):
        begun.set()
        interrupted.wait(30)
        found.append(fingerprint(options))

    async def run():
        task = asyncio.create_task(catalog_fingerprints(config, ["m"], fingerprint_of))
        await asyncio.to_thread(begun.wait, 30)
        task.cancel()
        await asyncio.wait([task])
        interrupted.set()

    asyncio.run(run())  # It waits for the thread, as a command does when it exits.
    assert found == [None]
