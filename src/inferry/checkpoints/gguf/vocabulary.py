"""A GGUF file's vocabulary, and what its special tokens are for, as llama.cpp reads them."""

from typing import Literal

import msgspec

from inferry.checkpoints.gguf.pre_tokenizers import PRE_TOKENIZERS

NORMAL, UNKNOWN, CONTROL, USER_DEFINED = 1, 2, 3, 4  # The values of `token_type`.
# A file names one end token, and its makers' template may use another.
REPLY_ENDS = frozenset([
    "<|im_end|>", "<|ifm|im_end|>", "<|endoftext|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>",
    "<|eot|>", "<|end|>", "<|return|>", "<|call|>", "<|calls|>", "<|flush|>", "<end_of_turn>",
    "<end_of_utterance>", "<eos>", "<turn|>", "<|tool_response>", "</s>", "<EOT>", "_<EOT>",
    "[EOT]", "[EOS]", "[e~[", "<｜end▁of▁sentence｜>",
])  # fmt: skip
# A model that fills in code ends with padding, or by beginning another repository or file.
CODE_ENDS = frozenset([
    "<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]", "<|fim_repo|>", "<|repo_name|>",
    "<fim-repo>", "<REPO>", "<reponame>", "<|file_sep|>",
])  # fmt: skip
# A model that has one of these pairs closes each part of its reply with <|end|>, and goes on.
HARMONY_ENDS = ({"<|return|>", "<|call|>"}, {"<|flush|>", "<|calls|>"})
# Surya 2.5's file has this for <|im_end|>. In the prompts that it learnt, the token ".<" takes the
# marker's first character, and llama.cpp would find the marker first. We cut text as in training.
RENAMED_END = "<|im_end!>"
# By the kind of tokenizer, for the keys that a file leaves out.
USUAL_IDS = {
    "llama": {"unknown_token_id": 0, "bos_token_id": 1, "eos_token_id": 2},
    "t5": {"padding_token_id": 0, "eos_token_id": 1, "unknown_token_id": 2},
    "bert": {"unknown_token_id": 100, "bos_token_id": 101, "seperator_token_id": 102},
}


