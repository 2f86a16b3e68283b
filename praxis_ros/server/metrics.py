"""What `/health` and `/metrics` report."""

import statistics
from collections import deque
from collections.abc import Mapping

import prometheus_client as prometheus

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.2, 0.4, 0.8, 1.6, 3.2)  # s
GAUGES = {
    "clients": "Open sessions, moving or at rest.",
    "moving": "Robots that are admitted.",
    "max_moving": "The most synchronous robots that it admits.",
    "load": "The part of the time that the moving robots' chunks need.",
    "chunk_seconds": "The time of a whole chunk, as measured after loading.",
}


class ServerMetrics:
    def __init__(self) -> None:
        self._registry = registry = prometheus.CollectorRegistry()
        self._gauges = {
            name: prometheus.Gauge(f"praxis_{name}", text, registry=registry)
            for name, text in GAUGES.items()
        }
        self._waits, self._replies = (
            prometheus.Histogram(f"praxis_{name}_seconds", text, registry=registry, buckets=BUCKETS)
            for name, text in (
                ("wait", "From a request's arrival until the policy turns to it."),
                ("reply", "From a request's arrival until its chunk is ready."),
            )
        )
        self._recent_waits: deque[float] = deque(maxlen=100)
        self.refusals = prometheus.Counter("praxis_refusals", "Starts refused.", registry=registry)

    def add_chunk(self, requested: float, started: float, finished: float) -> None:
        self._recent_waits.append(started - requested)
        self._waits.observe(started - requested)
        self._replies.observe(finished - requested)

    @property
    def median_wait(self) -> float:
        return statistics.median(self._recent_waits or [0.0])

    def text(self, gauges: Mapping[str, float]) -> str:
        for name, value in gauges.items():
            self._gauges[name].set(value)
        return prometheus.generate_latest(self._registry).decode()
