"""Can this machine use that server? The check connects as its client for a second."""

import time
from collections.abc import Iterator
from contextlib import closing

from praxis_ros.control import RATE_HZ
from praxis_ros.doctor.findings import Finding, from_error, ok, warning
from praxis_ros.errors import PraxisError
from praxis_ros.inference.endpoint import Endpoint

LISTEN_SECONDS = 1.0
LOADING_SECONDS = 3.0


def check_server(endpoint: Endpoint) -> Iterator[Finding]:
    served = endpoint.description
    kind = f"{served.policy.rig}, {served.backend}, {served.precision}"
    tasks = f"{len(served.tasks)}{', and free text' * served.free_text}"
    yield ok("server", f"{served.location} serves a bundle: {kind}; tasks: {tasks}")
    for notice in served.notices:
        yield warning("server", notice, "For a real arm, serve a real checkpoint with its check")
    deadline = time.monotonic() + LOADING_SECONDS
    with closing(endpoint):
        try:
            endpoint.load(lambda: time.monotonic() > deadline)
        except PraxisError as failure:
            yield from_error("server", failure, "Try again")._replace(level="warning")
            return
        time.sleep(LISTEN_SECONDS)
        trip = endpoint.health().details.get("round_trip_ms")
    if isinstance(trip, float) and trip < 1000 / RATE_HZ:
        yield ok("link", f"a round trip takes {trip:.1f} ms")
    else:
        fix = "Set schedule.mode to overlap, or use a faster link"
        yield warning("link", "a round trip takes longer than a tick", fix)
