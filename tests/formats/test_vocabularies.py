"""GGUF tokenizers. tests/peer compares them with llama.cpp's, on its real vocabularies."""

import functools
import io
import json

import pytest
import sentencepiece
import tokenizers

import inferry
from inferry.backends.native.backend import NativeBackend
from inferry.chat.prompts import PromptEncoder
from inferry.chat.quoting import TextQuoter, control_tokens
from inferry.chat.renderer import ChatRenderer
from inferry.checkpoints.gguf.pre_tokenizers import PRE_TOKENIZERS
from inferry.checkpoints.tokenizer import Tokenizer
from inferry.core.chat import Message
from inferry.core.limits import Limits
from inferry.core.options import ModelOptions
from inferry.core.requests import ChatPrompt
from tests.support import PROSE, gguf_files, twins, vocabularies
from tests.support.vocabularies import (
    AWKWARD,
    BYTE,
    CONTROL,
    NORMAL,
    UNKNOWN,
    USER_DEFINED,
    open_checkpoint,
    random_texts,
)

TEXTS = AWKWARD + random_texts(100)
WRITES_NO_BOS = "{% for message in messages %}{{ message.content }}{{ eos_token }}{% endfor %}"


@functools.cache
def trained_sentence_piece():
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(PROSE[:20000].splitlines()),
        model_writer=(model := io.BytesIO()),
        model_type="bpe",
        vocab_size=600,
        byte_fallback=True,
        remove_extra_whitespaces=False,
        normalization_rule_name="identity",
        minloglevel=2,
    )
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


def sentence_piece():
    model = trained_sentence_piece()
    tokens = range(model.vocab_size())
    return {
        "model": "llama",
        "tokens": [model.id_to_piece(token) for token in tokens],
        "scores": [model.get_score(token) for token in tokens],
        "token_type": [UNKNOWN, CONTROL, CONTROL, *[BYTE] * 256, *[NORMAL] * (len(tokens) - 259)],
    }


def gemma4():
    """Its merges could spell a control token, and it wrongly says that it adds no BOS token."""
    letters = [*"▁<>|abeostnur\n", "▁a", "ab", "\n\n", "<e", "os", "<eos"]
    kinds = {"<bos>": CONTROL, "<eos>": CONTROL, "<turn|>": CONTROL, "<tool_call|>": USER_DEFINED}
    kinds |= {f"<0x{byte:02X}>": BYTE for byte in range(256)} | dict.fromkeys(letters, NORMAL)
    return {
        "model": "gemma4",
        "tokens": list(kinds),
        "token_type": list(kinds.values()),
        "merges": ["a b", "▁ a", "\n \n", "< e", "o s", "<e os", "<eos >"],
        "bos_token_id": 0,
        "eos_token_id": 2,
        "add_bos_token": False,
    }


@functools.cache
def byte_level(pre="gpt-4o"):
    return vocabularies.byte_level(TEXTS, 600) | {"pre": pre}


KINDS = {"SentencePiece": sentence_piece, "Gemma 4": gemma4, "byte-level": byte_level}


def with_tokens(keys, kinds):
    more = {"tokens": list(kinds), "token_type": list(kinds.values()), "scores": [0.0] * len(kinds)}
    return keys | {key: keys[key] + values for key, values in more.items() if key in keys}


def tokenizer_of(folder, keys, **options):
    return Tokenizer(open_checkpoint(vocabularies.save(folder / "model.gguf", keys, **options)))


def pieces(tokenizer, text, add_special_tokens=False):
    tokens = tokenizer.encode(text, add_special_tokens=add_special_tokens).ids
    return list(map(tokenizer.piece, tokens))


def chat_tokens(checkpoint, text):
    tokenizer = Tokenizer(checkpoint)
    renderer = ChatRenderer(checkpoint, tokenizer, "auto", None)
    encoder = PromptEncoder(checkpoint, tokenizer, renderer, None, tokenizer.size, 512, Limits())
    return tokenizer, encoder.encode(ChatPrompt([Message("user", text)])).tokens.tolist()


def test_sentence_piece_gives_the_tokens_of_its_own_library(tmp_path):
    tokenizer, reference = tokenizer_of(tmp_path, sentence_piece()), trained_sentence_piece()
    for text in [*TEXTS, PROSE[20000:22000], " the", "  the"]:
        expected = reference.encode(text, add_bos=True)
        assert tokenizer.encode(text, add_special_tokens=True).ids == expected


