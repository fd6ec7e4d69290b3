"""The spellings of a hub name, and the file that it picks in repositories of each usual layout."""

import pytest

import inferry
from inferry.checkpoints.folder import Checkpoint
from inferry.checkpoints.gguf.files import gguf_files
from inferry.core.hub_names import parse_hub_name
from inferry.core.options import ModelOptions, locate
from inferry.server.config import read_config
from inferry.service.catalog import CatalogConfig

SITE = "https://huggingface.co"


@pytest.mark.parametrize(
    ("text", "usual"),
    [
        ("gpt2", "gpt2"),
        ("hf.co/o/m:Q4_K_M", "o/m:Q4_K_M"),
        ("HF.co/o/m:latest", "o/m"),
        ("huggingface.co/o/m/", "o/m"),
        ("hf://o/m@main", "o/m"),
        ("o/m@v1.0:UD-Q4_K_XL", "o/m@v1.0:UD-Q4_K_XL"),
        ("o/m:q8_0@v1.0", "o/m@v1.0:q8_0"),
        ("o/m@refs/pr/3", "o/m@refs/pr/3"),
        ("o/m@" + "AB" * 20, "o/m@" + "ab" * 20),
        (f"{SITE}/o/m?library=transformers#usage", "o/m"),
        (f"{SITE}/o/m?show_file_info=Q8_0%2Fm.gguf", "o/m:Q8_0/m.gguf"),
        (f"{SITE}/o/m/tree/main", "o/m"),
        (f"{SITE}/o/m/tree/refs%2Fpr%2F3/Q8_0", "o/m@refs/pr/3:Q8_0"),
        (f"{SITE}/o/m/blob/refs/pr/3/m.gguf", "o/m@refs/pr/3:m.gguf"),
        (f"{SITE}/o/m/resolve/abc1234/Q8_0/m%2B.gguf?download=true", "o/m@abc1234:Q8_0/m+.gguf"),
    ],
)
def test_a_name_means_the_same_everywhere(tmp_path, text, usual):
    assert ModelOptions.of(text, {}).source == usual == locate(usual)
    assert read_config(None, [text], {}, {}, []).models[text].source == usual
    assert read_config(None, [f"alias={text}"], {}, {}, []).models["alias"].source == usual
    (tmp_path / "inferry.toml").write_text(f'version = 1\n[models."{text}"]')
    assert read_config(tmp_path / "inferry.toml", [], {}, {}, []).models[text].source == usual


@pytest.mark.parametrize(
    "text",
    [
        "/etc/model",
        "../o/m",
        "o/m@",
        "o/m:",
        "o/m@../../x",
        "o/m@/x",
        "o/m@a:b@c",
        "o/m:a/../b.gguf",
        "o--p/m",
        "hf.co/gpt2",
        f"{SITE}/o/m/tree/%2E%2E%2Fx",
        f"{SITE}/datasets/o/m",
        f"{SITE}.example/o/m",
        "https://example.com/o/m",
    ],
)
def test_a_client_may_name_only_a_repository_with_an_owner(text):
    assert CatalogConfig({}, ModelOptions(source="")).options_for(text) is None
    assert text == "hf.co/gpt2" or parse_hub_name(text) is None


def split(stem, count):
    return [f"{stem}-{part:05}-of-{count:05}.gguf" for part in range(1, count + 1)]


UNSLOTH = [
    *("m-Q4_K_M.gguf", "m-UD-Q4_K_M.gguf", "m-UD-Q4_K_XL.gguf", "m-UD-Q5_K_M.gguf"),
    *("m-MXFP4_MOE.gguf", "m-IQ4_XS.gguf", "m-Q2_K.gguf", "m-Q2_K_L.gguf"),
    *("mmproj-F16.gguf", "mmproj-BF16.gguf", "imatrix_unsloth.gguf", "MTP/m-MTP-Q8_0.gguf"),
    *split("BF16/m-BF16", 2),
    *split("UD-Q8_K_XL/m-UD-Q8_K_XL", 2),
]
BARTOWSKI = [
    *("o_m-Q4_K_M.gguf", "o_m-Q4_0.gguf", "o_m-Q4_0_4_4.gguf", "o_m-bf16.gguf"),
    *("o_m-imatrix.gguf", "mmproj-o_m-f16.gguf"),
    *split("o_m-Q8_0/o_m-Q8_0", 3),
]
GGML = ["m-mxfp4.gguf", "mtp-m-Q8_0.gguf", "eagle3-m-Q8_0.gguf", "dflash-m-Q4_K_M.gguf"]
COPIES = ["m-q4_k_m.gguf", *split("m-q4_k_m", 2), *split("m-q8_0", 2), split("m-q8_0", 3)[0]]
WITH_HEAD = ["m-Q8_0.gguf", "m-MTP-Q8_0.gguf"]


def chosen(folder, files, variant):
    checkpoint = Checkpoint("o/m", folder, "commit")
    checkpoint.listing, checkpoint.variant = set(files), variant
    return gguf_files(checkpoint)


