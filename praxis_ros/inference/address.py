"""A server's address, the two ways to connect to it, and the errors for when that fails."""

import http.client
import logging
import os
import ssl
from http import HTTPStatus
from pathlib import Path
from urllib.parse import urlsplit

import msgspec
from msgspec.structs import replace
from websockets.asyncio.client import ClientConnection, connect

from praxis_ros.control import LinkError
from praxis_ros.credentials import TOKEN_VARIABLE, may_hold_secret
from praxis_ros.errors import PraxisError
from praxis_ros.inference import link
from praxis_ros.inference.endpoint import Description

CONNECT_SECONDS = 10.0
RUNWAY_PATH = "/api/v1/session"  # users may paste the address that Runway's clients use
REFUSALS = (
    *(HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN),
    *(HTTPStatus.CONFLICT, HTTPStatus.SERVICE_UNAVAILABLE),
)
PROXY_FAILURES = (
    HTTPStatus.BAD_GATEWAY,
    HTTPStatus.SERVICE_UNAVAILABLE,
    HTTPStatus.GATEWAY_TIMEOUT,
)

logger = logging.getLogger("praxis_ros.link")
logger.setLevel(logging.INFO)  # below that, the library logs the header with the token


class ServerDownError(LinkError):
    """Nothing answers at the address, or the server is still loading. Waiting may help."""


class _ConnectWithoutRedirect(connect):
    def process_redirect(self, exc: Exception) -> Exception:
        return exc  # frames and the token must go only to the configured address


class ServerAddress:
    def __init__(self, text: str) -> None:
        """An invalid address is never quoted: a mistyped one may still hold a password."""
        if may_hold_secret(text := text.strip()):
            raise PraxisError(
                f"a server's address takes no password, token or query. Set {TOKEN_VARIABLE}."
            )
        try:
            parts = urlsplit(text if "://" in text else f"ws://{text}")
            self._host, port = parts.hostname or "", parts.port
            self._host.encode("idna")
            is_valid = parts.scheme in ("ws", "wss") and self._host and text.isprintable()
        except ValueError:
            is_valid = False
        if not is_valid or " " in text:
            raise PraxisError(
                "the server's address is not valid. Give wss://HOST:PORT, or ws://localhost:PORT."
            )
        self._is_secure = parts.scheme == "wss"
        self._port = port or (443 if self._is_secure else link.DEFAULT_PORT)
        self._prefix = parts.path.rstrip("/").removesuffix(RUNWAY_PATH)  # behind a reverse proxy
        host = f"[{self._host}]" if ":" in self._host else self._host
        self.url = f"{parts.scheme}://{host}:{self._port}{self._prefix}"
        if not (self._is_secure or link.is_loopback(self._host)):
            fix = f"Give the server --tls-cert, and use wss://{host}:{self._port}"
            link.refuse_unencrypted(self.url, fix)
        token = link.read_token()
        self._headers = {"Authorization": f"Bearer {token}"} if token else {}

    def describe(self, timeout: float = CONNECT_SECONDS) -> Description:
        """Uses plain HTTP, so it works while the server is loading."""
        kind = http.client.HTTPSConnection if self._is_secure else http.client.HTTPConnection
        connection = kind(self._host, self._port, timeout=timeout)
        try:
            connection.request("GET", self._prefix + link.DESCRIPTION_PATH, headers=self._headers)
            response = connection.getresponse()
            body = response.read(link.MAX_MESSAGE_BYTES)
        except (OSError, UnicodeError, http.client.HTTPException) as error:
            raise self.unreachable(error) from error
        finally:
            connection.close()
        if response.status != HTTPStatus.OK:
            raise self.refusal(response.status, body)
        try:
            return self.named(msgspec.json.decode(body, type=Description))
        except (msgspec.DecodeError, UnicodeError) as error:
            raise self.refusal(HTTPStatus.NOT_FOUND, b"") from error

    async def connect(self, expected: Description) -> ClientConnection:
        """Open a session. The server refuses it if it now has another bundle or tuning."""
        return await _ConnectWithoutRedirect(
            f"{self.url}{link.TICKS_PATH}?bundle={link.fingerprint(expected)}",
            additional_headers=self._headers,
            compression=None,
            proxy=None,
            logger=logger,
            open_timeout=CONNECT_SECONDS,
            ping_interval=None,
            max_size=link.MAX_MESSAGE_BYTES,
        )

    def named(self, description: Description) -> Description:
        return replace(description, name=f"the server {self.url}", location=self.url)

    def unreachable(self, error: Exception) -> LinkError:
        if isinstance(error, ssl.SSLCertVerificationError):
            return self._untrusted(error.verify_message.removesuffix("."))
        return ServerDownError(
            f"cannot reach {self.url} ({str(error) or type(error).__name__})",
            "Check that `praxis serve` runs there, with --host if it is another machine, and that "
            "wss:// is used exactly if it has TLS.",
        )

    def _untrusted(self, why: str) -> LinkError:
        trusted = os.environ.get("SSL_CERT_FILE")
        if trusted and not Path(trusted).is_file():  # OpenSSL ignores that
            why = f"SSL_CERT_FILE is {trusted}, which is not a file"
        return LinkError(
            f"the certificate of {self.url} is not trusted ({why})",
            f"It must be valid now, and name {self._host}. If it is your own, copy it to this "
            "machine and set SSL_CERT_FILE to its path.",
        )

    def refusal(self, status: int, body: bytes, state: str | None = None) -> LinkError:
        """The server's own refusals have a line of cause and one of fix. A proxy's lack `state`."""
        if status in PROXY_FAILURES and state is None:
            return self.unreachable(ConnectionError(f"HTTP status {status}"))
        if status in REFUSALS:
            cause, _, fix = body[:500].decode(errors="replace").strip().partition("\n")
            kind = ServerDownError if state == "loading" else LinkError
            return kind(f"{self.url} refused: {cause.removesuffix('.')}", fix)
        return LinkError(
            f"{self.url} is not `praxis serve` of this version (HTTP status {status})",
            "Check the address, and run the same praxis_ros on both machines.",
        )
