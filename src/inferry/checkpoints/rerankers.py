"""Language models that rank by a verdict: how much likelier they find "yes" than "no"."""

import msgspec

from inferry.checkpoints import recipe
from inferry.checkpoints.folder import CONFIG, Checkpoint
from inferry.checkpoints.gguf.checkpoint import GgufCheckpoint
from inferry.checkpoints.tokenizer import Tokenizer
from inferry.core.errors import CheckpointError, UnsupportedModelError

# Qwen3-Reranker's prompt, as it was trained.
QWEN3_RULE = (
    "Judge whether the Document meets the requirements based on the Query and the Instruct "
    'provided. Note that the answer can only be "yes" or "no".'
)
QWEN3_INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"
QWEN3_TEMPLATE = (
    f"<|im_start|>system\n{QWEN3_RULE}<|im_end|>\n"
    "<|im_start|>user\n<Instruct>: {instruction}\n<Query>: {query}\n"
    "<Document>: {document}<|im_end|>\n"
    "<|im_start|>assistant\n<think>\n\n</think>\n\n"
)


class LogitScore(msgspec.Struct, frozen=True):
    """The sentence-transformers module that names the two tokens."""

    true_token_id: int
    false_token_id: int | None = None


def verdict_tokens(checkpoint: Checkpoint) -> tuple[int, int]:
    """The tokens for "yes" and for "no"."""
    for module in recipe.read_modules(checkpoint):
        if module.kind == "LogitScore":
            score = checkpoint.within(module.path).read_json(CONFIG, LogitScore)
            if score.false_token_id is None:
                raise UnsupportedModelError(f"{checkpoint.source} scores by a single token's logit")
            return score.true_token_id, score.false_token_id
    tokenizer = Tokenizer(checkpoint)
    yes, no = tokenizer.token_id("yes"), tokenizer.token_id("no")
    if yes is None or no is None:
        raise CheckpointError(f'the tokenizer of {checkpoint.source} lacks "yes" or "no"')
    return yes, no


def template_of(checkpoint: Checkpoint) -> str | None:
    """The prompt, with `{query}`, `{document}` and perhaps `{instruction}`; or None if unknown."""
    if isinstance(checkpoint, GgufCheckpoint):
        template = checkpoint.encoder.rerank_template or QWEN3_TEMPLATE
        if template.count("{query}") != 1 or template.count("{document}") != 1:
            return None
        return template.replace(QWEN3_INSTRUCTION, "{instruction}", 1)
    own = str(checkpoint.read_optional("tokenizer_config.json").get("chat_template"))
    if checkpoint.has("chat_template.jinja"):
        own = checkpoint.read_text("chat_template.jinja")
    # A model with no modules is known by its name, and has only the template of a chat.
    is_qwen3s = QWEN3_RULE in own or not recipe.read_modules(checkpoint)
    return QWEN3_TEMPLATE if is_qwen3s else None


def default_instruction(checkpoint: Checkpoint) -> str:
    prompts = recipe.read_prompts(checkpoint)
    return prompts.prompts.get(prompts.default_prompt_name or "") or QWEN3_INSTRUCTION
