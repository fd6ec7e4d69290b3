"""A GGUF model finds its vision tower in the `mmproj` file beside it."""

import shutil

import numpy as np
import pytest

import inferry
from inferry.checkpoints.folder import Checkpoint
from inferry.checkpoints.gguf.checkpoint import GgufCheckpoint
from inferry.checkpoints.gguf.projectors import projectors_for
from inferry.core.options import ModelOptions
from inferry.service.fingerprints import fingerprint
from tests.support import heads, noise, qwen_vision, rotated, twins
from tests.support.in_process import open_backend
from tests.support.stores import OllamaStore
from tests.vision.seer import Seer
from tests.vision.test_qwen import SEVERAL, assert_logits
from tests.vision.test_vision import asking


@pytest.fixture(scope="module")
def twin(tmp_path_factory):
    return qwen_vision.save_for_gguf(tmp_path_factory.mktemp("twin"))


@pytest.fixture(scope="module")
def lone_file(tmp_path_factory, twin):
    return qwen_vision.save_gguf(twin, tmp_path_factory.mktemp("lone") / "Qwen3.5-4B-F32.gguf")


@pytest.fixture
def model(lone_file, tmp_path):
    return tmp_path / shutil.copy(lone_file, tmp_path)


def setting(key, value):
    def change(writer):
        writer.kv_data[0][key].value = value

    return change


def test_the_file_or_its_folder_gives_transformers_logits(twin, model):
    qwen_vision.save_projector(twin, model.with_name("mmproj-F32.gguf"))
    for source in (model, model.parent):
        assert_logits(Seer(source), twin, SEVERAL)


def test_the_likeliest_name_comes_first_and_another_models_never(model):
    checkpoint = GgufCheckpoint(Checkpoint(str(model), model.parent), [model.name])
    own = [
        "mmproj-Qwen3.5-4B-F16.gguf",
        "Qwen3.5-4B.mmproj-Q8_0.gguf",
        "mmproj-model-f16.gguf",
        "mmproj-BF16.gguf",
        "mmproj-F32.gguf",
    ]
    others = ["Qwen3.6-4B-Q4_K_M.gguf", "mmproj-Qwen3.6-4B-F16.gguf", "._mmproj.gguf", "mmproj.txt"]
    assert projectors_for(checkpoint, [model.name, *own, *others]) == own


def test_a_file_that_does_not_fit_is_passed_over(twin, model):
    wider = setting("clip.vision.projection_dim", 96)
    qwen_vision.save_projector(twin, model.with_name("mmproj-F16.gguf"), wider)
    qwen_vision.save_projector(twin, model.with_name("mmproj-F32.gguf"))
    assert open_backend(model).tower


def add_a_tensor(writer):
    writer.add_tensor("v.blk.0.attn_q_norm.weight", np.ones(20, np.float32))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (None, "in an mmproj file, and none was found; put that file beside it"),
        (setting("clip.vision.projection_dim", 96), "for a model of width 96"),
        (setting("clip.projector_type", "gemma3"), "has the projector gemma3"),
        (setting("clip.vision.block_count", 4), "lacks the tensor"),
        (setting("clip.vision.attention.head_count", 0), "is damaged"),
        (setting("clip.vision.image_std", [0.5, 0.0, 0.5]), "must not be zero"),
        (lambda writer: writer.tensors[0].pop("v.patch_embd.weight.1"), "patch kernels"),
        (add_a_tensor, "attn_q_norm.weight', which is not supported"),
    ],
)
def test_without_a_fit_tower_it_reads_text_and_says_why(twin, model, change, words):
    if change:
        qwen_vision.save_projector(twin, model.with_name("mmproj.gguf"), change)
    seer = Seer(model)
    assert len(seer.logits(asking("Hello"), [-1])) == 1
    with pytest.raises(inferry.UnsupportedModelError, match=f"cannot see images.*{words}"):
        seer.logits(asking(noise(9, 9)))


def test_a_model_of_ollamas_with_no_projector_says_so(model, tmp_path, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "ollama"))
    OllamaStore(tmp_path / "ollama").add("m:latest", model.read_bytes())
    with pytest.raises(inferry.UnsupportedModelError, match="Ollama keeps no separate projector"):
        Seer("ollama://m").logits(asking(noise(9, 9)))


def test_weights_that_are_not_finite_name_their_file(twin, model):
    def spoil(writer):
        entry = writer.tensors[0]["mm.0.weight"]
        entry.tensor = np.full_like(entry.tensor, np.nan)

    qwen_vision.save_projector(twin, model.with_name("mmproj.gguf"), spoil)
    with pytest.raises(inferry.CheckpointError, match=r"mmproj\.gguf is damaged.*not finite"):
        Seer(model)


def test_stored_prompts_belong_to_one_tower(twin, model):
    def identity(mean):
        change = setting("clip.vision.image_mean", [mean] * 3)
        qwen_vision.save_projector(twin, model.with_name("mmproj.gguf"), change)
        return Seer(model).backend.cache_memory().identity

    assert identity(0.4) != identity(0.5)


def test_stored_results_belong_to_one_tower(twin, model):
    def now(source=model):
        return fingerprint(ModelOptions.of(source, {}))

    seen = [now()]
    for mean in (0.4, 0.5):
        change = setting("clip.vision.image_mean", [mean] * 3)
        tower = qwen_vision.save_projector(twin, model.with_name("mmproj-F32.gguf"), change)
        seen.append(now())
    assert len(set(filter(None, seen))) == 3
    tower.rename(tower.with_name("mmproj-Qwen3.5-4B-F32.gguf"))
    assert now(model.parent) == seen[-1]
    for name in ("Qwen3.6-4B-F32.gguf", "mmproj-Qwen3.6-4B-F32.gguf"):  # Another model's.
        model.with_name(name).write_text("GGUF")
    model.with_name("mmproj.gguf").mkdir()
    assert now() == seen[-1]


def test_a_rotated_embedding_leaves_a_towers_rows_alone(tmp_path):
    """Rows that are some tokens' true embeddings must do what those tokens do."""
    path, plain_twin = rotated.save(tmp_path, "qwen3_5")
    backend = open_backend(path)
    backend.load(backend.cache_layout.pages_to_keep(len(heads.TOKENS)), 1, id)
    table = twins.reference(plain_twin).model.embed_tokens.weight.detach().numpy()
    tokens = [*heads.TOKENS[:10], *[0] * 20, *heads.TOKENS[30:]]
    supplied = [(10, table[heads.TOKENS[10:30]])]
    chunk = heads.chunk_in(backend.cache_layout, tokens, 0, embeddings=supplied)
    expected = twins.reference_logits(plain_twin, heads.TOKENS)
    assert np.abs(backend.forward([chunk]) - expected).max() < 1e-3
