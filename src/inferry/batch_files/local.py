"""The name under which the server imports `inferry.targets.local`."""

from inferry.targets.local import LocalTarget

__all__ = ["LocalTarget"]
