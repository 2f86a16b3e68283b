"""Chooses the `Endpoint` for a bundle or a server."""

from collections.abc import Callable
from pathlib import Path

from praxis_ros.bundle.folder import Bundle
from praxis_ros.errors import PraxisError, needs_extra
from praxis_ros.inference.endpoint import Endpoint, InProcess
from praxis_ros.inference.process import WORKER, InferenceProcess
from praxis_ros.settings import Settings


def open_endpoint(
    bundle: str | Path | None = None, server: str | None = None, latency: float = 0.0
) -> Endpoint:
    """For a run on simulated time: `request` waits, and a chunk is due after `latency` seconds."""
    if not server:
        return InProcess(Bundle.open(bundle or ""), latency)
    with needs_extra("server"):
        from praxis_ros.inference.remote import WaitingRemote

    return WaitingRemote(server, latency)


def open_live(
    settings: Settings, worker: str = WORKER, keep_waiting: Callable[[str], bool] | None = None
) -> Endpoint:
    """For a run in real time, where no tick may wait. `keep_waiting` is as for `Remote`."""
    if settings.server and settings.bundle:
        raise PraxisError("both bundle and server are set. Leave one of them out")
    if settings.bundle and settings.jpeg_quality:
        raise PraxisError("jpeg_quality is for the link to a server. With a bundle, leave it out")
    if settings.bundle:
        return InferenceProcess(Bundle.open(settings.bundle), worker)
    if not settings.server:
        raise PraxisError(
            "no bundle was given. Set bundle:=DIR to what `praxis export` wrote, "
            "or server:=wss://HOST:PORT"
        )
    with needs_extra("server"):
        from praxis_ros.inference.remote import Remote

    return Remote(settings.server, settings.guard.link_timeout, settings.jpeg_quality, keep_waiting)
