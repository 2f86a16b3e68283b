"""The `Endpoint` of a policy behind `praxis serve`. One thread of its own has the link."""

import asyncio
import itertools
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from typing import NamedTuple, NoReturn

import msgspec
import numpy as np
from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import ConnectionClosed, InvalidStatus, WebSocketException

from praxis_ros.control import InferenceError, LinkError, Request, Result
from praxis_ros.errors import PraxisError
from praxis_ros.inference import link
from praxis_ros.inference.address import CONNECT_SECONDS, Address
from praxis_ros.inference.endpoint import Health, torch_loaded
from praxis_ros.inference.messages import SLOTS, Answer, Failed, Predict
from praxis_ros.inputs import SECOND, Frame, Values
from praxis_ros.policy.canvas import Canvas
from praxis_ros.policy.tasks import Encoding, Task, finished, spelled
from praxis_ros.rigs import get_rig

PING_SECONDS = 0.1
RETRY_SECONDS = 0.5
METER_SECONDS = 2.0  # over which the round trip and the bandwidth are reported
VERDICT_SECONDS = 0.1  # that `prepare` waits for a refusal; a later one comes with its result
PATIENT_SECONDS = 30.0  # the limit on a link that moves no arm
CHUNK_SECONDS = 600.0  # and on its wait for a chunk


class _Tick(NamedTuple):
    """An `Observe` whose tiles are still being made."""

    tiles: list[Future[bytes]]
    state: list[float]
    ticks_left: int | None


type Outbox = asyncio.Queue[link.Order | _Tick]


class _Preparation(NamedTuple):
    order: link.Prepare
    judged: threading.Event
    result: Future[Encoding | None]


class _Connect(connect):
    def process_redirect(self, exc: Exception) -> Exception:
        return exc  # frames and the token go to the address that was given, and nowhere else


