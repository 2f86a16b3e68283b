"""Runs an operation's kernels on seeded inputs, and compares them with its plain definition.

This needs no weights. The whole network magnifies rounding so much that a wrong kernel can pass an
end-to-end test, which is why each operation is checked alone.
"""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from praxis_ros.bundle.folder import Bundle
from praxis_ros.bundle.kernel_checks import (
    ExpectedResult,
    KernelCheck,
    Seed,
    deviation,
    pattern,
    reach,
    sketch,
)
from praxis_ros.bundle.launch_list import Address, Launch, Operation, TensorMap, decode_file
from praxis_ros.bundle.reading import read_file
from praxis_ros.bundle.tuning import PORTABLE, Tuning
from praxis_ros.bundle.weights import ALIGNMENT
from praxis_ros.errors import PraxisError
from praxis_ros.runtime.driver import CubinRefused
from praxis_ros.runtime.gpu import GpuMemory
from praxis_ros.runtime.programs import Programs

UNWRITTEN = 0xFF  # NaN in every float type
NOT_READY = 600  # of cudaError_t
HANG_S = 10.0  # on the GPU, for one operation; a whole chunk takes about a second on a board


class KernelCase(NamedTuple):
    """One variant of one operation, to be checked."""

    key: str  # of the operation that the tuning chooses for
    variant: int
    program: str
    operation: Operation  # that operation, or one of its parts
    launches: Sequence[Launch]
    kernels: tuple[str, ...]  # names, without those of its parts, which have their own cases

    def __str__(self) -> str:
        variant = {0: "", PORTABLE: ", portable"}.get(self.variant, f", variant {self.variant}")
        return f"{' + '.join(self.kernels)} (`{self.operation.name}` in {self.program}{variant})"


class CaseResult(NamedTuple):
    failure: str | None  # the reason, as in "is off by 3%"
    share: float = math.inf  # the largest error, over its tolerance
    fix: str = ""  # if this failure has one of its own
    ends_process: bool = False  # which cannot use the GPU again


type CaseResults = Sequence[tuple[KernelCase, CaseResult]]


def list_cases(programs: Programs, tuning: Tuning | None) -> list[KernelCase]:
    """The cases that `tuning` selects, without duplicates. None selects every variant."""
    cases: dict[object, KernelCase] = {}
    for program, listed in programs.lists.items():
        for operation in listed.operations:
            variants: Sequence[int] = [*range(1 + len(operation.variants)), PORTABLE]
            if tuning is not None:
                variants = [programs.chosen(program, operation, tuning)]
            for variant in variants:
                for case in _cases_of(programs, program, operation, operation.key, variant):
                    code = [(programs.cubin(program, x), x.grid) for x in case.launches]
                    cases.setdefault((case.key, variant, case.operation.key, *code), case)
    return list(cases.values())


def _cases_of(
    programs: Programs, program: str, operation: Operation, key: str, variant: int
) -> Iterator[KernelCase]:
    launches, parts = programs.launches(program, operation, variant), operation.parts
    covered: set[int] = set()
    for part in () if variant else parts:
        covered.update(range(part.first, part.stop))
        yield from _cases_of(programs, program, part, key, 0)
    own = [x for at, x in enumerate(launches, operation.first) if at not in covered] or launches
    names = (programs.lists[program].kernels[launch.kernel].name for launch in own)
    if launches:
        yield KernelCase(key, variant, program, operation, launches, tuple(dict.fromkeys(names)))


