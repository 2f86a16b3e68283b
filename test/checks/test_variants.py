"""Which variants a tuning takes."""

from types import SimpleNamespace

from praxis_ros.checks.kernel_cases import CaseResult, KernelCase
from praxis_ros.checks.variants import VariantSelector

CALLS = {"clip": ("frames",), "group": ("frames",), "step": ("video",)}
MANIFEST = SimpleNamespace(
    schedules={name: [SimpleNamespace(program=name, inputs=x)] for name, x in CALLS.items()}
)


def selector(operations, wrong=()):
    """`operations` gives each key's program and variants."""
    return VariantSelector(
        MANIFEST,
        [
            (
                KernelCase(key, each, program, SimpleNamespace(key=key, name="convolve"), (), ()),
                CaseResult("is off" if (key, each) in wrong else None),
            )
            for key, (program, variants) in operations.items()
            for each in variants
        ],
    )


def test_the_fastest_right_variant_wins_unless_its_gain_is_noise():
    found = selector(dict.fromkeys("abc", ("step", range(3))), wrong={("b", 2), ("c", 0)})
    times = {("a", 0): [10], ("a", 1): [1, 9, 9], ("a", 2): [8, 8, 30]}
    times |= {("b", 0): [10], ("b", 1): [9.95], ("c", 1): [5], ("c", 2): [6]}
    assert found.tuning(found.fastest(times)) == {"a": 2, "c": 1}
    assert not found.unavoidable_failures()


def test_a_clip_and_its_frame_groups_take_the_same_variant():
    operations = {"a": ("clip", [0, 1, 2]), "b": ("group", [0, 1, 2]), "c": ("group", [0, 1])}
    found = selector(operations, wrong={("b", 1)})
    assert found.usable == {"convolve": [0, 2]}
    assert found.tuning(found.at_rank(1)) == {"a": 2, "b": 2}
    assert found.total("convolve", {"a": 1.0, "c": 2.0, "other": 4.0}) == 3.0
    assert len(selector(operations, wrong={("b", 1), ("c", 0)}).unavoidable_failures()) == 2