class Remote:
    """No call waits for the link, but `load`, and `prepare` for a moment.

    The link is lost when no ping of the last `link_timeout` seconds has come back. Pings queue
    behind the frames, so a link that is too thin is lost as surely as one that is cut. It is then
    made anew in the background, to the same bundle only, and the episode stays failed.
    """

    def __init__(self, server: str, link_timeout: float, jpeg_quality: int = 0) -> None:
        self._address = Address(server)
        self.description = self._address.describe()
        self._timeout, self._jpeg_quality = link_timeout, jpeg_quality
        policy = self.description.policy
        # Scaling adds to the reaction, so the views, and the strips of each, go side by side.
        self._scalers = ThreadPoolExecutor(len(os.sched_getaffinity(0)), "strips")
        self._canvases = {view: Canvas(policy, self._scalers) for view in policy.views}
        self._packers = ThreadPoolExecutor(len(policy.views), "tiles")
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._run, name="link", daemon=True)
        self._task: asyncio.Task[None] | None = None

        self._changed = threading.Condition()  # guards all below
        self._outbox: Outbox | None = None  # while there is a link
        self._loss: str | None = None  # why there is none
        self._server_loads = False
        self._confirmed = 0.0  # when the newest ping that came back was sent
        self._number = 0
        self._failure: InferenceError | None = None  # of the running episode
        self._results: deque[Result] = deque(maxlen=4)
        self._unanswered: tuple[Request, float] | None = None
        self._preparations: dict[int, _Preparation] = {}
        self._numbers = itertools.count()
        self._torch_loaded = False
        self.sent_bytes = 0
        self._meter: deque[tuple[float, float, int]] = deque()  # time, round trip, bytes so far

    # The caller's side

    def load(self, interrupted: Callable[[], bool]) -> None:
        self._task = self._loop.create_task(self._keep_linked())
        self._thread.start()
        with self._changed:
            while self._outbox is None:
                if interrupted() or (self._loss and not self._server_loads):
                    raise InferenceError(self._loss or "interrupted while connecting")
                self._changed.wait(0.1)

    def health(self) -> Health:
        with self._changed:
            self._check_link()
            details: dict[str, object] = {"server": self._address.url}
            if self._outbox is not None and len(self._meter) > 1:
                (start, _, before), (end, _, after) = self._meter[0], self._meter[-1]
                trips = [1000 * trip for _, trip, _ in self._meter]
                details["round_trip_ms"] = float(np.median(trips))
                details["round_trip_max_ms"] = max(trips)
                details["sent_mb_per_s"] = (after - before) / (end - start) / 1e6
            has_torch = self._torch_loaded or torch_loaded()
            return Health(self._outbox is not None, self._loss, has_torch, details)

    def revive(self, hung_after: float) -> None:
        with self._changed:
            self._check_link()
            if self._unanswered and time.monotonic() - self._unanswered[1] > hung_after:
                self._lose("its policy owes an answer")  # a hung server refuses a new link
            if self._outbox is None:
                raise LinkError(f"{self._loss} Start again when the link is back")

    def close(self) -> None:
        if self._task is not None:
            self._loop.call_soon_threadsafe(self._task.cancel)
            self._thread.join()
            self._task = None
        self._loop.close()
        self._packers.shutdown(cancel_futures=True)
        self._scalers.shutdown()

    def prepare(self, text: str) -> Future[Encoding | None]:
        if not (text := spelled(text)) or self.description.lists(text):
            return finished(None)
        order = link.Prepare(next(self._numbers), text.encode(errors="replace").decode())
        preparation = _Preparation(order, threading.Event(), Future())
        preparation.result.set_running_or_notify_cancel()
        with self._changed:
            if self._task is not None and self._outbox is None:
                raise LinkError(self._loss)
            self._preparations[order.number] = preparation
            if self._task is None:
                return preparation.result  # `load` sends it
            self._send(order)
        preparation.judged.wait(VERDICT_SECONDS)
        if preparation.result.done():
            preparation.result.result()
        return preparation.result

    def begin(self, task: Task | None, seed: int | None) -> None:
        with self._changed:
            self._check_link()
            self._number += 1
            self._results.clear()
            self._unanswered = None
            self._failure = LinkError(self._loss) if self._outbox is None else None
            self._send(link.Begin(self._number, task, seed))

    def observe(self, frames: Mapping[str, Frame], state: Values, ticks_left: int | None) -> None:
        self._observe(frames, state, ticks_left)

    def request(self, request: Request) -> None:
        with self._changed:
            if self._failure is None:
                self._unanswered = (request, time.monotonic())
                self._send(Predict(request))

    def poll(self, now: int) -> Result | None:
        with self._changed:
            self._check_link()
            if self._failure is not None:
                raise self._failure.with_traceback(None)
            return self._results.popleft() if self._results else None

    def _observe(
        self, frames: Mapping[str, Frame], state: Values, ticks_left: int | None
    ) -> list[Future[bytes]]:
        with self._changed:
            if self._outbox is not None and self._outbox.qsize() > SLOTS:
                self._lose(f"it is {SLOTS} ticks behind")
            if self._failure is not None:
                return []
            try:
                canvas = next(iter(self._canvases.values()))
                canvas.check_frames([frames[view] for view in self._canvases if view in frames])
            except PraxisError as error:
                self._failure = InferenceError(str(error))
                return []
            tiles = [self._packers.submit(self._pack, v, frames[v]) for v in self._canvases]
            self._send(_Tick(tiles, state.tolist(), ticks_left))
            return tiles

    def _pack(self, view: str, frame: Frame) -> bytes:
        return link.pack_tile(self._canvases[view].tile(frame), self._jpeg_quality)

    # Either side, under the lock

    def _send(self, order: link.Order | _Tick) -> None:
        if self._outbox is not None:
            self._loop.call_soon_threadsafe(self._outbox.put_nowait, order)

    def _check_link(self) -> None:
        if time.monotonic() - self._confirmed > self._timeout:
            self._lose(f"nothing sent in the last {self._timeout:g} s was answered")

    def _is_linked(self) -> bool:
        with self._changed:
            self._check_link()
            return self._outbox is not None

    def _lose(self, why: str) -> None:
        if self._outbox is not None:
            self._outbox, self._unanswered = None, None
            self._loss = f"the link to {self._address.url} was lost: {why}."
            self._failure = self._failure or LinkError(self._loss)
            self._results.clear()
            for number in list(self._preparations):
                self._end_preparation(link.Prepared(number, refusal=self._loss))
            self._changed.notify_all()

    def _end_preparation(self, report: link.Prepared) -> None:
        _, judged, result = self._preparations.pop(report.number)
        if report.refusal is None:
            result.set_result(report.encoding)
        else:
            result.set_exception(PraxisError(report.refusal))
        judged.set()

    # The link's thread

    def _run(self) -> None:
        assert self._task is not None
        with suppress(asyncio.CancelledError):
            self._loop.run_until_complete(self._task)

    async def _keep_linked(self) -> NoReturn:
        address = self._address
        while True:
            problem, loads = None, False
            try:
                await self._converse(
                    await _Connect(
                        f"{address.url}{link.TICKS_PATH}?bundle={link.fingerprint(self.description)}",
                        additional_headers=address.headers,
                        compression=None,
                        proxy=None,
                        open_timeout=CONNECT_SECONDS,
                        ping_interval=None,
                        max_size=link.MAX_MESSAGE_BYTES,
                    )
                )
            except InvalidStatus as error:
                problem = address.refusal(error.response.status_code, bytes(error.response.body))
                loads = error.response.headers.get(link.STATUS_HEADER) == "loading"
            except (OSError, WebSocketException, msgspec.DecodeError) as error:
                problem = address.unreachable(error)
            with self._changed:
                self._loss = problem or self._loss
                self._server_loads = loads
                self._changed.notify_all()
            await asyncio.sleep(RETRY_SECONDS)

    async def _converse(self, socket: ClientConnection) -> None:
        outbox: Outbox = asyncio.Queue()
        jobs: list[asyncio.Task[None]] = []
        why = "the client was closed"
        try:
            async with asyncio.timeout(CONNECT_SECONDS):
                greeting = msgspec.msgpack.decode(
                    await socket.recv(decode=False), type=link.Described
                )
            with self._changed:
                self._outbox, self._loss, self._confirmed = outbox, None, time.monotonic()
                self._meter.clear()
                self._handle(greeting)
                for preparation in self._preparations.values():
                    self._send(preparation.order)
                self._changed.notify_all()
            work = (self._write(socket, outbox), self._read(socket), self._ping(outbox))
            jobs += map(asyncio.create_task, work)
            done, _ = await asyncio.wait(jobs, return_when=asyncio.FIRST_COMPLETED)
            error = done.pop().exception()
            why = str(error)
            if isinstance(error, ConnectionClosed):
                why = (error.rcvd and error.rcvd.reason) or "the connection was closed"
        finally:
            with self._changed:
                self._lose(why)
            socket.transport.abort()
            for job in jobs:
                job.cancel()
            await asyncio.gather(*jobs, return_exceptions=True)

    async def _ping(self, outbox: Outbox) -> None:
        """Returns when the link has been found lost."""
        while self._is_linked():
            outbox.put_nowait(link.Ping(time.monotonic()))
            await asyncio.sleep(PING_SECONDS)

    async def _write(self, socket: ClientConnection, outbox: Outbox) -> None:
        while True:
            order = await outbox.get()
            if isinstance(order, _Tick):
                tiles = [await asyncio.wrap_future(tile) for tile in order.tiles]
                order = link.Observe(tiles, order.state, order.ticks_left)
            data = msgspec.msgpack.encode(order)
            self.sent_bytes += len(data)
            await socket.send(data)

    async def _read(self, socket: ClientConnection) -> None:
        """Returns when the link has been found lost, so that nothing late is ever taken."""
        decoder = msgspec.msgpack.Decoder(link.Report)
        while True:
            report = decoder.decode(await socket.recv(decode=False))
            with self._changed:
                if not self._is_linked():
                    return
                self._handle(report)
                self._changed.notify_all()

    def _handle(self, report: link.Report) -> None:
        now = time.monotonic()
        if isinstance(report, link.Ping):
            self._confirmed = max(self._confirmed, min(report.sent, now))
            self._meter.append((now, now - report.sent, self.sent_bytes))
            while self._meter[0][0] < now - METER_SECONDS:
                self._meter.popleft()
        elif isinstance(report, link.Described):
            self.description = self._address.named(report.description)
        elif isinstance(report, Answer):
            self._torch_loaded |= report.torch_loaded
            if self._unanswered and self._unanswered[0] == report.request:
                self._results.append(Result(report.request, self._rows(report), report.seconds))
                self._unanswered = None
        elif isinstance(report, Failed):
            if report.number == self._number:
                self._failure = self._failure or InferenceError(report.message)
                self._unanswered = None
        elif isinstance(report, link.Accepted):
            self._preparations[report.number].judged.set()
        else:
            self._end_preparation(report)

    def _rows(self, answer: Answer) -> Values:
        policy = self.description.policy
        rows, width = np.array(answer.rows), len(get_rig(policy.rig).value_names)
        if rows.shape[1:] != (width,) or len(rows) > policy.played_rows:
            raise ValueError(f"the server sent a chunk of the shape {rows.shape}")
        return rows


