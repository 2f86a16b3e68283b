"""Assigns offsets in one buffer, so that blocks that are never live together share memory."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from export_tools.kernels.launch import ceil_div

ALIGNMENT = 256  # bytes, as from cudaMalloc
ROUNDS = 24
PRIORITY_FACTOR = 1.5


class Allocation(NamedTuple):
    size: int  # bytes
    live: int  # bit n is set if the block is in use at step n


def lifetime(first: int, last: int) -> int:
    return (2 << last) - (1 << first)


def pack[Key](blocks: Mapping[Key, Allocation]) -> tuple[dict[Key, int], int]:
    """Each block's offset, and the size of the buffer.

    First fit, largest block first. A block that ends beyond the peak of live bytes is placed
    earlier in the next round. The round with the smallest buffer is returned.
    """
    sizes = {key: ceil_div(block.size, ALIGNMENT) * ALIGNMENT for key, block in blocks.items()}
    last = max((block.live.bit_length() for block in blocks.values()), default=0)
    lower_bound = max(
        sum(sizes[key] for key, block in blocks.items() if block.live >> step & 1)
        for step in range(last + 1)
    )
    priorities: dict[Key, float] = dict(sizes)
    rounds = []
    for _ in range(ROUNDS):
        order = sorted(blocks, key=lambda key: -priorities[key])
        offsets = _first_fit((key, Allocation(sizes[key], blocks[key].live)) for key in order)
        ends = {key: offsets[key] + sizes[key] for key in blocks}
        rounds.append((offsets, max(ends.values(), default=0)))
        if rounds[-1][1] <= lower_bound:
            break
        priorities |= {
            key: priorities[key] * PRIORITY_FACTOR for key, end in ends.items() if end > lower_bound
        }
    return min(rounds, key=lambda packing: packing[1])


def _first_fit[Key](blocks: Iterable[tuple[Key, Allocation]]) -> dict[Key, int]:
    offsets: dict[Key, int] = {}
    placed: list[tuple[int, Allocation]] = []
    for key, block in blocks:
        offset = 0
        for start, other in sorted(place for place in placed if place[1].live & block.live):
            if offset + block.size <= start:
                break
            offset = max(offset, start + other.size)
        offsets[key] = offset
        placed.append((offset, block))
    return offsets