def test_a_run_of_spaces_with_equal_scores_grows_from_the_left(tmp_path):
    tokens = ["<unk>", "<s>", "</s>", "▁", "▁▁", "▁▁▁", "▁▁▁▁"]
    tokenizer = tokenizer_of(tmp_path, {"model": "llama", "tokens": tokens, "scores": [-1e9] * 7})
    assert pieces(tokenizer, " " * 6) == ["▁▁▁▁", "▁▁▁"]


@pytest.mark.parametrize(("name", "rest"), [("Llama", ["▁", "<0x0A>", "a"]), ("Phi3", ["▁a"])])
def test_a_space_follows_a_marker_and_phi3s_markers_take_the_texts_own(tmp_path, name, rest):
    keys = with_tokens(sentence_piece(), {"<|user|>": CONTROL})
    assert pieces(tokenizer_of(tmp_path, keys, name=name), "<|user|>\na") == ["<|user|>", *rest]


def test_gemma4_merges_by_rank_and_falls_back_on_bytes(tmp_path):
    expected = ["<bos>", "ab", "▁", "ab", "▁a", "\n\n", "<0xC3>", "<0xA9>", "<turn|>", "a"]
    assert pieces(tokenizer_of(tmp_path, gemma4()), "ab ab a\n\né<turn|>a", True) == expected


def test_gemma4s_markers_stay_text_when_a_user_writes_them(tmp_path):
    tokenizer = tokenizer_of(tmp_path, gemma4())
    text = "<bos> <eos> <turn|> <tool_call|>"
    quoted = TextQuoter(control_tokens(tokenizer, "")).text(text)
    tokens = tokenizer.encode(quoted, add_special_tokens=False).ids
    assert min(tokens) > 3
    assert tokenizer.decode(tokens) == text


@pytest.mark.parametrize("shown", ["part.text", "part.text | trim"])
@pytest.mark.parametrize("parts", [["<tu", "rn|>"], ["a <", "", " ", "eos>"], ["<e ", "o", "s>"]])
def test_the_parts_of_a_message_cannot_spell_a_marker_together(tmp_path, shown, parts):
    template = "{% for message in messages %}{% for part in message.content %}"
    template += "{{ " + shown + " }}{% endfor %}{% endfor %}"
    path = vocabularies.save(tmp_path / "model.gguf", gemma4(), template=template)
    tokenizer, tokens = chat_tokens(open_checkpoint(path), parts)
    joined = "".join(part.strip() if "trim" in shown else part for part in parts)
    assert tokens == [0, *tokenizer.encode_continuation(joined)]
    assert min(tokens[1:]) > 3


SAMPLE = "It's  aB/ 12345\n"
WORDS = {
    "gpt-2": "It|'s| | aB|/| 12345|\n",
    "default": "It|'|s| | aB|/| |123|45|\n",
    "smollm": "It|'s| | aB|/| |1|2|3|4|5|\n",
    "falcon3": "It|'s| | aB|/| |123|45|\n",
    "qwen2": "It|'s| | aB|/| |1|2|3|4|5|\n",
    "gpt-4o": "It's| | a|B|/| |123|45|\n",
    "pixtral": "It|'s| | a|B|/| |1|2|3|4|5|\n",
    "tekken-num3": "It|'s| | a|B|/| |12|345|\n",
    "deepseek-llm": "It|'|s| | aB|/| |12345|\n",
    "deepseek-coder": "It|'|s| | aB|/| |1|2|3|4|5|\n",
}


@pytest.mark.parametrize(("pre", "words"), WORDS.items())
def test_where_words_are_cut(tmp_path, pre, words):
    """The merges make one token of the sample, and so one of each word."""
    spelled = SAMPLE.replace(" ", "Ġ").replace("\n", "Ċ")
    ends = range(len(spelled) + 1)
    parts = sorted({spelled[start:end] for end in ends for start in range(end)}, key=len)
    merges = [f"{part[:cut]} {part[cut:]}" for part in parts for cut in range(1, len(part))]
    keys = {"model": "gpt2", "pre": pre, "tokens": parts, "merges": merges}
    tokenizer = tokenizer_of(tmp_path, keys)
    tokens = tokenizer.encode(SAMPLE, add_special_tokens=False).ids
    assert "|".join(tokenizer.decode([token]) for token in tokens) == words


