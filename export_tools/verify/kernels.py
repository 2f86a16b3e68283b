"""Runs the plain definition of every operation in a graph, for `praxis verify` to compare with.

Each is run at its real shapes, because its kernels are compiled for just those. The results
depend on neither the weights nor the chip, and are cached.
"""

import hashlib
import math
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import ml_dtypes
import msgspec
import torch
from msgspec.structs import replace
from torch import Tensor
from tqdm import tqdm

from export_tools.backends.graph.operations import Slot, Use
from export_tools.backends.graph.record import uses_in
from export_tools.backends.graph.workspace import in_place_stages
from export_tools.common.arrays import to_numpy
from export_tools.common.cache import ROOT, cache_folder, source_digest
from export_tools.model.graph import Graph
from export_tools.verify.kernel_inputs import SeededInputs, dtype_name
from praxis_ros.bundle.kernel_checks import (
    BUCKETS,
    ExpectedResult,
    KernelCheck,
    KernelChecks,
    sketch,
)
from praxis_ros.bundle.manifest import TensorSpec

SOURCES = (
    "export_tools/kernels",
    "export_tools/backends/graph/operations.py",
    "export_tools/verify/kernel_inputs.py",
    "export_tools/verify/kernels.py",
    "praxis_ros/bundle/kernel_checks.py",
)
ROWS = 61  # distinct rows for an operation that takes each row by itself; a prime
# A result may be off by half a unit in its last place, and by this much for sums in another order.
SUM_ORDER_ERROR = 1e-3
FP8_SUM_ORDER_ERROR = 3e-3  # FP8 tensor cores keep fewer bits of a sum than float32 has
# One ULP before a quantizer can change a code. The effect of all such changes is measured by
# leaving the activations in float32. A kernel differs from its definition in only some of them.
CODE_CHANGE_FACTOR = 1.5
E4M3_CODE_ERROR = 2**-5  # a result in FP8: one value in eight may be the next code
# Inputs with a near tie in a router are found by perturbing them, and are drawn again.
PERTURBATION, MAX_ROW_CHANGE, DRAWS = 2e-5, 0.15, 16


def kernel_checks(graph: Graph, device: str) -> KernelChecks:
    uses: dict[str, tuple[Use, list[int]]] = {}
    calls = {call.program: call for calls in graph.schedules.values() for call in calls}
    for name, stage in in_place_stages(graph).items():
        weights = {at for at, buffer in enumerate(calls[name].inputs) if graph.is_weight(buffer)}
        for use, origins in uses_in(stage, graph.target):
            uses.setdefault(use.key, (use, [i for i, at in enumerate(origins) if at in weights]))

    sources = source_digest(ROOT / path for path in SOURCES)
    folder = cache_folder() / "kernel_checks"
    folder.mkdir(parents=True, exist_ok=True)
    checks = {}
    unpacked: dict[Any, Any] = {}
    alike_together = sorted(uses.items(), key=lambda item: item[1][0].plain.__name__)
    for key, (use, inputs) in tqdm(alike_together, "kernel checks", disable=None):
        path = folder / hashlib.sha256(repr((key, inputs, sources)).encode()).hexdigest()[:32]
        if not path.exists():
            try:
                check = check_of(SeededInputs(use, inputs, device, unpacked))
            except torch.OutOfMemoryError:
                check = check_of(SeededInputs(use, inputs, "cpu", unpacked))
            draft = path.with_suffix(f".{os.getpid()}")
            draft.write_bytes(msgspec.json.encode(check))
            draft.replace(path)
        checks[key] = msgspec.json.decode(path.read_bytes(), type=KernelCheck)
    unpacked.clear()
    torch.cuda.empty_cache()
    return checks


@torch.no_grad()
def check_of(inputs: SeededInputs) -> KernelCheck:
    use, run = inputs.use, _PlainRunner(inputs)
    results = run.by_rows() or run.whole()
    if not all(result.isfinite().all() for result in results):  # as from a square root
        inputs.seeds = [replace(seed, low=max(seed.low, seed.high / 8)) for seed in inputs.seeds]
        results = run.whole()
    assert all(result.isfinite().all() for result in results), f"{use} is not finite"

    packed = any(slot.dtype == torch.uint8 for slot in (*inputs.slots, *use.results))
    code_error = [0.0] * len(results)
    if packed:
        code_error = [
            _row_errors(*pair).median().item()
            for pair in zip(run.unrounded(), results, strict=True)
        ]
    sum_error = FP8_SUM_ORDER_ERROR if packed else SUM_ORDER_ERROR
    expected = zip(use.results, results, code_error, strict=True)
    return KernelCheck(
        inputs=tuple(inputs.seeds),
        results=tuple(_result(use, slot, x, sum_error, noise) for slot, x, noise in expected),
    )


