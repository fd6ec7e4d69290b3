"""`inferry bench`: a model's speed on this machine."""

from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from inferry.cli import options, terminal
from inferry.cli.model_flags import GivenOptions, with_model_flags
from inferry.core import checks
from inferry.core.options import DEFAULT_MODEL

if TYPE_CHECKING:
    from inferry.api.speed import Phase
    from inferry.backends.native.machine import Peaks


@with_model_flags
def bench(
    model: options.Model = DEFAULT_MODEL,
    prefill: Annotated[int, Option(metavar="N", help="Tokens in the prompt; 0 skips it.")] = 512,
    decode: Annotated[int, Option(metavar="N", help="Tokens to generate; 0 skips it.")] = 128,
    depth: Annotated[int, Option(metavar="N", help="Tokens of context before the decode.")] = 0,
    streams: Annotated[int, Option(metavar="N", help="Sequences that decode together.")] = 1,
    runs: Annotated[int, Option(metavar="N", help="Runs to take the median of.")] = 3,
    profile: Annotated[
        bool, Option("--profile", help="Show each op's share, and its limit.")
    ] = False,
    *,
    model_options: GivenOptions,
    memory: options.Memory = None,
    as_json: options.Json = False,
) -> None:
    """Measure prefill and decode speed.

    Every run has a new random prompt, and passes through the scheduler and the sampler.
    """
    from inferry.api import speed
    from inferry.backends.native import machine
    from inferry.core.limits import MOST_SEQUENCES
    from inferry.system import host

    for name, count in {"prefill": prefill, "decode": decode, "depth": depth}.items():
        checks.integer(name, count, 0, 2**24)
    checks.integer("streams", streams, 1, MOST_SEQUENCES)
    checks.integer("runs", runs, 1)
    with terminal.open_session(memory=memory) as session:
        handle = session.text(model, **model_options)
        meter = speed.Meter(session, handle)
        terminal.note(f"{model}: {meter.info.summary()}")
        phases = {
            "prefill": meter.prefill(prefill, runs) if prefill else None,
            "decode": meter.decode(decode, depth, streams, runs) if decode else None,
        }
        peak_bytes = session.status().workers[0].memory.peak_bytes
    info = meter.info
    peaks = machine.Peaks.measure(info.threads, min(2**29, host.usable_memory() // 8))
    decode_bandwidth = phases["decode"].bytes_per_second if phases["decode"] else None
    if as_json:
        about = {"model": model, "quantization": info.quantization, "threads": info.threads}
        sizes = {
            "instruction_set": info.instruction_set,
            "weight_bytes": info.weight_bytes,
            "peak_bytes": peak_bytes,
            "decode_bytes_per_second": decode_bandwidth,
            "read_bytes_per_second": peaks.bytes,
            "int8_products_per_second": peaks.byte_products,
            "float_products_per_second": peaks.float_products,
        }
        described = {
            name: _describe(phase, peaks) if phase else None for name, phase in phases.items()
        }
        terminal.print_json(about | described | sizes)
        return
    for name, phase in phases.items():
        if phase:
            _show(name, phase, peaks if profile else None)
    if decode_bandwidth:
        print(f"decode reads {decode_bandwidth / 1e9:.1f} GB/s")
    bandwidth, integers, floats = (each / 1e9 for each in peaks)
    print(
        f"this machine reads {bandwidth:.1f} GB/s, "
        f"and does {integers:.0f} G int8 or {floats:.0f} G float products a second"
    )
    print(
        f"peak memory {checks.format_size(peak_bytes)}, "
        f"with {checks.format_size(info.weight_bytes)} of weights"
    )


def _describe(phase: "Phase", peaks: "Peaks") -> dict[str, Any]:
    total = sum(cost.seconds for cost in phase.costs.values())
    ops = []
    for op, cost in sorted(phase.costs.items(), key=lambda entry: -entry[1].seconds):
        limit, reached = peaks.limit(cost) or (None, None)
        ops.append({"op": op, "share": cost.seconds / total, "limit": limit, "reached": reached})
    speed = {"tokens": phase.tokens, "tokens_per_second": phase.tokens_per_second}
    return speed | {"runs": phase.runs, "ops": ops}


def _show(name: str, phase: "Phase", peaks: "Peaks | None") -> None:
    spread = f"{min(phase.runs):.1f} to {max(phase.runs):.1f}"
    print(f"{name} of {phase.tokens} tokens: {phase.tokens_per_second:.1f} tokens/s ({spread})")
    if peaks:
        rows = []
        for op in _describe(phase, peaks)["ops"]:
            limit = f"at {op['reached']:.0%} of the {op['limit']} limit" if op["limit"] else ""
            rows.append(("", op["op"], f"{op['share']:6.1%}", limit))
        terminal.print_table(rows)
