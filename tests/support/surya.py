"""Tokenizers of the two kinds that Surya has, and pages in its two formats."""

import tokenizers
import transformers
from transformers.convert_slow_tokenizer import bytes_to_unicode

from tests.support.vocabularies import CONTROL, NORMAL, USER_DEFINED

SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<unk>"]
VISION = ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>"]
CHARACTERS = [*map(chr, range(32, 127)), *"\n\téü東京привет한국어▁Ġ•"]
TAGS = ["<p>", "</p>", "<td>", "<tr>", "\\frac"]
LAYOUT = [
    "<|Text|>",
    "<|Section-Header|>",
    "<|Table|>",
    "<|box|>",
    *(f"<|{n}|>" for n in range(1001)),
]
UNITS = [".<", "the ", "ing", "é ", '": "']
TEMPLATE = """{%- for message in messages %}<|im_start|>{{ message.role }}
{% if message.content is string %}{{ message.content }}{% else %}
{%- for part in message.content %}
{%- if part.type == "text" %}{{ part.text }}{% else %}<|vision_start|><|image_pad|><|vision_end|>
{%- endif %}{% endfor %}{% endif %}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""

HTML_PAGE = (
    '<div data-bbox="100 50 600 90" data-label="Section-Header"><h2>Tides</h2></div>\n'
    '<div data-bbox="100 100 900 400" data-label="Text">'
    "<p>The café has <math>x^2</math> seats.</p></div>"
)
COMPACT_PAGE = (
    "<|Section-Header|><|100|><|50|><|600|><|90|><h2>Tides</h2>"
    "<|Text|><|100|><|100|><|900|><|400|><p>The café has <math>x^2</math> seats.</p>"
)


def make_tokenizer(version):
    """A token a character. Version 2.5 adds longer units, and tokens for labels and boxes."""
    vocabulary = {piece: token for token, piece in enumerate(SPECIAL + VISION + CHARACTERS)}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Split(tokenizers.Regex(r"[\s\S]"), "isolated")
    core.decoder = tokenizers.decoders.Fuse()
    core.add_special_tokens(SPECIAL + VISION + (LAYOUT if version == "2.5" else []))
    units = TAGS + (UNITS if version == "2.5" else [])
    core.add_tokens([tokenizers.AddedToken(unit, normalized=False) for unit in units])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<|im_end|>", unk_token="<unk>", chat_template=TEMPLATE
    )


def gguf_keys(tokenizer, version):
    """The vocabulary as Surya's own build script leaves it in a GGUF file."""
    alphabet = bytes_to_unicode()
    tokens, kinds = [], []
    for token in range(len(tokenizer)):
        piece = tokenizer.convert_ids_to_tokens(token)
        if added := tokenizer.added_tokens_decoder.get(token):
            kinds.append(CONTROL if added.special else USER_DEFINED)
        else:
            kinds.append(NORMAL)
            piece = "".join(alphabet[byte] for byte in piece.encode())
        tokens.append("<|im_end!>" if (piece, version) == ("<|im_end|>", "2.5") else piece)
    return {
        "model": "gpt2",
        "pre": "default",
        "tokens": tokens,
        "token_type": kinds,
        "merges": ["a a"],
        "eos_token_id": 2,
        "unknown_token_id": 3,
    }
