"""Filling in the middle: each family's prompt, as its makers give it."""

import pytest
import tokenizers

import inferry
from inferry.checkpoints.infill import can_infill
from inferry.core.requests import InfillFile, InfillPrompt
from tests.chat.steered import SteeredModel, save_vocabulary
from tests.support import vocabularies

QWEN = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|file_sep|>", "<|repo_name|>"]
GAP = InfillPrompt("P", "S")
FILES = [InfillFile("a.py", "A"), InfillFile("b.py", "B")]


def spelled(model, prompt):
    return "".join(map(model.tokenizer.piece, model.prompt_tokens(prompt))).replace("Ċ", "\n")


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    """As in Qwen2.5-Coder, the markers are not flagged as special."""
    path = tmp_path_factory.mktemp("qwen") / "model.gguf"
    return SteeredModel(save_vocabulary(path, ["<|endoftext|>"], QWEN), context=128)


@pytest.mark.parametrize(
    ("markers", "expected", "end"),
    [
        (QWEN, "<|fim_prefix|>P<|fim_suffix|>S<|fim_middle|>", "<|fim_pad|>"),
        (QWEN[:3], "<|fim_prefix|>P<|fim_suffix|>S<|fim_middle|>", "<|file_separator|>"),
        (
            ["<fim_prefix>", "<fim_suffix>", "<fim_middle>"],
            "<fim_prefix>P<fim_suffix>S<fim_middle>",
            "<file_sep>",
        ),
        (
            ["<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"],
            "<｜fim▁begin｜>P<｜fim▁hole｜>S<｜fim▁end｜>",
            "<｜end▁of▁sentence｜>",
        ),
        (["[PREFIX]", "[MIDDLE]", "[SUFFIX]"], "[SUFFIX]S[PREFIX]P", "[EOS]"),
    ],
)
def test_each_familys_prompt_and_end(tmp_path, markers, expected, end):
    path = save_vocabulary(tmp_path / "model.gguf", [], [*markers, end], add_bos_token=True)
    model = SteeredModel(path)
    assert can_infill(model.checkpoint)
    assert spelled(model, GAP) == "<s>" + expected
    choice = model.say(f"x = 1{end}more", GAP)
    assert (choice.text, choice.stop_reason) == ("x = 1", model.tokenizer.token_id(end))


def test_sentencepiece_has_a_space_before_the_prefix_alone(tmp_path):
    markers = ["▁<PRE>", "▁<SUF>", "▁<MID>", "▁<EOT>"]
    keys = {
        "model": "llama",
        "tokens": ["<unk>", "<s>", "</s>", "▁", "P", "S", "▁P", "▁S", *markers],
        "token_type": [2, 3, 3] + [1] * 9,
    }
    model = SteeredModel(vocabularies.save(tmp_path / "model.gguf", keys))
    assert spelled(model, GAP) == "<s>▁<PRE>▁P▁<SUF>S▁<MID>"
    assert spelled(model, InfillPrompt("", "")) == "<s>▁<PRE>▁<SUF>▁<MID>"
    assert model.say(" P <EOT>S", GAP).text == " P"


@pytest.mark.parametrize("names", ["fim_pre fim_suf fim_mid", "prefix suffix middle"])
def test_a_gguf_file_may_name_any_tokens(tmp_path, names):
    first = SteeredModel(save_vocabulary(tmp_path / "plain.gguf")).tokenizer.token_id("<|start|>")
    keys = {f"{name}_token_id": first + at for at, name in enumerate(names.split())}
    model = SteeredModel(save_vocabulary(tmp_path / "model.gguf", ["<1>", "<2>", "<3>"], **keys))
    assert spelled(model, GAP) == "<1>P<2>S<3>"


def test_a_folder_is_known_by_its_added_tokens(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    for added, expected in [(QWEN[:2], False), (QWEN, True)]:
        tokenizer.add_tokens(added)
        tokenizer.save(str(tmp_path / "tokenizer.json"))
        assert can_infill(vocabularies.open_checkpoint(tmp_path)) == expected


def test_a_model_without_the_tokens_refuses(tmp_path):
    model = SteeredModel(save_vocabulary(tmp_path / "model.gguf"))
    assert not can_infill(model.checkpoint)
    with pytest.raises(inferry.InvalidRequestError, match="cannot fill in the middle") as caught:
        model.prepare(GAP)
    assert caught.value.param == "suffix"


def test_other_files_come_first(qwen):
    assert spelled(qwen, InfillPrompt("P", "S", FILES)) == (
        "<|repo_name|>myproject\n<|file_sep|>a.py\nA<|file_sep|>b.py\nB<|file_sep|>filename\n"
        "<|fim_prefix|>P<|fim_suffix|>S<|fim_middle|>"
    )


@pytest.mark.parametrize("marker", ["<|fim_middle|>", "<|endoftext|>", "</s>"])
def test_code_stays_text(qwen, marker):
    plain = qwen.prompt_tokens(InfillPrompt("", "", [InfillFile("", "")]))
    tokens = qwen.prompt_tokens(InfillPrompt(marker, marker, [InfillFile(marker, marker)]))
    token = qwen.tokenizer.token_id(marker)
    assert tokens.count(token) == plain.count(token)
    assert qwen.tokenizer.decode(tokens).count(marker) == plain.count(token) + 4


def test_trimming_keeps_what_is_nearest_the_gap(qwen):
    def trimmed(prefix, suffix, files=()):
        """Three markers and 93 tokens fit, and leave a quarter of the context to the reply."""
        prompt = InfillPrompt(prefix, suffix, list(files), trim=True)
        assert len(qwen.prompt_tokens(prompt)) <= 96
        return spelled(qwen, prompt)

    def gap(prefix, suffix):
        return f"<|fim_prefix|>{prefix}<|fim_suffix|>{suffix}<|fim_middle|>"

    far = "Z" * 10**7
    assert trimmed(far + "P" * 70, "Q" * 23 + far, FILES) == gap("P" * 70, "Q" * 23)
    assert trimmed("P", "Q" * 92 + far) == gap("P", "Q" * 92)
    assert trimmed(far + "P" * 92, "Q") == gap("P" * 92, "Q")
    files = [FILES[0], InfillFile("long", far), FILES[1]]
    assert trimmed("P", "S", files) == spelled(qwen, InfillPrompt("P", "S", FILES[1:]))
    with pytest.raises(inferry.ContextLengthError) as caught:
        qwen.prepare(InfillPrompt("P" * 200, "S"))
    assert (caught.value.prompt_tokens, caught.value.max_prompt_tokens) == (204, 127)


def test_the_python_api_takes_a_suffix(session, qwen):
    model = session.text(qwen.checkpoint.path)
    reply = model.generate("P", suffix="S", max_tokens=0, prompt_logprobs=True)
    assert [each.token for each in reply.choices[0].prompt_logprobs] == qwen.prompt_tokens(GAP)
    with pytest.raises(inferry.InvalidRequestError, match="text, where there is a suffix"):
        model.generate([1, 2], suffix="S")
    with pytest.raises(inferry.ContextLengthError) as caught:
        model.generate("P" * 600, suffix="")
    assert (caught.value.prompt_tokens, caught.value.max_prompt_tokens) == (603, 511)
