"""Models that Ollama and LM Studio have fetched, run where they lie."""

import hashlib
import json

import pytest

import inferry
from inferry.checkpoints import stores
from inferry.checkpoints.stores import lm_studio as lm_studio_store
from inferry.checkpoints.stores import ollama as ollama_store
from inferry.core.options import ModelOptions
from inferry.service.fingerprints import fingerprint
from tests.support import HELLO, download
from tests.support.commands import command
from tests.support.server import serve
from tests.support.stores import MANIFEST_LIST, add_files, state_of

GO_TEMPLATE = """{{ range .Messages }}<|start|>{{ .Role }}: {{ .Content }}<|end|>{{ end -}}
<|start|>assistant:"""


def without_template(gguf):
    return gguf.replace(b"tokenizer.chat_template", b"tokenizer.xxxx_template")


def listed():
    return {model.source: model.problem for model in stores.other_programs_models()}


def test_both_stores_are_served_in_place_and_never_written(ollama, lm_studio, q4, parts, tmp_path):
    examples = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Mamma mia"}]
    parameters = {"temperature": 0, "num_predict": 5, "num_ctx": 64, "repeat_last_n": -1}
    modelfile = {"system": "You are {{ Mario }}.", "params": parameters, "messages": examples}
    ollama.add("mario:latest", without_template(q4), template=GO_TEMPLATE, **modelfile)
    ollama.add("split:1b", *parts.values(), template=GO_TEMPLATE, projector=b"GGUF", license="MIT")
    ollama.add("big:cloud")
    add_files(lm_studio / "maker" / "Tiny-GGUF", parts | {"mmproj-F16.gguf": b"GGUF"})
    before = [state_of(ollama.root), state_of(lm_studio)]

    with serve("-m", "mario", "--store", "ollama", "--store", "lmstudio", "--threads", 1) as server:
        tags = {each["name"]: each["size"] for each in server.get("/api/tags")["models"]}
        size = sum(map(len, parts.values()))
        assert tags == {"mario:latest": len(q4), "split:1b": size, "maker/Tiny-GGUF:Q4_0": size}

        def prompt(model, messages):
            tokens = server.post("/tokenize", model=model, messages=messages).json()["tokens"]
            return server.post("/detokenize", model=model, tokens=tokens).json()["prompt"]

        turns = "<|start|>user: Hi<|end|><|start|>assistant: Mamma mia<|end|>"
        turns += "<|start|>user: Hello there<|end|><|start|>assistant:"
        assert prompt("mario", HELLO).endswith(f">system: You are {{{{ Mario }}}}.<|end|>{turns}")
        own = [{"role": "system", "content": "Be Luigi."}, *HELLO]
        assert prompt("mario", own).endswith(f">system: Be Luigi.<|end|>{turns}")
        assert prompt("split", HELLO).endswith("<|start|>assistant\n")  # The file's own template.

        # All three have the same weights, and only the Modelfile makes the first greedy and short.
        reply = server.post("/v1/completions", model="mario", prompt="Hello").json()
        assert reply["usage"]["completion_tokens"] == 5
        for model in ("split", "tiny"):
            other = server.complete(model=model, temperature=0, max_tokens=5).json()
            assert other["choices"] == reply["choices"]

    models = {each["model"]: each for each in json.loads(command("ls", "--json"))}
    mario = models["ollama://mario:latest"]
    assert (mario["store"], mario["store_bytes"], mario["download_bytes"]) == ("Ollama", len(q4), 0)
    assert list(mario["packed_bytes"]) == ["Q4_0"]
    assert "as a cloud model has none" in command("ls")
    for name, owner in (("mario", "Ollama"), ("tiny", "LM Studio")):
        assert command("rm", name).endswith(f"; {owner}'s files stay\n")
        with pytest.raises(inferry.ModelNotFoundError, match=f"its files are {owner}'s"):
            command("rm", name)
    assert [state_of(ollama.root), state_of(lm_studio)] == before


