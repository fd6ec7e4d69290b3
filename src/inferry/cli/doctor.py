"""`inferry doctor`: what this machine can do."""

import os
from pathlib import Path

from inferry.cli import options, terminal


def doctor(as_json: options.Json = False) -> None:
    """Report the processor, memory and folders that Inferry will use."""
    import platform
    import shutil

    from inferry import __version__, _native
    from inferry.backends import prompt_store
    from inferry.backends.native import machine
    from inferry.checkpoints import hub_cache
    from inferry.core.checks import format_size
    from inferry.system import host

    cores = host.usable_cores()
    memory = host.usable_memory()
    chosen = machine.instruction_set()
    usable = _native.instruction_sets()
    bandwidth = machine.read_bandwidth(cores, min(2**29, memory // 8))
    cache = host.cache_folder().absolute()
    # The cache's folder may not have been made yet.
    existing: Path = next(folder for folder in (cache, *cache.parents) if folder.exists())
    free = shutil.disk_usage(existing).free
    writable = existing.is_dir() and os.access(existing, os.W_OK)
    prompt_folder = prompt_store.root_folder().absolute()
    prompt_bytes = sum(prompts.size for prompts in prompt_store.stored_prompts())
    warnings = []
    if chosen == "portable":
        warnings.append(
            "the portable kernels are in use, which are several times slower than AVX2's"
        )
    if not writable:
        warnings.append(f"{cache} cannot be written, so every load packs again; set INFERRY_CACHE")
    elif free < prompt_store.FREE_BYTES_KEPT:
        warnings.append(f"the disk of {cache} is nearly full, so no more prompts are cached there")
    report = {
        "version": __version__,
        "python": platform.python_version(),
        "system": platform.platform(),
        "processor": host.processor_name(),
        "cores": cores,
        "instruction_set": chosen,
        "instruction_sets": usable,
        "memory_bytes": memory,
        "read_bytes_per_second": round(bandwidth),
        "cache_folder": str(cache),
        "cache_free_bytes": free,
        "prompt_cache_folder": str(prompt_folder),
        "prompt_cache_bytes": prompt_bytes,
        "hub_folder": str(hub_cache.cache_root()),
        "warnings": warnings,
    }
    if as_json:
        terminal.print_json(report)
        return
    terminal.print_table(
        [
            ("Inferry", f"{__version__} on Python {report['python']}, {report['system']}"),
            ("Processor", f"{report['processor']}, {cores} usable cores"),
            ("Kernels", f"{chosen} (it has {', '.join(usable)})"),
            ("Memory", f"{format_size(memory)}, read at {bandwidth / 1e9:.1f} GB/s"),
            ("Decode limit", f"{bandwidth / 1e9:.0f} tokens/s for each GB of packed weights"),
            ("Packed weights", f"{cache} ({format_size(free)} free)"),
            ("Cached prompts", f"{prompt_folder} ({format_size(prompt_bytes)})"),
            ("Downloads", report["hub_folder"]),
            *(("Warning", warning) for warning in warnings),
        ]
    )
