"""The `Endpoint` of a policy behind `praxis serve`. One background thread runs the WebSocket."""

import asyncio
import itertools
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple, NoReturn

import msgspec
import numpy as np
from websockets.asyncio.client import ClientConnection
from websockets.exceptions import ConnectionClosed, InvalidStatus, WebSocketException

from praxis_ros.control import InferenceError, LinkError, Request, Result
from praxis_ros.control.scheduler import CHUNK_ROWS
from praxis_ros.errors import PraxisError
from praxis_ros.inference import link, messages
from praxis_ros.inference.address import CONNECT_SECONDS, ServerAddress, ServerDownError
from praxis_ros.inference.endpoint import Description, Health, torch_loaded
from praxis_ros.inference.messages import MAX_QUEUED_TICKS, Observe
from praxis_ros.inference.session import PolicyCall
from praxis_ros.inference.tracker import RequestTracker
from praxis_ros.inputs import Frame, Values
from praxis_ros.policy.canvas import Canvas
from praxis_ros.policy.tasks import Encoding, Task, finished, spelled
from praxis_ros.rigs import get_rig

PING_SECONDS = 0.1
RETRY_SECONDS = 0.5
ATTEMPT_SECONDS = 2.0  # to reach a server that is being waited for
METER_SECONDS = 2.0  # the window of the reported round trip and bandwidth
REFUSAL_SECONDS = 0.1  # `prepare` raises a refusal that comes this soon; else its future does
WAITING_LINK_SECONDS, WAITING_CHUNK_SECONDS = 30.0, 600.0  # the timeouts of `WaitingRemote`

type Unsent = PolicyCall | messages.Prepare | messages.Ping


class _BadFrameError(InferenceError):
    """The one failure that a local policy would have too."""


class _Preparation(NamedTuple):
    message: messages.Prepare
    checked: threading.Event  # the server has accepted or refused the task
    result: Future[Encoding | None]


