"""`inferry ls`: the models on this machine."""

from inferry.cli import options, terminal


def ls(as_json: options.Json = False) -> None:
    """List downloaded models and their packed weights."""
    from inferry.backends.store import local_models
    from inferry.core.checks import format_size

    models = local_models()
    if as_json:
        terminal.print_json(models)
    elif not models:
        terminal.note("There are no models yet. `inferry pull` fetches one.")
    else:
        rows = [
            (
                each.model,
                (each.revision or "-")[:7],
                format_size(each.download_bytes) if each.download_bytes else "-",
                ", ".join(
                    f"{quant} {format_size(size)}" for quant, size in each.packed_bytes.items()
                )
                or "-",
            )
            for each in models
        ]
        terminal.print_table([("MODEL", "REVISION", "DOWNLOAD", "PACKED"), *rows])
