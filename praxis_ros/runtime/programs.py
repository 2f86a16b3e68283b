"""A bundle's `graph` programs, and the launches that they make under a tuning."""

import weakref
from collections.abc import Iterator, Sequence
from ctypes import c_void_p
from functools import cached_property
from typing import Any

from praxis_ros.bundle.folder import Bundle
from praxis_ros.bundle.launch_list import Launch, LaunchList, Operation, decode_file
from praxis_ros.bundle.reading import read_file
from praxis_ros.bundle.tuning import PORTABLE, Tuning
from praxis_ros.runtime.driver import Driver


class Programs:
    """Only `load` and `launch` need a GPU. A kernel that no chosen launch calls is never loaded."""

    def __init__(self, bundle: Bundle) -> None:
        self.lists: dict[str, LaunchList] = {}
        self._assembler = bundle.manifest.assembler or ""
        self._code: dict[str, bytes] = {}
        self._functions: dict[tuple[str, int], c_void_p] = {}
        for name, program in bundle.manifest.programs.items():
            assert program.data_file is not None
            listed = read_file(bundle, program.file)
            self.lists[name] = decode_file(listed, LaunchList, bundle.path / program.file)
            self._code[name] = read_file(bundle, program.data_file)

    @cached_property
    def driver(self) -> Driver:
        driver = Driver(self._assembler)
        weakref.finalize(self, driver.unload).atexit = False
        return driver

    def launches(self, program: str, operation: Operation, variant: int) -> Sequence[Launch]:
        """Empty if the operation has no such variant."""
        if variant == 0:
            return self.lists[program].launches[operation.first : operation.stop]
        if variant == PORTABLE:
            return operation.portable
        return operation.variants[variant - 1] if 0 < variant <= len(operation.variants) else ()

    def chosen(self, program: str, operation: Operation, tuning: Tuning) -> int:
        variant = tuning.get(operation.key, 0)
        return variant if self.launches(program, operation, variant) else 0

    def portable_tuning(self) -> Tuning:
        operations = (each for listed in self.lists.values() for each in listed.operations)
        return {each.key: PORTABLE for each in operations if each.portable}

    def steps(
        self, program: str, tuning: Tuning
    ) -> Iterator[tuple[Operation | None, Sequence[Launch]]]:
        """The program's launches in order, grouped by operation from bundle format 3 on."""
        listed = self.lists[program]
        if not listed.operations:
            yield None, listed.launches
        for each in listed.operations:
            yield each, self.launches(program, each, self.chosen(program, each, tuning))

    def cubin(self, program: str, launch: Launch) -> bytes:
        kernel = self.lists[program].kernels[launch.kernel]
        return self._code[program][kernel.start : kernel.start + kernel.size]

    def load(self, program: str, launches: Sequence[Launch]) -> None:
        for number in {launch.kernel for launch in launches}:
            if (program, number) not in self._functions:
                kernel = self.lists[program].kernels[number]
                self._functions[program, number] = self.driver.load(kernel, self._code[program])

    def launch(
        self, program: str, launches: Sequence[Launch], bases: Sequence[int], stream: Any
    ) -> None:
        """`bases` are as in `Driver.launch`. The kernels have been loaded."""
        kernels = self.lists[program].kernels
        for each in launches:
            function = self._functions[program, each.kernel]
            self.driver.launch(kernels[each.kernel], function, each, bases, stream.ptr)