def test_ollamas_names_and_both_of_its_layouts(ollama, q4, q8):
    ollama.add("old:latest", q4)
    ollama.add("moved:1b", q4)
    newer = ollama.place("ollama.com/library/moved:1b", ollama.manifest(q8), "manifests-v2")
    ollama.place("registry.ollama.ai/ann/own:v1", ollama.manifest(q4))
    ollama.place("hf.co/o/M-GGUF:Q4_0", ollama.manifest(q4))
    runners = [
        {"runner": "mlx", "digest": ollama.blob(ollama.manifest(tensor=b"..."))},
        {"runner": "ollama", "digest": "sha256:" + "0" * 64},  # It was never fetched.
        {"runner": "llamacpp", "digest": ollama.blob(ollama.manifest(q8))},
    ]
    several = {"mediaType": MANIFEST_LIST, "manifests": runners}
    ollama.place("ollama.com/library/several:latest", several, "manifests-v2")
    (newer.parents[1] / "old").mkdir()
    (newer.parents[1] / "old" / "latest").symlink_to("gone")
    (newer.parent / ".DS_Store").write_bytes(b"\0")

    weights = {
        "old:latest": q4,
        "moved:1b": q8,
        "ann/own:v1": q4,
        "hf.co/o/M-GGUF:Q4_0": q4,
        "several:latest": q8,
    }
    assert listed() == {f"ollama://{name}": None for name in weights}
    for name, data in weights.items():
        files = ollama_store.open_model(name)
        assert (files.folder / files.file).read_bytes() == data
    for name in ("OLD", "library/old", "registry.ollama.ai/library/old:latest"):
        assert ollama_store.open_model(name).source == "ollama://old:latest"
    revision = ollama_store.open_model("moved:1b").revision
    assert hashlib.sha256(newer.read_bytes()).hexdigest().startswith(revision)
    for name in ("moved", "../blobs", "", "a/b/c/d:e"):
        with pytest.raises(inferry.ModelNotFoundError, match="Ollama has no"):
            ollama_store.open_model(name)


def test_a_model_of_ollamas_that_cannot_run_says_why_and_hides_no_other(ollama, q4):
    ollama.add("good:latest", q4)
    ollama.add("lora:latest", q4, adapter=b"GGUF")
    ollama.add("mlx:latest", tensor=b"...")
    ollama.add("partial:latest", b"part")
    ollama.path_of(ollama.blob(b"part")).unlink()
    ollama.add("cut:latest", q4).write_text('{"layers": [')
    ollama.add("binary:latest", q4).write_bytes(b'{"runner": "\xff"}')
    outside = {"mediaType": "application/vnd.ollama.image.model", "digest": "../../model.gguf"}
    ollama.add("outside:latest", q4).write_text(json.dumps({"layers": [outside]}))
    causes = {
        "lora": "has a LoRA adapter",
        "mlx": "MLX runner",
        "partial": "run `ollama pull partial:latest`",
        "cut": "damaged manifest",
        "binary": "damaged manifest",
        "outside": "is no digest",
    }
    problems = listed()
    assert problems.pop("ollama://good:latest") is None
    for name, cause in causes.items():
        assert cause in problems.pop(f"ollama://{name}:latest")
        with pytest.raises(inferry.InferryError, match=cause):
            command("show", name)
    assert problems == {}


def test_a_modelfile_is_part_of_the_fingerprint(ollama, q4):
    found = set()
    for layers in ({}, {"license": "MIT"}, {"system": "Be brief."}, {"params": {"seed": 1}}):
        ollama.add("m:latest", q4, **layers)
        found.add(fingerprint(ModelOptions(source="ollama://m")))
    assert len(found - {None}) == 3