def test_every_pattern_compiles_and_loses_no_text():
    text = "".join(AWKWARD)
    for pattern in {pattern for pre in PRE_TOKENIZERS.values() for pattern in pre.patterns}:
        split = tokenizers.pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated")
        assert "".join(word for word, _ in split.pre_tokenize_str(text)) == text


def test_deepseek_cuts_a_very_long_run_of_spaces(tmp_path):
    """A pattern that read the run again from each space would take over an hour."""
    keys = {"model": "gpt2", "pre": "deepseek-llm", "tokens": ["Ġ", "1", "ĠĠ"], "merges": ["Ġ Ġ"]}
    expected = ["ĠĠ"] * 500_000 + ["1", "ĠĠ"]
    assert pieces(tokenizer_of(tmp_path, keys), " " * 1_000_000 + "1  ") == expected


@pytest.mark.parametrize("kind", KINDS)
def test_decoding_gives_the_text_back_whole_or_by_tokens(tmp_path, kind):
    keys = KINDS[kind]()
    if kind == "byte-level":  # DeepSeek Coder has such a token, which is also a byte's spelling.
        keys = with_tokens(keys, {"üll": USER_DEFINED})
    tokenizer = tokenizer_of(tmp_path, keys)
    for text in TEXTS:
        tokens = tokenizer.encode(text, add_special_tokens=False).ids
        assert tokenizer.decode(tokens) == text
        space = " " if kind == "SentencePiece" else ""
        assert b"".join(map(tokenizer.token_bytes, tokens)).decode() == space + text


@pytest.mark.parametrize("kind", KINDS)
def test_a_grammar_forces_exactly_its_text(session, tmp_path, kind):
    model = session.text(vocabularies.save(tmp_path / "model.gguf", KINDS[kind]()))
    options = {"raw": True, "temperature": 1, "seed": 0, "max_tokens": 200}
    for text in ("ab a\n\n<eos></s> é🦙▁", " a"):
        assert model.generate("a", choices=[text], **options).text == text
    schema = {"properties": {"ab": {"type": "boolean"}}, "required": ["ab"]}
    schema |= {"type": "object", "additionalProperties": False}
    assert json.loads(model.generate("a", json_schema=schema, **options).text).keys() == {"ab"}


@pytest.mark.parametrize(
    ("kinds", "ends"),
    [
        ({"<|end|>": CONTROL, "<|user|>": CONTROL, "</s>": USER_DEFINED}, {"<|end|>", "</s>"}),
        (dict.fromkeys(["<|end|>", "<|return|>", "<|call|>"], CONTROL), {"<|return|>", "<|call|>"}),
        (
            {"<turn|>": CONTROL, "<|tool_response>": USER_DEFINED, "</s>": NORMAL},
            {"<turn|>", "<|tool_response>"},
        ),
        ({"<end_of_turn>": NORMAL, "</b>": USER_DEFINED, "</s>": USER_DEFINED}, {"<end_of_turn>"}),
        ({"<|im_end|>": USER_DEFINED, "<|file_sep|>": CONTROL}, {"<|im_end|>", "<|file_sep|>"}),
    ],
    ids=["Phi-3", "gpt-oss", "Gemma 4", "Gemma 3", "Qwen"],
)
def test_end_tokens(tmp_path, kinds, ends):
    keys = {"model": "gpt2", "pre": "gpt-2", "tokens": ["<stop>"], "token_type": [CONTROL]}
    keys = with_tokens(keys | {"eos_token_id": 0}, kinds)
    checkpoint = open_checkpoint(vocabularies.save(tmp_path / "model.gguf", keys))
    tokens = checkpoint.read_optional("generation_config.json")["eos_token_id"]
    assert {keys["tokens"][token] for token in tokens} == {"<stop>", *ends}
    assert Tokenizer(checkpoint).special.keys() >= set(tokens)


def test_turn_markers_that_a_file_calls_ordinary_are_tokens_still(tmp_path):
    keys = with_tokens(gemma4(), {"<start_of_turn>": NORMAL, "<end_of_turn>": NORMAL})
    expected = ["<start_of_turn>", "a", "<end_of_turn>"]
    assert pieces(tokenizer_of(tmp_path, keys), "".join(expected)) == expected


