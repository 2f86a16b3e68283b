"""The server's end of the WebSocket to a node, or to any other `Remote`."""

import asyncio
from typing import NoReturn

import msgspec

from praxis_ros.errors import PraxisError
from praxis_ros.inference import link, messages
from praxis_ros.inference.endpoint import Description
from praxis_ros.inference.messages import MAX_QUEUED_TICKS, Observe
from praxis_ros.inference.session import PolicySession
from praxis_ros.inputs import Frame
from praxis_ros.server.client import ClientSocket
from praxis_ros.server.host import PolicyHost

MAX_PREPARING = 4  # tasks being encoded at once


class NodeSession:
    """One task reads messages and answers pings, while another runs the queued policy calls."""

    def __init__(self, client: ClientSocket, host: PolicyHost) -> None:
        self._client, self._host = client, host
        self._session = PolicySession(host.policy)
        self._call_queued = asyncio.Event()
        self._sent_description: Description | None = None
        self._preparing = 0

    async def serve(self) -> None:
        try:
            async with asyncio.TaskGroup() as self._jobs:
                self._jobs.create_task(self._run_calls())
                await self._read()
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None

    async def _send(self, reply: messages.FromServer) -> None:
        await self._client.send(msgspec.msgpack.encode(reply))

    async def _send_description_if_new(self) -> None:
        if self._sent_description is not (description := self._host.description):
            self._sent_description = description
            await self._send(messages.Described(description))

    async def _read(self) -> NoReturn:
        decoder = msgspec.msgpack.Decoder(messages.ToServer)
        await self._send_description_if_new()
        while True:
            data = await self._client.receive()
            if len(data) > link.MAX_MESSAGE_BYTES:
                raise PraxisError(f"a message is over {link.MAX_MESSAGE_BYTES >> 20} MiB")
            try:
                message = decoder.decode(data)
            except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
                raise PraxisError(f"a message is malformed: {error}") from error
            await self._handle(message)

    async def _handle(self, message: messages.ToServer) -> None:
        session = self._session
        if isinstance(message, messages.Ping):
            await self._send(message)
            self._host.tasks.refresh_soon()
            await self._send_description_if_new()
        elif isinstance(message, messages.Prepare):
            self._jobs.create_task(self._prepare(message))
        elif len(session.calls) > MAX_QUEUED_TICKS and not isinstance(message, messages.Begin):
            episode, _ = session.take()
            reason = f"the server's policy is {MAX_QUEUED_TICKS} ticks behind"
            await self._send(session.fail(episode, reason))
        else:
            session.put(self._decompress(message) if isinstance(message, Observe) else message)
            self._call_queued.set()

    def _decompress(self, tick: Observe[list[bytes]]) -> Observe[dict[str, Frame]]:
        policy = self._host.description.policy
        if len(tick.frames) != len(policy.views):
            raise PraxisError(f"a tick needs a tile for each of {', '.join(policy.views)}")
        shape = (policy.tile_height, policy.tile_width, 3)
        tiles = (link.unpack_tile(tile, shape) for tile in tick.frames)
        return Observe(dict(zip(policy.views, tiles, strict=True)), tick.state, tick.ticks_left)

    async def _prepare(self, message: messages.Prepare) -> None:
        self._preparing += 1
        try:
            if self._preparing > MAX_PREPARING:
                raise PraxisError(f"{MAX_PREPARING} tasks are still being encoded. Wait for them.")
            future = self._host.prepare(message.text)
            await self._send_description_if_new()
            if not future.done():
                await self._send(messages.Accepted(message.number))
            reply = messages.Prepared(message.number, await asyncio.wrap_future(future))
        except PraxisError as error:
            reply = messages.Prepared(message.number, refusal=str(error))
        self._preparing -= 1
        await self._send(reply)

    async def _run_calls(self) -> NoReturn:
        while True:
            while not self._session.calls:
                self._call_queued.clear()
                await self._call_queued.wait()
            episode, call = self._session.take()
            try:
                if isinstance(call, messages.Begin) and isinstance(call.task, str):
                    # Free text takes seconds to encode, so not on the policy's thread.
                    encoding = await asyncio.wrap_future(self._host.prepare(call.task))
                    call.task = encoding or call.task
                if answer := await self._host.run(self._session.run, call):
                    await self._send(answer)
            except PraxisError as error:
                await self._send(self._session.fail(episode, error))
