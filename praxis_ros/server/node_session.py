"""The server's end of the WebSocket to a node, or to any other `Remote`."""

import asyncio
import time
from typing import NoReturn

import msgspec

from praxis_ros.control import RATE_HZ, Request
from praxis_ros.errors import PraxisError
from praxis_ros.inference import link, messages
from praxis_ros.inference.endpoint import Description
from praxis_ros.inference.messages import MAX_QUEUED_TICKS, Begin, Observe
from praxis_ros.inference.session import PolicyCall, PolicySession
from praxis_ros.inputs import Frame
from praxis_ros.server.client import ClientSocket
from praxis_ros.server.host import PolicyHost

MAX_PREPARING = 4  # tasks being encoded at once


class ServedEpisode:
    """An admitted robot's queue of policy calls, and their deadline."""

    def __init__(self, host: PolicyHost, begin: Begin) -> None:
        self._host, self.number, self.slot = host, begin.number, host.admit(begin.stride)
        self.session = PolicySession(self.slot.policy)
        self._call_queued = asyncio.Event()
        self._requested: float | None = None  # when the open request came
        self._early: Request | None = None  # one that has come early, until its `Predict` does
        self._expected = time.monotonic()  # when the next one will
        self.put(begin)

    def put(self, call: PolicyCall) -> None:
        now = time.monotonic()
        if isinstance(call, Observe):
            ticks = self.slot.stride if call.ticks_left is None else call.ticks_left
            self._expected = now + ticks / RATE_HZ
        elif isinstance(call, messages.Predict) and call.request == self._early:
            self._early = None
        elif not isinstance(call, Begin):
            self._early = call.request if isinstance(call, messages.EarlyPredict) else None
            self._requested = self._requested or now
            self._expected = now + self.slot.stride / RATE_HZ
        self.slot.deadline = self._requested or self._expected
        self.session.put(call)
        self._call_queued.set()

    async def next_answer(self) -> messages.Answer:
        while True:
            while not self.session.calls:
                self._call_queued.clear()
                await self._call_queued.wait()
            if isinstance(call := self.session.calls[0], Begin) and isinstance(call.task, str):
                # Free text takes seconds to encode, so not on the policy's thread.
                call.task = await asyncio.wrap_future(self._host.prepare(call.task)) or call.task
            if answer := await self._host.run(self.slot, self._run_queued_calls):
                started = self.slot.started
                requested = min(self._requested or started, started)
                self._host.metrics.add_chunk(requested, started, time.monotonic())
                self._requested, self.slot.deadline = None, self._expected
                return answer

    def _run_queued_calls(self) -> messages.Answer | None:
        """On the policy's thread, up to the first request. The event loop only appends calls."""
        for _ in range(len(self.session.calls)):
            if answer := self.session.run(self.session.take()[1]):
                return answer
        return None


class NodeSession:
    """One task reads messages and answers pings, while another plays the episode, if any."""

    def __init__(self, client: ClientSocket, host: PolicyHost) -> None:
        self._client, self._host = client, host
        self._episode: ServedEpisode | None = None
        self._sent_description: Description | None = None
        self._preparing = 0

    async def serve(self) -> None:
        try:
            async with asyncio.TaskGroup() as self._jobs:
                await self._read()
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        finally:
            self._end()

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
            try:
                message = decoder.decode(data)
            except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
                raise PraxisError(f"a message is malformed: {error}") from error
            await self._handle(message)

    async def _handle(self, message: messages.ToServer | messages.EarlyPredict) -> None:
        episode = self._episode
        if isinstance(message, messages.Ping):
            if message.early:
                await self._handle(message.early)
            if message.ends_episode:
                self._end()
            load = None if self._episode else self._host.scheduler.load
            await self._send(messages.Ping(message.sent, load=load))
            self._host.tasks.refresh_soon()
            await self._send_description_if_new()
        elif isinstance(message, messages.Prepare):
            self._jobs.create_task(self._prepare(message))
        elif isinstance(message, Begin):
            await self._begin(message)
        elif episode is None:
            pass  # it was refused or has failed, and the client may not know yet
        elif len(episode.session.calls) > MAX_QUEUED_TICKS:
            await self._fail(episode, f"the server's policy is {MAX_QUEUED_TICKS} ticks behind")
        elif isinstance(message, Observe):
            episode.put(tick := self._decompress(message))
            await self._client.limit_rate(sum(tile.nbytes for tile in tick.frames.values()))
        else:
            episode.put(message)

    async def _begin(self, begin: Begin) -> None:
        self._end()  # a robot that was moving keeps its place: nobody can come in between
        try:
            self._episode = ServedEpisode(self._host, begin)
        except PraxisError as error:
            await self._send(messages.Failed(begin.number, str(error)))
        else:
            self._playing = self._jobs.create_task(self._play(self._episode))

    async def _play(self, episode: ServedEpisode) -> None:
        try:
            while True:
                await self._send(await episode.next_answer())
        except PraxisError as error:
            await self._fail(episode, str(error))

    async def _fail(self, episode: ServedEpisode, reason: str) -> None:
        await self._send(messages.Failed(episode.number, reason))
        self._end()

    def _end(self) -> None:
        if self._episode is not None:
            self._playing.cancel()
            self._host.release(self._episode.slot)
            self._episode = None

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
