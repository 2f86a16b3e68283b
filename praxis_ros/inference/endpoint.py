"""A policy as the node and replay see it, wherever it runs."""

import sys
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import replace
from typing import NamedTuple, Protocol, Self

from msgspec import Struct, structs

import praxis_ros
from praxis_ros.bundle.folder import Bundle, find_task, same_task
from praxis_ros.bundle.lineage import lineage
from praxis_ros.bundle.manifest import PolicySettings
from praxis_ros.control import RATE_HZ, Inference, LocalInference
from praxis_ros.errors import PraxisError
from praxis_ros.policy.tasks import Encoding, Tasks, spelled


class Description(Struct, frozen=True, kw_only=True):
    """All that may be known of a policy without its files. Plain data, which can cross a link."""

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
    free_text: bool = False  # it takes any sentence, besides its tasks
    lineage: tuple[str, ...] = ()  # its digests as it gained task after task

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
            notices=bundle.notices(),
            tasks=tuple(task.text for task in bundle.manifest.tasks),
            policy=bundle.manifest.policy,
            tuning=dict(bundle.tuning),
            location=str(bundle.path),
            free_text=bool(bundle.manifest.free_text),
            lineage=lineage(bundle.manifest),
        )

    @property
    def base_digest(self) -> str:
        """A digest that adding tasks does not change."""
        return self.lineage[0] if self.lineage else self.digest

    def lists(self, text: str) -> bool:
        return any(same_task(task, text) for task in self.tasks)

    def task(self, text: str = "") -> str:
        """The task as the policy spells it. An empty text stands for the first."""
        if (text := spelled(text)) and self.free_text and not self.lists(text):
            return text
        return self.tasks[find_task(self.tasks, text or None, self.name)]


class Health(NamedTuple):
    ready: bool
    failure: str | None  # why the policy is gone
    torch_loaded: bool
    details: Mapping[str, object]  # further values for `/diagnostics`


class Endpoint(Inference, Protocol):
    """Described from the start, so that a mistake is refused before the weights are read."""

    @property
    def description(self) -> Description:
        """Its tasks grow with `praxis add-task`."""

    def prepare(self, text: str) -> Future[Encoding | None]:
        """Refuse a task, or encode it off this thread. None: the bundle has it. Needs no `load`."""

    def load(self, interrupted: Callable[[], bool]) -> None:
        """Wait until the policy can answer. Called once, before any of the calls but `close`."""

    def health(self) -> Health:
        """Take in what the policy has reported. Called regularly, even while no tick comes."""

    def revive(self, hung_after: float) -> None:
        """Before a start: replace a policy that is gone, or owes an answer for that many seconds.

        Raises `InferenceError` until the new one is ready.
        """

    def close(self) -> None: ...


class Bundled:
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


class InProcess(Bundled, LocalInference):
    """An `Endpoint` whose `request` computes the chunk before it returns, as replay needs."""

    def __init__(self, bundle: Bundle, latency: float = 0.0) -> None:
        Bundled.__init__(self, bundle)
        LocalInference.__init__(self, None, latency)
        self._bundle = bundle

    def tune_as_recorded(self, tuning: Mapping[str, int]) -> None:
        """Before `load`: use the variants that a recording of this bundle used."""
        self._bundle = replace(self._bundle, tuning=tuning)
        self._description = Description.of(self._bundle)

    def load(self, interrupted: Callable[[], bool]) -> None:
        self.policy = praxis_ros.Policy(self._bundle)

    def health(self) -> Health:
        return Health(self.policy is not None, None, torch_loaded(), {})

    def revive(self, hung_after: float) -> None:
        """It lives as long as its caller."""

    def close(self) -> None:
        self.policy = None


def torch_loaded() -> bool:
    return sys.modules.get("torch") is not None
