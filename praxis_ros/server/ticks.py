"""A session of this package's own client, which sends a tick at a time."""

import asyncio
from collections import deque
from typing import NamedTuple, NoReturn

import msgspec
import numpy as np

from praxis_ros.control import LocalInference
from praxis_ros.errors import PraxisError
from praxis_ros.inference import link
from praxis_ros.inference.endpoint import Description, torch_loaded
from praxis_ros.inference.messages import SLOTS, Answer, Failed, Predict
from praxis_ros.inputs import Frame, Values
from praxis_ros.policy.tasks import Encoding
from praxis_ros.server.client import Client
from praxis_ros.server.host import Host

MAX_PREPARING = 4


class _Tick(NamedTuple):
    frames: dict[str, Frame]
    state: Values
    ticks_left: int | None


class TickSession:
    """One job reads and unpacks, so that pings are answered while the other runs the policy."""

    def __init__(self, client: Client, host: Host) -> None:
        self._client, self._host = client, host
        self._inference = LocalInference(host.policy)
        self._orders: deque[link.Begin | _Tick | Predict] = deque()
        self._has_orders = asyncio.Event()
        self._episode: int | None = None  # the number of the newest, unless that has failed
        self._described: Description | None = None
        self._preparing = 0  # tasks

    async def serve(self) -> None:
        try:
            async with asyncio.TaskGroup() as self._jobs:
                self._jobs.create_task(self._work())
                await self._read()
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None

    async def _send(self, report: link.Report) -> None:
        await self._client.send(msgspec.msgpack.encode(report))

    async def _describe(self) -> None:
        if self._described is not (description := self._host.description):
            self._described = description
            await self._send(link.Described(description))

    async def _read(self) -> NoReturn:
        decoder = msgspec.msgpack.Decoder(link.Order)
        await self._describe()
        while True:
            data = await self._client.receive()
            if len(data) > link.MAX_MESSAGE_BYTES:
                raise PraxisError(f"a message is over {link.MAX_MESSAGE_BYTES >> 20} MiB")
            try:
                order = decoder.decode(data)
            except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
                raise PraxisError(f"a message is malformed: {error}") from error
            await self._take(order)

    async def _take(self, order: link.Order) -> None:
        if isinstance(order, link.Ping):
            await self._send(order)
            self._host.tasks.refresh_soon()
            await self._describe()
        elif isinstance(order, link.Prepare):
            self._jobs.create_task(self._prepare(order))
        elif isinstance(order, link.Begin):
            self._episode, self._orders = order.number, deque([order])
        elif self._episode is None:
            return  # sent before the client heard of the failure
        elif len(self._orders) > SLOTS:
            await self._fail(self._episode, f"the server's policy is {SLOTS} ticks behind")
        else:
            self._orders.append(order if isinstance(order, Predict) else self._unpack(order))
        self._has_orders.set()

    def _unpack(self, order: link.Observe) -> _Tick:
        policy = self._host.description.policy
        if len(order.tiles) != len(policy.views):
            raise PraxisError(f"a tick needs a tile for each of {', '.join(policy.views)}")
        shape = (policy.tile_height, policy.tile_width, 3)
        tiles = (link.unpack_tile(tile, shape) for tile in order.tiles)
        frames = dict(zip(policy.views, tiles, strict=True))
        return _Tick(frames, np.array(order.state), order.ticks_left)

    async def _prepare(self, order: link.Prepare) -> None:
        self._preparing += 1
        try:
            if self._preparing > MAX_PREPARING:
                raise PraxisError(f"{MAX_PREPARING} tasks are still being encoded. Wait for them.")
            future = self._host.prepare(order.text)
            await self._describe()
            if not future.done():
                await self._send(link.Accepted(order.number))
            report = link.Prepared(order.number, await asyncio.wrap_future(future))
        except PraxisError as error:
            report = link.Prepared(order.number, refusal=str(error))
        self._preparing -= 1
        await self._send(report)

    async def _work(self) -> NoReturn:
        while True:
            while not self._orders:
                self._has_orders.clear()
                await self._has_orders.wait()
            order, episode = self._orders.popleft(), self._episode
            assert episode is not None
            try:
                if isinstance(order, link.Begin):
                    task = await self._encoded(order.task)
                    await self._host.run(self._inference.begin, task, order.seed)
                elif answer := await self._host.run(self._forward, order):
                    await self._send(answer)
            except PraxisError as error:
                await self._fail(episode, str(error))

    async def _encoded(self, task: str | Encoding | None) -> str | Encoding | None:
        if isinstance(task, str):
            return await asyncio.wrap_future(self._host.prepare(task)) or task
        return task

    async def _fail(self, episode: int, message: str) -> None:
        if episode == self._episode:
            self._episode, self._orders = None, deque()
        await self._send(Failed(episode, message))

    def _forward(self, order: _Tick | Predict) -> Answer | None:
        """On the policy's thread."""
        inference = self._inference
        if isinstance(order, Predict):
            inference.request(order.request)
            result = inference.poll(order.request.time)
            assert result is not None
            return Answer(result.request, result.rows.tolist(), result.seconds, torch_loaded())
        inference.policy.observe(order.frames, order.state)
        if order.ticks_left is not None and not self._orders:  # idle until the next tick
            inference.policy.work_ahead(order.ticks_left)
        return None
