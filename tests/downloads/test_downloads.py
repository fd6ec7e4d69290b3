"""Downloading from a mock hub, and removing what came."""

import json
import os
import signal
import struct
import subprocess
from types import SimpleNamespace

import numpy as np
import pytest
from huggingface_hub import constants, scan_cache_dir
from huggingface_hub.utils._xet_progress_reporting import XetDownloadProgressReporter

import inferry
from inferry.backends import store
from inferry.backends.choice import open_model
from inferry.backends.native import architectures
from inferry.checkpoints import hub_client
from inferry.checkpoints.gguf import preview
from inferry.cli.rm import rm
from inferry.core.hub_names import HubName
from inferry.core.options import ModelOptions
from inferry.service.catalog import CatalogConfig
from tests.support import eventually, gguf_files, hear_interrupts
from tests.support.server import INFERRY, serve
from tests.support.server import inferry as command


def fetch(name, on_progress=id, refresh=False, **options):
    return open_model(ModelOptions.of(name, options), on_progress, refresh=refresh)[0]


def bytes_in(folder):
    files = [path for path in folder.rglob("*") if path.is_file() and not path.is_symlink()]
    return sum(path.stat().st_size for path in files)


def remove(name):
    return store.remove(store.find(name), keep_download=False)


def with_type(data, tensor, kind):
    """A GGUF file in which a matrix claims another type."""
    at = data.index(tensor) + len(tensor) + 4 + 2 * 8
    return data[:at] + struct.pack("<I", kind) + data[at + 4 :]


@pytest.fixture
def small_steps(monkeypatch):
    """So that a twin's header takes several ranges, as a real one does."""
    monkeypatch.setattr(preview, "FIRST_BYTES", 300)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda data: data.replace(b"llama", b"novel"), "has the architecture 'novel'"),
        (lambda data: with_type(data, b"blk.1.ffn_up.weight", 77), "stores .* as type 77"),
        (lambda data: data.replace(b"gpt2", b"rwkv"), "has the tokenizer 'rwkv'"),
        (lambda data: data.replace(b"1.ffn_up", b"1.ffn_xy"), "has the tensor 'blk.1.ffn_xy"),
        (lambda data: data[:-999], "is truncated"),
        (lambda data: b"<!DOCTYPE html>" + data, "is a web page"),
    ],
)
def test_a_gguf_file_is_refused_before_its_weights_come(hub, q4, small_steps, change, words):
    hub.publish("o/m", {"m.gguf": change(q4), "README.md": b"Hello"})
    with pytest.raises(inferry.InferryError, match=rf"^o/m(/m\.gguf)? {words}"):
        fetch("o/m")
    assert hub.downloaded == []
    assert "truncated" in words or hub.sent["m.gguf"] < len(q4) / 4
    assert bytes_in(hub.cache) == 0
    assert set(hub.tokens_at_storage) == {None}


def test_every_part_is_judged_before_any_comes(hub, parts):
    *_, last = parts
    hub.publish("o/m", parts | {last: with_type(parts[last], b"blk.1.ffn_down.weight", 77)})
    with pytest.raises(inferry.UnsupportedModelError, match=f"o/m/{last} stores"):
        fetch("o/m")
    hub.publish("o/m", {name: data for name, data in parts.items() if name != last})
    with pytest.raises(inferry.CheckpointError, match=f"has no {last}"):
        fetch("o/m")
    assert hub.downloaded == []


@pytest.mark.parametrize("takes_ranges", [True, False])
def test_a_preview_has_the_real_settings(hub, tmp_path, small_steps, takes_ranges):
    rope = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    rope |= {"original_max_position_embeddings": 64, "rope_theta": 10000.0}
    path, _ = gguf_files.save(tmp_path, "llama", "Q4_0", rope_parameters=rope)
    hub.takes_ranges = takes_ranges
    hub.publish("o/m", {"m.gguf": path.read_bytes()})
    local = fetch(path)
    remote = hub_client.RemoteCommit(HubName("o/m"), id)
    with preview.preview(local, ["m.gguf"], remote.fetch_range, "o/m") as model:
        assert architectures.read_decoder(model) == architectures.read_decoder(local)
        divisors = [each.tensors["rope_freqs.weight"].read_vector() for each in (model, local)]
        assert np.array_equal(*divisors)
    assert fetch("o/m").path.read_bytes() == path.read_bytes()


