"""Several clients on one server, and several servers behind HAProxy."""

import asyncio
import json
import socket
import subprocess
import sys
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from unittest import mock
from urllib.parse import quote

import msgpack
import msgspec
import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families
from support.manifests import TASKS
from support.replay import small_bundle
from support.served import (
    PATIENCE,
    TOKEN,
    ServedPolicy,
    Server,
    chunks,
    free_port,
    loaded,
    local_chunks,
    make_certificate,
    until,
)
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from praxis_ros.control import InferenceError, LinkError, Request
from praxis_ros.errors import PraxisError
from praxis_ros.inference import link
from praxis_ros.inference.messages import Begin, Observe, Predict
from praxis_ros.inference.remote import Remote, WaitingRemote
from praxis_ros.policy.tasks import finished
from praxis_ros.rigs import get_rig
from praxis_ros.server import offboard, wire
from praxis_ros.server.host import PolicyHost
from praxis_ros.server.listener import Listener

ROOT = Path(__file__).parents[2]
DROID = get_rig("droid")
IMAGE = np.zeros((32, 64, 3), np.uint8)
RUNWAY_REQUEST = wire.pack(
    {"image.exterior": IMAGE, "image.wrist": IMAGE, "grip": 0.0}
    | {"robot_state.ee_pose": [0.4, 0.0, 0.3, 1.0, 0.0, 0.0, 0.0]}
)


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    return small_bundle(tmp_path_factory.mktemp("served") / "bundle")


def runway_chunks(server, count, query=""):
    with connect(f"{server.url}/api/v1/session?sample_seed=9{query}", proxy=None) as client:
        while msgpack.unpackb(client.recv(PATIENCE))["status"] == "loading":
            pass
        for _ in range(count):
            client.send(RUNWAY_REQUEST)
            yield msgpack.unpackb(client.recv(PATIENCE))["result"]


def metrics_of(server):
    families = text_string_to_metric_families(server.get("/metrics")[1])
    return {sample.name: sample.value for family in families for sample in family.samples}


def test_nodes_and_runway_s_clients_mix_and_each_gets_its_solo_actions(bundle):
    options = [{"seed": 1, "count": 4}, {"seed": 2, "count": 4, "task": TASKS[1]}]
    with Server(bundle.path) as server, ExitStack() as stack:
        alone = list(runway_chunks(server, 4))
        until(lambda: server.health["clients"] == 0)
        remotes = [stack.enter_context(loaded(Remote(server.url, PATIENCE))) for _ in options]
        episodes = [chunks(r, DROID, **given) for r, given in zip(remotes, options, strict=True)]
        *ours, theirs = zip(*zip(*episodes, runway_chunks(server, 4), strict=True), strict=True)
        assert list(map(list, ours)) == [local_chunks(bundle, **given) for given in options]
        assert list(theirs) == alone

        until(lambda: server.health["clients"] == 2)
        health, metrics = server.health, metrics_of(server)
        assert (health["moving"], health["max_moving"], metrics["praxis_moving"]) == (2, 3, 2)
        assert health["load"] == pytest.approx(2 * health["chunk_seconds"] / 1.6)
        assert metrics["praxis_reply_seconds_count"] == metrics["praxis_wait_seconds_count"] == 16
        assert metrics["praxis_reply_seconds_sum"] > metrics["praxis_wait_seconds_sum"] > 0


def test_a_blank_prompt_is_the_first_task_and_not_the_last_robot_s(bundle):
    with Server(bundle.path, "--max-clients", 1) as server:
        played = []
        for prompt in (TASKS[0], TASKS[1], " "):
            until(lambda: server.status == "ready")
            played.append(list(runway_chunks(server, 1, f"&prompt={quote(prompt)}")))
        assert played[2] == played[0] != played[1]


@pytest.mark.parametrize("in_query", [True, False])
def test_a_client_that_leaves_frees_its_place_and_drops_its_sentence(bundle, monkeypatch, in_query):
    monkeypatch.setattr(offboard, "STATUS_SECONDS", 2 * PATIENCE)
    queued = Future()

    def prepare(text):
        return queued if text == "juggle" else finished(None)

    def leave(port, host):
        query = "?prompt=juggle" * in_query
        with connect(f"ws://127.0.0.1:{port}/api/v1/session{query}", proxy=None) as client:
            while not in_query and msgpack.unpackb(client.recv(PATIENCE))["status"] == "loading":
                pass
            client.send(wire.pack({"task": "juggle"}))
            until(lambda: mock.call("juggle") in host.prepare.call_args_list)
        return until(lambda: queued.cancelled() and not host.scheduler.moving)

    async def serve():
        with closing(PolicyHost(bundle, ServedPolicy, 1, np.inf)) as host:
            await host.load()
            host.prepare = mock.Mock(wraps=prepare)
            async with await Listener(host, "", PATIENCE).listen("127.0.0.1", 0, None) as server:
                try:
                    return await asyncio.to_thread(leave, server.sockets[0].getsockname()[1], host)
                finally:
                    queued.cancel()

    assert asyncio.run(serve())