class Vocabulary(msgspec.Struct, kw_only=True):
    """A GGUF file's tokenizer. The fields are its keys under `tokenizer.ggml`."""

    model: str
    pre: str = ""
    tokens: list[str]
    token_type: list[int] = []
    scores: list[float] = []
    merges: list[str] = []
    precompiled_charsmap: list[int] = []
    bos_token_id: int | None = None
    eos_token_id: int | None = None
    eot_token_id: int | None = None
    eom_token_id: int | None = None
    fim_pre_token_id: int | None = None
    fim_suf_token_id: int | None = None
    fim_mid_token_id: int | None = None
    prefix_token_id: int | None = None  # Older files have these three in place of those.
    suffix_token_id: int | None = None
    middle_token_id: int | None = None
    fim_pad_token_id: int | None = None
    fim_rep_token_id: int | None = None
    fim_sep_token_id: int | None = None
    unknown_token_id: int | None = None
    padding_token_id: int | None = None
    seperator_token_id: int | None = None  # So the format spells it.
    add_bos_token: bool | None = None
    add_eos_token: bool | None = None
    add_space_prefix: bool | None = None
    remove_extra_whitespaces: bool = False
    lowercase: bool = msgspec.field(default=True, name="normalizer.lowercase")
    strip_accents: bool | None = msgspec.field(default=None, name="normalizer.strip_accents")
    prepend_scheme: Literal["never", "first", "always"] = msgspec.field(
        default="never", name="metaspace.prepend_scheme"
    )

    def __post_init__(self) -> None:
        for values in (self.token_type, self.scores):
            if values and len(values) != len(self.tokens):
                raise ValueError("its lists of tokens, types and scores differ in length")
        self.token_type = self.token_type or [NORMAL] * len(self.tokens)
        if self.spelling(self.eos_token_id) == RENAMED_END and "<|im_end|>" not in self.tokens:
            self.tokens[self.tokens.index(RENAMED_END)] = "<|im_end|>"
        if self.model == "gemma4":
            self.pre = "gemma4"
        for key, token in USUAL_IDS.get(self.model, {}).items():
            if self.spelling(getattr(self, key)) is None:
                setattr(self, key, token)

        # Some exporters give the tokens that shape a chat the type of ordinary text.
        markers = self._ends_by_spelling()
        if "<start_of_turn>" in self.tokens:
            markers.append(self.tokens.index("<start_of_turn>"))
        if self.first_token is not None and self.tokens[self.first_token][0] in "<[":
            markers.append(self.first_token)
        for token in markers:
            self.token_type[token] = CONTROL

    def spelling(self, token: int | None) -> str | None:
        if token is None or not 0 <= token < len(self.tokens):
            return None
        return self.tokens[token]

    @property
    def first_token(self) -> int | None:
        """The BOS token, if every text begins with it."""
        adds = self.add_bos_token
        if self.pre == "gemma4" or self.model == "bert":  # Gemma 4's first files wrongly say no.
            adds = True
        elif adds is None and self.model == "gpt2":
            adds = self.pre in PRE_TOKENIZERS and PRE_TOKENIZERS[self.pre].adds_bos
        elif adds is None:
            adds = self.model == "llama"
        return self.bos_token_id if adds and self.spelling(self.bos_token_id) else None

    @property
    def last_token(self) -> int | None:
        """The token that every text ends with, if there is one."""
        token = self.eos_token_id
        adds = self.model == "t5" if self.add_eos_token is None else self.add_eos_token
        if self.model == "bert":
            token, adds = self.seperator_token_id, True
        return token if adds and self.spelling(token) else None

    def roles(self) -> dict[str, str | None]:
        """The special tokens, as tokenizer_config.json names them."""
        return {
            "bos_token": self.spelling(self.bos_token_id),
            "eos_token": self.spelling(self.eos_token_id),
            "unk_token": self.spelling(self.unknown_token_id),
            "pad_token": self.spelling(self.padding_token_id),
        }

    def named_infill_tokens(self) -> tuple[str | None, str | None, str | None]:
        """The markers of a prefix, a suffix and a middle, where the file names them."""
        return (
            self.spelling(self.fim_pre_token_id) or self.spelling(self.prefix_token_id),
            self.spelling(self.fim_suf_token_id) or self.spelling(self.suffix_token_id),
            self.spelling(self.fim_mid_token_id) or self.spelling(self.middle_token_id),
        )

    def end_tokens(self) -> list[int]:
        """The tokens that end a reply: those that the file names, and those spelled like one."""
        named = [self.eos_token_id, self.eot_token_id, self.eom_token_id]
        named += [self.fim_pad_token_id, self.fim_rep_token_id, self.fim_sep_token_id]
        ends = [token for token in named if token is not None and self.spelling(token)]
        ends = list(dict.fromkeys(ends + self._ends_by_spelling()))
        spellings = {self.tokens[token] for token in ends}
        if any(pair <= spellings for pair in HARMONY_ENDS):
            return [token for token in ends if self.tokens[token] != "<|end|>"]
        return ends

    def _ends_by_spelling(self) -> list[int]:
        spellings = REPLY_ENDS | CODE_ENDS
        if self.pre == "flint":
            spellings |= {"<|user|>", "<|observation|>"}
        found = {piece: token for token, piece in enumerate(self.tokens) if piece in spellings}
        if "</s>" in found and self._is_html_tag(found["</s>"]):
            del found["</s>"]
        return list(found.values())

    def _is_html_tag(self, token: int) -> bool:
        """Qwen has </s> as ordinary text, and Gemma has it among the other tags of HTML."""
        kind = self.token_type[token]
        return kind == NORMAL or (kind == USER_DEFINED and "</b>" in self.tokens)
