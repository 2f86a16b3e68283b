import numpy as np
import pytest
from lerobot.policies.praxis.praxis_core import sampler

from praxis_ros.policy import noise


@pytest.mark.parametrize("seed", [0, 1, 4295, 2**31, 2**70 + 5, -3])
@pytest.mark.parametrize(
    "shape", [(1, 192, 12, 7, 26), (6, 40), (12, 80), (6, 24), (16,), (7, 9), (1, 3, 6, 1, 5)]
)
def test_noise_is_lerobots(shape, seed):
    for ours, theirs in (
        (noise.VIDEO_SALT, sampler.VIDEO_SALT),
        (noise.ACTION_SALT, sampler.ACTION_SALT),
    ):
        expected = sampler.seeded_normal(shape, seed, theirs).numpy()
        drawn = noise.normal(shape, seed, ours)
        np.testing.assert_allclose(drawn, expected, rtol=0, atol=1e-6, strict=True)


@pytest.mark.parametrize(
    ("shape", "axis"),
    [((1, 192, 12, 7, 26), 2), ((1, 8, 24, 8, 39), 2), ((12, 40), 0), ((6, 40), 0), ((9, 7), -1)],
)
def test_the_last_entries_are_those_of_the_whole_draw(shape, axis):
    part = noise.normal(shape, 5, 0, last=6, axis=axis)
    whole = noise.normal(shape, 5, 0)
    np.testing.assert_array_equal(part, whole.take(range(-6, 0), axis), strict=True)
    assert part.flags.c_contiguous


def test_a_draw_that_pytorch_makes_another_way_is_refused():
    with pytest.raises(ValueError, match="fewer than 16"):
        noise.normal((3, 5), 0, 0)
