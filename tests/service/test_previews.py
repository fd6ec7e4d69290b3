"""What is known of a model before it loads must be what its load then says."""

import asyncio
import json
import shutil

import pytest

import inferry
from inferry.api.session import supervisor_of
from inferry.core.options import ModelOptions
from inferry.service import previews
from inferry.service.catalog import Catalog, CatalogConfig
from inferry.system import process
from tests.support import encoders, gguf_files, twins


@pytest.fixture
def children(monkeypatch):
    """The readers that have been started."""
    started = []
    start_child = process.start_child

    def start_and_note(module):
        child, connection = start_child(module)
        if module.endswith("preview_reader"):
            started.append(child)
        return child, connection

    monkeypatch.setattr(process, "start_child", start_and_note)
    return started


def catalog_of(session, **sources):
    named = {name: ModelOptions.of(source, {}) for name, source in sources.items()}
    return Catalog(supervisor_of(session), CatalogConfig(named))


def preview_all(catalog):
    found = asyncio.run(catalog.previews.of(catalog.supervisor.served_models()))
    return dict(zip(catalog.config.named, found, strict=True))


def test_it_agrees_with_the_load(tmp_path, children):
    gguf, twin = gguf_files.save(tmp_path / "gguf", "llama", "Q8_0")
    long = twins.save(tmp_path / "long", "llama", max_position_embeddings=2**24)
    with inferry.Session(memory="1GB") as session:
        catalog = catalog_of(session, gguf=gguf, long=long, bert=encoders.save(tmp_path / "bert"))
        before = preview_all(catalog)
        assert not session.status().workers
        for name, preview in before.items():
            asyncio.run(catalog.load(name))
            info = catalog.supervisor.served_model(name).info
            assert (preview.context, preview.quantization) == (info.context, info.quantization)
            assert (preview.architecture, preview.purposes) == (info.architecture, set(info.tasks))
            assert preview.chat_template == info.tokenizer.chat_template
    assert before["long"].context < 2**24  # The budget has shortened it.
    assert before["gguf"].parameters == twins.reference(twin).num_parameters()
    assert (before["gguf"].file_format, before["gguf"].files.size) == ("gguf", gguf.stat().st_size)
    assert len(children) == 1
    assert children[0].poll() is not None


def test_it_is_read_again_only_when_the_files_change(session, tiny, tmp_path, children):
    folder = shutil.copytree(tiny, tmp_path / "model")
    catalog = catalog_of(session, model=folder)
    first = preview_all(catalog)["model"]
    assert (preview_all(catalog)["model"], len(children)) == (first, 1)

    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 300}))
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}")
    second = preview_all(catalog)["model"]
    assert (second.context, second.reply_format, second.generic_reply_format) == (
        300,
        "generic",
        True,
    )
    assert second.files.digest != first.files.digest


def test_a_model_that_is_not_here_costs_nothing(session, tmp_path, children):
    found = preview_all(catalog_of(session, hub="nobody/nothing", path=tmp_path / "absent"))
    assert [(each.context, each.purposes) for each in found.values()] == [(None, None)] * 2
    assert not children


@pytest.mark.parametrize("file", ["config.json", "model.safetensors", "chat_template.jinja"])
def test_a_damaged_file_hides_only_what_it_would_tell(tiny, tmp_path, file):
    from inferry.core.limits import Limits
    from inferry.service import preview_reader, wire

    folder = shutil.copytree(tiny, tmp_path / "model")
    (folder / file).write_text("{% if")
    preview = preview_reader.read_preview(wire.Open(ModelOptions.of(folder, {}), Limits()))
    assert preview.context == (None if file == "config.json" else 65536)
    assert (preview.parameters is not None) == (file == "chat_template.jinja")


def test_a_reader_that_hangs_or_dies_costs_one_preview(session, tiny, monkeypatch, children):
    start_child = process.start_child

    def stop_the_first(module):
        child, connection = start_child(module)
        is_first = len(children) == 1
        monkeypatch.setattr(previews, "MOST_READING_SECONDS", 0.001 if is_first else 60)
        return child, connection

    monkeypatch.setattr(process, "start_child", stop_the_first)
    found = preview_all(catalog_of(session, slow=tiny, next=tiny))
    assert [each.context for each in found.values()] == [None, 65536]
    assert all(child.poll() is not None for child in children)
