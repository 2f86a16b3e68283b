"""The served policy, and the one thread that may call it."""

import asyncio
import logging
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from praxis_ros.bundle.folder import Bundle
from praxis_ros.errors import PraxisError
from praxis_ros.inference.endpoint import LocalBundle
from praxis_ros.inference.session import ServablePolicy

HUNG_SECONDS = 60.0  # in one call of the policy

logger = logging.getLogger("praxis_ros.server")


class PolicyHost(LocalBundle):
    policy: ServablePolicy  # exists once `is_loaded`

    def __init__(self, bundle: Bundle, load: Callable[[Bundle], ServablePolicy]) -> None:
        super().__init__(bundle)
        self.is_loaded = False
        self._load = partial(load, bundle)
        self._thread = ThreadPoolExecutor(1, "policy")
        self._busy_since: float | None = None
        self._failure: str | None = None

    async def load(self) -> None:
        def load() -> None:
            policy = self._load()
            policy.warm_up()
            self.tasks.warm_up()
            self.policy, self.is_loaded = policy, True

        await asyncio.wrap_future(self._thread.submit(load))

    @property
    def failure(self) -> str | None:
        """Why the server should be restarted."""
        since = self._busy_since
        if since is not None and time.monotonic() - since > HUNG_SECONDS:
            return f"the policy has not returned for {HUNG_SECONDS:g} s"
        return self._failure

    async def run[Value](self, job: Callable[..., Value], *arguments: Any) -> Value:
        """Jobs run in order, so a new session's first job waits for the old session's last."""

        def timed() -> Value:
            self._busy_since = time.monotonic()
            try:
                return job(*arguments)
            except PraxisError:
                raise
            except Exception as error:  # after a GPU fault, no later result can be trusted
                logger.exception("the policy failed")
                self._failure = f"the policy failed ({error!r:.200})"
                raise PraxisError(f"{self._failure}. Restart the server.") from error
            finally:
                self._busy_since = None

        return await asyncio.wrap_future(self._thread.submit(timed))

    def close(self) -> None:
        self.tasks.close()
        self._thread.shutdown(wait=False, cancel_futures=True)
