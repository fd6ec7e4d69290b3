"""Damaged checkpoints, and the cache of packed weights."""

import json
import os
import shutil

import numpy as np
import pytest
import safetensors.numpy

import inferry
from inferry.backends.native import packed_cache
from tests.support import SMOL, gguf_files, twins
from tests.support.in_process import open_backend

LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"
WEIGHTS = "model.safetensors"


@pytest.fixture
def copy(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("INFERRY_CACHE", str(tmp_path / "cache"))
    return shutil.copytree(tiny, tmp_path / "model")


def configured(**fields):
    return lambda data: json.dumps(json.loads(data) | fields).encode()


def with_norm(value):
    def change(data):
        tensors = safetensors.numpy.load(data)
        return safetensors.numpy.save(
            tensors | {"model.norm.weight": np.full(80, value, np.float32)}
        )

    return change


@pytest.mark.parametrize(
    ("name", "change", "kind", "words"),
    [
        (WEIGHTS, lambda data: data[:-9], inferry.CheckpointError, f"{WEIGHTS} is truncated"),
        (WEIGHTS, lambda data: b"", inferry.CheckpointError, f"{WEIGHTS} is truncated"),
        (WEIGHTS, lambda data: LFS, inferry.CheckpointError, f"{WEIGHTS} is a Git LFS pointer"),
        (WEIGHTS, with_norm(np.nan), inferry.CheckpointError, "model.norm.weight .* not finite"),
        (
            "tokenizer.json",
            lambda data: LFS,
            inferry.CheckpointError,
            "tokenizer.json is a Git LFS",
        ),
        (
            "tokenizer.json",
            lambda data: data[:99],
            inferry.CheckpointError,
            "tokenizer.json is damaged",
        ),
        (
            "chat_template.jinja",
            lambda data: b"{{ x | none }}",
            inferry.CheckpointError,
            "template .* damaged",
        ),
        ("config.json", lambda data: b"{", inferry.CheckpointError, "config.json is damaged"),
        ("config.json", configured(hidden_size=96), inferry.CheckpointError, "in the shape"),
        (
            "config.json",
            configured(num_hidden_layers=3),
            inferry.CheckpointError,
            "lacks the tensor",
        ),
        ("config.json", configured(model_type="novel"), inferry.UnsupportedModelError, "'novel'"),
        ("config.json", configured(hidden_act="mish"), inferry.UnsupportedModelError, "mish"),
    ],
)
def test_damage_is_named(session, copy, name, change, kind, words):
    (copy / name).write_bytes(change((copy / name).read_bytes()))
    with pytest.raises(kind, match=words):
        session.text(copy, backend="native").generate("Hi")
    assert "template" in name or not packed_cache.entries()


def test_a_missing_shard_is_named(session, tmp_path):
    shard = sorted(twins.save(tmp_path, "llama", shard="100KB").glob("model-*"))[1]
    shard.unlink()
    with pytest.raises(inferry.CheckpointError, match=f"{shard.name} is missing"):
        session.text(tmp_path).load()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_by_a_windows_editor(session, tiny, copy, encoding):
    for path in [*copy.glob("*.json"), copy / "chat_template.jinja"]:
        path.write_bytes(path.read_text().replace("\n", "\r\n").encode(encoding))
    replies = [session.text(each).generate("Hi", max_tokens=8, logprobs=0) for each in (tiny, copy)]
    assert replies[0].choices == replies[1].choices


def test_weights_are_packed_once_and_again_when_they_change(copy):
    def run():
        tasks = set()
        with inferry.Session(on_progress=lambda progress: tasks.add(progress.task)) as session:
            return session.text(copy).logits([5, 6, 7]), tasks

    first, tasks = run()
    assert tasks == {"Packing weights as q8"}
    again, tasks = run()
    assert not tasks
    assert np.array_equal(again, first)

    (path,) = packed_cache.entries()
    path.write_bytes(path.read_bytes()[:1000])
    assert np.array_equal(run()[0], first)

    before, data = (copy / WEIGHTS).stat(), (copy / WEIGHTS).read_bytes()
    norm = safetensors.numpy.load(data)["model.norm.weight"].tobytes()
    (copy / WEIGHTS).write_bytes(data.replace(norm, bytes(len(norm))))
    os.utime(copy / WEIGHTS, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert not run()[0].any()
    assert len(packed_cache.entries()) == 1


def test_packed_weights_under_a_new_name_replace_the_old_ones(tmp_path, monkeypatch):
    monkeypatch.setenv("INFERRY_CACHE", str(tmp_path))
    for quant, size in [("Q4_K", 8), ("Q4_K, floats f32", 16), ("Q4_K_M", 8)]:
        pieces = [np.zeros(size, np.uint8)]
        packed_cache.load("model", quant, size, None, pieces.__iter__, 2**20)
    names = {info.quant for info in packed_cache.entries().values()}
    assert names == {"Q4_K_M", "Q4_K, floats f32"}


@pytest.mark.parametrize("cause", ["folder", "packed_cache_bytes"])
def test_with_no_disk_cache_the_weights_stay_in_memory(session, copy, monkeypatch, capfd, cause):
    expected = session.text(copy).logits([5, 6, 7])
    blocked = copy / "config.json" if cause == "folder" else copy / "other"
    monkeypatch.setenv("INFERRY_CACHE", str(blocked))
    with inferry.Session(limits={} if cause == "folder" else {cause: 1000}) as other:
        assert np.array_equal(other.text(copy).logits([5, 6, 7]), expected)
    warning = capfd.readouterr().err
    assert "they stay in memory" in warning
    assert cause == "folder" or cause in warning


@pytest.mark.slow
def test_a_cached_model_loads_with_no_network(session, smol, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert session.text(SMOL).load().revision == smol.name
    with pytest.raises(inferry.ModelNotFoundError, match="inferry pull"):
        session.text("HuggingFaceTB/not-here", download=False).load()


@pytest.mark.parametrize("tied", [False, True])
def test_a_table_that_is_only_looked_up_is_not_read_in_huge_pages(tmp_path, tied):
    layout = open_backend(twins.save(tmp_path, "llama", tie_word_embeddings=tied))._layout
    assert layout.sparse == ([] if tied else [range(608 * 96 * 4)])


def test_one_odd_default_does_not_stop_a_model(session, copy, capfd):
    (copy / "generation_config.json").write_text('{"temperature": 2.5, "top_k": 20.0}')
    assert session.text(copy).load().defaults.given() == {"top_k": 20, "end_token_ids": [twins.END]}
    assert "temperature" in capfd.readouterr().err


def test_tokens_that_the_makers_suppress_are_not_sampled(session, tmp_path):
    allowed = [100, 200]
    suppressed = [token for token in range(700) if token not in allowed]  # Some do not exist.
    path, twin = gguf_files.save(
        tmp_path,
        "llama",
        "F32",
        change=lambda writer: writer.add_array("tokenizer.ggml.suppress_tokens", suppressed),
    )
    (twin / "generation_config.json").write_text(json.dumps({"suppress_tokens": suppressed}))
    for model in (session.text(path), session.text(twin)):
        assert set(model.generate("Hi", max_tokens=20, temperature=1).tokens) <= set(allowed)
        assert model.generate("Hi", max_tokens=9, logit_bias={100: -100}).tokens == [200] * 9


@pytest.mark.slow
def test_another_programs_partial_download_is_completed(session, smol, tmp_path, monkeypatch):
    repository = smol.parents[1]
    shutil.copytree(repository, tmp_path / repository.name, symlinks=True)
    (tmp_path / repository.name / "snapshots" / smol.name / "tokenizer_config.json").unlink()
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    assert session.text(SMOL).load().tokenizer.chat_template
