"""The interfaces of a runtime: `Loader` before a bundle is loaded, and `Runtime` afterwards."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Protocol

from numpy.typing import NDArray

from praxis_ros.bundle.folder import Bundle
from praxis_ros.bundle.manifest import Call

type Array = Any  # a tensor on the runtime's device


class Runtime(Protocol):
    """Runs schedules: lists of program calls over named buffers. It knows nothing of the model."""

    schedules: Mapping[str, Sequence[Call]]

    def upload(self, buffer: str, array: NDArray[Any]) -> None: ...

    def stack(self, buffer: str, arrays: Sequence[Array]) -> None:
        """Sets the buffer to arrays that are on the device already, along a new first axis."""

    def run(self, schedule: str) -> None:
        """On a GPU this may only queue the work, which `download` then waits for."""

    def run_call(
        self, call: Call, zeroed: Collection[str], replaced: Mapping[str, NDArray[Any]]
    ) -> None:
        """Runs one call of a schedule, with zeros or other values in place of some weights."""

    def download(self, buffer: str) -> NDArray[Any]: ...

    def has_results_for(self, schedule: str) -> bool:
        """False if what this schedule takes from earlier ones has been overwritten since."""

    def fork(self) -> "Runtime":
        """A runtime over the same programs and weights, with empty buffers of its own.

        Use both from one thread. Raises `MemoryError` if the buffers do not fit.
        """

    def wait(self) -> None:
        """Returns when the work that `run` has queued is done."""


class Loader(ABC):
    """Opens one kind of bundle, and says what that needs of the machine."""

    packages: tuple[str, ...] = ()  # that it needs, and whose versions may change the actions
    asynchronous = False  # `Runtime.run` only queues work for the GPU
    repeatable = True  # the same inputs give the same bits in every load

    def __init__(self, bundle: Bundle) -> None:
        self._bundle = bundle

    @abstractmethod
    def open(self) -> Runtime:
        """Loads the programs and the weights. Refuses a machine that cannot run them."""

    @abstractmethod
    def working_bytes(self) -> int:
        """An estimate of the memory that it needs beside the weights."""

    @abstractmethod
    def install_checks(self) -> list[Callable[[], str]]:
        """Each says what it found, or raises a `PraxisError`. None of them reads the weights."""

    def has_variants(self) -> bool:
        """Whether `praxis tune` has kernels to choose from."""
        return False
