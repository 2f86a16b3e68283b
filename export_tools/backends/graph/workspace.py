"""Gives every buffer of the schedules, and every program's scratch, an offset in one workspace."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from export_tools.backends.graph.packing import Allocation, lifetime, pack
from export_tools.model.graph import Graph, Stage
from praxis_ros.bundle.manifest import Call, Span, Workspace
from praxis_ros.runtime import network

type Schedules = Mapping[str, Sequence[Call]]

ALWAYS = -1  # a lifetime with every bit set


def in_place_stages(graph: Graph) -> dict[str, Stage]:
    """Marks the outputs that overwrite an input, because a call names one buffer as both."""
    pairs: dict[str, set[tuple[int, int]]] = defaultdict(set)
    for call in (call for calls in graph.schedules.values() for call in calls):
        for name in set(call.inputs) & set(call.outputs):
            pairs[call.program].add((call.inputs.index(name), call.outputs.index(name)))
    return {n: replace(s, replaces=tuple(sorted(pairs[n]))) for n, s in graph.stages.items()}


def _sequences(schedules: Schedules) -> Iterator[list[str]]:
    """Each order of schedules that leads from frames to actions."""
    depth = 0
    while network.plan_schedule(depth) in schedules:
        rest = [network.plan_schedule(depth), network.finish_schedule(depth)]
        groups = range(max(1, depth * network.LATENTS_PER_CHUNK))
        yield [*map(network.group_schedule, groups), *rest]
        if network.clip_schedule(depth) in schedules:
            yield [network.clip_schedule(depth), *rest]
        depth += 1


def plan_workspace(graph: Graph, scratch_bytes: Mapping[str, int]) -> Workspace:
    """Two buffers share memory only if no sequence of schedules uses both at once.

    The runtime's inputs and the latent frames are always live, so that a chunk can be planned
    again. The inputs of a `finish` schedule are live until its end, so that it can be repeated.
    """
    sizes: dict[str, int] = defaultdict(int)
    live: dict[str, int] = defaultdict(int)
    running: dict[str, int] = defaultdict(int)
    step = 0
    for sequence in _sequences(graph.schedules):
        written: dict[str, int] = {}
        end = step + sum(len(graph.schedules[schedule]) for schedule in sequence) - 1
        for schedule, call in ((name, call) for name in sequence for call in graph.schedules[name]):
            stage = graph.stages[call.program]
            running[call.program] |= 1 << step
            for name, spec in zip(call.inputs, stage.inputs, strict=True):
                if graph.is_weight(name):
                    continue
                sizes[name] = max(sizes[name], spec.nbytes)
                if name not in written or name.startswith(network.LATENT_PREFIX):
                    live[name] = ALWAYS
                else:
                    live[name] |= lifetime(written[name], end if schedule == sequence[-1] else step)
            for name, spec in zip(call.outputs, stage.outputs, strict=True):
                sizes[name] = max(sizes[name], spec.nbytes)
                live[name] |= 1 << step
                written[name] = step
            step += 1

    blocks = {("buffer", name): Allocation(size, live[name]) for name, size in sizes.items()}
    blocks |= {
        ("scratch", name): Allocation(size, running[name]) for name, size in scratch_bytes.items()
    }
    offsets, size = pack(blocks)
    spans: dict[str, dict[str, Span]] = {"buffer": {}, "scratch": {}}
    for (kind, name), block in blocks.items():
        spans[kind][name] = Span(offset=offsets[kind, name], size=block.size)
    return Workspace(size=size, buffers=spans["buffer"], scratch=spans["scratch"])
