"""What turning a request's text into tokens may take, so that the budget can be asked first."""

from inferry.core import requests, tasks

# The most memory that was measured for a byte of text, which is where each byte is a token and a
# word. The details are Python objects, in the worker and again with the caller.
TOKENIZING_COST = 350
DETAILS_COST = 750
DETOKENIZING_COST = 100  # For a token.
ALLOWANCE = 64 * 2**20  # A worker's overhead covers this much, since long texts take turns.
PIPELINE_ALLOWANCE = 8 * 2**20  # An encoder's worker reserves less.


def tokenizing_bytes(request: requests.Request | None, encoded_size: int) -> int:
    """A generation or a count needs none: the worker goes through a long prompt in slices."""
    size = 0
    match request:
        case requests.TokenizeRequest(count_only=False):
            text_size = encoded_size - sum(len(image.data) for image in requests.images_of(request))
            size = text_size * (DETAILS_COST if request.details else TOKENIZING_COST)
        case requests.DetokenizeRequest():
            size = len(request.tokens) * DETOKENIZING_COST
        case requests.PipelineRequest():
            size = max(map(_text_size, request.inputs), default=0) * TOKENIZING_COST
            return max(0, size - PIPELINE_ALLOWANCE)
    return max(0, size - ALLOWANCE)


def _text_size(given: tasks.Input) -> int:
    """The most bytes of an input that are tokenized at once."""
    match given:
        case str():
            return len(given.encode())
        case tasks.Pair():
            return _text_size(given.first) + _text_size(given.second)
        case tasks.Words():
            return sum(map(_text_size, given.words))
        case tasks.Ranking():
            return _text_size(given.query) + max(map(_text_size, given.documents), default=0)
    return 0
