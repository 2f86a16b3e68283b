"""Memory planning: no live value is overwritten, and little memory is wasted."""

import itertools
import random

import pytest
import torch

from export_tools.backends.graph.packing import ALIGNMENT, Allocation, lifetime, pack
from export_tools.backends.graph.record import record
from export_tools.backends.graph.workspace import in_place_stages, plan_workspace
from export_tools.checkpoint import Checkpoint
from export_tools.model.graph import Stage
from export_tools.model.schedules import trace
from export_tools.synthetic.writer import synthesize
from export_tools.targets.target import Target
from praxis_ros.bundle.chips import Chip
from praxis_ros.bundle.launch_list import Address
from praxis_ros.bundle.manifest import TensorSpec

CHIP = Chip(90, 132)
TARGET = Target.of(CHIP)
ROWS = TensorSpec(dtype="float32", shape=(4, 64))


@pytest.mark.parametrize("seed", range(10))
def test_blocks_that_are_needed_together_never_overlap(seed):
    draw = random.Random(seed).randrange
    needs = {
        n: Allocation(draw(1, 5000), lifetime(*sorted((draw(30), draw(30))))) for n in range(40)
    }
    offsets, size = pack(needs)
    assert all(at % ALIGNMENT == 0 and at + needs[n].size <= size for n, at in offsets.items())
    for low, high in itertools.combinations(sorted(needs, key=offsets.get), 2):
        apart = offsets[low] + needs[low].size <= offsets[high]
        assert apart or not needs[low].live & needs[high].live


def test_a_chain_of_blocks_needs_memory_for_only_two():
    sizes = [4096, 2048, 1024, 4096]
    assert (
        pack({n: Allocation(size, lifetime(n, n + 1)) for n, size in enumerate(sizes)})[1] == 6144
    )


def test_the_parts_of_a_concatenation_are_computed_in_place():
    recording = record(Stage(lambda x: {"y": torch.cat([x * 2, x + 1])}, (ROWS,), ()), TARGET)
    assert [at["out"] for at in recording.addresses] == [Address(1, 0), Address(1, ROWS.nbytes)]
    assert recording.scratch_bytes == 0


def test_a_part_that_is_kept_for_a_stack_is_copied_once():
    def first_rows(x):
        return {"y": torch.stack([(x * factor)[:1].clone() for factor in (2, 3)])}

    recording = record(Stage(first_rows, (ROWS,), (ROWS,)), TARGET)
    assert [at["out"].tensor for at in recording.addresses] == [2, 1, 2, 1]
    assert recording.scratch_bytes == ROWS.nbytes


def test_an_output_overwrites_an_input_only_after_its_last_read():
    stage = Stage(
        lambda x: {"new": x * 2, "other": x + 1}, (ROWS,), (ROWS, ROWS), replaces=((0, 0),)
    )
    written = [at["out"].tensor for at in record(stage, TARGET).addresses]
    assert written == [3, 2, 1]  # scratch, the other result, and only then the new value


def test_an_operator_without_a_kernel_is_not_skipped():
    with pytest.raises(NotImplementedError, match="tanh"):
        record(Stage(lambda x: {"y": x.tanh()}, (ROWS,), ()), TARGET)


@pytest.mark.parametrize(("quantize", "most_mib"), [(None, 810), ("fp8", 745)])
def test_the_full_size_workspace_stays_small(tmp_path, quantize, most_mib):
    checkpoint = Checkpoint.open(synthesize(tmp_path / "full", "droid", "full"))
    graph = trace(checkpoint, Target.of(CHIP, quantize), 64)
    scratch = {name: record(s, TARGET).scratch_bytes for name, s in in_place_stages(graph).items()}
    assert plan_workspace(graph, scratch).size <= most_mib << 20
