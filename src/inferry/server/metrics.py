"""The session's statistics, and the server's own, for Prometheus."""

from collections.abc import Iterator, Mapping

import prometheus_client as prometheus
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from starlette.responses import Response

from inferry.protocols.base import Route
from inferry.server.call import HttpCall
from inferry.service.supervisor import Supervisor

SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600)
COUNTERS = {
    "completed_jobs": "Jobs that completed",
    "cancelled_jobs": "Jobs that were cancelled",
    "failed_jobs": "Jobs that failed",
    "documents": "Inputs, prompts and ranked documents of completed jobs",
    "filtered_results": "Pipeline results that a threshold, a top-k or an ignored label left out",
    "prompt_tokens": "Prompt tokens of ended jobs",
    "cached_tokens": "Prompt tokens that the cache had already",
    "disk_cached_tokens": "Prompt tokens that were read from the cache on disk",
    "completion_tokens": "Tokens that ended jobs generated",
    "drafted_tokens": "Drafted tokens that the model checked",
    "accepted_tokens": "Drafted tokens that were right",
    "steps": "Passes through the model",
    "step_sequences": "Sequences in those passes; divide by steps for the batch size",
    "prefill_tokens": "Tokens computed in prefill",
    "prefill_seconds": "Time in prefill",
    "decode_tokens": "Tokens computed in decode",
    "decode_seconds": "Time in decode",
    "tiles": "Image tiles that the tower encoded",
    "tower_seconds": "Time in the vision tower",
    "preemptions": "Sequences that gave up their blocks",
    "loads": "Workers that loaded",
    "crashes": "Workers that crashed or stalled",
}
QUEUES = {
    "queued_jobs": "Jobs that wait for the worker",
    "running_jobs": "Jobs that the worker has",
}
MEMORY = {
    "resident_bytes": "The worker's resident memory",
    "peak_bytes": "The most that it has been",
    "weight_bytes": "Packed weights",
    "cache_bytes": "Cache blocks that hold tokens",
    "reserved_bytes": "The worker's share of the memory budget",
}


def _by_model(
    family_class: type[CounterMetricFamily | GaugeMetricFamily],
    prefix: str,
    meanings: Mapping[str, str],
    records: Mapping[str, object],
) -> Iterator[Metric]:
    """A metric for each field in `meanings`, with a sample from each model's record."""
    for field, meaning in meanings.items():
        family = family_class(prefix + field, meaning, labels=["model"])
        for model, record in records.items():
            family.add_metric([model], getattr(record, field))
        yield family


class Metrics(Collector):
    """The /metrics route, with the histograms that each finished call adds to."""

    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self._registry = registry = prometheus.CollectorRegistry()
        registry.register(self)
        prometheus.ProcessCollector(registry=registry)
        self._requests = prometheus.Histogram(
            "inferry_request_seconds",
            "Time to answer a request",
            ["route", "status"],
            buckets=SECONDS,
            registry=registry,
        )
        self._first_tokens = prometheus.Histogram(
            "inferry_first_token_seconds",
            "Time from a job's submission to its first token",
            ["model"],
            buckets=SECONDS,
            registry=registry,
        )
        self.route = Route("GET", "/metrics", self._serve, produces=("text/plain",))

    def observe(self, call: HttpCall) -> None:
        self._requests.labels(call.route_path, call.status or "none").observe(call.seconds)
        job = call.job
        if job and job.output.first_token_at:
            seconds = job.output.first_token_at - job.output.submitted_at
            self._first_tokens.labels(job.model).observe(seconds)

    def collect(self) -> Iterator[Metric]:
        status = self._supervisor.status()
        statistics = {model.model: model.statistics for model in status.models}
        queues = {model.model: model for model in status.models}
        memory = {worker.model: worker.memory for worker in status.workers}
        yield from _by_model(CounterMetricFamily, "inferry_", COUNTERS, statistics)
        yield from _by_model(GaugeMetricFamily, "inferry_", QUEUES, queues)
        yield from _by_model(GaugeMetricFamily, "inferry_worker_", MEMORY, memory)
        for name in status.budget.__struct_fields__:
            size = getattr(status.budget, name)
            yield GaugeMetricFamily(
                f"inferry_budget_{name}", "The memory budget, and its use", size
            )

    async def _serve(self, call: HttpCall) -> Response:
        """Counters, gauges and histograms in Prometheus's text format."""
        text = prometheus.generate_latest(self._registry)
        return Response(text, media_type="text/plain; version=0.0.4")
