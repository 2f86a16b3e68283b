import pytest

from export_tools.bench import projection
from export_tools.bench.profile_costs import Cost, chunk_costs
from export_tools.checkpoint import Checkpoint
from export_tools.model.schedules import trace
from export_tools.synthetic.writer import synthesize
from export_tools.targets.target import Target
from praxis_ros.bundle.chips import Chip


def test_each_launch_takes_the_longer_of_its_arithmetic_and_its_bytes():
    board = projection.Board({"bfloat16": 1000, "fp8": 2000, "nvfp4": 4000}, 1000, "")

    def floor(operands, size):
        return projection.floor_ms([Cost("", "", "", 4 * 10**12, size, operands)] * 2, board)

    assert [floor(name, 0) for name in ("bfloat16", "fp8", "nvfp4")] == pytest.approx([8, 4, 2])
    assert floor("fp8", 3 * 10**9) == pytest.approx(6)


def test_a_reaction_is_what_one_tick_does_not_hide():
    assert [projection.reaction_ms(ahead, 5, rate_hz=10) for ahead in (40, 250)] == [5, 155]


def test_narrow_formats_do_the_same_arithmetic_on_fewer_bytes(tmp_path):
    depths = {"encoder_depth": 2, "encoder_dense": 1, "decoder_depth": 2, "action_layers": 2}
    checkpoint = Checkpoint.open(synthesize(tmp_path / "full", "droid", "full", **depths))
    whole, narrow = (
        chunk_costs(trace(checkpoint, Target.of(Chip(110, 20), name).with_dense(dense), 64), 1)
        for name, dense in ((None, None), ("nvfp4", "fp8"))
    )
    assert sum(cost.operations for cost in narrow) == sum(cost.operations for cost in whole)
    tokens, four_bits = 2 * (4 + 4368), 9 / 16
    steps = {cost.step: cost for cost in narrow if cost.stage == "Decoder"}
    assert steps["QKV"].operands == "fp8" and steps["expert down-projection"].operands == "nvfp4"
    assert steps["expert down-projection"].bytes == pytest.approx(
        four_bits * 1280 * (128 * 3072 + 8 * tokens) + 33 / 32 * 3072 * 8 * tokens, rel=2e-3
    )
    assert steps["expert up-projection and SwiGLU"].bytes == pytest.approx(
        four_bits * 3072 * (128 * 2560 + tokens) + 10 / 16 * 1280 * 8 * tokens, rel=2e-3
    )
