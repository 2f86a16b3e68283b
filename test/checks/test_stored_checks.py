"""What the export stores of an operation's plain definition."""

import inspect

import ml_dtypes
import numpy as np
import pytest
import torch

from export_tools.backends.graph.operations import describe
from export_tools.common.arrays import to_numpy
from export_tools.kernels.experts import Experts, mix_between_norms
from export_tools.kernels.norm import Norm
from export_tools.kernels.quantized_experts import QuantizedExperts
from export_tools.quantization.quantize import quantize_experts
from export_tools.verify.kernel_inputs import PERIOD, SeededInputs
from export_tools.verify.kernels import ROWS, check_of
from praxis_ros.bundle.kernel_checks import Seed, deviation, pattern, sketch


def stored(plain, *shapes):
    """The check, and the definition's result on all of its inputs. The first is no weight."""
    tensors = [torch.empty(shape, device="meta") for shape in shapes]
    use, _ = describe(plain, tuple(tensors), {}, [plain(*tensors)])
    inputs = SeededInputs(use, range(1, len(shapes)), "cpu", {})
    return check_of(inputs), inputs.run()[0].numpy()


@pytest.mark.parametrize(
    ("plain", "period"),
    [
        (lambda x, weight: x @ weight, ROWS * 8),
        (lambda x, weight: (x @ weight).softmax(0), PERIOD),
        (lambda x, weight: x.cumsum(0) @ weight, PERIOD),
    ],
)
def test_a_subset_of_rows_is_used_only_if_the_results_are_the_same(plain, period):
    check, whole = stored(plain, (500, 8), (8, 8))
    assert check.inputs[0].period == period
    assert deviation(sketch(whole), check.results[0])[0] < 1e-5


def test_inputs_with_a_near_tie_are_drawn_again():
    def choose(x, bias):
        return x * (x[:, :1] + bias[0] > threshold)

    threshold = 0.0
    first, _ = stored(choose, (500, 8), (2,))
    x, bias = (pattern(seed) for seed in first.inputs)
    ties = (x.reshape(ROWS, 8)[:, 0] + bias[0]).tolist()
    threshold = ties[0]
    assert stored(choose, (500, 8), (2,))[0].inputs[0].salt != first.inputs[0].salt


@pytest.mark.parametrize("quantize", ["fp8", "nvfp4"])
def test_the_check_is_sensitive_to_wrong_expert_gates(quantize):
    def empty(*shape, dtype=torch.bfloat16):
        return torch.empty(shape, dtype=dtype, device="meta")

    up, down, x = empty(33, 256, 256), empty(33, 256, 128), empty(200, 256)
    routed = QuantizedExperts(*(quantize_experts(stack[1:], quantize) for stack in (up, down)))
    shared = empty(1, 256, 256), empty(1, 256, 128)
    experts = Experts(empty(32, 256), empty(32, dtype=torch.float32), *shared, routed)
    arguments = (x, Norm(empty(256, dtype=torch.float32), 1e-6), experts, 8)
    options = {"gain": 2.5, "following": None}
    use, tensors = describe(inspect.unwrap(mix_between_norms), arguments, options, [x.clone()])
    inputs = SeededInputs(use, range(1, len(tensors)), "cpu", {})
    (expected,) = check_of(inputs).results

    def scale_error(gain):
        inputs.use = use._replace(arguments=(use.arguments[0], options | {"gain": gain}))
        return deviation(sketch(to_numpy(inputs.run()[0])), expected)[1]

    assert abs(scale_error(2.5)) < 1e-4 and scale_error(1.05 * 2.5) > expected.gain_tolerance


def test_the_distance_of_sketches_estimates_that_of_their_tensors():
    check, whole = stored(lambda x: x.cumsum(1) + 100, (3000, 100))
    random, size = np.random.default_rng(0), np.linalg.norm(whole)
    for rows in (1, 30, 3000):
        wrong = whole.copy()
        wrong[-rows:] += random.normal(size=(rows, 100))
        error, _ = deviation(sketch(wrong), check.results[0])
        assert error == pytest.approx(np.linalg.norm(wrong - whole) / size, rel=0.2)
    assert deviation(sketch(whole * 1.01), check.results[0])[1] == pytest.approx(0.01, rel=0.01)


def test_input_patterns_never_change_since_stored_bundles_use_them():
    values = pattern(Seed(dtype="bfloat16", count=9, period=4, low=-3.0, high=3.0, salt=1))
    assert values.dtype == ml_dtypes.bfloat16
    assert values.view(np.uint16).tolist() == [16271, 48758, 15902, 48863]
    assert sketch(np.arange(5000, dtype=np.float32))[:2].tolist() == [2042.0, 10215.0]
