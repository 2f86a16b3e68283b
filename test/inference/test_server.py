"""`praxis serve` and this package's own client."""
# ruff: noqa: SIM117

import itertools
import json
import os
import random
import signal
import socket
import struct
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, closing, suppress

import cv2
import msgspec
import numpy as np
import pytest
import zstandard
from support.bags import episode_messages, made_up_rows, write_bag
from support.cell import Cell, cell_settings
from support.manifests import TASKS, encoded_task
from support.replay import ChecksumPolicy, praxis, small_bundle, summary_of
from support.served import (
    PATIENCE,
    TOKEN,
    Relay,
    ServedPolicy,
    Server,
    chunks,
    loaded,
    local_chunks,
    until,
)
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

import praxis_ros
from praxis_ros.bundle.folder import Bundle
from praxis_ros.bundle.writer import add_tasks
from praxis_ros.control import Cause, LinkError, LocalInference, Phase, Request
from praxis_ros.errors import PraxisError
from praxis_ros.inference import link
from praxis_ros.inference.endpoint import InProcess
from praxis_ros.inference.messages import Begin, Observe, Ping
from praxis_ros.inference.remote import Remote, WaitingRemote
from praxis_ros.rigs import get_rig
from praxis_ros.server.client import MAX_CONNECTIONS

LOOSE = {"guard.max_speed": 100.0, "guard.max_turn_speed": 100.0, "guard.max_joint_speed": 100.0}


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    return small_bundle(tmp_path_factory.mktemp("served") / "bundle")


@pytest.fixture(scope="module")
def running(bundle):
    with Server(bundle.path) as server:
        yield server


@pytest.fixture
def server(running):
    until(lambda: running.health["clients"] == 0)
    return running


DROID = get_rig("droid")


# The same actions


@pytest.mark.parametrize("rig", ["droid", "yam", "so101"])
def test_the_policy_gets_every_pixel_and_value_that_a_local_one_would(tmp_path, rig):
    bundle = small_bundle(tmp_path / "bundle", rig)
    with Server(bundle.path) as server, loaded(Remote(server.url, PATIENCE)) as remote:
        for task in (None, TASKS[1]):
            assert list(chunks(remote, get_rig(rig), task=task)) == local_chunks(bundle, task=task)
        details = until(lambda: "round_trip_ms" in (d := remote.health().details) and d)
        assert details["round_trip_ms"] > 0 and details["sent_mb_per_s"] >= 0


def test_a_real_bundle_gives_the_same_bits_and_needs_no_torch(tiny_bundle):
    with Server(tiny_bundle, real=True) as server:
        with loaded(InProcess(Bundle.open(tiny_bundle))) as local:
            expected = list(chunks(local, DROID, size=(180, 320)))
        with loaded(WaitingRemote(server.url)) as remote:
            assert list(chunks(remote, DROID, size=(180, 320))) == expected
        with open(f"/proc/{server.process.pid}/maps") as maps:  # noqa: PTH123
            assert "libtorch" not in maps.read()
        server.process.terminate()
        assert server.process.wait(PATIENCE) == 0


def test_a_chunk_with_history_comes_before_the_frames_of_its_tick_are_sent(
    tiny_bundle, monkeypatch
):
    with loaded(InProcess(Bundle.open(tiny_bundle))) as local:
        expected = list(chunks(local, DROID, count=3))
    calls, answered, pack = itertools.count(), threading.Event(), link.pack_tile

    def pack_late(*arguments):
        if next(calls) // len(DROID.views) == 21:  # the tick of the second request
            answered.wait(2 * PATIENCE)
        return pack(*arguments)

    monkeypatch.setattr(link, "pack_tile", pack_late)
    with Server(tiny_bundle, real=True) as server, loaded(Remote(server.url, 600)) as remote:
        episode = chunks(remote, DROID, count=3)
        played = [next(episode), next(episode)]
        answered.set()
        assert [*played, next(episode)] == expected
        assert "praxis_reply_seconds_count 3.0" in server.get("/metrics")[1]


