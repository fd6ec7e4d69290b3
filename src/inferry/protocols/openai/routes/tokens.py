"""Raw logits, and the tokenizer in vLLM's shapes."""

import struct
from collections.abc import AsyncIterator

import msgspec
from starlette.responses import Response

from inferry.core import checks, requests
from inferry.core.results import Detokenization, ModelInfo, Tokenization
from inferry.protocols.base import Route
from inferry.protocols.call import Call
from inferry.protocols.openai.bodies import DetokenizeBody, LogitsBody, TokenizeBody
from inferry.protocols.openai.translation import read_prompt
from inferry.protocols.responses import Stream, json_response

PIECE_BYTES = 2**18
BINARY = "application/octet-stream"
DETAILS = ("pieces", "offsets", "word_ids", "type_ids", "attention_mask", "special_tokens_mask")


async def logits(call: Call) -> Response:
    """A safetensors file: float32 `logits` (positions × vocabulary), and the prompt's `tokens`."""
    body = await call.read(LogitsBody)
    positions = None if body.positions is None else checks.positions(body.positions)
    request = requests.LogitsRequest(await call.compute(lambda: read_prompt(body)), positions)
    job = await call.submit(body.model, request, "logits")
    await call.wait(job)
    shape, data = job.logits()

    # Written here, because the library would hold a second copy of what may be gigabytes.
    tokens = struct.pack(f"<{len(shape.tokens)}q", *shape.tokens)
    middle = len(tokens)
    end = middle + len(data)
    header = msgspec.json.encode(
        {
            "tokens": {"dtype": "I64", "shape": [len(shape.tokens)], "data_offsets": [0, middle]},
            "logits": {
                "dtype": "F32",
                "shape": [shape.rows, shape.vocab_size],
                "data_offsets": [middle, end],
            },
        }
    )
    header += b" " * (-len(header) % 8)

    async def pieces() -> AsyncIterator[bytes]:
        yield struct.pack("<Q", len(header)) + header + tokens
        for start in range(0, len(data), PIECE_BYTES):
            yield data[start : start + PIECE_BYTES]

    return Stream(pieces(), BINARY, {"Content-Length": str(8 + len(header) + end)})


async def tokenize(call: Call) -> Response:
    """Token ids of a prompt or of messages. `details` adds pieces, offsets, word ids and masks."""
    body = await call.read(TokenizeBody)
    prompt = await call.compute(lambda: read_prompt(body))
    request = requests.TokenizeRequest(
        prompt, body.details or body.return_token_strs, body.text_pair
    )
    result = await call.ask(body.model, request, Tokenization)
    reply = {
        "count": len(result.tokens),
        "max_model_len": result.context,
        "tokens": result.tokens,
        "token_strs": result.pieces if body.return_token_strs else None,
    }
    if body.details:
        reply |= {name: getattr(result, name) for name in DETAILS}
    return json_response(reply)


async def detokenize(call: Call) -> Response:
    """The text of token ids."""
    body = await call.read(DetokenizeBody)
    tokens = await call.compute(lambda: checks.token_ids("tokens", body.tokens))
    result = await call.ask(body.model, requests.DetokenizeRequest(tokens), Detokenization)
    return json_response({"prompt": result.text})


async def tokenizer_info(call: Call) -> Response:
    """The special tokens and the chat template of the model that `?model=` names."""
    model = call.query_params.get("model")
    info = await call.ask(model, requests.DescribeRequest(), ModelInfo)
    if info.tokenizer is None:
        checks.refuse("model", "one that reads text", model)
    return json_response(
        {
            "tokenizer_class": info.tokenizer.tokenizer_class,
            "chat_template": info.tokenizer.chat_template,
            "model_max_length": info.context,
            "vocab_size": info.vocab_size,
            **info.tokenizer.special_tokens,
        }
    )


ROUTES = [
    Route("POST", "/v1/logits", logits, LogitsBody, produces=(BINARY,)),
    Route("POST", "/tokenize", tokenize, TokenizeBody),
    Route("POST", "/detokenize", detokenize, DetokenizeBody),
    Route("GET", "/tokenizer_info", tokenizer_info),
]
