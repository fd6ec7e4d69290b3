import enum
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

PANEL: int
GROUP: int
BLOCK_TOKENS: int
MOST_TAPS: int
OWN_PAGE_PADDING: int

def head_bytes(head_size: int, bits: int) -> int: ...
def delta_state_bytes(key_size: int, value_size: int) -> int: ...
def instruction_sets() -> list[str]: ...
def quantize(
    instruction_set: str,
    pool: Pool,
    weights: NDArray[np.float32],
    importance: NDArray[np.float32],
    bits: int,
    codes: NDArray[np.uint8],
    scales: NDArray[np.uint16],
) -> None: ...
def quantize_words(
    instruction_set: str,
    weights: NDArray[np.float32],
    words: NDArray[np.int16],
    scales: NDArray[np.float32],
) -> None: ...
def draw(weights: NDArray[np.float32], share: float) -> int: ...
def spin(instruction_set: str, pool: Pool, bytes: bool, tasks: int, rounds: int) -> int: ...
def read_memory(instruction_set: str, pool: Pool, rows: NDArray[np.float32]) -> float: ...

class Activation(enum.Enum):
    NONE = 0
    GELU = 1
    GELU_TANH = 2
    RELU = 3
    RELU_SQUARED = 4
    SILU = 5
    TANH = 6
    SIGMOID = 7
    CAPPED_SWISH = 8
    CLAMPED_PLUS_ONE = 9

class Combination(enum.Enum):
    ADD = 0
    MULTIPLY = 1
    SCALE_ROWS = 2

class Number(enum.Enum):
    float16 = 0
    bfloat16 = 1
    float32 = 2

class Coding(enum.Enum):
    floats = 0
    words = 1
    codes = 2

class Format:
    def __init__(
        self,
        coding: Coding,
        number: Number,
        bits: int,
        zero_point: int,
        block: int,
        sub_block: int,
        offsets: bool,
        nibbles: bool,
        row_scaled_input: bool,
        levels: Sequence[int],
        /,
    ) -> None: ...
    def sizes(self, rows: int, columns: int, /) -> tuple[int, int]: ...

class Pool:
    active: int
    def __init__(self, threads: int) -> None: ...
    @property
    def threads(self) -> int: ...

class Matrix:
    def __init__(
        self,
        format: Format,
        rows: int,
        columns: int,
        data: NDArray[np.uint8],
        scales: NDArray[np.uint8],
    ) -> None: ...

class CachePart:
    def __init__(
        self,
        pool: NDArray[np.uint8],
        group: int,
        pages_per_block: int,
        page_in_block: int,
        offset: int,
        bytes: int,
    ) -> None: ...

class Norm:
    def __init__(
        self, weight: NDArray[np.float32], epsilon: float, bias: NDArray[np.float32] | None = None
    ) -> None: ...

class Mixture:
    def __init__(self, routing: int, experts: int, chosen: int) -> None: ...

class Plan:
    def __init__(self, instruction_set: str, tensors: int) -> None: ...
    def embed(
        self,
        label: str,
        output: int,
        matrix: Matrix,
        has_gaps: bool = False,
        residual: int = -1,
        ids: int = -1,
    ) -> None: ...
    def normalize(
        self, label: str, output: int, input: int, norm: Norm, group: int = 1
    ) -> None: ...
    def join_rows(
        self, label: str, output: int, input: int, size: int, group: int, norm: Norm | None = None
    ) -> None: ...
    def add_supplied(
        self, label: str, output: int, input: int, supplied: int, part: int
    ) -> None: ...
    def select(self, label: str, output: int, input: int) -> None: ...
    def rotary_table(
        self,
        label: str,
        output: int,
        frequencies: NDArray[np.float32],
        scale: float,
        axes: Sequence[int] = (),
    ) -> None: ...
    def linear(
        self,
        label: str,
        output: int,
        input: int,
        parts: Sequence[Matrix],
        factor: int = -1,
        residual: int = -1,
        norm: Norm | None = None,
        bias: NDArray[np.float32] | None = None,
        activation: Activation = ...,
        gated: bool = False,
        up_activation: Activation = ...,
    ) -> None: ...
    def route(
        self,
        label: str,
        output: int,
        input: int,
        chosen: int,
        scales: NDArray[np.float32],
        sigmoid: bool = False,
        normalizes: bool = True,
        choice_bias: NDArray[np.float32] | None = None,
    ) -> None: ...
    def expert_linear(
        self,
        label: str,
        output: int,
        input: int,
        matrix: Matrix,
        mixture: Mixture,
        reads_slots: bool,
        factor: int = -1,
        norm: Norm | None = None,
        bias: NDArray[np.float32] | None = None,
        activation: Activation = ...,
        gated: bool = False,
        up_activation: Activation = ...,
    ) -> None: ...
    def mix_experts(
        self, label: str, output: int, input: int, mixture: Mixture, residual: int = -1
    ) -> None: ...
    def hadamard(
        self,
        label: str,
        output: int,
        input: int,
        block: int,
        signs: NDArray[np.float32],
        order: Sequence[int] = (),
        inverse: bool = False,
    ) -> None: ...
    def combine(
        self, label: str, output: int, left: int, right: int, combination: Combination
    ) -> None: ...
    def activate(
        self,
        label: str,
        output: int,
        input: int,
        activation: Activation,
        input_scale: float,
        output_scale: float,
    ) -> None: ...
    def slice(self, label: str, output: int, input: int, first: int, size: int) -> None: ...
    def convolution(
        self,
        label: str,
        output: int,
        input: int,
        weights: NDArray[np.float32],
        bias: NDArray[np.float32],
        state: CachePart,
        activation: Activation = ...,
        gated: bool = False,
    ) -> None: ...
    def delta_net(
        self,
        label: str,
        output: int,
        input: int,
        states: Sequence[CachePart],
        gate: int,
        rates: int,
        decays: int,
        key_heads: int,
        key_size: int,
        key_head_of: Sequence[int],
        decay_scales: NDArray[np.float32],
        decay_biases: NDArray[np.float32],
        norm: Norm,
    ) -> None: ...
    def attention(
        self,
        label: str,
        output: int,
        input: int,
        rotary: int,
        cache: CachePart | None,
        cache_bits: int,
        heads: int,
        kv_heads: int,
        head_size: int,
        scale: float,
        window: int | None = None,
        query_norm: Norm | None = None,
        key_norm: Norm | None = None,
        value_norm: Norm | None = None,
        shares_cache: bool = False,
        selected: bool = False,
        keys_as_values: bool = False,
        rotated: int | None = None,
        sinks: NDArray[np.float32] | None = None,
        scale_growth: tuple[float, int] | None = None,
        causal: bool | None = None,  # By default, whether there is a cache.
        distance_bias: NDArray[np.float32] | None = None,
        stores_only: bool = False,
    ) -> None: ...
    def run(
        self,
        pool: Pool,
        arrays: Mapping[int, NDArray[np.float32]],
        # Tokens, the position of the first, a page table for each group, and the ends of states.
        sequences: Sequence[tuple[Sequence[int], int, Sequence[Sequence[int]], Sequence[int]]] = (),
        selected_rows: Sequence[int] = (),
        first_op: int = 0,
        end_op: int | None = None,
        other_ids: Sequence[Sequence[int]] = (),
        whole_length: int = 0,  # Of the sequence, if the run has only a slice of it.
    ) -> None: ...
    def trim(self) -> None: ...
    def take_profile(self) -> dict[str, list[float]]: ...
