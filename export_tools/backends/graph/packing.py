"""Shares one span of memory among blocks that are needed at different moments."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from export_tools.kernels.launch import ceil_div

ALIGNMENT = 256  # bytes, as from cudaMalloc
ROUNDS = 24
PROMOTION = 1.5


class Need(NamedTuple):
    size: int  # bytes
    moments: int  # bit m is set if the block is in use at moment m


def moments(first: int, last: int) -> int:
    return (2 << last) - (1 << first)


def pack[Key](needs: Mapping[Key, Need]) -> tuple[dict[Key, int], int]:
    """Each block's offset, and the size of the span.

    The largest choose first. Those that end beyond what the busiest moment needs choose earlier
    in the next round, and the best round counts.
    """
    sizes = {key: ceil_div(need.size, ALIGNMENT) * ALIGNMENT for key, need in needs.items()}
    last = max((need.moments.bit_length() for need in needs.values()), default=0)
    least = max(
        sum(sizes[key] for key, need in needs.items() if need.moments >> moment & 1)
        for moment in range(last + 1)
    )
    ranks: dict[Key, float] = dict(sizes)
    rounds = []
    for _ in range(ROUNDS):
        order = sorted(needs, key=lambda key: -ranks[key])
        offsets = _lowest_places((key, Need(sizes[key], needs[key].moments)) for key in order)
        ends = {key: offsets[key] + sizes[key] for key in needs}
        rounds.append((offsets, max(ends.values(), default=0)))
        if rounds[-1][1] <= least:
            break
        ranks |= {key: ranks[key] * PROMOTION for key, end in ends.items() if end > least}
    return min(rounds, key=lambda packing: packing[1])


def _lowest_places[Key](blocks: Iterable[tuple[Key, Need]]) -> dict[Key, int]:
    offsets: dict[Key, int] = {}
    placed: list[tuple[int, Need]] = []
    for key, need in blocks:
        offset = 0
        for start, rival in sorted(place for place in placed if place[1].moments & need.moments):
            if offset + need.size <= start:
                break
            offset = max(offset, start + rival.size)
        offsets[key] = offset
        placed.append((offset, need))
    return offsets
