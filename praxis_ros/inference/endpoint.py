"""The interface of a policy for the node and replay, wherever the policy runs."""

import sys
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from dataclasses import replace
from typing import NamedTuple, Protocol, Self, cast

from msgspec import Struct, structs

import praxis_ros
from praxis_ros.bundle.folder import Bundle, find_task, same_task
from praxis_ros.bundle.lineage import lineage
from praxis_ros.bundle.manifest import PolicySettings
from praxis_ros.checks.kernels import require_right_kernels
from praxis_ros.control import RATE_HZ, Inference, LocalInference
from praxis_ros.control.inference import ChunkPolicy
from praxis_ros.errors import PraxisError
from praxis_ros.machine import processor_name
from praxis_ros.policy.tasks import Encoding, Tasks, spelled

NOT_LOADED = cast("ChunkPolicy", None)


def tell_of_stand_in(notices: Iterable[str]) -> bool:
    """Servers and recordings of version 0.1.0 mark stand-in weights only by this sentence."""
    return any("Do not let it move a real arm." in text for text in notices)


class Description(Struct, frozen=True, kw_only=True):
    """A policy's metadata, which a server sends to clients that do not have the bundle."""

    name: str  # for messages, such as "the bundle /data/droid"
    digest: str
    backend: str
    precision: str
    synthetic: bool
    notices: list[str]
    tasks: tuple[str, ...]
    policy: PolicySettings
    tuning: dict[str, int] = {}
    location: str = ""  # the bundle's folder, or the server's address
    simulation_only: bool = False  # a stand-in policy, such as the demo's
    free_text: bool = False  # it takes any sentence, besides its tasks
    lineage: tuple[str, ...] = ()  # the bundle's digest at export, and after each added task
    processor: str = ""  # the CPU of the machine that runs the policy
    version: str = ""  # of praxis_ros on that machine

    def __post_init__(self) -> None:
        if self.policy.rate_hz != RATE_HZ:
            raise PraxisError(
                f"the bundle is for {self.policy.rate_hz:g} Hz, and control runs at {RATE_HZ} Hz. "
                f"Export a checkpoint that was trained at {RATE_HZ} Hz."
            )

    @classmethod
    def of(cls, bundle: Bundle) -> Self:
        return cls(
            name=f"the bundle {bundle.path}",
            digest=bundle.digest,
            backend=bundle.manifest.backend,
            precision=bundle.manifest.precision,
            synthetic=bundle.manifest.origin.synthetic,
            simulation_only=bool(bundle.manifest.origin.notice),
            notices=bundle.notices(),
            tasks=tuple(task.text for task in bundle.manifest.tasks),
            policy=bundle.manifest.policy,
            tuning=dict(bundle.tuning),
            location=str(bundle.path),
            free_text=bool(bundle.manifest.free_text),
            lineage=lineage(bundle.manifest),
            processor=processor_name(),
            version=praxis_ros.__version__,
        )

    @property
    def stand_in(self) -> bool:
        """Whether the weights are random, or are not meant for a real arm."""
        return self.synthetic or self.simulation_only or tell_of_stand_in(self.notices)

    @property
    def base_digest(self) -> str:
        """A digest that adding tasks does not change."""
        return self.lineage[0] if self.lineage else self.digest

    def lists(self, text: str) -> bool:
        return any(same_task(task, text) for task in self.tasks)

    def task(self, text: str = "") -> str:
        """The task in the bundle's spelling. An empty text means the first task."""
        if (text := spelled(text)) and self.free_text and not self.lists(text):
            return text
        return self.tasks[find_task(self.tasks, text or None, self.name)]


class Health(NamedTuple):
    ready: bool
    failure: str | None  # why the policy is unavailable
    torch_loaded: bool
    details: Mapping[str, object]  # further values for `/diagnostics`


class Endpoint(Inference, Protocol):
    """The description exists before `load`, so settings are checked before weights are read."""

    @property
    def description(self) -> Description:
        """Its tasks grow with `praxis add-task`."""

    def prepare(self, text: str) -> Future[Encoding | None]:
        """Check a task and encode it in the background, also before `load`. None: it is listed."""

    def load(self, interrupted: Callable[[], bool]) -> None:
        """Wait until the policy can answer. Call it once, before the calls that need the policy."""

    def health(self) -> Health:
        """Process the policy's replies. Call it regularly, even while there are no ticks."""

    def revive(self, hung_after: float) -> None:
        """Before a start: replace a dead policy, or one with a request open for `hung_after` s.

        Raises `InferenceError` until the new one is ready.
        """

    def require_room(self, stride: int) -> None:
        """Before a start: raises `InferenceError` if a shared policy is known to be full.

        The next episodes will ask for a chunk every `stride` ticks.
        """

    def end(self) -> None:
        """The robot is at rest until the next `begin`."""

    def close(self) -> None: ...


class LocalBundle:
    """The description and the tasks of a policy whose bundle is on this machine."""

    def __init__(self, bundle: Bundle) -> None:
        self.tasks, self._description = Tasks(bundle), Description.of(bundle)

    @property
    def description(self) -> Description:
        if (bundle := self.tasks.bundle).digest != self._description.digest:
            texts = tuple(task.text for task in bundle.manifest.tasks)
            self._description = structs.replace(
                self._description, digest=bundle.digest, tasks=texts
            )
        return self._description

    def prepare(self, text: str) -> Future[Encoding | None]:
        return self.tasks.prepare(text)

    def require_room(self, stride: int) -> None:
        """Nothing to do: no other robot uses this policy."""

    def end(self) -> None:
        """Nothing to do, likewise."""

    def _describe_kernels(self, tuning: Mapping[str, int], notices: list[str]) -> None:
        """A load may replace kernels that fail their checks."""
        self._description = structs.replace(self._description, tuning=dict(tuning), notices=notices)


class InProcess(LocalBundle, LocalInference):
    """An `Endpoint` whose `request` computes the chunk before it returns, as replay needs."""

    def __init__(self, bundle: Bundle, latency: float = 0.0) -> None:
        LocalBundle.__init__(self, bundle)
        LocalInference.__init__(self, NOT_LOADED, latency)
        self._bundle = bundle

    def tune_as_recorded(self, tuning: Mapping[str, int]) -> None:
        """Before `load`: select the kernel variants that a recording of this bundle used."""
        self._bundle = replace(self._bundle, tuning=tuning)
        self._description = Description.of(self._bundle)

    def load(self, interrupted: Callable[[], bool]) -> None:
        bundle = require_right_kernels(self._bundle)
        self._describe_kernels(bundle.tuning, bundle.notices())
        self.policy = praxis_ros.Policy(bundle)

    def health(self) -> Health:
        return Health(self.policy is not NOT_LOADED, None, torch_loaded(), {})

    def revive(self, hung_after: float) -> None:
        """Nothing to do: the policy cannot die or hang without its caller."""

    def close(self) -> None:
        self.policy = NOT_LOADED


def torch_loaded() -> bool:
    return sys.modules.get("torch") is not None
