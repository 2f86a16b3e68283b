"""Behaviour that the child process and the WebSocket must share."""

import os
import signal
from contextlib import ExitStack, closing

import numpy as np
import pytest
from support.fake_node import WORKER
from support.replay import small_bundle
from support.ros_graph import TESTS
from support.served import PATIENCE, Server, until

from praxis_ros.control import InferenceError, Request
from praxis_ros.inference.process import InferenceProcess
from praxis_ros.inference.remote import Remote

FRAMES = dict.fromkeys(("exterior", "wrist"), np.zeros((32, 64, 3), np.uint8))


@pytest.fixture(params=["process", "websocket"])
def transport(request, tmp_path, monkeypatch):
    """A loaded endpoint, and the process id of its policy."""
    bundle = small_bundle(tmp_path / "bundle")
    monkeypatch.setenv("PYTHONPATH", str(TESTS), prepend=os.pathsep)
    with ExitStack() as stack:
        if request.param == "process":
            endpoint = InferenceProcess(bundle, WORKER)
        else:
            server = stack.enter_context(Server(bundle.path))
            endpoint = Remote(server.url, PATIENCE)
        stack.enter_context(closing(endpoint)).load(lambda: False)
        yield endpoint, endpoint.health().details.get("pid") or server.process.pid


def ask(endpoint, episode):
    endpoint.begin(None, 0)
    endpoint.observe(FRAMES, np.zeros(7), None)
    endpoint.request(Request(episode, 0, 0))


def test_revive_replaces_a_hung_policy_but_not_one_whose_request_was_superseded(transport):
    endpoint, pid = transport
    os.kill(pid, signal.SIGSTOP)  # so that the request is still queued at the second begin
    ask(endpoint, 1)
    endpoint.begin(None, 0)
    os.kill(pid, signal.SIGCONT)
    endpoint.revive(hung_after=0.0)
    ask(endpoint, 3)
    assert until(lambda: endpoint.poll(0)).request.episode == 3
    endpoint.revive(hung_after=0.0)
    assert endpoint.health().details.get("pid", pid) == pid

    os.kill(pid, signal.SIGSTOP)
    ask(endpoint, 4)
    with pytest.raises(InferenceError, match=r"hung|has not answered"):
        endpoint.revive(hung_after=0.0)
