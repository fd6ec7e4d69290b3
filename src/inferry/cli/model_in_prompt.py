"""`ollama run MODEL` is a habit, and `inferry run` reads every word as the prompt."""

import re
import shlex

from inferry.cli import terminal
from inferry.core.errors import InferryError

# Such as owner/model, model.gguf, ollama://model, phi:mini, llama3.2 and gpt-oss.
_SPELLED_AS_A_MODEL = re.compile(
    r"[\w.-]+/[\w.:@-]+|\S+\.gguf|(hf\.co/|ollama://|lmstudio://)\S+|[a-z][\w.-]*:\w[\w.-]*"
    r"|[a-z][a-z-]+\d[\w.-]*|(gpt|deepseek|mistral|phi|llama|qwen|gemma|granite)-[\w.-]+",
    re.IGNORECASE,
)
_FAMILIES = (
    "mistral",
    "mixtral",
    "llama",
    "codellama",
    "tinyllama",
    "llava",
    "gemma",
    "qwen",
    "phi",
)


def warn_of_model_in_prompt(words: list[str]) -> None:
    """Says so if a prompt's first word seems to be meant as the model."""
    first, *rest = words
    if len(first) > 200 or len(first.split()) != 1:
        return
    # `mistral is a wind` is a sentence, but `mistral "Why?"` is not.
    stands_apart = len(rest) <= 1
    is_model = _SPELLED_AS_A_MODEL.fullmatch(first) or (
        stands_apart and (first in _FAMILIES or _names_a_local_model(first))
    )
    if is_model:
        command = f"inferry run -m {shlex.quote(first)}"
        terminal.note(
            f"inferry: {first} is read as the prompt; put -m before a model's name: {command}"
        )


def _names_a_local_model(word: str) -> bool:
    from inferry.checkpoints import names

    try:
        return names.resolve(word) != word
    except InferryError:  # It fits several.
        return True
