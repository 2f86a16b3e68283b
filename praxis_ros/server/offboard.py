"""A session of Runway's protocol, which is Positronic's offboard protocol, versions 1 and 2."""

import asyncio
import secrets
import time
from contextlib import ExitStack, suppress
from typing import Any

from praxis_ros.control import RATE_HZ
from praxis_ros.errors import PraxisError
from praxis_ros.policy.tasks import spelled
from praxis_ros.rigs import get_rig
from praxis_ros.server import handshake, wire
from praxis_ros.server.client import ClientSocket
from praxis_ros.server.embodiments import Embodiment, Fields, JointArm, PoseArms, text_of
from praxis_ros.server.host import PolicyHost
from praxis_ros.server.query import parse_query
from praxis_ros.server.schedules import ChunkedSchedule, PeriodicSchedule

SESSION_PATHS = ("/api/v1/session", "/api/v1/session/default")
MODELS_PATH = "/api/v1/models"
STATUS_SECONDS = 10.0  # between status messages; a client times out after 30 s of silence


class OffboardSession:
    """One connection is one episode. Any error ends it."""

    def __init__(self, client: ClientSocket, host: PolicyHost) -> None:
        self._client, self._host = client, host
        self._id: str | None = None  # in version 2
        self._task = ""
        self.is_ready = False

    async def serve(self, query: str) -> None:
        try:
            with ExitStack() as admission:
                await self._open(query, admission)
                while await self._answer(await self._client.receive()):
                    pass
        except PraxisError as error:
            status = {} if self.is_ready and self._id is None else {"status": "error"}
            with suppress(PraxisError):
                await self._send({**status, "error": str(error)})
            raise

    async def _send(self, message: dict[str, Any]) -> None:
        await self._client.send(wire.pack(message))

    async def _open(self, text: str, admission: ExitStack) -> None:
        settings = self._host.description.policy
        self._query = query = parse_query(text, settings)
        rig = get_rig(settings.rig)
        self._arms: Embodiment = (
            PoseArms(rig, query.control_mode == "droid_impedance")
            if rig.arms[0].pose
            else JointArm(rig, query.grip_closed, query.grip_open)
        )
        keys = handshake.stack_keys(settings, self._arms)
        if query.stack_keys and set(query.stack_keys) != set(keys):
            raise PraxisError(f"stack_keys must be {','.join(keys)} for this bundle. Leave it out")
        kind = ChunkedSchedule if query.schedule == "chunked" else PeriodicSchedule
        stride = query.rtc_stride if query.schedule == "rtc" else settings.played_rows
        self._slot = self._host.admit(stride)
        admission.callback(self._host.release, self._slot)
        self._schedule = kind(self._slot.policy, settings, query, self._arms)
        await self._set_task(query.prompt)
        meta = handshake.describe(self._host.description, query, self._arms, self._task)
        ready: dict[str, Any] = {"status": "ready", "meta": meta}
        if kind is PeriodicSchedule:
            self._id = secrets.token_hex(16)
            ready.update(protocol_version=2, session_id=self._id, max_in_flight=query.max_in_flight)
        await self._send(ready)
        self.is_ready = True

    async def _set_task(self, text: str) -> None:
        """The history is kept. A blank text is the bundle's first task, or later no change."""
        if (text := spelled(text)) in ("", self._task) and self._task:
            return
        encoding = asyncio.wrap_future(self._host.prepare(text))
        try:
            while not encoding.done():
                if not self.is_ready:
                    await self._send({"status": "loading", "message": "Encoding the prompt"})
                await self._client.wait_for(encoding, STATUS_SECONDS)
        finally:
            encoding.cancel()  # other clients' sentences are queued behind it
        task = await encoding or self._host.description.task(text)
        await self._host.run(self._slot, self._slot.policy.set_task, task)
        self._task = task if isinstance(task, str) else task.text

    async def _answer(self, data: bytes) -> bool:
        """False: the client has ended the session."""
        received = time.monotonic()
        observation: Fields = wire.unpack(data)
        if self._id is not None:
            if observation.get("session_id") != self._id:
                raise PraxisError("the session_id is not this connection's")
            if observation.get("end_session") is True:
                await self._send({"session_id": self._id, "end_session": True})
                return False
            if not isinstance(inner := observation.get("observation"), dict):
                raise PraxisError("the request has no `observation`")
            observation = inner
        await self._set_task(text_of("task", observation.get("task") or observation.get("prompt")))
        sample = await asyncio.to_thread(self._schedule.read, observation)
        decoded = time.monotonic()
        self._slot.deadline = received + self._schedule.ticks_left(sample) / RATE_HZ
        rows = await self._host.run(self._slot, self._schedule.step, sample)
        started, finished = self._slot.started, time.monotonic()
        decode_ms, infer_ms = 1000 * (decoded - received), 1000 * (finished - started)

        reply: dict[str, Any] = {"result": None}
        reply.update(effective_prompt=self._task, prompt_original=None)
        if rows is not None:
            self._host.metrics.add_chunk(decoded, started, finished)
            rate = self._host.description.policy.rate_hz
            reply.update(
                self._arms.reply_fields(rows, rate), result=list(map(self._arms.command, rows))
            )
            for row, command in enumerate(reply["result"] if self._id is None else ()):
                command["timestamp"] = row / rate
        if self._query.return_server_timing:
            spent = {"deserialize_ms": decode_ms, "policy_ms": infer_ms}
            reply["server_timing"] = {"request_bytes": len(data), **spent}
        if self._id is not None:
            queued_ms = 1000 * (started - decoded)
            spent = {"decode_ms": decode_ms, "infer_ms": infer_ms, "queued_ms": queued_ms}
            reply["timing"] = {"served_ms": sum(spent.values()), **spent}
        await self._send(reply)
        return True