@pytest.mark.parametrize("seed", range(4))
def test_no_forecast_loses_or_reorders_a_tick(server, bundle, seed):
    def play(inference):
        choose = random.Random(seed)
        for number in range(200):
            if not number or choose.random() < 0.05:
                inference.begin(None, number)
            frames = dict.fromkeys(DROID.views, np.full((32, 64, 3), number, np.uint8))
            inference.observe(frames, DROID.example_state(), choose.choice([1, 1, 2, None]))
            if choose.random() < 0.3:
                inference.request(Request(1, number, 0))
                yield inference.poll(0).rows.tolist()

    with loaded(WaitingRemote(server.url)) as remote:
        assert list(play(remote)) == list(play(LocalInference(ChecksumPolicy(bundle))))


@pytest.mark.parametrize("seed", range(10))
def test_a_tile_round_trips_exactly_if_lossless_and_closely_as_jpeg(seed):
    rng = np.random.default_rng(seed)
    shape = (int(rng.integers(1, 70)) << seed % 6, int(rng.integers(16, 70)), 3)
    noise = rng.integers(0, 256, shape, np.uint8)[::-1]
    np.testing.assert_array_equal(link.unpack_tile(link.pack_tile(noise, 0), shape), noise)
    colour = np.full(shape, rng.integers(0, 256, 3), np.uint8)
    assert (
        np.abs(link.unpack_tile(link.pack_tile(colour, 90), shape) - colour.astype(int)).max() < 4
    )