def test_one_more_is_refused_at_its_start_and_a_node_at_rest_does_not_count(bundle):
    def refusal(remote):
        try:
            remote.require_room(24)
        except InferenceError as error:
            return str(error)

    with Server(bundle.path, "--max-clients", 1) as server, ExitStack() as stack:
        first, second = (stack.enter_context(loaded(Remote(server.url, PATIENCE))) for _ in "12")
        assert (server.health["clients"], server.health["moving"], server.status) == (2, 0, "ready")
        episode = chunks(first, DROID, count=3)
        played = [next(episode)]
        with pytest.raises(InferenceError, match="is full"):  # it started before it could know
            next(chunks(second, DROID))
        second.end()
        assert "--max-clients" in until(lambda: refusal(second))
        with pytest.raises(InvalidStatus) as refused:
            next(runway_chunks(server, 1))
        assert b"is full" in refused.value.response.body and server.status == "busy"
        with loaded(WaitingRemote(server.url)) as replay, pytest.raises(PraxisError) as ended:
            next(chunks(replay, DROID))
        assert not isinstance(ended.value, InferenceError)  # which would be one stop among many
        assert [*played, *episode] == local_chunks(bundle, count=3) and refusal(first) is None
        assert metrics_of(server)["praxis_refusals_total"] == 3

        first.end()
        until(lambda: second.health().ready and server.health["moving"] == 0)
        assert list(chunks(second, DROID, seed=5)) == local_chunks(bundle, seed=5)


def test_the_measured_chunk_time_limits_admission(bundle):
    slow = {"FAKE_CHUNK_SECONDS": "0.33"}  # a load of 0.21 each, or of 0.62 with a stride of 8
    with Server(bundle.path, "--max-clients", 16, "--max-load", 0.8, environment=slow) as server:
        assert 2 <= server.health["max_moving"] <= 3
        with loaded(Remote(server.url, PATIENCE)) as overlapping:
            overlapping.require_room(8)
            overlapping.begin(None, 0)
            until(lambda: server.status == "busy")
            with pytest.raises(InvalidStatus) as refused:
                next(runway_chunks(server, 1))
            assert b"ms a chunk" in refused.value.response.body


@pytest.mark.parametrize(("history", "rows", "places"), [(1, 24, 8), (0, 21, 7)])
def test_admission_counts_the_shorter_chunks_without_history(tmp_path, history, rows, places):
    async def admit_all(host):
        await host.load()
        assert host.scheduler.load.max_moving == places
        return [host.admit(24).stride for _ in range(places)]

    bundle = small_bundle(tmp_path / "bundle", max_context_chunks=history)
    with closing(PolicyHost(bundle, ServedPolicy, 16, 0.8)) as host:
        host._play_sample = lambda policy: (b"", 0.15)  # s a chunk
        assert asyncio.run(admit_all(host)) == [rows] * places


def test_flooding_deaf_and_vanishing_clients_change_nobody_s_actions(bundle):
    encode, is_over = msgspec.msgpack.encode, threading.Event()
    tick = Observe([link.pack_tile(IMAGE, 0)] * 2, [0.0] * 7, 1)
    flood = [Begin(1, TASKS[1], 7), *[tick, Predict(Request(1, 0, 0))] * 40]

    def misbehave(url):
        """It reads no answer, and never closes a connection properly."""
        while not is_over.wait(0.05):
            with suppress(ConnectionClosed), connect(url, proxy=None, close_timeout=0) as client:
                for message in flood * 5:
                    client.send(encode(message))
                is_over.wait(0.1)
                client.socket.shutdown(socket.SHUT_RDWR)

    with Server(bundle.path) as server, loaded(Remote(server.url, PATIENCE)) as remote:
        episode = chunks(remote, DROID, count=4)
        played = [next(episode)]
        with ThreadPoolExecutor() as others:
            floods = [others.submit(misbehave, server.url + link.TICKS_PATH) for _ in range(2)]
            try:
                until(lambda: server.health["moving"] > 1)
                played += episode
            finally:
                is_over.set()
        assert [each.result() for each in floods] == [None, None]
        assert played == local_chunks(bundle, count=4)
        until(lambda: server.health["clients"] == server.health["moving"] == 1)


def test_after_a_fault_of_the_policy_no_robot_gets_another_chunk(bundle):
    with Server(bundle.path) as server, ExitStack() as stack:
        first, second = (stack.enter_context(loaded(Remote(server.url, PATIENCE))) for _ in "12")
        next(episode := chunks(first, DROID))
        for failing in (chunks(second, DROID, seed=ServedPolicy.CRASHES), episode):
            with pytest.raises(InferenceError, match="illegal memory access"):
                next(failing)


