"""The GPUs that a bundle can be exported for by name."""

import math
from dataclasses import dataclass, field
from types import MappingProxyType

FIRST_BLACKWELL = 100
# Kernels for this capability or a lower one are portable: every later chip has their instructions.
PORTABLE_CAPABILITY = 89


@dataclass(frozen=True)
class Chip:
    capability: int  # major * 10 + minor
    multiprocessors: int
    name: str = field(default="this GPU", compare=False, repr=False)  # no program depends on it
    memory_gib: float = field(default=math.inf, compare=False, repr=False)  # that CUDA reports


# What `--target` names. A bundle runs on any GPU of its target's compute capability.
TARGETS = MappingProxyType(
    {
        "thor": Chip(110, 20, "Jetson Thor", 122),  # the T5000; shared with the host
        "spark": Chip(121, 48, "DGX Spark", 119),  # shared with the host
        "h100": Chip(90, 132, "H100", 79),
        "a100": Chip(80, 108, "A100", 79),
        "b200": Chip(100, 148, "B200", 178),
        "l40s": Chip(89, 142, "L40S", 44),
        "rtx4090": Chip(89, 128, "RTX 4090", 23.5),
        "rtx5090": Chip(120, 170, "RTX 5090", 31.3),
        "rtx-pro-6000": Chip(120, 188, "RTX PRO 6000", 94),
    }
)


def target_for(capability: int, name: str) -> str | None:
    """This GPU's `--target` name, or else that of another with its compute capability."""
    alike = [target for target, chip in TARGETS.items() if chip.capability == capability]
    return max(alike, key=lambda target: TARGETS[target].name in name, default=None)
