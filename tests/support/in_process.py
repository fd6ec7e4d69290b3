"""The native backend in the test's own process, which spares the start of a worker."""

from inferry.backends.choice import open_model
from inferry.backends.draft_files import open_draft
from inferry.backends.native.backend import NativeBackend
from inferry.core.limits import Limits
from inferry.core.options import ModelOptions
from tests.support.stepping import logits_alone


def open_backend(path, quant="f32", **options):
    options = ModelOptions(source=str(path), backend="native", quant=quant, **options)
    checkpoint, _ = open_model(options, id)
    return NativeBackend(checkpoint, options, Limits(), open_draft(checkpoint, options, id))


def native_logits(path, tokens, **options):
    backend = open_backend(path, **options)
    backend.load(backend.cache_layout.pages_to_keep(len(tokens)), 1, id)
    return logits_alone(backend, tokens)
