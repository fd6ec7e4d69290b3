"""From a layout to its packed bytes, by way of the disk cache."""

from collections.abc import Callable, Iterator
from functools import partial

from inferry import _native
from inferry.backends.native import packed_cache, panels
from inferry.backends.native.panels import Bytes
from inferry.backends.native.weights import Layout
from inferry.checkpoints.tensors import Tensors
from inferry.core.events import Progress


def load_packed(
    layout: Layout,
    tensors: Tensors,
    quant: str,
    pool: _native.Pool,
    disk_quota: int,
    on_progress: Callable[[Progress], None],
) -> Bytes:
    def pack() -> Iterator[Bytes]:
        # The fastest kernels pack, so that forcing another instruction set changes no weight.
        fastest = _native.instruction_sets()[0]
        done = 0
        for piece in layout.pack(tensors, partial(panels.pack, instruction_set=fastest, pool=pool)):
            yield piece
            done += len(piece)
            on_progress(Progress(f"Packing weights as {quant}", done, layout.size))

    identity = [tensors.fingerprint(), list(layout.offsets)]
    return packed_cache.load(tensors.source, quant, layout.size, identity, pack, disk_quota)
