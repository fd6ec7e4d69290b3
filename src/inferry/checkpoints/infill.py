"""The tokens with which a model fills in the middle of a file. Finding them needs no weights."""

from collections.abc import Collection
from dataclasses import dataclass, replace

from inferry.checkpoints.added_tokens import added_spellings
from inferry.checkpoints.folder import TOKENIZER, Checkpoint
from inferry.checkpoints.gguf.checkpoint import GgufCheckpoint
from inferry.checkpoints.gguf.vocabulary import CODE_ENDS, Vocabulary


@dataclass(frozen=True)
class InfillSyntax:
    """One model's markers, as its vocabulary spells them."""

    prefix: str
    suffix: str
    middle: str | None  # Without one, the suffix comes first, and the reply continues the prefix.
    repository: str | None = None  # It comes before a repository's name,
    file: str | None = None  # and this before each file's.
    ends: tuple[str, ...] = ()  # Beside the model's own end tokens.

    @property
    def markers(self) -> list[str]:
        markers = [self.prefix, self.suffix, self.middle, self.repository, self.file, *self.ends]
        return [marker for marker in markers if marker]


FAMILIES = [
    InfillSyntax("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen, CodeGemma.
    InfillSyntax("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder, Granite.
    InfillSyntax("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),  # SantaCoder.
    InfillSyntax("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),  # DeepSeek.
    InfillSyntax("▁<PRE>", "▁<SUF>", "▁<MID>"),  # CodeLlama.
    InfillSyntax("<PRE>", "<SUF>", "<MID>"),
    InfillSyntax("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),  # GLM.
    InfillSyntax("<|prefix|>", "<|suffix|>", "<|middle|>"),  # Falcon-H1.
    InfillSyntax("[PREFIX]", "[SUFFIX]", None),  # Codestral.
]
REPOSITORY_MARKERS = (
    "<|repo_name|>", "<|fim_repo|>", "<repo_name>", "<reponame>", "<fim-repo>", "<REPO>"
)  # fmt: skip
FILE_MARKERS = ("<|file_sep|>", "<file_sep>", "<|file_separator|>")
# A chat model may declare only the end of a turn, and still end code as its base model did.
TEXT_ENDS = (
    "<|endoftext|>", "<|end_of_text|>", "<eos>", "<｜end▁of▁sentence｜>", "▁<EOT>", "<EOT>"
)  # fmt: skip


def can_infill(checkpoint: Checkpoint) -> bool:
    return infill_syntax(checkpoint) is not None


def infill_syntax(checkpoint: Checkpoint) -> InfillSyntax | None:
    """None for a model that has no such tokens. It reads the vocabulary, so keep the answer."""
    if not checkpoint.has(TOKENIZER):
        return None
    if isinstance(checkpoint, GgufCheckpoint):
        return _from_gguf(checkpoint.read_vocabulary(without=("merges", "scores")))
    spellings = added_spellings(checkpoint)
    family = _family_among(spellings)
    return _completed(family, spellings) if family else None


def _from_gguf(vocabulary: Vocabulary) -> InfillSyntax | None:
    """The tokens that the file names come before those that are found by their spelling."""
    spellings = set(vocabulary.tokens)
    prefix, suffix, middle = vocabulary.named_infill_tokens()
    if prefix and suffix and middle:
        family: InfillSyntax | None = _family_among({prefix, suffix, middle})
        if family is None or family.prefix != prefix:
            family = InfillSyntax(prefix, suffix, middle)
    else:
        family = _family_among(spellings)
    if family is None:
        return None
    repository = vocabulary.spelling(vocabulary.fim_rep_token_id)
    file = vocabulary.spelling(vocabulary.fim_sep_token_id)
    return _completed(replace(family, repository=repository, file=file), spellings)


def _family_among(spellings: Collection[str]) -> InfillSyntax | None:
    for family in FAMILIES:
        if all(marker in spellings for marker in family.markers):
            return family
    return None


def _completed(family: InfillSyntax, spellings: Collection[str]) -> InfillSyntax:
    """The family's syntax, with those of the optional markers that the vocabulary has."""

    def present(markers: Collection[str]) -> list[str]:
        return [marker for marker in markers if marker in spellings]

    return replace(
        family,
        repository=family.repository or next(iter(present(REPOSITORY_MARKERS)), None),
        file=family.file or next(iter(present(FILE_MARKERS)), None),
        ends=tuple(present([*TEXT_ENDS, *sorted(CODE_ENDS)])),
    )
