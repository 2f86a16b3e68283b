"""One client's connection, with the rate limit and timeouts that both protocols share."""

import asyncio
import time

from websockets.asyncio.server import ServerConnection

from praxis_ros.errors import PraxisError
from praxis_ros.inference.link import MAX_MESSAGES_PER_SECOND


class TokenBucket:
    def __init__(self, per_second: float, burst: float) -> None:
        self._rate, self._burst = per_second, burst
        self._left, self._time = burst, time.monotonic()

    def take(self) -> bool:
        now = time.monotonic()
        self._left, self._time = min(self._burst, self._left + (now - self._time) * self._rate), now
        if self._left < 1:
            return False
        self._left -= 1
        return True


class ClientSocket:
    def __init__(self, socket: ServerConnection, idle_seconds: float) -> None:
        self._socket, self._idle_seconds = socket, idle_seconds
        self._rate_limit = TokenBucket(MAX_MESSAGES_PER_SECOND, MAX_MESSAGES_PER_SECOND)

    async def receive(self) -> bytes:
        """The timeout applies to the whole message, and the rate limit to each fragment."""
        fragments = []
        try:
            async with asyncio.timeout(self._idle_seconds):
                async for fragment in self._socket.recv_streaming():
                    if not self._rate_limit.take():
                        raise PraxisError(
                            f"the limit is {MAX_MESSAGES_PER_SECOND} messages a second"
                        )
                    if isinstance(fragment, str):
                        raise PraxisError("text frames are not served. Send binary ones of msgpack")
                    fragments.append(fragment)
        except TimeoutError:
            raise PraxisError(f"no message came within {self._idle_seconds:g} s") from None
        return b"".join(fragments)

    async def send(self, data: bytes) -> None:
        try:
            async with asyncio.timeout(self._idle_seconds):
                await self._socket.send(data)
        except TimeoutError:
            raise PraxisError(f"no answer was read within {self._idle_seconds:g} s") from None
