"""A run's episodes, each with its own task and seed."""

from dataclasses import dataclass

from praxis_ros.control import Phase, Tick
from praxis_ros.inputs.margins import Measure
from praxis_ros.report.limits import share_used

MAX_EPISODES = 300


@dataclass
class EpisodeSummary:
    number: int
    start: float  # s
    end: float
    task: str = ""
    seed: int | None = None  # of its first chunk
    actions: int = 0
    cause: str = ""  # of its end; empty if the run ended first
    ticks_by_person: int = 0
    mark: str = ""  # the operator's: "success" or "failure"
    tightest: Measure | None = None  # the value nearest to its limit


class EpisodeTracker:
    def __init__(self) -> None:
        self.listed: list[EpisodeSummary] = []  # the first MAX_EPISODES
        self.count = 0
        self._open: EpisodeSummary | None = None
        self._number = 0

    def add(self, time: float, tick: Tick) -> None:
        stop = tick.stop
        begins = tick.begins or tick.request  # recordings of format 1 lack `begins`
        if tick.episode != self._number and begins:
            if stop and tick.phase is not Phase.STOPPED:  # a stop and a start between two ticks
                self._close(stop.cause)
                stop = None
            self._close("reset or new task")
            self._number, self._open = tick.episode, EpisodeSummary(tick.episode, time, time)
            self.count += 1
            if len(self.listed) < MAX_EPISODES:
                self.listed.append(self._open)
        if (episode := self._open) is None:
            return
        episode.end = time
        episode.actions += tick.action is not None
        episode.ticks_by_person += tick.taken_over
        if tick.findings is not None:
            measures = filter(None, (episode.tightest, *tick.findings.measures))
            episode.tightest = max(measures, key=share_used, default=None)
        if stop:
            self._close(stop.cause)

    def set_task(self, task: str, seed: int | None) -> None:
        """For the latest episode. Only the first call in an episode takes effect."""
        if self.listed and (last := self.listed[-1]).number == self._number and not last.task:
            last.task, last.seed = task, seed

    def mark(self, number: int, mark: str) -> None:
        for episode in self.listed:
            if episode.number == number:
                episode.mark = mark

    def _close(self, cause: str) -> None:
        if self._open is not None:
            self._open.cause, self._open = cause, None
