"""A service request that changes nothing, and is sent again when its response is lost."""

import time
from typing import Any

RESEND_SECONDS = 1.0


class ReadRequest:
    """Fast DDS drops the response to a client that the server has not discovered yet.

    A server discovers a process's clients in the order of their creation, so one response also
    shows that it can answer all the earlier ones.
    """

    def __init__(self, client: Any, request: Any) -> None:
        self.client, self._request = client, request
        self._future: Any = None
        self._sent = 0.0  # s, monotonic

    def poll(self) -> Any:
        """The response, or None while it is awaited. The poll after a response asks again."""
        if (future := self._future) is not None:
            if future.done():
                self._future = None
                return future.result()
            if time.monotonic() - self._sent < RESEND_SECONDS:
                return None
            self.client.remove_pending_request(future)
        if self.client.service_is_ready():
            self._future, self._sent = self.client.call_async(self._request), time.monotonic()
        return None
