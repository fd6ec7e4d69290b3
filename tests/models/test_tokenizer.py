"""Added tokens, against the tokenizers library."""

import pytest
import tokenizers

from inferry.checkpoints import hub
from inferry.checkpoints.tokenizer import Quoter, Tokenizer
from tests.support import twins

KINDS = ["bytes", "sentencepiece"]


def with_added(folder, kind, added):
    """Our tokenizer and the library's, from one tokenizer.json."""
    twins.make_tokenizer(kind, added=added).save_pretrained(folder)
    reference = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    return Tokenizer(hub.open_folder(str(folder))), reference


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("spelling", ["▁▁▁", "\n\n\n", "<td>", "<｜tool▁sep｜>"])
def test_an_added_token_has_the_bytes_that_it_decodes_to(tmp_path, kind, spelling):
    added = [tokenizers.AddedToken(spelling, normalized=False)]
    ours, reference = with_added(tmp_path, kind, added)
    tokens = [reference.token_to_id(piece) for piece in ("a", spelling, "b")]
    text = b"".join(ours.token_bytes(token) for token in tokens).decode()
    assert text == reference.decode(tokens)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("normalized", [False, True])
@pytest.mark.parametrize("marker", ["<|call|>", "<｜call｜>"])
def test_a_quoted_marker_is_encoded_as_if_it_were_no_token(tmp_path, kind, normalized, marker):
    word = tokenizers.AddedToken("zebra", normalized=True)
    added = [word, tokenizers.AddedToken(marker, normalized=normalized)]
    ours, reference = with_added(tmp_path / "with", kind, added)
    _, without_marker = with_added(tmp_path / "without", kind, [word])
    text = f"a zebra says {marker} b"

    unquoted = ours.encode(text, add_special_tokens=False).ids
    assert reference.token_to_id(marker) in unquoted
    quoted = ours.encode(Quoter([marker])(text), add_special_tokens=False).ids
    assert quoted == without_marker.encode(text, add_special_tokens=False).ids
    assert reference.token_to_id("zebra") in quoted