def test_with_exit_on_failure_a_failed_policy_ends_the_process(bundle):
    with Server(bundle.path, "--exit-on-failure") as server:
        with loaded(Remote(server.url, PATIENCE)) as remote, pytest.raises(InferenceError):
            next(chunks(remote, DROID, seed=ServedPolicy.CRASHES))
        assert server.process.wait(PATIENCE) == 1


def loaded_host(bundle, fork):
    kind = type("Forking", (ServedPolicy,), {"fork": fork})

    async def load():
        with closing(PolicyHost(bundle, kind, 16, np.inf)) as host:
            await host.load()
            return host

    return asyncio.run(load())


def test_a_fork_with_other_actions_is_refused(bundle):
    def fork(policy):
        policy = ServedPolicy.fork(policy)
        policy.task = TASKS[1]
        return policy

    with pytest.raises(PraxisError, match="--max-clients 1"):
        loaded_host(bundle, fork)


@pytest.mark.parametrize(("fitting", "moving"), [(0, 1), (4, 4)])
def test_memory_limits_the_robots_and_some_is_left_over(bundle, fitting, moving):
    memory = list(range(fitting))

    def fork(policy):
        if not memory:
            raise MemoryError
        memory.pop()
        return ServedPolicy.fork(policy)

    assert loaded_host(bundle, fork).scheduler.load.max_moving == moving


def test_a_client_waits_for_a_server_that_is_not_up_but_not_for_a_wrong_token(bundle, monkeypatch):
    port, reasons = free_port(), []
    with ExitStack() as stack:

        def keep_waiting(reason):
            reasons.append(reason)
            if len(reasons) == 2:
                stack.enter_context(Server(bundle.path, "--port", port, token=TOKEN))
            return True

        with pytest.raises(LinkError, match="token is missing"):
            Remote(f"localhost:{port}", PATIENCE, keep_waiting=keep_waiting)
    assert len(reasons) == 2 and "cannot reach" in reasons[0]
    with pytest.raises(LinkError, match="cannot reach"):
        Remote(f"localhost:{port}", PATIENCE, keep_waiting=lambda _: False)


def test_behind_haproxy_a_dead_server_stops_only_its_own_robots(bundle, tmp_path, monkeypatch):
    certificate, key = make_certificate(tmp_path, "gpu")
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    monkeypatch.setenv("PRAXIS_TOKEN", TOKEN)
    with ExitStack() as stack:

        def serve(port):
            options = ("--tls-cert", certificate, "--tls-key", key, "--max-clients", 2)
            return stack.enter_context(Server(bundle.path, *options, "--port", port, token=TOKEN))

        def restart(remote):
            with suppress(InferenceError):
                remote.end()
                remote.revive(PATIENCE)
                remote.require_room(24)
                return list(chunks(remote, DROID))

        servers, port = [serve(0), serve(0)], free_port()
        config = (ROOT / "config/haproxy.cfg").read_text().replace(" :8000", f" 127.0.0.1:{port}")
        for number, server in enumerate(servers, 8001):
            config = config.replace(f":{number}\n", f":{server.port}\n")
        (tmp_path / "haproxy.cfg").write_text(config)
        proxy = subprocess.Popen(["haproxy", "-db", "-f", tmp_path / "haproxy.cfg"])
        stack.enter_context(proxy)
        stack.callback(proxy.kill)

        def node():
            remote = Remote(f"wss://127.0.0.1:{port}", PATIENCE, keep_waiting=lambda _: True)
            return stack.enter_context(loaded(remote))

        remotes = [node()]
        servers.sort(key=lambda server: server.health["clients"])
        remotes.append(node())
        episodes = [chunks(remote, DROID) for remote in remotes]
        expected = local_chunks(bundle)
        assert [next(episode) for episode in episodes] == [expected[0]] * 2
        assert [server.health["moving"] for server in servers] == [1, 1]

        servers[0].process.kill()
        with pytest.raises(LinkError):
            next(episodes[1])
        assert next(episodes[0]) == expected[1]
        assert until(lambda: restart(remotes[1])) == expected
        assert servers[1].health["moving"] == 2

        late = node()  # at rest on the full server, until a refused start moves it
        servers[0].process.wait()
        returned = serve(servers[0].port)
        assert until(lambda: returned.health and restart(late)) == expected
        assert returned.health["moving"] == 1


@pytest.mark.slow
def test_the_benchmark_finds_the_solo_bits_on_a_real_bundle(tiny_bundle, tmp_path):
    words = [ROOT / "benchmarks/fleet.py", tiny_bundle, "--clients", 2, "--tiles", "--seconds", 6]
    subprocess.run([sys.executable, *map(str, words), "--json", tmp_path / "f.json"], check=True)
    figures = json.loads((tmp_path / "f.json").read_text())
    (fleet,) = figures["fleets"]
    assert figures["same_bits"] is True and fleet["chunks"] >= 2
    assert 0 < fleet["reaction_ms_median"] <= fleet["reaction_ms_p99"]
