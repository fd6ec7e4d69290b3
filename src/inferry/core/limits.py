"""Every limit on input, in one place."""

import msgspec

from inferry.core import checks
from inferry.core.errors import LimitError

MOST_SEQUENCES = 64  # In one model's batch. More wait their turn.
FULL_WINDOW = 2 * MOST_SEQUENCES  # A batch, and the jobs that take its places at once.


class Limits(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The bounds on requests, files and waiting. Each is a whole number of at least 1."""

    body_bytes: int = 64 * 2**20
    body_values: int = 2**21
    json_depth: int = 64
    n: int = 64
    prompts: int = 2048
    choices: int = 2048
    messages: int = 8192
    tools: int = 1024
    stop_strings: int = 64
    stop_characters: int = 1024
    top_logprobs: int = 20
    grammar_characters: int = 2**20
    grammar_rules: int = 2048
    tokenize_characters: int = 2**20
    detokenize_bytes: int = 2**24
    inputs: int = 2048
    input_tokens: int = 2**21
    output_values: int = 2**26
    images: int = 32
    image_pixels: int = 150_000_000
    image_side: int = 2048
    image_steps: int = 1000
    loras: int = 16
    image_url_seconds: int = 3600
    image_url_bytes: int = 2**30
    document_pages: int = 10_000
    render_seconds: int = 60
    render_bytes: int = 2**31
    file_bytes: int = 512 * 2**20
    stored_bytes: int = 16 * 2**30
    stored_files: int = 10_000
    stored_response_bytes: int = 2**30
    stored_response_seconds: int = 30 * 24 * 3600
    queued_jobs: int = 1024
    connections: int = 4096
    client_seconds: int = 60
    idle_connection_seconds: int = 620
    fetches_per_host: int = 8
    stall_seconds: int = 600
    packed_cache_bytes: int = 64 * 2**30
    disk_cache_bytes: int = 16 * 2**30
    disk_cache_seconds: int = 24 * 3600

    def __post_init__(self) -> None:
        for name in self.__struct_fields__:
            checks.integer(name, getattr(self, name), 1, 2**62)

    def with_flags(self, flags: list[str]) -> "Limits":
        """A copy with the changes that command-line flags give, each as `NAME=N`."""
        values = msgspec.structs.asdict(self)
        for flag in flags:
            name, _, value = flag.partition("=")
            checks.one_of("a limit", name, values)
            values[name] = int(value) if value.isdecimal() and len(value) < 20 else value
        return checks.record("", values, Limits)

    def describe(self, limit: str) -> str:
        return f"the limit {limit} is {getattr(self, limit):,}"

    def enforce(self, limit: str, amount: int, param: str, unit: str = "") -> None:
        """Raises `LimitError` if `param`, which has `amount` of `unit`, is past the named limit."""
        if amount > getattr(self, limit):
            found = f"has {amount:,} {unit}" if unit else f"is {amount:,}"
            raise LimitError(f"{param} {found}, and {self.describe(limit)}", param=param)
