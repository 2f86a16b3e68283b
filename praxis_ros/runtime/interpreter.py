"""The `Runtime` that calls a schedule's programs one by one, in ExecuTorch or TensorRT."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from praxis_ros.bundle.manifest import Call
from praxis_ros.runtime.protocol import Array


class Runner(Protocol):
    """Where tensors live and how programs are called."""

    def call(self, program: str, inputs: Sequence[Array]) -> Sequence[Array]:
        """The same program's next call may overwrite the results, after reading its inputs."""

    def keep(self, result: Array) -> Array:
        """A result in memory that no call overwrites."""

    def upload(self, array: NDArray[Any]) -> Array: ...

    def download(self, array: Array) -> NDArray[Any]: ...

    def stack(self, arrays: Sequence[Array]) -> Array: ...


class Interpreter:
    def __init__(
        self, runner: Runner, schedules: Mapping[str, Sequence[Call]], weights: Mapping[str, Array]
    ) -> None:
        self._runner, self.schedules, self._buffers = runner, schedules, dict(weights)
        self._producers: dict[str, str] = {}  # buffer -> the program whose output memory it is in
        self._weights = weights
        # The `_buffers` and `_producers` of the fork that ran last. All forks share that memory.
        self._last_run: list[tuple[dict[str, Array], dict[str, str]]] = [({}, {})]

    def fork(self) -> "Interpreter":
        twin = Interpreter(self._runner, self.schedules, self._weights)
        twin._last_run = self._last_run
        return twin

    def wait(self) -> None:
        """Nothing to do: ExecuTorch's calls wait for the GPU, and every plan makes some."""

    def upload(self, buffer: str, array: NDArray[Any]) -> None:
        self._set(buffer, self._runner.upload(array))

    def stack(self, buffer: str, arrays: Sequence[Array]) -> None:
        self._set(buffer, self._runner.stack(arrays))

    def run(self, schedule: str) -> None:
        for call in self.schedules[schedule]:
            self.run_call(call, (), {})

    def run_call(
        self, call: Call, zeroed: Collection[str], replaced: Mapping[str, NDArray[Any]]
    ) -> None:
        buffers, producers = self._last_run[0]
        if buffers is not self._buffers:
            buffers.update({name: self._runner.keep(buffers[name]) for name in producers})
            producers.clear()
            self._last_run[0] = (self._buffers, self._producers)
        # This call overwrites the program's last results, so copy those still needed.
        for name, producer in list(self._producers.items()):
            if producer == call.program and name not in call.outputs:
                self._set(name, self._runner.keep(self._buffers[name]))
        zeros = {name: np.zeros_like(self.download(name)) for name in zeroed}
        others = {name: self._runner.upload(x) for name, x in {**zeros, **replaced}.items()}
        inputs = [others.get(name, self._buffers[name]) for name in call.inputs]
        results = self._runner.call(call.program, inputs)
        self._buffers.update(zip(call.outputs, results, strict=True))
        self._producers.update(dict.fromkeys(call.outputs, call.program))

    def download(self, buffer: str) -> NDArray[Any]:
        return self._runner.download(self._buffers[buffer])

    def has_results_for(self, schedule: str) -> bool:
        return True  # buffers share no memory

    def _set(self, buffer: str, value: Array) -> None:
        self._buffers[buffer] = value
        self._producers.pop(buffer, None)
