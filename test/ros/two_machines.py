"""The node and its server in two network namespaces, joined by a pair of virtual interfaces.

`test_server.py` runs this file in the robot's namespace, which has no other network interface.
"""

import random
import signal
import subprocess
import time
from contextlib import ExitStack
from pathlib import Path

import pytest
from support.replay import praxis, small_bundle, summary_of
from support.ros_graph import nanoseconds
from support.served import TOKEN, Relay, Server, until

from praxis_ros.bags import Bag
from praxis_ros.control import Phase
from praxis_ros.recording.reader import Recording

ROBOT, GPU = "192.0.2.1", "192.0.2.2"
ANYWHERE = {"arm.workspace_min": [-10.0] * 3, "arm.workspace_max": [10.0] * 3}


def ip(words, prefix=()):
    subprocess.run([*prefix, "ip", *words.split()], check=True)


@pytest.fixture(scope="module")
def on_server():
    """The command prefix that runs a program in the server's namespace."""
    assert not subprocess.check_output(["ip", "route"]), "run this through test_server.py"
    with subprocess.Popen(["unshare", "--net", "cat"], stdin=subprocess.PIPE) as keeper:
        namespace = Path(f"/proc/{keeper.pid}/ns/net")
        until(lambda: namespace.readlink() != Path("/proc/self/ns/net").readlink())
        prefix = ["nsenter", f"--net={namespace}"]
        ip("link set lo up")
        ip(f"link add name robot type veth peer name gpu netns {keeper.pid}")
        for name, address, side in (("robot", ROBOT, ()), ("gpu", GPU, prefix)):
            ip(f"address add {address}/24 dev {name}", side)
            ip(f"link set {name} up", side)
        yield prefix


@pytest.fixture
def serve(on_server, graph, monkeypatch):
    unencrypted = {"PRAXIS_ALLOW_UNENCRYPTED": "1"}  # the two namespaces share a private link
    graph.environment |= {"PRAXIS_TOKEN": TOKEN, **unencrypted}
    monkeypatch.setenv(*unencrypted.popitem())
    with ExitStack() as servers:
        yield lambda bundle, **options: servers.enter_context(
            Server(bundle, "--host", GPU, "--port", 8000, token=TOKEN, prefix=on_server, **options)
        )


def test_the_same_actions_as_a_local_bundle(serve, graph, tiny_bundle, tmp_path):
    server, record = serve(tiny_bundle, real=True), tmp_path / "run.mcap"
    targets = graph.listen("target_pose")
    values = {"server": server.url, "guard.link_timeout": 60.0, "record": str(record)}
    graph.launch(values | ANYWHERE | {"autostart": True})
    graph.drive()
    graph.until(lambda: len(targets) > 21 + 24)
    assert graph.finish()["stop_counts"] == {"requested": 1}  # the shutdown
    assert praxis("replay", record, "--bundle", tiny_bundle, "--output", tmp_path / "local") == 0
    assert summary_of(tmp_path / "local")["matches_recording"] is True


def test_overlap_never_waits_on_a_link_with_delay_and_jitter(serve, graph, tmp_path):
    chunk = {"FAKE_CHUNK_SECONDS": "0.135"}  # as on an H100
    server, record = (
        serve(small_bundle(tmp_path / "b").path, environment=chunk),
        tmp_path / "run.mcap",
    )
    with Relay(server, delay=0.02, jitter=0.01) as relay:
        targets = graph.listen("target_pose")
        values = {"server": relay.url, "guard.link_timeout": 60.0, "record": str(record)}
        graph.launch(values | ANYWHERE | {"autostart": True, "schedule.mode": "overlap"})
        graph.drive()
        graph.until(lambda: len(targets) > 150)
        assert float(graph.status("inference")["round_trip_ms"]) > 20
        assert graph.finish()["chunks"] > 10
    phases = [entry.tick.phase for entry in Recording(Bag(record)).entries()]
    assert Phase.WAITING not in phases[phases.index(Phase.MOVING) :]


def test_commands_stop_within_the_timeout_after_a_link_or_server_fault(
    serve, on_server, graph, tmp_path
):
    bundle, limit = small_bundle(tmp_path / "bundle").path, 1.0
    slow = {"environment": {"FAKE_CHUNK_SECONDS": "0.3"}}  # so that a request is often open
    server, targets = serve(bundle, **slow), graph.listen("target_pose")
    values = {"server": server.url, "guard.link_timeout": limit, "schedule.mode": "overlap"}
    graph.launch(values | ANYWHERE)
    graph.drive()
    for seed in range(9):
        wanted = len(targets) + random.Random(seed).randrange(1, 25)
        graph.until(lambda: graph.call("start").success and len(targets) >= wanted)  # noqa: B023
        graph.status("guard", state="moving")
        fault = ("cut", "killed", "frozen")[seed % 3]
        if fault == "cut":
            ip("link set gpu down", on_server)
        else:
            server.process.send_signal(signal.SIGKILL if fault == "killed" else signal.SIGSTOP)
        failed = time.time_ns()
        graph.status("guard", state="stopped", cause="link_lost")
        assert not graph.call("start").success

        ip("link set gpu up", on_server)
        server.process.send_signal(signal.SIGCONT)
        if fault == "killed":
            server.process.wait()
            server = serve(bundle, **slow)
        graph.next_report()
        graph.status("inference", level="ok")
        graph.next_report()
        last = (nanoseconds(targets[-1].header.stamp) - failed) / 1e9
        print(f"seed {seed}, {fault}: the last command came {last:.2f} s after the fault")
        assert last <= limit
    assert graph.finish()["stop_counts"]["link_lost"] >= 9
