"""How each family's BPE cuts a text into words. A GGUF file records only the name of the way."""

from typing import NamedTuple


class PreTokenizer(NamedTuple):
    """Each pattern in turn cuts the words so far, at both ends of its matches."""

    patterns: tuple[str, ...]
    ignore_merges: bool = False  # Whether a word in the vocabulary skips the merges.
    adds_bos: bool = False  # Where the file does not say.
    # Whether pieces are spelled in GPT-2's alphabet of bytes, or else as SentencePiece spells them.
    byte_level: bool = True


def _either(*patterns: str) -> str:
    return "|".join(patterns)


# The parts that the patterns are made of.
CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
LEAD = r"[^\r\n\p{L}\p{N}]?"  # A word takes the space or sign before it.
DIGIT = r"\p{N}"
THREE_DIGITS = r"\p{N}{1,3}"
NUMBER = r"\p{N}+"
# Threes that are counted from the right, as in 1 234 567.
THOUSANDS = r"(?<!\p{N})\p{N}{1,2}(?=(?:\p{N}{3})*(?!\p{N}))|\p{N}{3}"
SIGNS = r" ?[^\s\p{L}\p{N}]+"
LINE_ENDS = r"\s*[\r\n]+"
SPACES = r"\s+(?!\S)|\s+"  # The last space of a run is left for the next word.
KANJI_AND_KANA = r"[\u4e00-\u9fa5\u3040-\u30ff]+"
LINES = r"[^\n]+|\n+"
FINAL_SPACES = r"(?<!\s)\s+$"  # Tried from each space of a run, it would take quadratic time.


def _gpt4(
    letters: str = r"\p{L}+",
    digits: str = DIGIT,
    signs: str = SIGNS + r"[\r\n]*",
    spaces: str = SPACES,
) -> str:
    """The pattern of GPT-4, which most families vary."""
    return _either(CONTRACTION, LEAD + letters, digits, signs, LINE_ENDS, spaces)


def _cased_words(suffix: str = "", without: str = "") -> str:
    """Words that end before a capital that follows a small letter."""
    only = f"&&[^{without}]" if without else ""
    upper = rf"[\p{{Lu}}\p{{Lt}}\p{{Lm}}\p{{Lo}}\p{{M}}{only}]"
    lower = rf"[\p{{Ll}}\p{{Lm}}\p{{Lo}}\p{{M}}{only}]"
    return _either(f"{LEAD}{upper}*{lower}+{suffix}", f"{LEAD}{upper}+{lower}*{suffix}")


def _gpt4o(digits: str, suffix: str = f"{CONTRACTION}?") -> str:
    return _either(_cased_words(suffix), digits, SIGNS + r"[\r\n/]*", LINE_ENDS, SPACES)


def _deepseek_v3(signs_and_line_ends: str = rf" ?[\p{{P}}\p{{S}}]+[\r\n]*|{LINE_ENDS}") -> str:
    ascii_sign_and_word = r"[!-/:-@\[-`{-~][A-Za-z]+"
    word = r"[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"
    return _either(ascii_sign_and_word, word, signs_and_line_ends, SPACES)