def test_replay_compare_and_doctor_take_a_server(server, bundle, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(praxis_ros, "Policy", ChecksumPolicy)
    bag = write_bag(tmp_path / "bag", episode_messages(made_up_rows(60)))
    options = ["--latency", 0.3, "--set", "schedule.mode=overlap", "--ignore-limits"]
    for name, policy in (("bundle", bundle.path), ("server", server.url)):
        assert (
            praxis("replay", bag, f"--{name}", policy, "--output", tmp_path / name, *options) == 0
        )
    tables = [(tmp_path / name / "actions.csv").read_text() for name in ("bundle", "server")]
    assert tables[0] == tables[1] and tables[0].count("\n") > 40

    exact = ["--max-mm", 0, "--max-gripper", 0, "--output", tmp_path / "compared"]
    assert praxis("compare", bag, "--server", server.url, "--against", bundle.path, *exact) == 0
    assert summary_of(tmp_path / "compared")["bundles"][0]["path"] == server.url

    capsys.readouterr()
    assert praxis("doctor", "--server", server.url, "--json", "--set=dry_run=true") == 0
    assert {"server", "link"} <= {each["subject"] for each in json.loads(capsys.readouterr().out)}


def test_added_tasks_are_picked_up(tmp_path):
    bundle = small_bundle(tmp_path / "bundle")
    with Server(bundle.path) as server, loaded(Remote(server.url, PATIENCE)) as remote:
        with pytest.raises(PraxisError, match="has no task 'wipe'"):
            remote.prepare("wipe").result(PATIENCE)
        add_tasks(bundle.path, [encoded_task("wipe")])
        until(lambda: "wipe" in remote.description.tasks)
        assert list(chunks(remote, DROID, task="wipe")) == local_chunks(bundle, task="wipe")


# Admission


def test_a_port_in_use_is_refused_before_the_load(server, bundle):
    words = [sys.executable, "-m", "praxis_ros", "serve", bundle.path, "--port", str(server.port)]
    done = subprocess.run(words, capture_output=True, text=True, timeout=PATIENCE)
    assert done.returncode == 2 and "Choose another --host or --port" in done.stderr


def test_a_server_of_another_protocol_version_is_refused(server, monkeypatch):
    monkeypatch.setattr(link, "DESCRIPTION_PATH", "/praxis/v0/description")
    with pytest.raises(PraxisError, match="of this version") as caught:
        WaitingRemote(server.url)
    assert "run the same praxis_ros on both machines" in caught.value.fix


def test_health_and_a_client_that_waits_for_the_load(bundle, tmp_path):
    gate = tmp_path / "gate"
    with Server(bundle.path, environment={"FAKE_LOAD_GATE": str(gate)}) as server:
        assert (server.get("/health")[0], server.status) == (503, "loading")
        with closing(Remote(server.url, PATIENCE)) as remote:
            remote.load(lambda: bool(remote.health().failure and gate.touch()))
            assert (server.get("/health")[0], server.status) == (200, "ready")
            with pytest.raises(PraxisError, match="illegal memory access"):
                list(chunks(remote, DROID, seed=ServedPolicy.CRASHES))
        assert (server.get("/health")[0], server.status) == (503, "failed")
        with (
            closing(WaitingRemote(server.url)) as late,
            pytest.raises(PraxisError, match="Restart"),
        ):
            late.load(lambda: False)


def test_a_silent_or_slow_client_is_dropped(bundle):
    with Server(bundle.path, "--idle-timeout", 0.5) as server:
        for trickles in (False, True):
            until(lambda: server.health["clients"] == 0)
            with connect(server.url + link.TICKS_PATH, proxy=None) as client:
                with suppress(ConnectionClosed):
                    client.send(time.sleep(0.05) or b"x" for _ in range(1200 * trickles))
                with pytest.raises(ConnectionClosed, match="no message came within"):
                    while True:
                        client.recv(PATIENCE)
        until(lambda: server.health["clients"] == 0)


@pytest.mark.slow
def test_a_client_whose_link_is_cut_is_dropped(bundle):
    with Server(bundle.path, "--idle-timeout", 3600) as server, Relay(server) as relay:
        with loaded(Remote(relay.url, 600)):
            relay.cut()
            until(lambda: server.health["clients"] == 0)


# Bad messages


def bad_messages():
    encode, begin = msgspec.msgpack.encode, msgspec.msgpack.encode(Begin(1, None, 0))
    tile = link.pack_tile(np.zeros((32, 64, 3), np.uint8), 0)
    jpeg = cv2.imencode(".jpg", np.zeros((32, 64, 3), np.uint8))[1].tobytes()
    huge = jpeg.replace(struct.pack(">BHH", 8, 32, 64), struct.pack(">BHH", 8, 65000, 65000))
    bomb = zstandard.compress(bytes(1 << 28))
    yield ["text"], "text frames"
    yield [b"\x80\x04cos\nsystem\n."], "malformed"
    yield [b"\x91" * 100_000], "malformed"
    yield [encode({"type": "Observe", "tiles": [b""] * 100_000})], "malformed"
    yield [bytes(link.MAX_MESSAGE_BYTES + 1)], "1009|no close frame"
    yield [encode(Ping(0))] * 50_000, "messages a second|no close frame"
    yield [[b""] * 50_000], "messages a second|no close frame|1011"  # fragments of one message
    for tiles, why in (
        ([tile], "a tile for each"),
        ([bomb, tile], "not 64x32"),
        ([tile[:-2], tile], "damaged"),
        ([huge, tile], "not 64x32"),
        ([jpeg[:-40], tile], "JPEG|damaged"),
        ([b"\x89PNG", tile], "neither Zstandard nor JPEG"),
    ):
        yield [begin, encode(Observe(tiles, [0.0] * 7, None))], why


def test_bad_messages_are_refused_under_a_cap_on_memory_and_an_episode_goes_on(bundle, monkeypatch):
    monkeypatch.setenv("PRAXIS_TOKEN", TOKEN)
    headers = {"Authorization": f"Bearer {TOKEN}"}
    cap = ["prlimit", f"--data={768 << 20}"]
    one_thread = {"OPENBLAS_NUM_THREADS": "1", "OPENCV_FOR_THREADS_NUM": "1"}
    with Server(bundle.path, token=TOKEN, prefix=cap, environment=one_thread) as server:
        url = server.url + link.TICKS_PATH
        for messages, why in bad_messages():
            until(lambda: server.health["clients"] == 0)
            client = connect(url, additional_headers=headers, proxy=None, max_queue=None)
            with client, pytest.raises(ConnectionClosed, match=why):
                for message in messages:
                    client.send(message)
                while True:
                    client.recv(PATIENCE)

        until(lambda: server.health["clients"] == 0)
        with loaded(Remote(server.url, PATIENCE)) as remote, ExitStack() as others:
            episode = chunks(remote, DROID, count=4)
            played = [next(episode)]
            for given in ({}, {"Authorization": "Bearer é"}):
                for path in (link.TICKS_PATH, "/api/v1/session"):
                    with pytest.raises(InvalidStatus, match="401"):
                        connect(server.url + path, additional_headers=given, proxy=None)
            for path in (link.DESCRIPTION_PATH, "/api/v1/models", "/metrics"):
                assert server.get(path)[0] == 401
            played.append(next(episode))
            address = (server.host, server.port)
            for junk in (os.urandom(1 << 16), b"GET /" + b"a" * (1 << 26)):
                with socket.create_connection(address) as other, suppress(ConnectionError):
                    other.sendall(junk)
            played.append(next(episode))
            for _ in range(MAX_CONNECTIONS + 8):
                last = others.enter_context(socket.create_connection(address, PATIENCE))
            with suppress(ConnectionError):
                assert last.recv(1) == b""
            assert [*played, next(episode)] == local_chunks(bundle, count=4)


# A link that fails


@pytest.mark.parametrize(
    "seed", [*range(3), *(pytest.param(s, marks=pytest.mark.slow) for s in range(3, 18))]
)
def test_a_failed_link_is_a_stop_within_the_limit_and_no_late_answer_moves_the_arm(bundle, seed):
    rng, limit = random.Random(seed), 1.0
    fault = ("cut", "killed", "frozen")[seed % 3]
    mode = rng.choice(["synchronous", "overlap"])
    slow = {"FAKE_CHUNK_SECONDS": "0.1"}
    with ExitStack() as stack:
        server = stack.enter_context(Server(bundle.path, environment=slow))
        relay = stack.enter_context(Relay(server, 0.02, 0.01))
        remote = stack.enter_context(loaded(Remote(relay.url, limit)))
        values = LOOSE | {"schedule.mode": mode, "guard.inference_timeout": 600.0}
        cell = Cell(cell_settings("droid", values), inference=remote)

        def tick():
            time.sleep(0.02)
            return cell.tick()

        def move():
            while tick().action is None:  # under load the link may time out before the fault
                if cell.controller.phase is Phase.STOPPED and remote.health().ready:
                    cell.controller.start()

        move()
        in_flight = rng.random() < 0.6
        for _ in range(rng.randrange(30)):
            move()
        while in_flight and tick().request is None:
            if cell.controller.phase is Phase.STOPPED:
                move()
        if fault == "cut":
            relay.cut()
        else:
            server.process.send_signal(signal.SIGKILL if fault == "killed" else signal.SIGSTOP)
        failed = time.monotonic()
        if seed % 2:  # the answer comes before the next tick can notice that it is late
            time.sleep(limit + 0.1)
        else:
            while (late := time.monotonic() - failed > limit) or tick().stop is None:
                if late:
                    break
        relay.mend()
        server.process.send_signal(signal.SIGCONT)
        if fault == "killed":
            server.process.wait()
            stack.enter_context(Server(bundle.path, "--port", server.port))
        until(lambda: remote.health().ready)

        after = [tick() for _ in range(10)]
        assert [each.phase for each in after] == [Phase.STOPPED] * 10
        assert cell.controller.last_stop.cause is Cause.LINK_LOST
        assert relay.url in cell.controller.last_stop.message
        move()


def test_a_server_that_now_holds_another_bundle_is_refused(bundle, tmp_path):
    other = small_bundle(tmp_path / "other", seed=1)
    with Server(bundle.path) as first, loaded(Remote(first.url, PATIENCE)) as remote:
        first.process.kill()
        first.process.wait()
        with Server(other.path, "--port", first.port) as second:
            until(lambda: "another bundle" in (remote.health().failure or ""))
            with pytest.raises(LinkError, match="another bundle"):
                remote.revive(PATIENCE)
            assert second.status == "ready"


def test_a_replay_that_loses_its_server_ends(bundle):
    with Server(bundle.path) as server, loaded(WaitingRemote(server.url)) as remote:
        episode = chunks(remote, DROID)
        next(episode)
        server.process.kill()
        with pytest.raises(PraxisError, match="was lost") as caught:
            next(episode)
        assert not isinstance(caught.value, LinkError)  # which would be one stop among many
