"""Results of the batch client that no model gave."""

from inferry.batch import Result


def finished_reply(text, logprobs=None):
    """As if a model had said this, and then stopped."""
    return Result(
        text=text,
        token_count=0,
        logprobs=logprobs,
        finish_reason="stop",
        tries=1,
        error=None,
        metadata=None,
    )
