"""Running an operation both ways: as kernels, on the GPU or interpreted, and as its definition."""

import torch

from export_tools.kernels.launch import kernels_for
from export_tools.targets.target import Target
from praxis_ros.bundle.chips import Chip

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
HALF = torch.bfloat16 if ON_GPU else torch.float16  # the interpreter has no bfloat16 arithmetic
# With few multiprocessors, small tensors get the large tiles and programs loop over them.
TARGETS = [Target.of(Chip(90, 1)), Target.of(Chip(90, 132))]


def random(*shape, dtype=HALF, scale=1.0):
    return (torch.randn(shape, device=DEVICE) * scale).to(dtype)


def scales(count):
    return 1 + random(count, dtype=torch.float32, scale=0.2)


def integers(values):
    return torch.as_tensor(values).to(DEVICE, torch.int32)


def both(operation, *args, target=TARGETS[0], **kwargs):
    with kernels_for(target):
        fast = operation(*args, **kwargs)
    return fast, operation(*args, **kwargs)


def apart(first, second):
    """The relative error, of tensors in any format."""
    first, second = (x.float() if torch.is_tensor(x) else x.values() for x in (first, second))
    return ((first - second).norm() / second.norm()).item()


def assert_rounding_apart(fast, plain):
    """Within two roundings of the larger of each value and a typical one."""
    if isinstance(plain, tuple) or plain is None:
        for pair in zip(fast or (), plain or (), strict=True):
            assert_rounding_apart(*pair)
        return
    step = 2 * torch.finfo(HALF).eps
    typical = plain.float().square().mean().sqrt().item()
    torch.testing.assert_close(fast, plain, rtol=step, atol=step * typical)
