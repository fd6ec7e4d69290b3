"""Real workers on the torch backend, against transformers and diffusers on the CPU.

They run on the device that pytest's `--device` names.
"""

import base64
import contextlib
import io
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

import inferry
from tests.models.test_torch_backend import PROMPTS, greedy
from tests.support import PROSE, diffusion, encoders, eventually, noise, twins
from tests.support import server as servers
from tests.vision.test_vision import asking, assert_logits

GREEDY = {"max_tokens": 16, "raw": True, "temperature": 0, "ignore_eos": True}
MIB = 2**20
UNFINISHED = "\N{REPLACEMENT CHARACTER}"  # A random reply may end inside a character.


@pytest.fixture
def on_torch(device):
    """The options that put a model on the device. A GPU is chosen by itself."""
    return {} if device == "cuda" else {"backend": "torch"}


@pytest.fixture(scope="module")
def _cuda(device):
    if device != "cuda":
        pytest.skip("only a GPU has this")


needs_cuda = pytest.mark.usefixtures("_cuda")


@pytest.fixture(scope="module")
def large(_cuda, tmp_path_factory):
    """A Llama with 1.6 GiB of weights."""
    shape = {"hidden_size": 2048, "intermediate_size": 32768, "max_position_embeddings": 8192}
    return twins.save(tmp_path_factory.mktemp("large"), "llama", initializer_range=0.02, **shape)


def free_bytes():
    return torch.cuda.mem_get_info()[0]


@contextlib.contextmanager
def leaving_free(size):
    """Fills the GPU but for this many bytes, as another program might."""
    filler = torch.empty(free_bytes() - size, dtype=torch.uint8, device="cuda")
    try:
        yield
    finally:
        del filler
        torch.cuda.empty_cache()


def test_floats_give_transformers_answers(session, tiny, device, on_torch):
    model = session.text(tiny, **on_torch)
    info = model.load()
    assert (info.backend, info.device, info.quantization) == ("torch", device, "f32")
    tokens = model.tokenize(PROSE[:3000]).tokens
    expected = twins.reference_logits(tiny, tokens)
    assert np.abs(model.logits(PROSE[:3000]) - expected).max() < 1e-3
    expected = [greedy(tiny, prompt, 16) for prompt in PROMPTS]
    assert [model.generate(prompt, **GREEDY).tokens for prompt in PROMPTS] == expected
    assert [reply.tokens for reply in model.generate(PROMPTS, **GREEDY)] == expected


@needs_cuda
def test_what_stays_on_the_cpu(session, tiny):
    assert session.text(tiny, quant="q8").load().backend == "native"
    assert session.text(tiny, device="cpu").load().backend == "native"
    with pytest.raises(inferry.InvalidRequestError, match="finds no device cuda:63"):
        session.text(tiny, device="cuda:63").load()


@pytest.mark.parametrize(("quant", "dtype"), [(None, torch.bfloat16), ("f16", torch.float16)])
@needs_cuda
def test_half_floats_are_as_close_as_transformers_own(session, tmp_path, quant, dtype):
    folder = twins.save(tmp_path, "qwen3", torch.bfloat16, head_dim=32)
    model = session.text(folder, device="cuda:0", quant=quant)
    assert model.load().quantization == (quant or "bf16")
    tokens = model.tokenize(PROSE[:900]).tokens
    exact = twins.reference_logits(folder, tokens)
    reference = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).cuda()
    with torch.no_grad():
        theirs = reference(torch.tensor([tokens]).cuda()).logits[0].float().cpu().numpy()
    ours = model.logits(PROSE[:900])
    assert np.abs(ours - exact).mean() < 1.2 * np.abs(theirs - exact).mean()


def test_a_vision_model(session, seeing, device, on_torch):
    model = session.text(seeing, **on_torch)
    assert model.load().device == device
    assert_logits(model, seeing, ["Compare", noise(100, 60), "with", noise(30, 90)])
    pictures = [noise(100, 60), noise(300, 20)]
    replies = model.generate([asking(each) for each in pictures], temperature=0, max_tokens=8)
    for picture, reply in zip(pictures, replies, strict=True):
        inputs = twins.reference_inputs(seeing, asking(picture), [picture])
        output = twins.vision_reference(seeing).generate(**inputs, max_new_tokens=8)
        assert reply.tokens == output[0, -8:].tolist()


