"""Options that several commands share. Those that say how a model loads are in `model_flags`."""

import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from inferry.core.errors import InvalidRequestError

if TYPE_CHECKING:
    from inferry.cluster.connection import Cluster

RAY_WAIT_SECONDS = 120

Model = Annotated[
    str, Option("--model", "-m", metavar="MODEL", help="A model's name, folder or file.")
]
Memory = Annotated[
    str | None, Option(metavar="SIZE", help="The memory budget, such as 8GB (80% of the machine).")
]
ApiKey = Annotated[
    str | None, Option(envvar="INFERRY_API_KEY", metavar="KEY", help="The server's API key.")
]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
Limit = Annotated[list[str] | None, Option(metavar="NAME=N", help="Change a limit; repeatable.")]
Url = Annotated[
    str | None, Option(metavar="ADDRESS", help="Use an OpenAI-compatible server's model.")
]
Config = Annotated[Path | None, Option(metavar="FILE", help="An inferry.toml. Flags override it.")]
Ray = Annotated[bool, Option("--ray", help="Spread the work over Ray, started on this machine.")]
RayAddress = Annotated[
    str | None, Option(metavar="HOST:PORT", help="Spread the work over this Ray cluster.")
]
Replicas = Annotated[
    int | None, Option(metavar="N", help="With Ray, copies of the model on each node (1).")
]
RayWait = Annotated[
    float | None,
    Option(metavar="S", help=f"With Ray, seconds to wait with no replica ({RAY_WAIT_SECONDS})."),
]


def refuse_given(flags: Mapping[str, object], use: str) -> None:
    """Refuses flags that would have no effect. `use` says what they are for."""
    for name, value in flags.items():
        if value is not None:
            raise InvalidRequestError(f"--{name.replace('_', '-')} is for {use}", param=name)


def open_cluster(
    stack: contextlib.ExitStack,
    ray: bool,
    address: str | None,
    replicas: int | None,
    wait: float | None,
    url: str | None,
) -> "Cluster | None":
    """The cluster that the Ray flags ask for, if any. It closes with the stack."""
    if not ray and address is None:
        refuse_given({"replicas": replicas, "ray_wait": wait}, "--ray")
        return None
    refuse_given({"url": url}, "another server's model, not for --ray")
    from inferry.cluster.connection import Cluster

    cluster = Cluster(
        address,
        replicas=1 if replicas is None else replicas,
        patience=RAY_WAIT_SECONDS if wait is None else wait,
    )
    return stack.enter_context(contextlib.closing(cluster))