@pytest.mark.parametrize("backend", ["native", "auto"])
def test_a_configuration_is_refused_before_its_weights_come(hub, tiny, backend):
    files = {path.name: path.read_bytes() for path in tiny.iterdir()}
    config = json.loads(files["config.json"]) | {"model_type": "novel"}
    hub.publish("o/m", files | {"config.json": json.dumps(config).encode()})
    with pytest.raises(inferry.UnsupportedModelError, match="novel"):
        fetch("o/m", backend=backend)
    assert "model.safetensors" not in hub.downloaded
    assert store.local_models() == []


@pytest.mark.parametrize("settings", [{"mode": "nvfp4"}, {"lm_head": {"mode": "nvfp4"}}])
def test_an_mlx_mode_is_refused_before_its_weights_come(hub, tiny, settings):
    files = {path.name: path.read_bytes() for path in tiny.iterdir()}
    quantization = {"bits": 4, "group_size": 32} | settings
    config = json.loads(files["config.json"]) | {"quantization": quantization}
    hub.publish("o/m", files | {"config.json": json.dumps(config).encode()})
    with pytest.raises(inferry.UnsupportedModelError, match="MLX's nvfp4 mode"):
        fetch("o/m")
    assert "model.safetensors" not in hub.downloaded


def test_a_pinned_revision_never_follows_main(hub, q4, q8):
    old = hub.publish("o/m", {"m-Q4_0.gguf": q4})
    hub.refs["o/m", "v1"] = hub.refs["o/m", "refs/pr/1"] = old
    new = hub.publish("o/m", {"m-Q4_0.gguf": q8})
    pinned = [f"o/m@{old}", f"hf.co/o/m@{old[:7]}:Q4_0", "o/m:q4_0@v1", "o/m@refs/pr/1"]
    assert {fetch(name).revision for name in pinned} == {old}
    assert [(model.model, model.revision) for model in store.local_models()] == [("o/m", old)]
    with pytest.raises(inferry.ModelNotFoundError, match="inferry pull"):
        fetch("o/m", download=False)
    assert fetch("o/m:latest").revision == new
    assert {fetch(name, refresh=True).revision for name in pinned} == {old}
    with pytest.raises(inferry.ModelNotFoundError, match="no branch, tag or commit v2"):
        fetch("o/m@v2")
    hub.requests.clear()
    assert [fetch(name).path.read_bytes() for name in [*pinned, "o/m"]] == [q4] * 4 + [q8]
    assert hub.requests == []
    assert scan_cache_dir(hub.cache).warnings == []


def test_a_variant_picks_the_same_file_whatever_is_cached(hub, q4, q8):
    files = {"m-UD-Q4_K_M.gguf": q8, "m-Q4_K_M.gguf": q4, "a/b/m-UD-Q8_K_XL.gguf": q8}
    hub.publish("o/m", files)
    variants = ["UD-Q4_K_M", "Q4_K_M", "Q8_K_XL"]
    assert [fetch(f"o/m:{variant}").file for variant in variants] == list(files)
    with pytest.raises(inferry.ModelNotFoundError, match="there are: a/b/m-UD"):
        fetch("o/m:Q2_K")
    hub.publish("o/m", files | {"README.md": b"New"})
    fetch("o/m", refresh=True)
    hub.online = False
    assert [fetch(f"o/m:{variant}").file for variant in variants] == list(files)


def test_progress_never_runs_backwards_when_a_download_starts_again(hub, q4, monkeypatch):
    monkeypatch.setattr(constants, "DOWNLOAD_CHUNK_SIZE", 4096)
    hub.publish("o/m", {"m.gguf": q4})
    hub.takes_ranges, hub.break_once_at = False, len(q4) // 2
    reports = []
    assert fetch("o/m", reports.append).path.read_bytes() == q4
    done = [report.done for report in reports]
    assert hub.break_once_at is None
    assert done == sorted(set(done))
    assert {report.total for report in reports} == {done[-1]} == {len(q4)}


