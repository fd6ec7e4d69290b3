"""The cache on disk with real models and workers: the same bits, and what its key covers."""

import json
import os
import shutil
import threading
from functools import partial

import msgspec
import numpy as np
import pytest
from typer.testing import CliRunner

import inferry
from inferry import _native
from inferry.backends import prompt_store
from inferry.backends.native import identity
from inferry.cli.main import app
from inferry.core.options import ModelOptions
from inferry.core.reports import Finished, LogitsRow, Scheduled
from inferry.engine.cache.disk import DiskTier
from inferry.engine.engine import Engine
from inferry.engine.run import EncodedPrompt, LogitsRun
from tests.support import PROSE, eventually, noise
from tests.support.families import FAMILIES
from tests.support.families.base import Family
from tests.support.in_process import open_backend
from tests.support.labels import words
from tests.support.server import serve

PROMPT = words(6000, 0)
KINDS = {
    "full": (Family("llama"), {}),
    "window": (Family("mistral"), {"sliding_window": 70}),
    "window and full": (FAMILIES["gemma3"], {}),
    "shared keys": (FAMILIES["gemma4"], {}),
    "DeltaNet and full": (FAMILIES["qwen3_5"], {}),
    "convolution and full": (FAMILIES["lfm2"], {}),
    "recurrent": (FAMILIES["lfm2"], {"num_hidden_layers": 2, "layer_types": ["conv"] * 2}),
}

pytestmark = pytest.mark.usefixtures("own_cache")


def loaded(folder, quant="q8", pages=1, **options):
    backend = open_backend(folder, quant, **options)
    backend.load(pages, 1, id)
    return backend


def last_logits(folder, tokens, filler, *, uses_disk=True):
    """From a new backend and engine, whose pool starts full of the byte `filler`."""
    pages = open_backend(folder, "q8").cache_layout.pages_to_keep(len(tokens) + 100)
    backend, woken, heard = loaded(folder, pages=pages), threading.Event(), {}
    memory = backend.cache_memory()
    memory.pages[:] = filler

    def hear(step_reports):
        heard.update((type(report), report) for _, report in step_reports.reports)

    store = prompt_store.PromptStore(str(folder), memory.identity, 2**30)
    disk = DiskTier(store, memory, 3600, woken.set)
    engine = Engine(backend, pages, hear, woken.set, disk if uses_disk else None)
    run = LogitsRun(EncodedPrompt(np.array(tokens), None, []), [len(tokens) - 1])
    run.disk_cache_seconds = None
    engine.add(1, 1, iter([run]))
    while Finished not in heard:
        woken.clear()
        assert engine.step() or woken.wait(30)
    disk.flush()
    return heard[Scheduled].cached_tokens, heard[LogitsRow].data


@pytest.mark.parametrize("kind", KINDS)
def test_a_restart_finds_a_long_prompt_and_gives_the_same_bits(tmp_path, kind):
    family, fields = KINDS[kind]
    folder = family.save(tmp_path, max_position_embeddings=8192, **fields)
    cached, cold = last_logits(folder, PROMPT, 0x11)
    assert cached == 0
    assert last_logits(folder, PROMPT, 0x22) == (5984, cold)

    edited = PROMPT[:1100] + words(50, 1)
    cached, logits = last_logits(folder, edited, 0x33)
    assert cached >= 1024
    assert logits == last_logits(folder, edited, 0, uses_disk=False)[1]
    # The unused end of a page, where another request's keys may lie, stays out of the files.
    for path in list(prompt_store.root_folder().glob("*/*"))[::8]:
        assert b"\x11" * 2048 not in path.read_bytes()


def test_the_key_covers_what_changes_a_block_and_nothing_else(tmp_path, monkeypatch):
    folder = FAMILIES["phi3"].save(
        tmp_path / "model", max_position_embeddings=512, original_max_position_embeddings=128
    )

    def key(quant="q8", **options):
        return loaded(folder, quant, **options).cache_memory().identity

    keys = [key()]
    assert key(None, threads=3, cache_tokens=99, context=100) == keys[0]
    keys += [key("q4"), key(context=200)]  # Past 128 tokens, this model rotates its keys otherwise.

    if _native.instruction_sets()[0] != "portable":
        with monkeypatch.context() as patch:
            patch.setenv("INFERRY_ISA", "portable")
            keys.append(key())
    with monkeypatch.context() as patch:
        other_kernels = tmp_path / "kernels"
        other_kernels.write_bytes(b"Built anew.")
        patch.setattr(_native, "__file__", str(other_kernels))
        patch.setattr(identity, "_code_digest", identity._code_digest.__wrapped__)
        keys.append(key())
    assert key() == keys[0]

    (folder / "preprocessor_config.json").write_text('{"image_mean": [0, 0, 0]}')
    keys.append(key())
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"rms_norm_eps": 0.01}))
    keys.append(key())
    weights = folder / "model.safetensors"
    status = weights.stat()
    weights.write_bytes(weights.read_bytes()[:-1] + b"\x3c")
    os.utime(weights, ns=(status.st_atime_ns, status.st_mtime_ns))
    keys.append(key())
    assert len(set(keys)) == len(keys)


