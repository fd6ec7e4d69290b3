"""OCR on a cluster. Pages are rendered and parsed here, and replicas are sent their pictures."""

import contextlib
from collections.abc import Mapping
from typing import Any

import msgspec

from inferry.api.ocr import make_ocr, ocr_source
from inferry.api.session import Session, supervisor_of
from inferry.checkpoints import hub
from inferry.checkpoints.tokenizer import Tokenizer
from inferry.cluster.connection import Cluster
from inferry.cluster.messages import ReplicaConfig
from inferry.cluster.target import ClusterTarget
from inferry.core.errors import InferryError
from inferry.documents.ocr import PAGES_AT_ONCE, Ocr
from inferry.service.catalog import CatalogConfig
from inferry.service.preview import on_disk
from inferry.system.concurrency import run_blocking
from inferry.targets.base import VisionModel
from inferry.targets.pacing import Pacing


def cluster_ocr(
    cluster: Cluster,
    session: Session,
    model: str | None,
    *,
    profile: str | None,
    settings: Mapping[str, Any],
    pages_at_once: int | None,
    memory: str | None,
    **options: Any,
) -> Ocr:
    """As `Session.ocr`, with `pages_at_once` for each replica. The session loads nothing."""
    source, chosen_profile = ocr_source(model, profile)
    supervisor = supervisor_of(session)
    handle = session.text(source, **options)
    catalog = CatalogConfig({handle.name: supervisor.served_model(handle.name).options})
    config = ReplicaConfig(catalog, supervisor.limits, memory)

    def make_target(pacing: Pacing) -> ClusterTarget:
        paced = msgspec.structs.replace(config, pacing=pacing)
        return ClusterTarget(cluster, paced, per_replica=pages_at_once or PAGES_AT_ONCE, lazy=True)

    return make_ocr(
        VisionModel(handle.as_vision_model().identity, make_target),
        lambda text: _tokenize(text, cluster, config),
        chosen_profile,
        settings,
        limits=supervisor.limits,
        follow_target=True,
    )


def _tokenize(text: str, cluster: Cluster, config: ReplicaConfig) -> list[int]:
    """Asks a replica, unless the model's files are on this machine: then Ray need not start."""
    (options,) = config.catalog.named.values()
    with contextlib.suppress(InferryError):
        checkpoint = on_disk(options)
        if checkpoint and hub.is_whole(checkpoint, lambda _: []):
            return list(Tokenizer(checkpoint).encode(text, add_special_tokens=False).ids)

    async def ask_a_replica() -> list[int]:
        target = ClusterTarget(cluster, config)
        async with target.connect():
            return await target.tokenize(text)

    return run_blocking(ask_a_replica())
