"""Accepts connections. A client is refused with an HTTP status, before it can send a message."""

import asyncio
import hmac
import logging
import ssl
from contextlib import suppress
from http import HTTPStatus
from urllib.parse import parse_qs, urlsplit

import msgspec
from websockets.asyncio.server import Server, ServerConnection, serve
from websockets.exceptions import ConnectionClosed
from websockets.frames import CloseCode
from websockets.http11 import Request, Response

from praxis_ros.credentials import TOKEN_VARIABLE
from praxis_ros.errors import PraxisError
from praxis_ros.inference import link
from praxis_ros.server import metrics, offboard, wire
from praxis_ros.server.client import ClientSocket, LimitedSocket
from praxis_ros.server.host import PolicyHost
from praxis_ros.server.node_session import NodeSession

HEALTH_PATH, METRICS_PATH = "/health", "/metrics"
HANDSHAKE_SECONDS = 5.0
PING_SECONDS, PONG_SECONDS = 2.0, 10.0  # detect a dead connection
HANDOVER_SECONDS = 0.5  # a new episode of Runway's protocol waits this long for another to end
CLOSE_SECONDS = 1.0

logger = logging.getLogger("praxis_ros.server")


class Listener:
    def __init__(self, host: PolicyHost, token: str, idle_seconds: float) -> None:
        self._host, self._token, self._idle_seconds = host, token, idle_seconds
        self._sessions = 0

    async def listen(self, address: str, port: int, tls: ssl.SSLContext | None) -> Server:
        return await serve(
            self._run_session,
            sock=LimitedSocket(address, port),
            ssl=tls,
            process_request=self._admit,
            compression=None,
            server_header=None,
            max_size=wire.MAX_MESSAGE_BYTES,
            max_queue=2,
            open_timeout=HANDSHAKE_SECONDS,
            ping_interval=PING_SECONDS,
            ping_timeout=PONG_SECONDS,
            close_timeout=CLOSE_SECONDS,
        )

    @property
    def status(self) -> str:
        if self._host.failure:
            return "failed"
        if not self._host.is_loaded:
            return "loading"
        return "busy" if self._refusal() else "ready"

    def _refusal(self) -> str | None:
        return self._host.scheduler.load.refusal(self._host.description.policy.steady_rows)

    def _gauges(self) -> dict[str, float]:
        if not self._host.is_loaded:
            return {}
        load = self._host.scheduler.load
        values = (self._sessions, len(load.strides), load.max_moving, load.used, load.chunk_seconds)
        return dict(zip(metrics.GAUGES, values, strict=True))

    async def _admit(self, socket: ServerConnection, request: Request) -> Response | None:
        path, _, query = request.path.partition("?")
        path = path.rstrip("/")
        if not self._token and not _is_from_local_program(request):
            cause = "without a token, it takes no browser and no address but loopback"
            fix = f"Use localhost, or set {TOKEN_VARIABLE} on both sides"
            return _refuse(socket, HTTPStatus.FORBIDDEN, cause, fix)
        if path == HEALTH_PATH:
            is_up = self.status in ("ready", "busy")
            code = HTTPStatus.OK if is_up else HTTPStatus.SERVICE_UNAVAILABLE
            waits = {"wait_seconds": self._host.metrics.median_wait}
            return _json(socket, {"status": self.status, **self._gauges(), **waits}, code)
        if self._token and not self._is_authorized(request):
            fix = f"Set {TOKEN_VARIABLE} to the server's"
            return _refuse(socket, HTTPStatus.UNAUTHORIZED, "the token is missing or wrong", fix)
        if path == METRICS_PATH:
            return _text(socket, self._host.metrics.text(self._gauges()), metrics.CONTENT_TYPE)
        if path == offboard.MODELS_PATH:
            return _json(socket, {"models": ["default"]})
        if path == link.DESCRIPTION_PATH:
            self._host.tasks.refresh()
            return _json(socket, self._host.description)
        if path not in (link.TICKS_PATH, *offboard.SESSION_PATHS):
            # Positronic's client recognizes a server by status 403 at the root.
            code = HTTPStatus.NOT_FOUND if path else HTTPStatus.FORBIDDEN
            return socket.respond(code, f"sessions are at {offboard.SESSION_PATHS[0]}.\n")
        wanted = parse_qs(query).get("bundle") if path == link.TICKS_PATH else None
        if wanted not in (None, [link.fingerprint(self._host.description)]):
            fix = "Serve the earlier one again, or restart the client to take this one"
            return _refuse(
                socket, HTTPStatus.CONFLICT, "it now holds another bundle or tuning", fix
            )
        if path == link.TICKS_PATH:  # a node is admitted at each start, and may rest meanwhile
            socket.protocol.max_message_size = link.MAX_MESSAGE_BYTES
        elif self.status == "busy":
            socket.transport.pause_reading()  # do not buffer its data during the wait
            await asyncio.sleep(HANDOVER_SECONDS)
            socket.transport.resume_reading()
        if (status := self.status) == "loading":
            cause, fix = "it is still loading its bundle", "Try again in a moment"
        elif status == "failed":
            cause, fix = str(self._host.failure), "Restart the server"
        elif status == "busy" and path != link.TICKS_PATH:
            self._host.metrics.refusals.inc()
            cause, fix = str(self._refusal()), "Try again when another robot has stopped"
        else:
            return None
        response = _refuse(socket, HTTPStatus.SERVICE_UNAVAILABLE, cause, fix)
        response.headers[link.STATUS_HEADER] = status
        return response

    def _is_authorized(self, request: Request) -> bool:
        given = ",".join(request.headers.get_all("Authorization")).encode(errors="replace")
        return hmac.compare_digest(given, f"Bearer {self._token}".encode())

    async def _run_session(self, socket: ServerConnection) -> None:
        assert socket.request is not None
        path, _, query = socket.request.path.partition("?")
        client, peer = ClientSocket(socket, self._idle_seconds), socket.remote_address[0]
        session: offboard.OffboardSession | None = None
        code, reason = CloseCode.NORMAL_CLOSURE, ""
        self._sessions += 1
        logger.info("%s: session opened", peer)
        try:
            if path.rstrip("/") == link.TICKS_PATH:
                await NodeSession(client, self._host).serve()
            else:
                session = offboard.OffboardSession(client, self._host)
                await session.serve(query)
        except PraxisError as error:
            in_call = session is not None and session.is_ready
            code = CloseCode.INTERNAL_ERROR if in_call else CloseCode.POLICY_VIOLATION
            reason = str(error)
        except ConnectionClosed as closed:
            reason = closed.sent.reason if closed.sent else ""
        except Exception:  # the library's own log is off
            logger.exception("%s: the session failed", peer)
            code, reason = CloseCode.INTERNAL_ERROR, "the server's log has the cause"
        finally:
            self._sessions -= 1
            logger.info("%s: session ended%s", peer, f": {reason!r:.300}" if reason else "")
        with suppress(TimeoutError):  # a close frame's reason is at most 123 bytes
            short = reason.encode(errors="replace")[:120].decode(errors="ignore")
            await asyncio.wait_for(socket.close(code, short), CLOSE_SECONDS)
        socket.transport.abort()


def _is_from_local_program(request: Request) -> bool:
    """Any web page can reach loopback. Its requests have an `Origin`, or its own name as `Host`."""
    try:
        (host,) = request.headers.get_all("Host")
        name = urlsplit(f"//{host}").hostname or ""
    except ValueError:
        return False
    return link.is_loopback(name) and "Origin" not in request.headers


def _refuse(socket: ServerConnection, code: HTTPStatus, cause: str, fix: str) -> Response:
    return socket.respond(code, f"{cause}.\n{fix}.\n")


def _json(socket: ServerConnection, content: object, code: HTTPStatus = HTTPStatus.OK) -> Response:
    return _text(socket, msgspec.json.encode(content).decode() + "\n", "application/json", code)


def _text(
    socket: ServerConnection, text: str, kind: str, code: HTTPStatus = HTTPStatus.OK
) -> Response:
    response = socket.respond(code, text)
    del response.headers["Content-Type"]
    response.headers["Content-Type"] = kind
    return response
