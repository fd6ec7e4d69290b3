"""What an encoder asks of the memory budget. benchmarks/encoders.py measures its real peak."""

import pytest

import inferry
from inferry.core.cache_layout import CacheGroup, CacheLayout
from inferry.core.options import ModelOptions
from inferry.service.budget import Budget
from inferry.service.wire import Needs
from tests.support import embedders, twins


def test_an_embedder_fits_beside_a_chat_model_whose_context_the_budget_has_cut(tmp_path, bert):
    chat = twins.save(tmp_path, "llama", max_position_embeddings=2**24)
    with inferry.Session(memory="600MB") as session:
        assert session.text(chat, threads=1).load().context < 2**24
        session.pipeline("feature-extraction", bert["embedder"], threads=1)("Hi")
        assert len(session.status().workers) == 2


def test_a_spare_cache_leaves_room_for_an_embedder():
    budget = Budget(900 * 2**20, reclaim=lambda size: None)
    cache = CacheLayout(32, 2**20, [CacheGroup("full")])
    chat = Needs(150 * 2**20, 0, cache=cache, max_context=8192)
    grant = budget.plan("chat", chat, ModelOptions.of("chat", {}), threads=1)
    budget.change_workers(grant.size)
    assert grant.context == 8192
    assert budget.room_for_workers > 151 * 2**20  # What MiniLM reserves.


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