@pytest.mark.parametrize(
    ("files", "variant", "expected"),
    [
        (UNSLOTH, "", ["m-Q4_K_M.gguf"]),
        (UNSLOTH, "q4_k_m", ["m-Q4_K_M.gguf"]),
        (UNSLOTH, "UD-Q4_K_M", ["m-UD-Q4_K_M.gguf"]),
        (UNSLOTH, "Q4_K_XL", ["m-UD-Q4_K_XL.gguf"]),
        (UNSLOTH, "Q5_K_M", ["m-UD-Q5_K_M.gguf"]),
        (UNSLOTH, "Q2_K", ["m-Q2_K.gguf"]),
        (UNSLOTH, "IQ4_XS", ["m-IQ4_XS.gguf"]),
        (UNSLOTH, "MXFP4", ["m-MXFP4_MOE.gguf"]),
        (UNSLOTH, "BF16", split("BF16/m-BF16", 2)),
        (UNSLOTH, "UD-Q8_K_XL", split("UD-Q8_K_XL/m-UD-Q8_K_XL", 2)),
        (UNSLOTH, "m-BF16-00002-of-00002.gguf", split("BF16/m-BF16", 2)),
        (BARTOWSKI, "", ["o_m-Q4_K_M.gguf"]),
        (BARTOWSKI, "Q4_0", ["o_m-Q4_0.gguf"]),
        (BARTOWSKI, "Q8_0", split("o_m-Q8_0/o_m-Q8_0", 3)),
        (GGML, "", ["m-mxfp4.gguf"]),
        (COPIES, "", ["m-q4_k_m.gguf"]),
        (COPIES, "Q8_0", split("m-q8_0", 2)),
        (COPIES, "m-q4_k_m-00002-of-00002.gguf", split("m-q4_k_m", 2)),
        (WITH_HEAD, "", ["m-Q8_0.gguf"]),
        (WITH_HEAD, "MTP-Q8_0", ["m-MTP-Q8_0.gguf"]),
        (["m-MTP-Q8_0.gguf", "mtp-m-Q8_0.gguf"], "Q8_0", ["m-MTP-Q8_0.gguf"]),
        (["m-Q6_K-imatrix.gguf", "m.imatrix.gguf"], "", ["m-Q6_K-imatrix.gguf"]),
        (["m.i1-Q4_K_M.gguf", "._m.i1-Q4_K_M.gguf"], "", ["m.i1-Q4_K_M.gguf"]),
        (["Q8_0/m.gguf", "Q4_0/m.gguf"], "Q8_0", ["Q8_0/m.gguf"]),
        (["M-00002-OF-00002.GGUF"], "", ["M-00001-OF-00002.GGUF", "M-00002-OF-00002.GGUF"]),
        (["model.safetensors", "m-Q8_0.gguf"], "", []),
        (["model_index.json", "unet/weights.safetensors", "unet-Q8_0.gguf"], "", []),
    ],
)
def test_the_file_that_a_variant_picks(tmp_path, files, variant, expected):
    assert chosen(tmp_path, files, variant) == expected


@pytest.mark.parametrize(
    ("files", "variant", "words"),
    [
        (UNSLOTH, "F16", "matches no GGUF file"),
        (UNSLOTH, "Q8_0", "matches no GGUF file"),
        (UNSLOTH, "Q4_K", "matches no GGUF file"),
        (BARTOWSKI, "imatrix", "matches no GGUF file"),
        (GGML, "Q8_0", r"there are: m-mxfp4\.gguf$"),
        (["m-Q8_0.gguf", "m-mtp-Q6_K.gguf"], "Q6_K", r"there are: .*m-mtp-Q6_K\.gguf"),
        (["mtp-m-Q8_0.gguf"], "", "only GGUF files that go with one"),
        (["mmproj-F16.gguf"], "", "only GGUF files that go with one"),
        (["model.safetensors"], "Q8_0", "leave out :Q8_0"),
        (["a/m-Q8_0.gguf", "b/m-Q8_0.gguf"], "Q8_0", "several GGUF files"),
    ],
)
def test_no_other_file_stands_in(tmp_path, files, variant, words):
    with pytest.raises(inferry.InferryError, match=words):
        chosen(tmp_path, files, variant)


def test_the_copy_that_is_here_is_used(tmp_path):
    for name in split("m-q4_k_m", 2):
        (tmp_path / name).touch()
    assert chosen(tmp_path, COPIES, "Q4_K_M") == split("m-q4_k_m", 2)


@pytest.mark.parametrize(("source", "revision"), [("/folder", None), ("o/MTP-7B-GGUF", "commit")])
def test_a_model_may_be_named_like_a_drafting_head(tmp_path, source, revision):
    for name in ("MTP-7B-Q8_0.gguf", "mmproj-Q4_K_M.gguf"):
        (tmp_path / name).touch()
    assert gguf_files(Checkpoint(source, tmp_path, revision)) == ["MTP-7B-Q8_0.gguf"]
