"""Selects kernel variants from check results and timings. It needs no GPU."""

import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence

from praxis_ros.bundle.manifest import Manifest
from praxis_ros.bundle.tuning import PORTABLE, Tuning
from praxis_ros.checks.kernel_cases import CaseResults
from praxis_ros.runtime.network import FRAMES

MIN_GAIN = 0.01  # a smaller gain is noise, and the earlier variant stays

type Selection = Mapping[str, int]  # a group -> its variant
type Times = Mapping[tuple[str, int], Sequence[float]]  # of a group's variant, in each round


class VariantSelector:
    """The operations of a group share one variant. Most groups have a single operation.

    The exception is the VAE, where operations of the same name form a group. It encodes history as
    a clip or four frames at a time, as time allows, and replay needs the same bits from both ways.
    """

    def __init__(self, manifest: Manifest, results: CaseResults) -> None:
        calls = (call for schedule in manifest.schedules.values() for call in schedule)
        encoders = {call.program for call in calls if FRAMES in call.inputs}
        whole_operations = [case for case, _ in results if case.key == case.operation.key]
        shared = {
            case.key: case.operation.name for case in whole_operations if case.program in encoders
        }
        self._groups: dict[str, dict[str, set[int]]] = defaultdict(dict)  # each key's variants
        for case in whole_operations:
            members = self._groups[shared.get(case.key, case.key)]
            members.setdefault(case.key, set()).add(case.variant)

        self.failed = {
            (case.key, case.variant): (case, result)
            for case, result in reversed(results)
            if result.failure
        }
        right = {
            group: [
                variant
                for variant in sorted(set().union(*members.values()))
                if self.failed.keys().isdisjoint(self._variants({group: variant}).items())
            ]
            for group, members in self._groups.items()
        }
        # The portable variant is the last resort.
        self.usable = {g: [x for x in each if x != PORTABLE] or each for g, each in right.items()}

    def keys_with_failures(self) -> set[str]:
        """The operations that failed, and the others in their groups."""
        failed = {key for key, _ in self.failed}
        return {key for keys in self._groups.values() if failed & keys.keys() for key in keys}

    def unavoidable_failures(self) -> CaseResults:
        """The failures in groups that have no right variant."""
        keys = {k for name, keys in self._groups.items() if not self.usable[name] for k in keys}
        return [failure for (key, _), failure in self.failed.items() if key in keys]

    @property
    def most_variants(self) -> int:
        return max(map(len, self.usable.values()))

    def at_rank(self, rank: int) -> Selection:
        """Each group's usable variant of that rank, or its first if it has fewer."""
        return {name: each[rank if rank < len(each) else 0] for name, each in self.usable.items()}

    def total(self, group: str, times: Mapping[str, float]) -> float:
        return sum(times.get(key, 0.0) for key in self._groups[group])

    def fastest(self, times: Times) -> Selection:
        selection = {}
        for group, variants in self.usable.items():
            medians = {each: statistics.median(times[group, each]) for each in variants}
            bound = min(medians.values()) * (1 + MIN_GAIN)
            selection[group] = next(each for each in variants if medians[each] <= bound)
        return selection

    def tuning(self, selection: Selection) -> Tuning:
        return {key: variant for key, variant in self._variants(selection).items() if variant}

    def _variants(self, selection: Selection) -> dict[str, int]:
        """An operation takes variant 0 if its group's variant would change none of its launches."""
        return {
            key: variant if variant in own else 0
            for group, variant in selection.items()
            for key, own in self._groups[group].items()
        }
