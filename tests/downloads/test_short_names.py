"""Short names, near misses, and what a server makes of them."""

import json

import pytest

import inferry
from inferry.checkpoints import names, short_names
from inferry.checkpoints.stores import downloads
from inferry.cli.model_in_prompt import warn_of_model_in_prompt
from inferry.core.options import DEFAULT_MODEL, ModelOptions
from inferry.server.config import read_config
from inferry.service.catalog import CatalogConfig
from tests.support import download
from tests.support.commands import command
from tests.support.server import serve

SMOL = "HuggingFaceTB/SmolLM2-360M-Instruct"
MINI = "sentence-transformers/all-MiniLM-L6-v2"
KNOWN = [
    SMOL,
    MINI,
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "Qwen/Qwen3-Embedding-0.6B",
    "ollama://llama3.2:latest",
    "ollama://llama3.2:1b",
    "ollama://phi4:14b",
    "lmstudio://ggml-org/gemma-3-4b-it-GGUF:Q4_K_M",
    "lmstudio://ggml-org/gemma-3-4b-it-GGUF:Q8_0",
    "gpt-4o-mini",
]


@pytest.mark.parametrize(
    ("name", "places"),
    [
        ("smollm2-360m", [0]),
        ("SmolLM2:360m", [0]),
        ("smollm2-360m-instruct:latest", [0]),
        (SMOL.lower(), [0]),
        ("smollm2", [0, 2]),
        ("all-minilm-l6", [1]),
        ("qwen3-embedding", [3]),
        ("llama3.2", [4]),
        ("llama-3.2-1b", [5]),
        ("phi4", [6]),
        ("gemma3:4b", [7, 8]),
        ("ggml-org/gemma-3-4b-it-GGUF", [7, 8]),
        ("gemma-3-4b-it@q8_0", [8]),
        # Each of these is another model.
        *((name, []) for name in ("qwen3", "llama3", "phi", "gpt-4o", "smollm2-1.7b", "instruct")),
        *((name, []) for name in ("HuggingFaceTB/SmolLM2-360M", "other/phi4", "", "-", ":")),
    ],
)
def test_what_a_short_name_stands_for(name, places):
    assert short_names.matching(name, KNOWN) == [KNOWN[place] for place in places]


@pytest.mark.parametrize(
    ("name", "first"),
    [
        ("smolm2-360m", SMOL),
        ("HuggingFaceTB/SmolLM2-360M-Instuct", SMOL),
        ("minilm", MINI),
        ("lama3.2:1b", "ollama://llama3.2:1b"),
        ("whisper", None),
        ("instruct", None),
        ("a" * 10**6, None),
    ],
    ids=range(7),
)
def test_a_near_miss_gets_the_likeliest_name_first(name, first):
    question = short_names.suggestion(name, KNOWN)
    assert question.startswith(f"Did you mean {first}") if first else question == ""


@pytest.fixture
def fetched(hub, q4, q8):
    hub.publish("o/Tiny-1B-Instruct-GGUF", {"t-Q4_0.gguf": q4, "t-Q8_0.gguf": q8})
    hub.publish("o/Secret-7B-GGUF", {"s-Q4_0.gguf": q4})
    hub.publish("o/gpt2-GGUF", {"g-Q4_0.gguf": q4})
    for name in ("o/Tiny-1B-Instruct-GGUF:Q4_0", "o/Secret-7B-GGUF", "o/gpt2-GGUF"):
        download(name)


def test_a_short_name_is_resolved_on_this_machine(fetched, ollama, q4):
    whole = "o/Tiny-1B-Instruct-GGUF:Q4_0"
    options = names.resolved(ModelOptions.of("tiny", {"draft": "tiny-1b"}))
    assert (options.source, options.draft) == (whole, whole)
    assert list(read_config(None, ["tiny", "chat=tiny"], {}, {}, []).models) == [whole, "chat"]
    assert names.resolve("smollm2-360m") == DEFAULT_MODEL  # Even before it has been fetched.
    assert names.resolve("gpt2") == "gpt2"  # The hub has a model of that very name.

    rows = CatalogConfig({"first": ModelOptions(source=whole)}, ModelOptions(source=""), True)
    assert rows.served_name("tiny") == "first"
    assert rows.options_for("secret").source == "o/Secret-7B-GGUF:Q4_0"

    ollama.add("tiny:2b", q4)
    with pytest.raises(inferry.InvalidRequestError, match=f"could be {whole} or ollama://tiny:2b;"):
        names.resolve("tiny")
    assert names.resolve("tiny:2b") == "ollama://tiny:2b"


