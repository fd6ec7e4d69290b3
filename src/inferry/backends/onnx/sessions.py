"""ONNX Runtime's sessions: one for every shape, or one for each of the latest few."""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import onnxruntime

from inferry.checkpoints.onnx_file import OnnxFile
from inferry.core import checks
from inferry.core.errors import CheckpointError, InvalidRequestError
from inferry.core.options import ModelOptions

CPU = "CPUExecutionProvider"
ON_DEVICE = {
    "auto": CPU,
    "cpu": CPU,
    "cuda": "CUDAExecutionProvider",
    "mps": "CoreMLExecutionProvider",
}
LOG_ONLY_FATAL = 4  # Errors come as exceptions, and need not be logged too.


def choose_providers(options: ModelOptions) -> dict[str, dict[str, str]]:
    """Each provider's full name, with its settings. `cuda` is short for CUDAExecutionProvider."""
    available = onnxruntime.get_available_providers()
    full_names = {_short_name(name): name for name in available}
    asked = options.onnx_providers
    if not asked:
        kind, _, index = options.device.partition(":")
        asked = {ON_DEVICE[kind]: {"device_id": index} if index else {}}
    chosen = {}
    for name, settings in asked.items():
        full = full_names.get(_short_name(name))
        if full is None:
            param = "onnx_providers" if options.onnx_providers else "device"
            checks.refuse(param, f"among the providers installed ({', '.join(available)})", name)
        chosen[full] = settings
    return chosen


def _short_name(provider: str) -> str:
    return provider.lower().removesuffix("executionprovider")


class Sessions:
    """A cache of at most `most` sessions of one file, each for one shape of input."""

    def __init__(
        self, file: OnnxFile, providers: dict[str, dict[str, str]], threads: int, most: int
    ) -> None:
        self._file = file
        self._providers = providers
        self._threads = threads
        self._most = most
        self._open: OrderedDict[tuple[tuple[str, int], ...], Any] = OrderedDict()

    def get(self, sizes: Mapping[str, int]) -> Any:
        """A session in which the named dimensions are fixed. The least recently used makes room."""
        key = tuple(sizes.items())
        if key not in self._open:
            if len(self._open) >= self._most:
                self._open.popitem(last=False)
            self._open[key] = self._make(sizes)
        self._open.move_to_end(key)
        return self._open[key]

    def __len__(self) -> int:
        return len(self._open)

    def _make(self, sizes: Mapping[str, int]) -> Any:
        file = self._file
        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads = self._threads
        settings.log_severity_level = LOG_ONLY_FATAL
        settings.add_session_config_entry("session.force_spinning_stop", "1")  # Idle means idle.
        if file.data and file.external_files:
            key = "session.model_external_initializers_file_folder_path"
            settings.add_session_config_entry(key, str(file.path))
        for name, size in sizes.items():
            settings.add_free_dimension_override_by_name(name, size)
        try:
            session = onnxruntime.InferenceSession(
                file.data or str(file.path),
                settings,
                list(self._providers.items()),
                enable_fallback=False,
            )
        except MemoryError:
            raise
        except Exception as error:  # Its errors share no base class.
            raise CheckpointError(f"ONNX Runtime cannot load {file.label}: {error}") from None
        if missing := self._providers.keys() - set(session.get_providers()):
            raise InvalidRequestError(
                f"ONNX Runtime could not start {', '.join(missing)}", param="onnx_providers"
            )
        return session