def test_where_the_stores_are(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("OLLAMA_MODELS", '"~/large disk" ')
    assert ollama_store.roots() == [tmp_path / "large disk"]
    monkeypatch.delenv("OLLAMA_MODELS")
    assert ollama_store.roots()[0] == tmp_path / ".ollama" / "models"

    monkeypatch.delenv("LMSTUDIO_HOME")
    steps = [
        ({}, ".lmstudio/models"),
        ({".cache/lm-studio/settings.json": b"{"}, ".cache/lm-studio/models"),
        ({".lmstudio-home-pointer": f"{tmp_path}/moved\r\n".encode()}, "moved/models"),
        ({"moved/settings.json": b'\xef\xbb\xbf{"downloadsFolder": "~/disk"}'}, "disk"),
    ]
    for files, expected in steps:
        add_files(tmp_path, files)
        assert lm_studio_store.root() == tmp_path / expected
    (warning,) = caplog.messages
    assert f"{tmp_path}/.cache/lm-studio/settings.json cannot be read" in warning


def test_lm_studios_models_are_its_whole_ones(lm_studio, q4, parts):
    unfinished = dict(list(parts.items())[:2]) | {"downloading_m-Q8_0.gguf.part": b""}
    add_files(lm_studio / "a" / "Unfinished-GGUF", unfinished)
    add_files(lm_studio / "a" / "M-GGUF", {"m.Q4_0.gguf": q4, "own.gguf": q4, "._own.gguf": b""})
    add_files(lm_studio / "b" / "M-4bit", {"config.json": b"{}", "model.safetensors": b""})
    add_files(lm_studio, {".DS_Store": b"", "stray.gguf": q4})
    names = ["a/M-GGUF:Q4_0", "a/M-GGUF:own.gguf", "b/M-4bit"]
    assert list(listed()) == [f"lmstudio://{name}" for name in names]
    with pytest.raises(inferry.ModelNotFoundError, match="LM Studio has no"):
        stores.open_in_place("lmstudio://a/..")


def test_show_agrees_with_a_load(ollama, q4):
    ollama.add("m:1b", q4, params={"temperature": 0.3}, system="Be kind.\n\nBe brief.\n")
    assert " Be kind. Be brief.\n" in command("show", "m")
    with pytest.raises(inferry.ModelNotFoundError, match=r"^whisper is .* pull OWNER/MODEL`$"):
        command("show", "whisper")
    shown = json.loads(command("show", "m", "--json", "--memory", "1GB"))
    with inferry.Session(memory="1GB") as session:
        info = session.text("ollama://m:1b", threads=1).load()
        assert shown["memory_bytes"] == session.status().budget.worker_bytes
    assert (shown["family"], shown["size_bytes"], shown["fits"]) == ("llama", len(q4), True)
    assert (shown["quantization"], shown["context"]) == (info.quantization, info.context)
    assert shown["abilities"] == ["completion", "chat", "tools", "thinking"]
    assert shown["defaults"] == {"temperature": 0.3}
    assert command("show", "m", "--template") == info.tokenizer.chat_template + "\n"
    assert "does not fit: it needs" in command("show", "m", "--memory", "100MB")


@pytest.mark.parametrize(
    ("files", "task", "kind"),
    [
        ({"config.json": "WhisperForConditionalGeneration"}, None, "a speech recognition model"),
        ({"config.json": "T5ForConditionalGeneration"}, None, "an encoder-decoder model"),
        ({"adapter_config.json": ""}, None, "a LoRA adapter"),
        ({"voices.json": ""}, "text-to-speech", "a text-to-speech model"),
    ],
)
def test_another_kind_of_model_is_named_before_its_weights_come(hub, tmp_path, files, task, kind):
    files = {name: json.dumps({"architectures": [each]}).encode() for name, each in files.items()}
    hub.publish("o/m", files | {"model.safetensors": b"weights"})
    hub.tasks["o/m"] = task
    with pytest.raises(inferry.UnsupportedModelError, match=f"^o/m is {kind}"):
        download("o/m")
    assert set(hub.downloaded) <= {"config.json"}
    if not task:
        add_files(tmp_path / "own", files)
        with pytest.raises(inferry.UnsupportedModelError, match=f"own is {kind}"):
            command("show", tmp_path / "own")


def test_a_gguf_file_of_another_kind_is_named_too(hub, q4):
    hub.publish(
        "o/m", {"m.gguf": q4.replace(b"\5\0\0\0\0\0\0\0llama", b"\4\0\0\0\0\0\0\0clip", 1) + b"\0"}
    )
    with pytest.raises(inferry.UnsupportedModelError, match="is the vision projector"):
        download("o/m")
    assert hub.downloaded == []