class CaseRunner:
    """Runs cases in one block of GPU memory, as large as the largest operation's tensors."""

    def __init__(self, bundle: Bundle, cases: Sequence[KernelCase]) -> None:
        file = bundle.manifest.kernel_checks_file
        assert file
        self._manifest, self._gpu = bundle.manifest, GpuMemory(bundle)
        self._programs = Programs(bundle)
        content = read_file(bundle, file)
        self._checks = decode_file(content, dict[str, KernelCheck], bundle.path / file)
        self._errors = self._gpu.cupy.cuda.runtime.CUDARuntimeError
        size = max(self._offsets(case)[-1] for case in cases)
        try:
            self._memory = self._gpu.allocate(size)
        except self._errors as error:
            raise PraxisError(
                f"checking the kernels takes {size / 2**30:.1f} GiB of GPU memory, which is not "
                f"free ({error}). Stop what else uses the GPU."
            ) from error

    def run(self, case: KernelCase) -> CaseResult:
        check, offsets = self._checks[case.operation.key], self._offsets(case)

        def pointer(address: Address) -> Any:
            return self._memory + (offsets[address.tensor] + address.offset)

        try:
            graph = self._capture(case, [self._memory.ptr + offset for offset in offsets])
        except (PraxisError, self._errors) as error:
            cause = error.message if isinstance(error, PraxisError) else error
            fix = error.fix if isinstance(error, CubinRefused) else ""
            return CaseResult(f"cannot be launched: {cause}", fix=fix)
        try:
            self._memory.memset(UNWRITTEN, offsets[-1])
            for address, seed in zip(case.operation.inputs, check.inputs, strict=True):
                if address is not None:
                    self._fill(pointer(address), seed)
            graph.launch()
            deadline = time.monotonic() + HANG_S
            while self._gpu.cupy.cuda.runtime.streamQuery(0) == NOT_READY:  # a fault ends it too
                if time.monotonic() > deadline:
                    return CaseResult(f"did not finish in {HANG_S:.0f} s", ends_process=True)
                time.sleep(0.001)
            results = zip(case.operation.results, check.results, strict=True)
            verdicts = [self._compare(pointer(address), result) for address, result in results]
        except self._errors as error:
            return CaseResult(f"made the GPU fault: {error}", ends_process=True)
        return max(verdicts, key=lambda verdict: verdict.share)

    def _offsets(self, case: KernelCase) -> list[int]:
        """The offsets of the program's tensors, of its scratch memory, and of the end."""
        arguments = (argument for launch in case.launches for argument in launch.arguments)
        addresses = (x.address if isinstance(x, TensorMap) else x for x in arguments)
        operands = (*addresses, *case.operation.inputs, *case.operation.results)
        used = {x.tensor for x in operands if isinstance(x, Address)}
        sizes = [spec.nbytes for spec in self._manifest.programs[case.program].tensors]
        sizes.append(self._programs.lists[case.program].scratch_bytes)
        aligned = (size + -size % ALIGNMENT if at in used else 0 for at, size in enumerate(sizes))
        return list(accumulate(aligned, initial=0))

    def _capture(self, case: KernelCase, bases: Sequence[int]) -> Any:
        self._programs.load(case.program, case.launches)
        stream = self._gpu.cupy.cuda.Stream(non_blocking=True)
        stream.begin_capture()
        try:
            self._programs.launch(case.program, case.launches, bases, stream)
        except PraxisError:
            with suppress(self._errors):  # this error would only say that there was an earlier one
                stream.end_capture()
            raise
        return stream.end_capture()

    def _fill(self, start: Any, seed: Seed) -> None:
        period = pattern(seed)
        filled, size = period.nbytes, seed.count * period.itemsize
        start.copy_from_host(period.ctypes.data, filled)
        while filled < size:
            (start + filled).copy_from_device_async(start, min(filled, size - filled))
            filled *= 2

    def _compare(self, start: Any, result: ExpectedResult) -> CaseResult:
        shape, dtype = result.spec.shape, result.spec.numpy_dtype
        size = reach(shape, result.strides) * dtype.itemsize
        flat = self._gpu.cupy.ndarray((size,), np.uint8, start).get().view(f"u{dtype.itemsize}")
        values = as_strided(flat, shape, [step * dtype.itemsize for step in result.strides])
        error, gain = deviation(sketch(values.view(result.read_as)), result)
        if math.isnan(error):
            return CaseResult("left values unwritten, or not finite")
        share = max(error / result.tolerance, abs(gain) / result.gain_tolerance)
        if error > result.tolerance:
            return CaseResult(
                f"is off by {error:.2%}, and the limit is {result.tolerance:.2%}", share
            )
        if abs(gain) > result.gain_tolerance:
            limit = result.gain_tolerance
            return CaseResult(
                f"is off in scale by {gain:+.2%}, and the limit is {limit:.2%}", share
            )
        return CaseResult(None, share)