GPT2 = _either(r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+", SIGNS, SPACES)
LLAMA3 = _gpt4(digits=THREE_DIGITS)
QWEN2 = _gpt4()
BLOOM = r" ?[^(\s|.,!?\u2026\u3002\uff0c\u3001\u0964\u06d4\u060c)]+"
DEEPSEEK_SCRIPTS = r"[\u0800-\u9fa5\uac00-\ud7ff]+"
# The letters that have a case, but for some blocks.
DEEPSEEK_LETTERS = (
    r"\s?[\p{Lu}\p{Ll}\p{Lt}&&[^\u0560-\u0588\u10c7-\u10ff\u1c80-\u1c8a\u2d00-\u2d2d"
    r"\ua790-\uab68\x{10570}-\x{105bc}\x{16e40}-\x{1df2a}]]+"
)
DEEPSEEK_SIGNS = r"\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+"
AFMOE_SCRIPTS = (
    r"[\u0e40-\u0eff\u1000-\u109f\u1100-\u11ff\u1780-\u17ff\u2f00-\u2fdf\u3040-\u30ff"
    r"\u3400-\u4dbf\u4e00-\ufaff\uff65-\uff9f]+"
)
YOUTU_SCRIPTS = _either(
    r"[\uac00-\ud7a3\u3131-\u318e]+",
    r"[\uff01\u2026\u201c\u201d\u2018\u2019\u2014\uff1a\uff1b\uff0c\u3001-\u303f\ufe30-\ufe4f]+",
    r"[\u3105-\u312f]+",
    KANJI_AND_KANA,
)
JAIS2_SPACES = _either(*(rf"\s{{{2**n}}}(?!\S)" for n in range(9, 1, -1)), r"\s{1,2}(?!\S)|\s")
CASED_WORDS = _cased_words(f"{CONTRACTION}?")

# By the names that `tokenizer.ggml.pre` may have.
_FAMILIES = {
    "default": PreTokenizer((r"[\p{P}$+<=>^~|]+", GPT2, NUMBER, "[0-9]{3}")),
    # GPT-2's pattern.
    "gpt-2 phi-2 mpt olmo jais trillion granite-docling exaone4 gigachat a.x-4.0 mellum "
    "modern-bert roberta-bpe jina-es jina-de jina-v1-en jina-v2-es jina-v2-de jina-v2-code": (
        PreTokenizer((GPT2,))
    ),
    "smollm starcoder refact command-r codeshell exaone minerva-7b mellum2": (
        PreTokenizer((DIGIT, GPT2))
    ),
    "falcon": PreTokenizer((r"[\p{P}$+<=>^~|`]+", GPT2, "[0-9]{3}")),
    "chameleon": PreTokenizer(
        (
            "<sentinel:[0-9]+>",
            "IMGIMG[A-I]{1,4}Z",
            r"[\t\n]| {4}| {2}",
            DIGIT,
            r"[\p{P}!-/:-@\[-`{-~]",
            GPT2,
        ),
        adds_bos=True,
    ),
    # GPT-4's.
    "llama3 llama-v3 llama-bpe falcon3 falcon-h1 lfm2 midm-2.0 jina-v5-nano": (
        PreTokenizer((LLAMA3,), ignore_merges=True, adds_bos=True)
    ),
    "glm4 glm5": PreTokenizer((LLAMA3,), ignore_merges=True),
    "dbrx smaug-bpe chatglm-bpe": PreTokenizer((LLAMA3,)),
    "qwen2 deepseek-r1-qwen kormo f2llmv2 domyn-edge megrez stablelm2 hunyuan solar-open grok-2 "
    "bailingmoe bailingmoe2 llada-moe": PreTokenizer((QWEN2,)),
    "qwen35": PreTokenizer(
        (_gpt4(letters=r"[\p{L}\p{M}]+", signs=r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*"),)
    ),
    "seed-coder": PreTokenizer((_gpt4(signs=SIGNS),)),
    "ufakzeka": PreTokenizer((QWEN2.removeprefix(f"{CONTRACTION}|"),)),
    "laguna": PreTokenizer((LINES, QWEN2)),
    "minicpm5": PreTokenizer((THREE_DIGITS, _gpt4(digits=NUMBER)), ignore_merges=True),
    "jais-2": PreTokenizer((_gpt4(digits=THREE_DIGITS, spaces=JAIS2_SPACES),)),
    "k2-horizon": PreTokenizer((_gpt4(r"[\p{L}\p{M}\u200c\u200d]+", THREE_DIGITS),)),
    "exaone-moe": PreTokenizer((_gpt4(r"\p{L}(?: ?\p{L}|\p{M})*", signs=SIGNS + r"[\r\n/]?"),)),
    # GPT-4o's.
    "gpt-4o llama4 kanana2 talkie minimax-m2": PreTokenizer((_gpt4o(THREE_DIGITS),)),
    "inkling2 granite-embed-multi-97m": PreTokenizer((_gpt4o(THREE_DIGITS),), ignore_merges=True),
    "tekken pixtral": PreTokenizer((_gpt4o(DIGIT, ""),), ignore_merges=True, adds_bos=True),
    "tekken-num3": PreTokenizer((_gpt4o(THOUSANDS, ""),), ignore_merges=True, adds_bos=True),
    "tiny_aya cohere2moe": PreTokenizer((THOUSANDS, _gpt4o(THREE_DIGITS))),
    "youtu": PreTokenizer((YOUTU_SCRIPTS, _gpt4o(DIGIT)), ignore_merges=True),
    "flint": PreTokenizer(
        (
            THREE_DIGITS,
            KANJI_AND_KANA,
            _either(CASED_WORDS, r" ?[\p{P}\p{S}]+[\r\n]*", LINE_ENDS, SPACES),
        )
    ),
    "kimi-k2": PreTokenizer(
        (
            _either(
                r"\p{Han}+",
                _cased_words(f"{CONTRACTION}?", without=r"\p{Han}"),
                THREE_DIGITS,
                SIGNS + r"[\r\n]*",
                LINE_ENDS,
                SPACES,
            ),
        )
    ),
    # DeepSeek's.
    "deepseek-llm": PreTokenizer(
        (r"[\r\n]", DEEPSEEK_LETTERS, DEEPSEEK_SIGNS, FINAL_SPACES, DEEPSEEK_SCRIPTS, NUMBER)
    ),
    "deepseek-coder": PreTokenizer(
        (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", DEEPSEEK_SCRIPTS, DIGIT)
    ),
    "deepseek-v3 hunyuan-dense hy_v4 joyai-llm": (
        PreTokenizer((THREE_DIGITS, KANJI_AND_KANA, _deepseek_v3()))
    ),
    "spark2_5": PreTokenizer(
        (THREE_DIGITS, KANJI_AND_KANA, _deepseek_v3(r" ?[\p{P}\p{S}]+|[\r\n]"), DIGIT)
    ),
    "afmoe": PreTokenizer((THOUSANDS, AFMOE_SCRIPTS, _deepseek_v3())),
    # BLOOM's.
    "bloom poro-chat gpt3-finnish": PreTokenizer((BLOOM,)),
    "viking": PreTokenizer((BLOOM, DIGIT)),
    # Those whose tokens may span several words.
    "superbpe": PreTokenizer((THOUSANDS,)),
    "zonos3": PreTokenizer((_either(THREE_DIGITS, r" ?[^\s\p{L}\p{N}]{2,}[\r\n/]*| +(?!\S)"),)),
    "gemma4 granite-embed-multi-311m": PreTokenizer((LINES,), adds_bos=True, byte_level=False),
    "sarvam-moe domyn-small": PreTokenizer((LINES,), byte_level=False),
}
PRE_TOKENIZERS = {name: pre for names, pre in _FAMILIES.items() for name in names.split()}