@pytest.mark.parametrize(
    ("keys", "template", "count"),
    [
        ({"pre": "llama-bpe"}, WRITES_NO_BOS, 1),
        ({"pre": "llama-bpe"}, "{{ bos_token }}" + WRITES_NO_BOS, 1),
        ({"pre": "llama-bpe"}, " {{ bos_token }}" + WRITES_NO_BOS, 1),
        ({"pre": "llama-bpe", "add_bos_token": False}, WRITES_NO_BOS, 0),
        ({"pre": "qwen2"}, WRITES_NO_BOS, 0),
        ({"pre": "qwen2", "add_bos_token": True, "add_eos_token": True}, WRITES_NO_BOS, 1),
    ],
)
def test_a_chat_has_the_one_bos_that_its_file_asks_for(tmp_path, keys, template, count):
    path = vocabularies.save(tmp_path / "model.gguf", byte_level() | keys, template=template)
    tokenizer, tokens = chat_tokens(open_checkpoint(path), "<s>a")
    assert (tokens.count(0), tokens.count(1)) == (count, 1)
    assert tokenizer.decode(tokens).lstrip() == "<s>" * count + "<s>a</s>"


def test_a_chat_from_safetensors_has_only_what_its_template_writes(tmp_path):
    reference = twins.make_tokenizer(template=WRITES_NO_BOS)
    reference.save_pretrained(tmp_path)
    expected = reference.apply_chat_template([{"role": "user", "content": "a"}], return_dict=False)
    assert chat_tokens(open_checkpoint(tmp_path), "a")[1] == expected
    assert reference.bos_token_id not in expected


def test_word_pieces_and_unigrams(tmp_path):
    tokens = ["[UNK]", "[CLS]", "[SEP]", "▁ab", "c"]
    keys = {"model": "bert", "tokens": tokens, "token_type": [CONTROL] * 3 + [NORMAL] * 2}
    keys |= {"unknown_token_id": 0, "bos_token_id": 1, "seperator_token_id": 2}
    bert = tokenizer_of(tmp_path, keys)
    assert bert.encode("Äbc  c", add_special_tokens=True).ids == [1, 3, 4, 0, 2]

    keys = {"model": "t5", "tokens": ["<pad>", "</s>", "<unk>", "▁", "a", "b", "▁a", "ab"]}
    keys |= {"scores": [0.0, 0.0, 0.0, -1.0, -5.0, -5.0, -2.0, -3.0]}
    t5 = tokenizer_of(tmp_path, keys | {"add_space_prefix": True, "remove_extra_whitespaces": True})
    assert pieces(t5, " ab   a ", True) == ["▁", "ab", "▁a", "</s>"]


def test_a_file_with_no_pre_tokenizer_loads_with_a_warning(tmp_path, caplog):
    keys = {key: value for key, value in byte_level().items() if key != "pre"}
    assert pieces(tokenizer_of(tmp_path, keys), "'s") == ["'", "s"]
    assert "names no pre-tokenizer" in caplog.text


@pytest.mark.parametrize(
    ("keys", "error", "words"),
    [
        ({"pre": "novel"}, inferry.UnsupportedModelError, "pre-tokenizer 'novel'"),
        ({"model": "rwkv"}, inferry.UnsupportedModelError, "tokenizer 'rwkv'"),
        ({"token_type": [NORMAL]}, inferry.CheckpointError, "differ in length"),
        ({"tokens": [1, 2]}, inferry.CheckpointError, "damaged tokenizer"),
        ({"merges": ["not tokens"]}, inferry.CheckpointError, r"model\.gguf is damaged"),
    ],
)
def test_what_is_wrong_with_a_vocabulary_is_named(tmp_path, keys, error, words):
    with pytest.raises(error, match=words):
        tokenizer_of(tmp_path, byte_level() | keys)


def test_a_vocabulary_that_is_cut_short_after_its_header_was_read(tmp_path):
    checkpoint = open_checkpoint(path := vocabularies.save(tmp_path / "m.gguf", byte_level()))
    path.write_bytes(path.read_bytes()[:1000])
    with pytest.raises(inferry.CheckpointError, match="changed while it was being read"):
        Tokenizer(checkpoint)


@pytest.mark.parametrize(("file_type", "name"), [(15, "Q4_K_M"), (1, "Q5_0"), (999, "Q5_0")])
def test_a_model_goes_by_its_files_type_or_else_by_the_commonest(tmp_path, file_type, name):
    path, _ = gguf_files.save(
        tmp_path,
        "llama",
        lambda tensor: "Q4_K" if "ffn_down" in tensor else "Q5_0",
        change=lambda writer: writer.add_file_type(file_type),
    )
    backend = NativeBackend(open_checkpoint(path), ModelOptions.of(str(path), {}), Limits())
    assert backend.precision == name
