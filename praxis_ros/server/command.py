"""`praxis serve`"""

import argparse
import asyncio
import logging
import math
import os
import signal
import socket
import ssl
import sys
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING

import praxis_ros
from praxis_ros.bundle.folder import Bundle
from praxis_ros.checks.kernels import require_right_kernels
from praxis_ros.credentials import TOKEN_VARIABLE
from praxis_ros.errors import PraxisError, needs_extra
from praxis_ros.inference import link
from praxis_ros.runtime.no_torch import torch_hidden

if TYPE_CHECKING:
    from praxis_ros.server.host import PolicyHost, SharedPolicy

EXAMPLE = f"""export {TOKEN_VARIABLE}=$(cat token)
praxis serve bundle --host 0.0.0.0 --tls-cert gpu.crt --tls-key gpu.key"""
SHORTEST_TOKEN = 16
MAX_CLIENTS = 64
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)

logger = logging.getLogger("praxis_ros.server")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("bundle", metavar="BUNDLE", help="The folder of the bundle to serve.")
    add(
        "--host",
        default="127.0.0.1",
        help="Listen on this address (default: %(default)s). Any but loopback needs a token, "
        f"which server and clients read from the environment variable {TOKEN_VARIABLE}, and "
        f"--tls-cert unless {link.UNENCRYPTED_VARIABLE} is 1.",
    )
    port = "Listen on this port, or on any free one with 0 (default: %(default)s)."
    add("--port", type=int, default=link.DEFAULT_PORT, help=port)
    certificate = "Serve wss:// with this PEM certificate chain."
    add("--tls-cert", type=Path, metavar="FILE", help=certificate)
    key = "The certificate's private key, if the file of --tls-cert does not hold it."
    add("--tls-key", type=Path, metavar="FILE", help=key)
    idle = "Drop a client that sends or reads no message for this long (default: %(default)g)."
    add("--idle-timeout", type=float, default=60.0, metavar="SECONDS", help=idle)
    add(
        "--max-clients",
        type=int,
        default=16,
        metavar="N",
        help="Let at most this many robots move at once, and fewer if chunks are too slow for "
        "that (default: %(default)s). Working memory for each is set aside at the start.",
    )
    add(
        "--max-load",
        type=float,
        default=0.8,
        metavar="FRACTION",
        help="Refuse a start if the moving robots' chunks would need more of the time than this "
        "(default: %(default)g). With more, arms wait for each other. `inf` sets no limit.",
    )
    ending = (
        "Exit with status 1 if the policy fails or hangs, so that a service manager restarts it."
    )
    add("--exit-on-failure", action="store_true", help=ending)


def run(
    arguments: argparse.Namespace, load: "Callable[[Bundle], SharedPolicy] | None" = None
) -> int:
    if not 0 <= arguments.port < 1 << 16:
        raise PraxisError(f"--port must be from 0 to 65535, not {arguments.port}.")
    if not 0 < arguments.idle_timeout < math.inf:
        raise PraxisError("--idle-timeout must be a number of seconds over 0.")
    if not 1 <= arguments.max_clients <= MAX_CLIENTS:
        raise PraxisError(f"--max-clients must be from 1 to {MAX_CLIENTS}.")
    if not arguments.max_load > 0:
        raise PraxisError("--max-load must be a fraction over 0, such as 0.8.")
    address, token = _resolve(arguments.host), link.read_token()
    tls = _tls(arguments.tls_cert, arguments.tls_key)
    if not link.is_loopback(address):
        _require_protection(arguments.host, token, tls)
    bundle = require_right_kernels(Bundle.open(arguments.bundle))  # before clients get its tuning
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%H:%M:%S")
    logger.setLevel(logging.INFO)
    logging.getLogger("websockets").setLevel(logging.CRITICAL)  # bad connections must not flood it
    for notice in bundle.notices():
        print(notice, file=sys.stderr)
    with needs_extra("server"):
        from praxis_ros.server.host import PolicyHost

    host = PolicyHost(bundle, load or praxis_ros.Policy, arguments.max_clients, arguments.max_load)
    with torch_hidden(), closing(host):
        asyncio.run(_serve(host, arguments, address, token, tls))
    return 0


