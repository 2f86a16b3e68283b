"""What `praxis tune` may choose among, and how it chooses. It needs no GPU."""

import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence

from praxis_ros.bundle.manifest import Manifest
from praxis_ros.bundle.state import Tuning
from praxis_ros.runtime.network import FRAMES
from praxis_ros.runtime.trials import Outcome, Trial

LEAST_GAIN = 0.01  # a smaller one is noise, and the earlier variant stays

type Choice = Mapping[str, int]  # a family -> its variant
type Times = Mapping[tuple[str, int], Sequence[float]]  # of a family's variant, in each round


class Choices:
    """A family of operations takes one variant together. Most are a family by themselves.

    But history is encoded as a clip or group by group, as time allows, and both ways must give the
    same bits or no run could be replayed. So in those programs, all of one name are a family.
    """

    def __init__(self, manifest: Manifest, results: Sequence[tuple[Trial, Outcome]]) -> None:
        calls = (call for schedule in manifest.schedules.values() for call in schedule)
        encoders = {call.program for call in calls if FRAMES in call.inputs}
        wholes = [trial for trial, _ in results if trial.key == trial.operation.key]
        tied = {trial.key: trial.operation.name for trial in wholes if trial.program in encoders}
        self._families: dict[str, dict[str, set[int]]] = defaultdict(dict)  # each key's variants
        for trial in wholes:
            members = self._families[tied.get(trial.key, trial.key)]
            members.setdefault(trial.key, set()).add(trial.variant)

        self.failed = {(x.key, x.variant): (x, end) for x, end in reversed(results) if end.problem}
        self.usable = {
            family: [
                variant
                for variant in sorted(set().union(*members.values()))
                if self.failed.keys().isdisjoint(self._variants({family: variant}).items())
            ]
            for family, members in self._families.items()
        }

    def hopeless(self) -> list[tuple[Trial, Outcome]]:
        """The failures in families that have no right variant."""
        keys = {k for name, keys in self._families.items() if not self.usable[name] for k in keys}
        return [failure for (key, _), failure in self.failed.items() if key in keys]

    @property
    def turns(self) -> int:
        return max(map(len, self.usable.values()))

    def in_turn(self, turn: int) -> Choice:
        """Each family's usable variant of that rank, or its first if it has fewer."""
        return {name: each[turn if turn < len(each) else 0] for name, each in self.usable.items()}

    def total(self, family: str, times: Mapping[str, float]) -> float:
        return sum(times.get(key, 0.0) for key in self._families[family])

    def fastest(self, times: Times) -> Choice:
        choice = {}
        for family, variants in self.usable.items():
            medians = {each: statistics.median(times[family, each]) for each in variants}
            bound = min(medians.values()) * (1 + LEAST_GAIN)
            choice[family] = next(each for each in variants if medians[each] <= bound)
        return choice

    def tuning(self, choice: Choice) -> Tuning:
        return {key: variant for key, variant in self._variants(choice).items() if variant}

    def _variants(self, choice: Choice) -> dict[str, int]:
        """An operation lacks a variant whose tiles would change none of its launches."""
        return {
            key: variant if variant in own else 0
            for family, variant in choice.items()
            for key, own in self._families[family].items()
        }