def test_a_new_option_enters_the_key_by_itself(tiny):
    assert set(identity.NEUTRAL_OPTIONS) <= set(ModelOptions.__struct_fields__)
    later = msgspec.defstruct("Later", [("new", int, 0)], bases=(ModelOptions,), kw_only=True)
    checkpoint = open_backend(tiny)._cache_identity.args[0]
    keys = {identity.cache_identity(checkpoint, later(source="", new=new)) for new in (1, 2)}
    assert len(keys) == 2


def test_workers_of_two_sessions_and_the_commands_that_show_and_clear_it(tiny):
    def command(*arguments):
        done = CliRunner().invoke(app, [*map(str, arguments), "--json"])
        assert done.exit_code == 0, done.output
        return json.loads(done.stdout)

    def listed():
        return {each["model"]: each["prompt_bytes"] for each in command("ls")}.get(str(tiny))

    with inferry.Session() as session:
        first = session.text(tiny).generate(PROMPT, max_tokens=1, logprobs=5)
        off = session.text(tiny, disk_cache=False)
        assert off.generate(PROMPT, max_tokens=1, logprobs=5).usage.cached_tokens == 0
        cold = off.logits(PROMPT[:3000], [-1])
        off.generate(words(1100, 1), max_tokens=1)
    assert len(list(prompt_store.root_folder().glob("*/*"))) == 6000 // 32

    with inferry.Session() as session:
        model = session.text(tiny, threads=1)
        assert np.array_equal(model.logits(PROMPT[:3000], [-1]), cold)
        again = model.generate(PROMPT, max_tokens=1, logprobs=5)
        assert (again.usage.cached_tokens, again.logprobs[0].top) == (5984, first.logprobs[0].top)
        assert model.statistics().disk_cached_tokens == 5984

    size = listed()
    assert size == sum(path.stat().st_size for path in prompt_store.root_folder().glob("*/*"))
    (folder,) = prompt_store.root_folder().iterdir()
    saved = shutil.copytree(folder, folder.parent.parent / "saved")
    for arguments in (["--prompts"], ["--prompts", tiny]):
        assert [each["freed_bytes"] for each in command("rm", *arguments)] == [size]
        assert listed() == 0  # Its packed weights are still there.
        shutil.copytree(saved, folder)
    command("rm", tiny)
    assert (listed(), list(prompt_store.root_folder().iterdir())) == (None, [])
    assert CliRunner().invoke(app, ["rm"]).exit_code == 2


def test_a_prompt_with_images_is_known_by_their_pixels(session, seeing):
    model = session.text(seeing)

    def ask(seed):
        reply = model.generate(
            PROSE[:2500], images=[noise(200, 200, seed)], max_tokens=1, logprobs=5
        )
        return reply.usage, reply.logprobs[0].top

    usage, cold = ask(0)
    assert usage.prompt_tokens > 1024
    tiles = model.statistics().tiles
    model.unload()
    usage, warm = ask(0)
    assert (usage.cached_tokens >= 0.95 * usage.prompt_tokens, warm) == (True, cold)
    assert model.statistics().tiles == tiles
    model.unload()
    usage, other = ask(1)
    assert (usage.cached_tokens, other != cold) == (0, True)


def test_a_server_writes_only_what_its_requests_allow_and_expires_it_unloaded(tiny):
    prompt_store.PromptStore("old", "old", 2**30).write("block", [b"expired"], 7, expires_at=1)
    with serve("-m", tiny) as server:
        eventually(lambda: not prompt_store.stored_prompts())
        ask = partial(server.post, "/v1/chat/completions", max_tokens=1)
        for seed, fields in enumerate(
            [{"prompt_cache_retention": "in_memory"}, {"cache_prompt": False}, {}]
        ):
            text = PROSE[seed * 5000 :][:4000]
            reply = ask(messages=[{"role": "user", "content": text}], **fields)
            assert reply.json()["usage"]["prompt_tokens"] > 1024
        server.process.terminate()  # At once, so that the worker has blocks left to write.
        assert server.process.wait(60) == 0
    (folder,) = (each.folder for each in prompt_store.stored_prompts())
    assert len(list(folder.iterdir())) == reply.json()["usage"]["prompt_tokens"] // 32
