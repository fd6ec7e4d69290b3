"""What an encoder asks of the memory budget. benchmarks/encoders.py measures its real peak."""

import pytest

import inferry
from tests.support import embedders, twins


def test_an_embedder_fits_beside_a_chat_model_whose_context_the_budget_has_cut(tmp_path, bert):
    chat = twins.save(tmp_path, "llama", max_position_embeddings=2**24)
    with inferry.Session(memory="600MB") as session:
        assert session.text(chat, threads=1).load().context < 2**24
        session.pipeline("feature-extraction", bert["embedder"], threads=1)("Hi")
        assert len(session.status().workers) == 2


def test_a_text_that_the_budget_cannot_hold_is_refused_and_the_next_one_runs(tmp_path):
    tokenizer = embedders.make_tokenizer("modernbert")
    tokenizer.model_max_length = 2**15
    embedders.save(tmp_path, "modernbert", tokenizer=tokenizer, max_position_embeddings=2**15)
    with inferry.Session(memory="110MB") as session:
        embed = session.pipeline("feature-extraction", tmp_path, threads=1)
        with pytest.raises(inferry.MemoryBudgetError, match=r"a text of 30002 tokens needs"):
            embed("~" * 30000)
        assert embed(["~" * 2000] * 3)[2] == pytest.approx(embed("~" * 2000))
        assert session.status().budget.request_bytes == 0
