"""SmolLM2's perplexity, and GPT-2 on the torch backend, against transformers."""

import re

import numpy as np
import pytest

import inferry
from tests.models.test_torch_backend import PROMPTS, greedy
from tests.support import PROSE, SMOL, download, twins

GPT2 = "openai-community/gpt2"


def test_perplexity_matches_transformers_and_q8_keeps_it(session, smol):
    text = PROSE[:20000]
    tokens = twins.reference_tokenizer(smol).encode(text)
    assert len(tokens) >= 4096
    scores = []
    for start in range(0, len(tokens) - 511, 512):
        window = tokens[start : start + 512]
        logprobs = twins.reference_logprobs(smol, window)
        scores += [logprobs[position, window[position + 1]] for position in range(256, 511)]
    exact = session.text(SMOL, quant="f32").perplexity(text)
    assert exact.scored_tokens == len(scores)
    assert exact.perplexity == pytest.approx(np.exp(-np.mean(scores)), rel=1e-4)
    assert session.text(SMOL).perplexity(text).perplexity == pytest.approx(
        exact.perplexity, rel=0.01
    )


def test_gpt2(session):
    folder, model = download(GPT2), session.text(GPT2)
    assert model.load().backend == "torch"
    expected = [greedy(folder, prompt, 16) for prompt in PROMPTS]
    settings = {"max_tokens": 16, "raw": True, "temperature": 0, "ignore_eos": True}
    assert [model.generate(prompt, **settings).tokens for prompt in PROMPTS] == expected
    assert [reply.tokens for reply in model.generate(PROMPTS, **settings)] == expected
    assert re.fullmatch(r" \d{4}", model.generate("It was", raw=True, regex=r" \d{4}").text)
    job = model.submit("Once", raw=True, max_tokens=1000, ignore_eos=True)
    next(event for event in job if isinstance(event, inferry.Update))
    job.cancel()
    assert job.result().stop_reason == "cancelled"
