"""What an export is for, as one frozen value. It is part of the program cache's key."""

from dataclasses import dataclass, field, replace
from typing import Self

import torch

from export_tools.common.options import Format
from export_tools.targets.backends import CPU, GRAPH, BackendInfo, choose_backend
from export_tools.targets.chips import DEFAULT_TILES, VARIANTS, Tile
from praxis_ros.bundle.chips import FIRST_BLACKWELL, PORTABLE_CAPABILITY, TARGETS, Chip
from praxis_ros.bundle.manifest import Backend, Gpu, Runtime, precision_name
from praxis_ros.errors import PraxisError

GPU_DTYPE = torch.bfloat16
# NVFP4 needs only float16 tensor cores.
FIRST_CAPABILITY = {Format.FP8: 89, Format.NVFP4: 80, Format.MIXED: 89}


@dataclass(frozen=True)
class Target:
    backend: BackendInfo
    chip: Chip | None  # None: the plain definitions, in place of the kernels
    dtype: torch.dtype  # of the activations, and of the weights that are not quantized
    experts: Format | None  # of the routed experts, if they are quantized
    tiles: tuple[tuple[str, Tile], ...]  # for each kind of work
    variants: tuple[tuple[tuple[str, Tile], ...], ...] = ()  # other tiles, for `praxis tune`
    dense: Format | None = field(default=None, kw_only=True)  # of the other large products
    portable: bool = field(default=False, kw_only=True)  # each operation also has such a variant
    # With `--target`: the export never runs the bundle. No program depends on it.
    cross_compiling: bool = field(default=False, compare=False, repr=False, kw_only=True)

    @classmethod
    def of(cls, chip: Chip | None, quantize: str | None = None) -> Self:
        """The defaults for a GPU, which this machine need not have. None means the CPU."""
        experts = Format(quantize) if quantize else None
        if chip is None:
            return cls(CPU, None, torch.float32, experts, ())
        _require_support(chip, experts)
        variants = tuple(tuple(tiles.items()) for tiles in VARIANTS.get(chip.capability, ()))
        tiles = DEFAULT_TILES[chip.capability]
        portable = chip.capability >= FIRST_BLACKWELL
        return cls(GRAPH, chip, GPU_DTYPE, experts, tiles, variants, portable=portable)

    def alternatives(self) -> list[Self]:
        """What each variant is traced for, in order. The portable one is last."""
        tiled = (tuple((dict(self.tiles) | dict(tiles)).items()) for tiles in self.variants)
        targets = [replace(self, tiles=tiles) for tiles in tiled]
        if self.portable and self.chip:
            chip = replace(self.chip, capability=PORTABLE_CAPABILITY)
            targets.append(replace(self, chip=chip, tiles=DEFAULT_TILES[PORTABLE_CAPABILITY]))
        return targets

    def with_dense(self, dense: str | None) -> Self:
        if dense is None:
            return self
        if dense != Format.FP8:
            raise PraxisError(f"--dense takes fp8, not {dense!r}.")
        if not self.backend.dense_fp8:
            raise PraxisError(
                f"--dense fp8 does not go with {self.backend.option}. Leave one of them out."
            )
        if self.chip and self.chip.capability < FIRST_CAPABILITY[Format.FP8]:
            raise PraxisError(
                f"--dense fp8 needs compute capability {FIRST_CAPABILITY[Format.FP8] / 10} or "
                f"later, and {self.chip.name} has {self.chip.capability / 10}. Leave it out."
            )
        return replace(self, dense=Format.FP8)

    @property
    def gpu(self) -> Gpu | None:
        chip = self.chip
        return Gpu(name=chip.name, compute_capability=chip.capability) if chip else None

    @property
    def precision(self) -> str:
        return precision_name(str(self.dtype).removeprefix("torch."), self.experts, self.dense)


def choose_target(
    backend: Backend | None, runtime: Runtime | None, quantize: str | None, name: str | None = None
) -> Target:
    """From a user's options: for the chip of this `name`, or else for this machine's GPU."""
    if name is None:
        chip = None if backend == "cpu" else local_chip()
    elif name not in TARGETS:
        raise PraxisError(f"there is no target {name!r}. Choose from {', '.join(TARGETS)}.")
    elif backend == "cpu":
        raise PraxisError("--target names a GPU, and the backend is cpu. Leave one of them out.")
    else:
        chip = TARGETS[name]
    chosen = choose_backend(backend or ("cuda" if chip else "cpu"), runtime)
    if name and not chosen.cross_compiles:
        raise PraxisError(
            f"{chosen.option} compiles only for the GPU of this machine. Leave it out, or export "
            f"on the {TARGETS[name].name} itself, without --target."
        )
    if chip is None and chosen != CPU:
        raise PraxisError(
            f"--backend {backend} compiles for this machine's GPU, and PyTorch finds none. "
            f"Name the robot's GPU with --target ({', '.join(TARGETS)}), or use --backend cpu."
        )
    return replace(Target.of(chip, quantize), backend=chosen, cross_compiling=name is not None)


def local_chip() -> Chip | None:
    if not torch.cuda.is_available():
        return None
    gpu = torch.cuda.get_device_properties(0)
    capability = gpu.major * 10 + gpu.minor
    return Chip(capability, gpu.multi_processor_count, gpu.name, gpu.total_memory / 2**30)


def device_for(gpu: Gpu | None) -> str:
    """Where LeRobot runs, and the weights are laid out, for a bundle that is for `gpu`."""
    return "cuda" if gpu and torch.cuda.is_available() else "cpu"


def _require_support(chip: Chip, experts: Format | None) -> None:
    if chip.capability not in DEFAULT_TILES:
        known = ", ".join(str(known / 10) for known in DEFAULT_TILES)
        raise PraxisError(
            f"{chip.name} has compute capability {chip.capability / 10}, and the "
            f"kernels are laid out for {known}. Name the robot's GPU with --target, or use "
            "--backend cpu."
        )
    usable = [name for name, first in FIRST_CAPABILITY.items() if chip.capability >= first]
    if experts and experts not in usable:
        advice = "".join(f"Use --quantize {name}, which saves more memory. Or " for name in usable)
        raise PraxisError(
            f"--quantize {experts} needs compute capability {FIRST_CAPABILITY[experts] / 10} or "
            f"later, and {chip.name} has {chip.capability / 10}. {advice or 'Please '}leave out "
            "--quantize for bfloat16."
        )
