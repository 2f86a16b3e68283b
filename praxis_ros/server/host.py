"""The served policy, a fork of it for each moving robot, and the one thread that calls them."""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any, NoReturn, Protocol, Self

import numpy as np

from praxis_ros.bundle.folder import Bundle
from praxis_ros.control import RATE_HZ
from praxis_ros.errors import PraxisError
from praxis_ros.inference.endpoint import LocalBundle
from praxis_ros.inference.session import ServablePolicy
from praxis_ros.policy.playback import Observation, iterate_chunks
from praxis_ros.rigs import get_rig
from praxis_ros.server.metrics import ServerMetrics
from praxis_ros.server.scheduler import RobotSlot, WorkScheduler

HUNG_SECONDS = 60.0  # in one call of the policy

logger = logging.getLogger("praxis_ros.server")


class SharedPolicy(ServablePolicy, Protocol):
    def fork(self) -> Self: ...

    def wait(self) -> None: ...


type PolicySlot = RobotSlot[SharedPolicy]


class PolicyHost(LocalBundle):
    scheduler: WorkScheduler[SharedPolicy]  # exists once `is_loaded`

    def __init__(
        self,
        bundle: Bundle,
        load: Callable[[Bundle], SharedPolicy],
        max_clients: int,
        max_load: float,
    ) -> None:
        super().__init__(bundle)
        self.is_loaded, self.metrics = False, ServerMetrics()
        self._load, self._max_clients, self._max_load = partial(load, bundle), max_clients, max_load
        self._thread = ThreadPoolExecutor(1, "policy")
        self._jobs: dict[PolicySlot, tuple[Callable[[], Any], asyncio.Future[Any]]] = {}
        self._changed = asyncio.Event()
        self._busy_since: float | None = None
        self._job_seconds = 0.0  # of the last, without the event loop's delays
        self._failure: str | None = None

    async def load(self) -> None:
        self.scheduler = await asyncio.wrap_future(self._thread.submit(self._load_policies))
        self._dispatcher, self.is_loaded = asyncio.create_task(self._dispatch()), True

    def _load_policies(self) -> WorkScheduler[SharedPolicy]:
        """All forks are made now, because allocating and capturing would delay moving robots."""
        policies = [self._load()]
        policies[0].warm_up()
        self.tasks.warm_up()
        expected, seconds = self._play_sample(policies[0])
        in_time = self._max_load * self.description.policy.steady_rows / RATE_HZ / seconds
        try:
            while len(policies) + 1 <= min(self._max_clients, in_time):
                fork = policies[0].fork()
                if self._play_sample(fork)[0] != expected:
                    raise PraxisError(
                        "a second robot would not get the actions that it gets alone",
                        "Serve with --max-clients 1, and run `praxis verify` on the bundle.",
                    )
                policies.append(fork)
        except MemoryError:
            del policies[max(1, len(policies) - 1) :]  # leaves room for the robots' frames
            logger.warning("there is memory for only %d moving robots", len(policies))
        return WorkScheduler(policies, seconds, self._max_load, time.monotonic)

    def _play_sample(self, policy: Any) -> tuple[bytes, float]:
        """The actions of a made-up episode, and the seconds of a chunk with all of its history."""
        settings, random = self.description.policy, np.random.default_rng(0)
        shape = (settings.tile_height, settings.tile_width, 3)
        frames = {view: random.integers(0, 256, shape, np.uint8) for view in settings.views}
        tick = Observation(frames, get_rig(settings.rig).example_state().astype(np.float32))
        actions, times = b"", [time.monotonic()]
        count = settings.max_context_chunks + 2
        for rows in iterate_chunks(policy, defaultdict(lambda: tick), count):
            actions += rows.tobytes()
            times.append(time.monotonic())
        return actions, float(np.diff(times[-3:]).min())

    @property
    def failure(self) -> str | None:
        """Why the server should be restarted."""
        since = self._busy_since
        if since is not None and time.monotonic() - since > HUNG_SECONDS:
            return f"the policy has not returned for {HUNG_SECONDS:g} s"
        return self._failure

    def admit(self, stride: int) -> PolicySlot:
        """Raises if there is no room. The slot's policy still holds its last robot's episode."""
        try:
            if failure := self.failure:
                raise PraxisError(failure, "Restart the server.")
            return self.scheduler.admit(min(stride, self.description.policy.steady_rows))
        except PraxisError:
            self.metrics.refusals.inc()
            raise

    def release(self, slot: PolicySlot) -> None:
        """A job that has begun ends before any other begins, so the slot is free at once."""
        self._jobs.pop(slot, None)
        self.scheduler.release(slot)
        self._changed.set()

    async def run[Value](
        self, slot: PolicySlot, job: Callable[..., Value], *arguments: Any
    ) -> Value:
        """Runs the job when the scheduler chooses the slot, which has one job at a time."""
        result: asyncio.Future[Value] = asyncio.get_running_loop().create_future()
        self._jobs[slot] = (partial(job, *arguments), result)
        self._changed.set()
        return await result

    async def _dispatch(self) -> NoReturn:
        while True:
            self._changed.clear()
            slot, delay = self.scheduler.choose(self._jobs)
            if slot is None:
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._changed.wait(), delay)
                continue
            job, result = self._jobs.pop(slot)
            # Nothing can overtake work that is queued on the GPU. A lone robot need not care.
            wait = slot.policy.wait if len(self.scheduler.moving) > 1 else None
            try:
                value = await asyncio.wrap_future(self._thread.submit(self._call, job, wait))
                finish = partial(result.set_result, value)
            except PraxisError as error:
                finish = partial(result.set_exception, error)
            self.scheduler.finish(slot, self._job_seconds)
            if not result.cancelled():
                finish()
                await asyncio.sleep(0)  # lets its owner offer the next job before the next choice

    def _call(self, job: Callable[[], Any], wait: Callable[[], None] | None) -> Any:
        if self._failure is None:
            self._busy_since = since = time.monotonic()
            try:
                value = job()
                if wait:
                    wait()
                return value
            except PraxisError:
                raise
            except Exception as error:  # after a GPU fault, no robot's result can be trusted
                logger.exception("the policy failed")
                self._failure = f"the policy failed ({error!r:.200})"
            finally:
                self._busy_since, self._job_seconds = None, time.monotonic() - since
        raise PraxisError(self._failure, "Restart the server.")

    def close(self) -> None:
        self.tasks.close()
        self._thread.shutdown(wait=False, cancel_futures=True)
