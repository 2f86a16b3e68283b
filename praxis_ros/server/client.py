"""Connections, with the limits and timeouts that both protocols share."""

import asyncio
import socket
import time
from typing import Any

from websockets.asyncio.server import ServerConnection

from praxis_ros.errors import PraxisError
from praxis_ros.inference.link import MAX_MESSAGES_PER_SECOND

MAX_CONNECTIONS = 128  # open at once
CONNECTIONS_PER_SECOND, CONNECTION_BURST = 100, 200
BYTES_PER_SECOND = 128 << 20  # of one client; reading and decoding them takes the others' time too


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


class LimitedSocket(socket.socket):
    """A listening socket. It applies the limits on connections before any TLS handshake."""

    def __init__(self, address: str, port: int) -> None:
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        super().__init__(fileno=socket.create_server((address, port), family=family).detach())
        self._rate_limit = TokenBucket(CONNECTIONS_PER_SECOND, CONNECTION_BURST)
        self._open: list[socket.socket] = []

    def accept(self) -> tuple[socket.socket, Any]:
        connection, peer = super().accept()
        self._open = [each for each in self._open if each.fileno() >= 0]
        if len(self._open) >= MAX_CONNECTIONS or not self._rate_limit.take():
            connection.close()
            raise ConnectionAbortedError  # asyncio goes on to the next
        self._open.append(connection)
        return connection, peer


class ClientSocket:
    def __init__(self, connection: ServerConnection, idle_seconds: float) -> None:
        self._socket, self._idle_seconds = connection, idle_seconds
        self._rate_limit = TokenBucket(MAX_MESSAGES_PER_SECOND, MAX_MESSAGES_PER_SECOND)
        self._read_until = 0.0

    async def limit_rate(self, size: int) -> None:
        """Counts these bytes, and waits if they came too fast."""
        now = time.monotonic()
        self._read_until = max(self._read_until, now - 1) + size / BYTES_PER_SECOND
        if self._read_until > now:
            await asyncio.sleep(self._read_until - now)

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
        await self.limit_rate(sum(map(len, fragments)))
        return b"".join(fragments)

    async def wait_for(self, work: asyncio.Future[Any], seconds: float) -> None:
        """Raises as soon as the client has gone."""
        closed = self._socket.connection_lost_waiter
        await asyncio.wait([work, closed], timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
        if closed.done():
            raise self._socket.protocol.close_exc

    async def send(self, data: bytes) -> None:
        try:
            async with asyncio.timeout(self._idle_seconds):
                await self._socket.send(data)
        except TimeoutError:
            raise PraxisError(f"no answer was read within {self._idle_seconds:g} s") from None