class WaitingRemote(Remote):
    """As `InProcess`: `request` returns with the chunk, which is held back for `latency` seconds.

    Trouble with the server ends the whole run, because the result would depend on it.
    """

    def __init__(self, server: str, latency: float = 0.0) -> None:
        super().__init__(server, PATIENT_SECONDS)
        self.latency = latency
        self._next_send = 0.0

    def observe(self, frames: Mapping[str, Frame], state: Values, ticks_left: int | None) -> None:
        # A begin and a request may come with each tick, and all count against the server's limit.
        time.sleep(max(0.0, self._next_send - time.monotonic()))
        self._next_send = time.monotonic() + 4 / link.MAX_MESSAGES_PER_SECOND
        wait(self._observe(frames, state, ticks_left))

    def request(self, request: Request) -> None:
        with self._changed:
            if self._failure is not None and not isinstance(self._failure, LinkError):
                return  # a frame was refused, which `poll` will report
            super().request(request)
            if not self._changed.wait_for(lambda: self._unanswered is None, CHUNK_SECONDS):
                self._lose(f"no chunk came within {CHUNK_SECONDS:g} s")
            if self._failure is not None:
                raise PraxisError(str(self._failure))

    def poll(self, now: int) -> Result | None:
        with self._changed:
            self._check_link()
            if isinstance(self._failure, LinkError):
                raise PraxisError(str(self._failure))
            if self._results and now - self._results[0].request.time < round(self.latency * SECOND):
                return None
            return super().poll(now)