@pytest.mark.parametrize(
    ("task", "head", "labels", "settings"),
    [
        ("text-classification", "ForSequenceClassification", encoders.NLI, {"top_k": None}),
        (
            "token-classification",
            "ForTokenClassification",
            encoders.ENTITIES,
            {"aggregation_strategy": "none"},
        ),
        ("feature-extraction", "", None, {}),
    ],
)
def test_encoders(session, tmp_path, task, head, labels, settings, device, on_torch):
    folder = encoders.save(tmp_path, "bert", head, labels)
    ours = session.pipeline(task, folder, **on_torch)
    assert ours.metadata().model.device == device
    texts = [text for text in encoders.SENTENCES[:20] if text.isascii()]
    expected = transformers.pipeline(task, str(folder), device="cpu")(texts, **settings)
    if head:
        encoders.assert_same(ours(texts, **settings), expected, 1e-4)
        return
    for found, vectors in zip(ours(texts, pooling="none"), expected, strict=True):
        np.testing.assert_allclose(found, vectors[0], atol=1e-4)


@pytest.mark.parametrize("family", ["vit", "resnet", "detr"])
def test_pictures(session, tmp_path, family, device):
    folder = encoders.save_seeing(tmp_path, family)
    task, settings = "image-classification", {"top_k": 3}
    if family == "detr":
        task, settings = "object-detection", {"threshold": 0}
    ours = session.pipeline(task, folder, **settings)
    assert ours.metadata().model.device == device
    # Where torchvision is installed, transformers would resize with it.
    processor = transformers.AutoImageProcessor.from_pretrained(folder, backend="pil")
    theirs = transformers.pipeline(task, str(folder), image_processor=processor, device="cpu")
    encoders.assert_same(ours([encoders.photo()]), theirs([encoders.photo()], **settings), 1e-4)


def test_the_server_and_the_command(tiny, tmp_path, device):
    folder = diffusion.save(tmp_path, diffusion.sdxl)
    expected = diffusion.draw(diffusion.load(folder), seed=3, size=(32, 16), steps=2)
    replies = [greedy(tiny, prompt, 6) for prompt in PROMPTS]
    texts = twins.reference_tokenizer(tiny).decode(replies, skip_special_tokens=True)
    texts = [text.rstrip(UNFINISHED) for text in texts]
    placing = ["--backend", "torch", "--device", device]
    with servers.serve("-m", f"chat={tiny}", "-m", f"art={folder}", *placing) as server:

        def complete(prompt):
            reply = server.complete(model="chat", prompt=prompt, temperature=0, max_tokens=6)
            return reply.json()["choices"][0]["text"].rstrip(UNFINISHED)

        with ThreadPoolExecutor() as pool:
            assert list(pool.map(complete, PROMPTS)) == texts
        more = {"seed": 3, "steps": 2, "response_format": "b64_json"}
        drawn = server.openai.images.generate(
            model="art", prompt=diffusion.PROMPT, size="32x16", extra_body=more
        )
    picture = Image.open(io.BytesIO(base64.b64decode(drawn.data[0].b64_json)))
    assert diffusion.differences(picture, expected).max() <= 2
    flags = [*placing, "--raw", "--temperature", 0, "--max-tokens", 6]
    done = servers.inferry("run", "-m", tiny, *flags, PROMPTS[0])
    assert done.stdout.strip() == texts[0].strip(), done.stderr


FAULT = """
import torch
from inferry.backends.torch.device import computing
with computing(torch.device("cuda")):
    torch.ones(2, device="cuda")[torch.tensor([7], device="cuda")].cpu()
"""


@needs_cuda
def test_a_fault_in_a_kernel_ends_the_process():
    done = subprocess.run([sys.executable, "-c", FAULT], capture_output=True, text=True)
    assert done.returncode == 1
    assert "the device cuda is lost" in done.stderr
    assert "Traceback" not in done.stderr


def test_memory_a_worker_keeps_to_its_budget_and_gives_the_gpu_back(session, large):
    free_at_first = free_bytes()
    model = session.text(large)
    info = model.load()
    assert model.generate(PROMPTS[0], **GREEDY).tokens == greedy(large, PROMPTS[0], 16)
    assert free_at_first - free_bytes() > info.weight_bytes
    memory = session.status().workers[0].memory
    assert memory.resident_bytes < memory.reserved_bytes
    model.unload()
    eventually(lambda: free_bytes() > free_at_first - 64 * MIB)


def test_memory_running_out_fails_one_job(session, large):
    model = session.text(large)
    expected = model.generate(PROMPTS[0], **GREEDY).tokens
    worker = session.status().workers[0].pid
    with leaving_free(48 * MIB):
        with pytest.raises(inferry.MemoryBudgetError, match="cuda ran out of memory"):
            model.generate(PROSE[:9000], **GREEDY)
        assert model.generate(PROMPTS[0], **GREEDY).tokens == expected
    assert len(model.generate(PROSE[:9000], **GREEDY).tokens) == 16
    assert session.status().workers[0].pid == worker


@pytest.mark.parametrize("free", [100 * MIB, 1500 * MIB])
def test_memory_too_small_for_the_weights(session, large, free):
    """With less, not even CUDA itself can start."""
    with leaving_free(free), pytest.raises(inferry.MemoryBudgetError, match="--device cpu"):
        session.text(large).load()