def test_the_user_is_told_of_a_near_miss(fetched, session):
    question = r"Did you mean o/Secret-7B-GGUF:Q4_0\?$"
    with pytest.raises(inferry.ModelNotFoundError, match=question):
        session.text("o/Secert-7B").load()
    assert session.text("secret").name == "o/Secret-7B-GGUF:Q4_0"
    for verb in ("show", "pull", "rm"):
        with pytest.raises(inferry.ModelNotFoundError, match=question):
            command(verb, "secert")


def test_a_server_offers_what_was_pulled_and_tells_of_nothing_else(fetched, ollama, q4):
    tiny = "o/Tiny-1B-Instruct-GGUF"
    ollama.add("private:latest", q4)
    with serve("--threads", 1, "--allow-download") as server:

        def listed():
            return [each["id"] for each in server.get("/v1/models")["data"]]

        assert listed() == [DEFAULT_MODEL]
        command("pull", f"{tiny}:Q8_0")
        reply = server.complete(model="tiny-1b").raise_for_status().json()
        assert reply["model"] == f"{tiny}:Q8_0"
        assert listed() == [DEFAULT_MODEL, f"{tiny}:Q8_0"]
        assert f"Did you mean {tiny}:Q8_0?" in server.complete(model="tyni-1b").text

        for name in ("secret", "secert", "o/Secert-7B", "private", "ollama://private", "privat"):
            refusal = server.complete(model=name)
            assert refusal.status_code == 404
            assert "Secret" not in refusal.text
            assert "private:latest" not in refusal.text

        command("pull", f"{tiny}:Q4_0")
        refusal = server.post("/api/show", model="tiny")
        assert refusal.status_code == 400
        assert f"could be {tiny}:Q8_0 or {tiny}:Q4_0" in refusal.json()["error"]

        stop = ("stop", "--port", server.port)
        assert command(*stop, "tiny:q4_0") == f"{tiny}:Q4_0: was not loaded\n"
        stopped = json.loads(command(*stop, "--all", "--json"))
        assert stopped == [{"model": f"{tiny}:Q8_0", "was_loaded": True}]
        assert server.worker() is None

        command("rm", "tiny:q8_0")
        tags = [each["name"] for each in server.get("/api/tags")["models"]]
        assert tags == [f"{DEFAULT_MODEL}:latest", f"{tiny}:Q4_0"]


def test_a_server_with_models_of_its_own_offers_no_others_unless_asked(fetched):
    downloads.remember_pull(ModelOptions(source="o/Secret-7B-GGUF", quant="q4", threads=3))
    downloads.remember_pull(ModelOptions(source="o/Secret-7B-GGUF:Q4_0"))  # The same file.
    assert read_config(None, ["tiny"], {}, {}, []).catalog.stores is None
    for flags, quant in (({}, "q4"), ({"quant": "f16"}, "f16")):
        stores = read_config(None, ["tiny"], {"stores": ["pulled"]}, flags, []).catalog.stores
        expected = ModelOptions(source="o/Secret-7B-GGUF", quant=quant, download=False)
        assert stores.models({}) == {"o/Secret-7B-GGUF": expected}
    with pytest.raises(inferry.InvalidRequestError, match="ollama"):
        read_config(None, [], {"stores": ["olama"]}, {}, [])


@pytest.mark.parametrize(
    ("words", "is_model"),
    [
        (["llama3.2"], True),
        (["qwen3:8b", "Why", "is", "it", "so?"], True),
        (["hf.co/o/m:Q4_K_M"], True),
        (["mistral"], True),
        (["mario", "Who are you?"], True),
        (["mario", "is", "a", "plumber"], False),
        (["llama3.2 is a model"], False),
        (["Hello"], False),
        (["Translate:", "bonjour"], False),
        (["-"], False),
    ],
)
def test_a_model_in_the_place_of_the_prompt_is_pointed_out(ollama, q4, capsys, words, is_model):
    ollama.add("mario:latest", q4)
    warn_of_model_in_prompt(words)
    assert (f"inferry run -m {words[0]}\n" in capsys.readouterr().err) == is_model