def test_progress_joins_the_two_counts_of_a_xet_download():
    reports = []
    reporter = hub_client.reporter_class("Downloading", reports.append)
    with XetDownloadProgressReporter(
        reconstruction_desc="", total=100, log_level=0, tqdm_class=reporter
    ) as bars:
        for received, written in [(40, 0), (60, 20), (70, 80), (130, 90), (130, 100)]:
            state = SimpleNamespace(
                total_bytes=100,
                total_bytes_completed=written,
                total_transfer_bytes_completed=received,
                total_bytes_completion_rate=1,
                total_transfer_bytes_completion_rate=1,
            )
            bars.update_progress(state)
    assert [(each.done, each.total) for each in reports] == [
        (n, 100) for n in (40, 60, 80, 90, 100)
    ]


@pytest.mark.parametrize("arguments", [["pull"], ["run", "Hi", "-m"]])
def test_ctrl_c_leaves_nothing_that_passes_for_a_model(hub, by_xet, q8, parts, arguments):
    old = hub.publish("o/m", {"m-Q8_0.gguf": q8})
    fetch("o/m")
    hub.publish("o/m", parts)
    hub.stall = list(parts)[1]
    with subprocess.Popen(
        [*INFERRY, *arguments, "o/m:Q4_0"],
        stdin=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        start_new_session=True,
        preexec_fn=hear_interrupts,
    ) as process:
        try:
            eventually(lambda: hub.stalled.is_set() or process.poll() is not None, 120)
            hub_client.remove_abandoned_downloads("o/m")
            assert list(hub.cache.rglob("*.incomplete")), "a running download was disturbed"
        finally:
            os.killpg(process.pid, signal.SIGINT)
        assert b"Traceback" not in process.stderr.read()
        assert process.wait() == 130
    (listed,) = store.local_models()
    assert (listed.revision, listed.gguf_files) == (old, ["m-Q8_0.gguf"])
    for name in ("o/m:Q4_0", f"o/m@{hub.refs['o/m', 'main']}"):
        with pytest.raises(inferry.ModelNotFoundError):
            fetch(name, download=False)
    hub.stall = None
    hub.downloaded.clear()
    assert len(fetch("o/m:Q4_0").tensors) == 21
    assert hub.downloaded == list(parts)[1:]
    assert not list(hub.cache.rglob("*.incomplete"))


def test_rm_frees_a_shared_blob_with_its_last_repository(hub, by_xet, q4):
    for repository in ("o/a", "o/b"):
        hub.publish(repository, {"m.gguf": q4})
    done = command("pull", "o/a", "o/b")
    assert done.returncode == 0, done.stderr
    assert hub.downloaded == ["m.gguf"]
    assert bytes_in(hub.cache / "blobs") > len(q4)
    store.remove(store.find("o/a"), keep_download=True)
    store.remove(store.find("o/b"), keep_download=True)
    assert remove("o/a") < 1000
    assert fetch("o/b", download=False).path.read_bytes() == q4
    assert remove("o/b:m.gguf") == len(q4)
    assert bytes_in(hub.cache) < 1000


def test_rm_takes_one_revision_or_one_variant(hub, q4, q8, parts):
    old = hub.publish("o/m", {"m-Q8_0.gguf": q8, "m-Q5_0.gguf": q4}, ref="v1")
    hub.publish("o/m", {"m-Q8_0.gguf": q8} | parts)
    for name in ("o/m@v1:Q8_0", "o/m@v1:Q5_0", "o/m:Q8_0", "o/m:Q4_0"):
        fetch(name)
    assert remove(f"o/m@{old[:7]}") == len(q4) + len(old)
    assert remove("o/m:q4_0") == sum(map(len, parts.values()))
    for gone in ("o/m@v1", "o/m:Q4_0"):
        with pytest.raises(inferry.ModelNotFoundError, match="nothing is stored"):
            store.find(gone)
    assert fetch("o/m:Q8_0", download=False).path.read_bytes() == q8
    assert scan_cache_dir(hub.cache).warnings == []
    stored = bytes_in(hub.cache / "models--o--m")
    assert remove("o/m") == stored
    assert bytes_in(hub.cache) < 1000


