"""Fill in the middle, by `suffix` and by llama.cpp's route."""

import pytest

from tests.support import PROSE, specification

INFILL = "/infill"
GAP = {"input_prefix": "def f():\n", "prompt": "    x", "input_suffix": "\n    return x\n"}
FILLED = "<|fim_prefix|>def f():\n    x<|fim_suffix|>\n    return x\n<|fim_middle|>"
TIMINGS = [
    f"timings/{stage}_{figure}"
    for stage in ("prompt", "predicted")
    for figure in ("n", "ms", "per_token_ms", "per_second")
]
# What llama.vim adds to a gap.
LLAMA_VIM = {
    "id_slot": 0,
    "input_extra": [{"text": "import os\n", "time": [1, 2], "filename": "a.py"}],
    "n_predict": 128,
    "stop": [],
    "n_indent": 4,
    "top_k": 40,
    "top_p": 0.9,
    "stream": False,
    "samplers": ["top_k", "top_p", "infill"],
    "cache_prompt": True,
    "t_max_prompt_ms": 500,
    "t_max_predict_ms": 60000,
    "response_fields": ["content", *TIMINGS, "truncated", "tokens_cached"],
}


def test_a_suffix_and_infill_make_one_prompt(agent):
    server, model = agent
    model.will_say(" = 1<|file_sep|>more")
    prefix = GAP["input_prefix"] + GAP["prompt"]
    completion = server.post("/v1/completions", prompt=prefix, suffix=GAP["input_suffix"]).json()
    specification.validate(completion, "CreateCompletionResponse")
    whole = server.post(INFILL, **GAP).json()
    *pieces, last = server.events(INFILL, **GAP)
    streamed = "".join(piece["content"] for piece in pieces)
    assert completion["choices"][0]["text"] == whole["content"] == streamed == " = 1"
    assert (whole["stop_type"], last["stop_type"], last["stop"]) == ("eos", "eos", True)
    assert whole["tokens_evaluated"] == len(model.prompts[1].tokens)
    assert {prompt.text.endswith(FILLED) for prompt in model.prompts} == {True}


def test_what_llama_vim_sends(agent):
    server, model = agent
    model.will_say(" = 1\n    y = 2\n  z = 3\n")
    response = server.post(INFILL, **GAP, **LLAMA_VIM)
    assert response.headers["X-Inferry-Ignored-Fields"] == "id_slot, samplers, t_max_prompt_ms"
    assert response.text.startswith('{"content":"')  # The plugin looks for that before it parses.
    reply = response.json()
    assert reply["content"] == " = 1\n    y = 2\n  "
    assert set(TIMINGS) < set(reply) <= set(LLAMA_VIM["response_fields"])
    assert "<|file_sep|>a.py\nimport os\n" in model.prompts[0].text


def test_a_request_for_no_tokens_warms_the_cache(agent):
    server, model = agent
    model.will_say(" = 1")
    extra = {"input_extra": [{"text": PROSE[:2000], "filename": "warm.py"}]}
    warming = server.post(INFILL, input_prefix="", input_suffix="", n_predict=0, **extra).json()
    assert (warming["content"], warming["tokens_predicted"]) == ("", 0)
    timings = server.post(INFILL, **GAP, **extra).json()["timings"]
    assert timings["cache_n"] > 0.9 * warming["tokens_evaluated"]


@pytest.mark.parametrize(
    ("fields", "content", "stop_type"),
    [
        ({"t_max_predict_ms": 1e-6}, " = 1 + 2\n", "limit"),
        ({"stop": ["+"]}, " = 1 ", "word"),
        ({"n_indent": 1}, " = 1 + 2\n", "limit"),
    ],
)
def test_a_reply_ends_at_its_limits(agent, fields, content, stop_type):
    server, model = agent
    model.will_say(" = 1 + 2\n" + "y = 2\n" * 5000)
    reply = server.post(INFILL, **GAP, **fields).json()
    assert (reply["content"], reply["stop_type"]) == (content, stop_type)
    assert reply["tokens_predicted"] < 5000


@pytest.mark.parametrize(
    ("path", "body", "param"),
    [
        (INFILL, GAP, "input_prefix"),  # This model has no tokens for it.
        (INFILL, {"input_prefix": ""}, "input_suffix"),
        (INFILL, GAP | {"n": 2}, "n"),
        (INFILL, GAP | {"input_extra": [{"text": ""}] * 3000}, "input_extra"),
        ("/v1/completions", {"prompt": "a", "suffix": "b"}, "suffix"),
        ("/v1/completions", {"prompt": [1], "suffix": "b"}, "prompt"),
        ("/v1/completions", {"prompt": "a", "suffix": "b", "echo": True}, "echo"),
    ],
)
def test_a_bad_request_is_a_400_that_names_the_field(server, path, body, param):
    response = server.post(path, **body)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)