class _PlainRunner:
    """Runs a definition on all rows of its inputs or, if that is enough, on the first `ROWS`."""

    def __init__(self, inputs: SeededInputs) -> None:
        self._inputs, self._rows = inputs, slice(None)
        self._count = next(iter(inputs.use.results[0].shape), 1)

    def __call__(self, change: Callable[[Slot, Tensor], Tensor] = lambda _, x: x) -> list[Tensor]:
        return self._inputs.run(lambda s, x: change(s, x[self._rows] if self._has_rows(s) else x))

    def unrounded(self) -> list[Tensor]:
        """With the activations in float32."""
        weights = self._inputs.weights
        return self(
            lambda s, x: x.float() if x.is_floating_point() and s.source not in weights else x
        )

    def perturbed(self, share: float) -> list[Tensor]:
        """With each value of the vectors, a router's bias among them, off by up to that share."""

        def change(slot: Slot, x: Tensor) -> Tensor:
            if x.dtype != torch.float32 or x.dim() != 1:
                return x
            return x * (1 + share * torch.arange(len(x), device=x.device).mul(2.4).cos())

        return self(change)

    def whole(self) -> list[Tensor]:
        self._rows = slice(None)
        return self()

    def by_rows(self) -> list[Tensor] | None:
        """None if a row of the results depends on another row, or on its own number.

        If none does, the inputs' rows repeat, and so will those of the results. That spares the
        mixture's definition, which applies every expert to every token, 99% of its work.
        """
        inputs, before = self._inputs, list(self._inputs.seeds)
        if any(slot.shape[:1] != (self._count,) for slot in inputs.use.results):
            return None
        for draw in range(DRAWS if self._count > ROWS else 0):
            for slot in filter(self._has_rows, inputs.slots):
                seed = before[slot.source]
                period, salt = ROWS * max(1, slot.strides[0]), seed.salt + 100 * draw
                inputs.seeds[slot.source] = replace(seed, period=period, salt=salt)
            try:
                self._rows = slice(1, ROWS // 2)
                some = self()
                self._rows = slice(ROWS)
                results = self()
            except (RuntimeError, IndexError, ValueError):  # the shapes no longer fit together
                break
            if any(len(x) != ROWS for x in results) or _rows_differ(some, [x[1:] for x in results]):
                break
            perturbed = (self.perturbed(share) for share in (PERTURBATION, -PERTURBATION))
            if draw == DRAWS - 1 or not any(_rows_differ(other, results) for other in perturbed):
                return results
        inputs.seeds = before
        return None

    def _has_rows(self, slot: Slot) -> bool:
        is_matrix = slot.source in self._inputs.weights and slot.dtype != torch.int32
        return slot.shape[:1] == (self._count,) and not is_matrix


def _rows_differ(results: Sequence[Tensor], others: Sequence[Tensor]) -> bool:
    def errors() -> Iterator[float]:
        for x, other in zip(results, others, strict=True):
            yield _row_errors(x, other[: len(x)]).max().item()

    return not all(error < MAX_ROW_CHANGE for error in errors())


def _row_errors(x: Tensor, expected: Tensor) -> Tensor:
    if x.dtype == torch.uint8:
        x, expected = (
            each.view(torch.float8_e4m3fn).float().nan_to_num() for each in (x, expected)
        )
    x, expected = (each.reshape(each.shape or 1).float() for each in (x, expected))
    errors, sizes = (each.reshape(len(x), -1).norm(dim=1) for each in (x - expected, expected))
    return torch.as_tensor(errors / sizes.square().mean().sqrt().clamp(min=1e-30))


def _result(
    use: Use, slot: Slot, values: Tensor, sum_error: float, code_error: float
) -> ExpectedResult:
    if slot.shape and len(values) < slot.shape[0]:
        values = values[torch.arange(slot.shape[0], device=values.device) % ROWS]
    assert (values.dtype, values.shape) == (slot.dtype, slot.shape), (
        f"{use.plain.__name__} and its kernels give results of different types or shapes"
    )
    rounding = torch.finfo(slot.dtype).eps / 2 if slot.dtype.is_floating_point else 0.0
    stored = to_numpy(values)
    if is_e4m3 := slot.dtype == torch.uint8 and not (values & 0x7F == 0x7F).any():  # no NaN
        stored = stored.view(ml_dtypes.float8_e4m3fn)
        rounding, code_error = max(E4M3_CODE_ERROR, CODE_CHANGE_FACTOR * code_error), 0.0
    tolerance = sum_error + rounding + CODE_CHANGE_FACTOR * code_error
    return ExpectedResult(
        spec=TensorSpec(dtype=dtype_name(slot.dtype), shape=slot.shape),
        strides=slot.strides,
        is_e4m3=is_e4m3,
        sketch=sketch(stored).tobytes(),
        tolerance=tolerance,
        # Rounding averages out over the buckets, and a wrong scale does not.
        gain_tolerance=sum_error + 4 * tolerance / math.sqrt(min(BUCKETS, values.numel())),
    )