class Remote:
    """Once loaded, only `prepare` waits for the server, for up to `REFUSAL_SECONDS`.

    The link is lost when no ping of the last `link_timeout` seconds has come back. Pings queue
    behind the frames, so too little bandwidth counts as a loss too. The thread then reconnects,
    to the same bundle only, and the episode stays failed.

    With `keep_waiting`, a server that is not up yet is tried again for as long as that function,
    which gets the reason, returns true.
    """

    def __init__(
        self,
        server: str,
        link_timeout: float,
        jpeg_quality: int = 0,
        keep_waiting: Callable[[str], bool] | None = None,
    ) -> None:
        self._address, self._keep_waiting = ServerAddress(server), keep_waiting
        self.description = self._describe()
        self._timeout, self._jpeg_quality = link_timeout, jpeg_quality
        policy = self.description.policy
        # Scaling adds to the reaction, so the strips of each frame are scaled in parallel.
        self._scalers = ThreadPoolExecutor(len(os.sched_getaffinity(0)), "strips")
        self._canvases = {view: Canvas(policy, self._scalers) for view in policy.views}
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._run, name="link", daemon=True)
        self._task: asyncio.Task[None] | None = None

        self._changed = threading.Condition()  # guards all below
        self._tracker = RequestTracker()
        self._outbox: asyncio.Queue[Unsent] | None = None  # None while disconnected
        self._queued_ticks = 0  # in the outbox, or being compressed
        self._held_tick: Observe[dict[str, Frame]] | None = None  # until its request is known
        self._next_tick_requests = False
        self._link_error: LinkError | None = None  # why it is disconnected
        self._server_is_loading = False
        self._stride, self._is_moving = CHUNK_ROWS, False
        self._server_load: messages.ServerLoad | None = None  # the newest, while at rest
        self._last_ping = 0.0  # when the newest ping that came back was sent
        self._preparations: dict[int, _Preparation] = {}
        self._preparation_numbers = itertools.count()
        self.sent_bytes = 0
        self._meter: deque[tuple[float, float, int]] = deque()  # time, round trip, `sent_bytes`

    # The caller's thread

    def _describe(self) -> Description:
        while self._keep_waiting:
            try:
                return self._address.describe(ATTEMPT_SECONDS)
            except ServerDownError as error:
                if not self._keep_waiting(str(error)):
                    raise
            time.sleep(RETRY_SECONDS)
        return self._address.describe()

    def load(self, interrupted: Callable[[], bool]) -> None:
        self._task = self._loop.create_task(self._stay_connected())
        self._thread.start()
        with self._changed:
            while self._outbox is None:
                error, waits = self._link_error, self._server_is_loading
                if self._keep_waiting and isinstance(error, ServerDownError):
                    waits = self._keep_waiting(str(error))
                if interrupted() or (error and not waits):
                    raise error or InferenceError("interrupted while connecting")
                self._changed.wait(0.1)

    def health(self) -> Health:
        with self._changed:
            details: dict[str, object] = {"server": self._address.url}
            if (is_connected := self._check_link()) and len(self._meter) > 1:
                (start, _, before), (end, _, after) = self._meter[0], self._meter[-1]
                trips = [1000 * trip for _, trip, _ in self._meter]
                details["round_trip_ms"] = float(np.median(trips))
                details["round_trip_max_ms"] = max(trips)
                details["sent_mb_per_s"] = (after - before) / (end - start) / 1e6
            has_torch = self._tracker.torch_loaded or torch_loaded()
            failure = str(self._link_error) if self._link_error else None
            return Health(is_connected, failure, has_torch, details)

    def revive(self, hung_after: float) -> None:
        with self._changed:
            if self._check_link() and self._tracker.is_overdue(hung_after):
                self._disconnect("its policy has not answered")  # a hung server refuses a reconnect
            if self._outbox is None:
                reason = str(self._link_error).removesuffix(".")
                raise LinkError(reason, "Start again when the link is back")

    def require_room(self, stride: int) -> None:
        """By the last ping. If another robot takes the last place first, the episode fails."""
        with self._changed:
            self._stride = min(stride, self.description.policy.steady_rows)
            if refusal := self._server_load and self._server_load.refusal(self._stride):
                self._disconnect(refusal)  # behind a proxy, another server may have room
                raise InferenceError(refusal, "Start again when another robot has stopped")

    def end(self) -> None:
        with self._changed:
            if self._is_moving:
                self._is_moving, self._tracker.open_request = False, None  # the server drops it
                self._send(messages.Ping(time.monotonic(), ends_episode=True))

    def close(self) -> None:
        if self._task is not None:
            self._loop.call_soon_threadsafe(self._task.cancel)
            self._thread.join()
            self._task = None
        self._loop.close()
        self._scalers.shutdown()

    def prepare(self, text: str) -> Future[Encoding | None]:
        if not (text := spelled(text)) or self.description.lists(text):
            return finished(None)
        number = next(self._preparation_numbers)
        message = messages.Prepare(number, text.encode(errors="replace").decode())
        preparation = _Preparation(message, threading.Event(), Future())
        preparation.result.set_running_or_notify_cancel()
        with self._changed:
            if self._task is not None and self._outbox is None:
                raise LinkError(str(self._link_error))
            self._preparations[number] = preparation
            if self._task is None:
                return preparation.result  # sent when `load` has connected
            self._send(message)
        preparation.checked.wait(REFUSAL_SECONDS)
        if preparation.result.done():
            preparation.result.result()  # raises a refusal
        return preparation.result

    def begin(self, task: Task | None, seed: int | None) -> None:
        with self._changed:
            self._is_moving, self._server_load = True, None
            self._held_tick, self._next_tick_requests = None, False
            self._send(self._tracker.begin(task, seed, self._stride))
            if not self._check_link():
                self._tracker.fail(LinkError(str(self._link_error)))

    def observe(self, frames: Mapping[str, Frame], state: Values, ticks_left: int | None) -> None:
        with self._changed:
            if self._queued_ticks > MAX_QUEUED_TICKS:
                self._disconnect(f"it is {MAX_QUEUED_TICKS} ticks behind")
            try:
                canvas = next(iter(self._canvases.values()))
                canvas.check_frames([frames[view] for view in self._canvases if view in frames])
            except PraxisError as error:
                self._tracker.fail(_BadFrameError(str(error)))
            if self._tracker.failure is None:
                self._send_held_tick()
                self._held_tick = Observe(dict(frames), state.tolist(), ticks_left)
                if not self._next_tick_requests:
                    self._send_held_tick()
                self._next_tick_requests = ticks_left == 1

    def request(self, request: Request) -> None:
        with self._changed:
            if self._tracker.open(request):
                if self._held_tick:
                    early = messages.EarlyPredict(request, self._held_tick.state)
                    self._send(messages.Ping(time.monotonic(), early=early))
                self._send_held_tick()
                self._send(messages.Predict(request))

    def _send_held_tick(self) -> None:
        if self._held_tick:
            self._queued_ticks += 1
            self._send(self._held_tick)
            self._held_tick = None

    def poll(self, now: int) -> Result | None:
        with self._changed:
            self._check_link()
            return self._tracker.poll()

    # Either thread

    def _send(self, message: Unsent) -> None:
        if self._outbox is not None:
            self._loop.call_soon_threadsafe(self._outbox.put_nowait, message)

    def _check_link(self) -> bool:
        """Apply the link's timeout. True if it is still connected."""
        with self._changed:
            if time.monotonic() - self._last_ping > self._timeout:
                self._disconnect(f"nothing sent in the last {self._timeout:g} s was answered")
            return self._outbox is not None

    def _disconnect(self, why: str) -> None:
        with self._changed:
            if self._outbox is None:
                return
            self._outbox = self._tracker.open_request = self._tracker.result = None
            self._server_load = None
            self._link_error = LinkError(f"the link to {self._address.url} was lost: {why}.")
            self._tracker.fail(self._link_error)
            for number in list(self._preparations):
                self._end_preparation(messages.Prepared(number, refusal=str(self._link_error)))
            self._changed.notify_all()

    def _end_preparation(self, reply: messages.Prepared) -> None:
        _, checked, result = self._preparations.pop(reply.number)
        if reply.refusal is None:
            result.set_result(reply.encoding)
        else:
            result.set_exception(PraxisError(reply.refusal))
        checked.set()

    # The link's thread

    def _run(self) -> None:
        assert self._task is not None
        with suppress(asyncio.CancelledError):
            self._loop.run_until_complete(self._task)

    async def _stay_connected(self) -> NoReturn:
        address = self._address
        while True:
            problem, is_loading = None, False
            try:
                await self._run_connection(await address.connect(self.description))
            except InvalidStatus as error:
                response, state = error.response, error.response.headers.get(link.STATUS_HEADER)
                problem = address.refusal(response.status_code, bytes(response.body), state)
                is_loading = state == "loading"
            except (OSError, WebSocketException, msgspec.DecodeError) as error:
                problem = address.unreachable(error)
            with self._changed:
                self._link_error = problem or self._link_error
                self._server_is_loading = is_loading
                self._changed.notify_all()
            await asyncio.sleep(RETRY_SECONDS)

    async def _run_connection(self, socket: ClientConnection) -> None:
        outbox: asyncio.Queue[Unsent] = asyncio.Queue()
        jobs: list[asyncio.Task[None]] = []
        why = "the client was closed"
        try:
            first = await asyncio.wait_for(socket.recv(decode=False), CONNECT_SECONDS)
            with self._changed:
                self._handle(msgspec.msgpack.decode(first, type=messages.Described))
                self._outbox, self._queued_ticks, self._link_error = outbox, 0, None
                self._last_ping = time.monotonic()
                self._meter.clear()
                for preparation in self._preparations.values():
                    self._send(preparation.message)
                self._changed.notify_all()
            work = (self._write(socket, outbox), self._read(socket), self._ping(outbox))
            jobs += map(asyncio.create_task, work)
            done, _ = await asyncio.wait(jobs, return_when=asyncio.FIRST_COMPLETED)
            error = done.pop().exception()
            why = str(error)
            if isinstance(error, ConnectionClosed):
                why = (error.rcvd and error.rcvd.reason) or "the connection was closed"
        finally:
            self._disconnect(why)
            socket.transport.abort()
            for job in jobs:
                job.cancel()
            await asyncio.gather(*jobs, return_exceptions=True)

    async def _ping(self, outbox: asyncio.Queue[Unsent]) -> None:
        """Returns when the link is lost."""
        while self._check_link():
            outbox.put_nowait(messages.Ping(time.monotonic()))
            await asyncio.sleep(PING_SECONDS)

    async def _write(self, socket: ClientConnection, outbox: asyncio.Queue[Unsent]) -> None:
        while True:
            message = await outbox.get()
            ready = await self._compress(message) if isinstance(message, Observe) else message
            data = msgspec.msgpack.encode(ready)
            self.sent_bytes += len(data)
            await socket.send(data)

    async def _compress(self, tick: Observe[dict[str, Frame]]) -> Observe[list[bytes]]:
        """Scales and compresses the views in parallel."""

        def pack(view: str) -> bytes:
            return link.pack_tile(self._canvases[view].tile(tick.frames[view]), self._jpeg_quality)

        tiles = await asyncio.gather(*(asyncio.to_thread(pack, view) for view in self._canvases))
        with self._changed:
            self._queued_ticks -= 1
            self._changed.notify_all()
        return Observe(tiles, tick.state, tick.ticks_left)

    async def _read(self, socket: ClientConnection) -> None:
        """Returns when the link is lost, so a reply that comes after the timeout is dropped."""
        decoder = msgspec.msgpack.Decoder(messages.FromServer)
        while True:
            reply = decoder.decode(await socket.recv(decode=False))
            with self._changed:
                if not self._check_link():
                    return
                self._handle(reply)
                self._changed.notify_all()

    def _handle(self, reply: messages.FromServer) -> None:
        if isinstance(reply, messages.Ping):
            now = time.monotonic()
            self._last_ping = max(self._last_ping, min(reply.sent, now))
            self._server_load = None if self._is_moving else reply.load
            self._meter.append((now, now - reply.sent, self.sent_bytes))
            while self._meter[0][0] < now - METER_SECONDS:
                self._meter.popleft()
        elif isinstance(reply, messages.Described):
            self.description = self._address.named(reply.description)
        elif isinstance(reply, messages.Accepted):
            self._preparations[reply.number].checked.set()
        elif isinstance(reply, messages.Prepared):
            self._end_preparation(reply)
        else:
            if isinstance(reply, messages.Answer):
                self._check_shape(np.shape(reply.rows))
            self._tracker.receive(reply)

    def _check_shape(self, shape: tuple[int, ...]) -> None:
        policy = self.description.policy
        if shape[1:] != (len(get_rig(policy.rig).value_names),) or shape[0] > policy.played_rows:
            raise ValueError(f"the server sent a chunk of the shape {shape}")


