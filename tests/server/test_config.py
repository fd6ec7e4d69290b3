"""inferry.toml. The text below is a version 1 file, which every release must go on reading."""

import pytest

from inferry import InvalidRequestError, Session
from inferry.core.options import DEFAULT_MODEL, locate
from inferry.server.config import read_config

VERSION_1 = """version = 1

[server]
port = 9000
memory = "4GB"
allow_hosts = ["llm.example"]

[limits]
n = 8

[models."café"]
source = "weights"
quant = "q4"
defaults = { temperature = 0.2, logit_bias = { 5 = -1 } }

[models."owner/model"]
context = 2048
"""


def read(folder, text=VERSION_1, encoding="utf-8", models=(), server=None, model=None, limits=()):
    (folder / "weights").mkdir(exist_ok=True)
    (folder / "inferry.toml").write_bytes(text.encode(encoding))
    return read_config(
        folder / "inferry.toml", list(models), server or {}, model or {}, list(limits)
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_version_1(tmp_path, encoding, line_end):
    config = read(tmp_path, VERSION_1.replace("\n", line_end), encoding)
    assert (config.server.port, config.server.memory, config.limits.n) == (9000, "4GB", 8)
    local, hub = config.models["café"], config.models["owner/model"]
    assert (local.source, local.quant) == (str(tmp_path / "weights"), "q4")
    assert local.defaults.given() == {"temperature": 0.2, "logit_bias": {5: -1}}
    assert (hub.source, hub.context) == ("owner/model", 2048)


def test_flags_override_the_file(tmp_path):
    flags = {"server": {"port": 1, "memory": None}, "model": {"quant": "f16"}, "limits": ["n=2"]}
    config = read(tmp_path, models=["a=b/c", "owner/model"], **flags)
    assert (config.server.port, config.server.memory, config.limits.n) == (1, "4GB", 2)
    assert list(config.models) == ["a", "owner/model", "café"]
    assert {model.quant for model in config.models.values()} == {"f16"}
    assert config.models["owner/model"].context == 2048
    assert list(read(tmp_path, "").models) == [DEFAULT_MODEL]


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("version = 1", "version = 2", "version 2"),
        ("port", "prot", "prot"),
        ("9000", "90000", "port"),
        ("port = 9000", 'idle_trim = "seldom"', "idle_trim.*never"),
        ("n = 8", "n = 0", "n must be"),
        ('"q4"', '"q3"', "q3"),
        ("context", "contxt", "contxt"),
        ("[limits]", "[limits", "line 8"),
    ],
)
def test_a_mistake_is_named_with_its_file(tmp_path, old, new, words):
    with pytest.raises(InvalidRequestError, match=f"inferry.toml.*{words}"):
        read(tmp_path, VERSION_1.replace(old, new))


def test_idle_times_may_be_never_in_the_file_and_in_flags(tmp_path):
    options = read(
        tmp_path, '[server]\nidle_unload = "never"', server={"idle_trim": "never"}
    ).server
    assert (options.idle_trim, options.idle_unload) == ("never", "never")


def test_one_setting_keeps_every_models_prompts_off_the_disk(tmp_path):
    config = read(tmp_path, VERSION_1.replace("port = 9000", "disk_cache = false"), models=["a/b"])
    assert not any(model.disk_cache for model in [*config.models.values(), config.other_models])
    assert read(tmp_path).other_models.disk_cache


def test_our_own_words_may_be_typed_in_any_case(tmp_path):
    (path := tmp_path / "inferry.toml").write_text('[models.a]\nquant = "Q4"\ndevice = "CUDA:1"')
    options = read_config(path, [], {}, {"backend": " Torch"}, []).models["a"]
    assert (options.quant, options.device, options.backend) == ("q4", "cuda:1", "torch")


def test_a_missing_file_is_no_hub_name_and_a_size_needs_its_unit(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert read_config(None, ["a=owner/b.gguf"], {}, {}, []).models["a"].source == "owner/b.gguf"
    assert locate("Absent.GGUF") == str(tmp_path.resolve() / "Absent.GGUF")
    with pytest.raises(InvalidRequestError, match="such as 8GB"):
        Session(memory="8")
