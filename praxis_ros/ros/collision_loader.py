"""Loads the collision model beside the ticks, which it would delay by seconds."""

from concurrent.futures import Future, ThreadPoolExecutor

from praxis_ros.control import Cause, Stop
from praxis_ros.control.setup import missing_collision_checks
from praxis_ros.ros.log import Log
from praxis_ros.settings import Settings

LOADING = Stop(Cause.NOT_READY, "the collision model is being loaded")


class CollisionLoader:
    def __init__(self, log: Log) -> None:
        self._log, self.thread = log, ThreadPoolExecutor(1, "collisions")
        self._loaded: tuple[object, Future[list[Stop]]] | None = None

    def start_blockers(self, settings: Settings, urdfs: tuple[str, ...]) -> list[Stop]:
        if not any(urdfs):
            return []
        if self._loaded is None or self._loaded[0] != (settings, urdfs):
            self._loaded = (settings, urdfs), self.thread.submit(self._load, settings, urdfs)
        return self._loaded[1].result() if self._loaded[1].done() else [LOADING]

    def _load(self, settings: Settings, urdfs: tuple[str, ...]) -> list[Stop]:
        if (found := missing_collision_checks(settings, urdfs)) is None:
            return []
        stop, refuses = found
        self._log.warning(stop.text)
        return [stop] * refuses