class WaitingRemote(Remote):
    """Like `InProcess`: `request` waits for the chunk, which is held back for `latency` seconds.

    A failure of the server or the link ends the whole run, because it would change the result.
    """

    def __init__(self, server: str, latency: float = 0.0) -> None:
        super().__init__(server, WAITING_LINK_SECONDS)
        self.latency = latency
        self._next_send = 0.0

    def observe(self, frames: Mapping[str, Frame], state: Values, ticks_left: int | None) -> None:
        # A begin and a request may come with each tick, and all count against the server's limit.
        time.sleep(max(0.0, self._next_send - time.monotonic()))
        self._next_send = time.monotonic() + 4 / link.MAX_MESSAGES_PER_SECOND
        with self._changed:
            super().observe(frames, state, ticks_left)
            self._changed.wait_for(lambda: not self._queued_ticks or self._outbox is None)

    def request(self, request: Request) -> None:
        tracker, limit = self._tracker, WAITING_CHUNK_SECONDS
        with self._changed:
            if isinstance(tracker.failure, _BadFrameError):
                return  # `poll` will report it
            super().request(request)
            if not self._changed.wait_for(lambda: tracker.open_request is None, limit):
                self._disconnect(f"no chunk came within {limit:g} s")
            if tracker.failure is not None:
                raise PraxisError(str(tracker.failure))

    def poll(self, now: int) -> Result | None:
        with self._changed:
            self._check_link()
            if (failure := self._tracker.failure) and not isinstance(failure, _BadFrameError):
                raise PraxisError(str(failure))
            if (result := self._tracker.result) and not result.is_due(now, self.latency):
                return None
            return self._tracker.poll()