@pytest.mark.parametrize("pin", ["v1", "commit", "short commit"])
def test_rm_leaves_a_variant_to_the_other_revisions_in_use(hub, q8, pin):
    old = hub.publish("o/m", {"m-Q8_0.gguf": q8}, ref="v1")
    pinned = "o/m@" + {"v1": "v1", "commit": old, "short commit": old[:7]}[pin]
    hub.publish("o/m", {"m-Q8_0.gguf": q8, "README.md": b"New"})
    for removed, kept in [(pinned, "o/m"), ("o/m", pinned)]:
        fetch(removed)
        fetch(kept)
        assert remove(f"{removed}:Q8_0") == 0
        assert fetch(kept, download=False).path.read_bytes() == q8
    assert scan_cache_dir(hub.cache).warnings == []
    assert remove(f"{pinned}:Q8_0") == len(q8)


def test_rm_frees_a_variant_that_main_had_before_it_moved(hub, q8):
    for readme in (b"Old", b"New"):
        hub.publish("o/m", {"m-Q8_0.gguf": q8, "README.md": readme})
        fetch("o/m", refresh=True)
    assert remove("o/m:Q8_0") == len(q8)


@pytest.mark.parametrize("part", ["@main", ":latest", ":latest/", "/tree/main", "/tree/main?a=b"])
def test_rm_takes_a_whole_repository_only_by_its_bare_name(hub, q8, part):
    hub.publish("o/m", {"m-Q8_0.gguf": q8})
    fetch("o/m")
    with pytest.raises(inferry.InvalidRequestError, match="could be one model or all of o/m"):
        rm([f"hf.co/o/m{part}"])
    assert fetch("o/m", download=False).path.read_bytes() == q8
    rm(["https://huggingface.co/o/m/?library=gguf"])
    assert store.local_models() == []


def test_pull_ls_and_rm_take_any_spelling(hub, q4, q8):
    hub.publish("o/m", {"m-Q4_0.gguf": q4, "m-Q8_0.gguf": q8})
    address = "https://huggingface.co/o/m/blob/main/m-Q4_0.gguf"
    names = [address, "hf.co/o/m:q8_0", "o/m:Q8_0"]
    four, eight, _ = json.loads(command("pull", *names, "--json").stdout)
    assert "m-Q4_0.gguf, m-Q8_0.gguf" in command("ls").stdout
    assert command("rm", "o/m:latest").returncode == 2
    (removed,) = json.loads(command("rm", "hf.co/o/m:Q4_0", "--json").stdout)
    assert removed == {"model": "o/m:Q4_0", "freed_bytes": len(q4) + four["packed_bytes"]}
    (left,) = store.local_models()
    assert list(left.packed_bytes.values()) == [eight["packed_bytes"]]


def test_a_server_loads_one_model_for_all_its_spellings(hub, q4):
    hub.publish("o/served", {"m-Q4_0.gguf": q4})
    hub.publish("o/other", {"m-Q4_0.gguf": q4}, ref="v1")
    with serve("-m", "hf.co/o/served:Q4_0", "--allow-download") as server:
        for name in ("o/served@main:Q4_0", "hf.co/o/other@v1", "huggingface.co/o/other/tree/v1"):
            assert server.complete(model=name).status_code == 200
        assert server.complete(model="hf.co/o/other@v2").status_code == 404
        served = [model["id"] for model in server.get("/v1/models")["data"]]
        assert served == ["hf.co/o/served:Q4_0", "o/other@v1"]
    closed = CatalogConfig({"o/served": ModelOptions(source="o/served")})
    assert closed.options_for("hf.co/o/served:latest")
    assert not any(map(closed.options_for, ["o/served@v1", "o/served:Q8_0", "hf.co/o/other"]))