async def _serve(
    host: "PolicyHost",
    arguments: argparse.Namespace,
    address: str,
    token: str,
    tls: ssl.SSLContext | None,
) -> None:
    with needs_extra("server"):
        from praxis_ros.server.listener import Listener

    try:  # before the weights are read, which takes long
        listener = Listener(host, token, arguments.idle_timeout)
        server = await listener.listen(address, arguments.port, tls)
    except OSError as error:
        raise PraxisError(
            f"cannot listen on {arguments.host}, port {arguments.port}: {error.strerror or error}. "
            "Choose another --host or --port."
        ) from error
    async with server:
        address, port = next(iter(server.sockets)).getsockname()[:2]
        url = f"{'wss' if tls else 'ws'}://{f'[{address}]' if ':' in address else address}:{port}"
        print(f"Listening on {url}. Loading the bundle.", flush=True)
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # a load cannot be cancelled, only killed
        await host.load()
        stop, loop = asyncio.Event(), asyncio.get_running_loop()
        for number in STOP_SIGNALS:
            loop.add_signal_handler(number, stop.set)
        load = host.scheduler.load
        logger.info(
            "a chunk takes %.0f ms; room for moving robots: %d",
            *(1000 * load.chunk_seconds, load.max_moving),
        )
        print("Ready.", flush=True)
        while not stop.is_set():
            with suppress(TimeoutError):
                await asyncio.wait_for(stop.wait(), 1.0)
            if arguments.exit_on_failure and host.failure:
                logger.error("exiting: %s", host.failure)
                os._exit(1)  # a normal exit would wait for a hung policy
        for number in STOP_SIGNALS:  # a second signal kills even a hung policy
            loop.remove_signal_handler(number)
            signal.signal(number, signal.SIG_DFL)


def _resolve(host: str) -> str:
    """The one address to listen on: the IPv4 one, if the name has several."""
    try:
        found = socket.getaddrinfo(host or None, 0, flags=socket.AI_PASSIVE)
    except (OSError, UnicodeError) as error:
        raise PraxisError(f"--host {host!r} is not an address ({error}).") from error
    return str(min(found, key=lambda entry: entry[0])[4][0])


def _require_protection(host: str, token: str, tls: ssl.SSLContext | None) -> None:
    if len(token) < SHORTEST_TOKEN:
        raise PraxisError(
            f"other machines can reach --host {host!r}, so it needs a token of {SHORTEST_TOKEN} "
            f"characters or more. Set {TOKEN_VARIABLE} here and on the robot; "
            "`openssl rand -hex 16` makes one."
        )
    if tls is None:
        fix = "Give --tls-cert and --tls-key; docs/server.md shows how to make them"
        link.refuse_unencrypted(f"without TLS, --host {host!r}", fix)


def _tls(certificate: Path | None, key: Path | None) -> ssl.SSLContext | None:
    if certificate is None:
        if key is not None:
            raise PraxisError("--tls-key needs --tls-cert.")
        return None
    certificate = _pem_file(certificate, "certificate", "--tls-cert")
    key = _pem_file(key or certificate, "private key", "--tls-key")
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(certificate, key)
    except OSError as error:
        raise PraxisError(
            f"cannot use the certificate {certificate} with the key {key}: {error.strerror}",
            "Give the key that the certificate was made with, without a passphrase.",
        ) from error
    return context


def _pem_file(path: Path, kind: str, option: str) -> Path:
    """OpenSSL's own errors do not say which of the two files is at fault."""
    path, fix = path.expanduser(), f"Give its PEM file in {option}."
    try:
        content = path.read_bytes()
    except OSError as error:
        raise PraxisError(f"cannot read the {kind} {path}: {error.strerror}", fix) from error
    if f"{kind.upper()}-----".encode() not in content:
        raise PraxisError(f"{path} holds no {kind}", fix)
    return path
