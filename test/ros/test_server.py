"""The node as a server's client, and tasks that are added while it runs."""

import shutil
import subprocess
import sys
from contextlib import ExitStack, closing
from pathlib import Path

import pytest
from support import free_text
from support.manifests import encoded_task, write_bundle
from support.replay import ChecksumPolicy, praxis, small_bundle, summary_of
from support.served import PATIENCE, Server, free_port, loaded

import praxis_ros
from praxis_ros.bundle.folder import Bundle
from praxis_ros.bundle.manifest import Origin
from praxis_ros.bundle.writer import add_tasks
from praxis_ros.inference.remote import Remote
from praxis_ros.runtime.text_encoder import TextEncoder

PATIENT_LINK = {"guard.link_timeout": 60.0}
ANYWHERE = {"arm.workspace_min": [-10.0] * 3, "arm.workspace_max": [10.0] * 3}


def move(graph, targets, count=3):
    graph.until(lambda: graph.call("start").success)
    wanted = len(targets) + count
    graph.until(lambda: len(targets) >= wanted)


@pytest.mark.parametrize("jpeg_quality", [0, 80])
def test_a_served_run_replays_exactly_on_a_bundle_that_has_gained_tasks(
    graph, tmp_path, monkeypatch, jpeg_quality
):
    bundle, record = small_bundle(tmp_path / "served"), tmp_path / "run.mcap"
    targets = graph.listen("target_pose")
    with Server(bundle.path) as server:
        values = {"server": server.url, "jpeg_quality": jpeg_quality, "record": str(record)}
        graph.launch(values | PATIENT_LINK)
        graph.drive()
        move(graph, targets)
        refused = graph.set_parameter("task", "wipe")
        assert "has no task 'wipe'" in (
            refused.reason or graph.status("guard", message="no task")["message"]
        )
        add_tasks(bundle.path, [encoded_task("wipe")])
        assert graph.set_parameter("task", "wipe").successful
        graph.status("guard", task="wipe")
        move(graph, targets)
        graph.next_report()
        status = graph.status("inference", server=server.url)
        assert float(status["round_trip_ms"]) > 0 and float(status["sent_mb_per_s"]) > 0
    graph.status("guard", cause="link_lost")
    assert "Start again when the link is back" in graph.call("start").message
    graph.finish()

    add_tasks(bundle.path, [encoded_task("sweep")])
    monkeypatch.setattr(praxis_ros, "Policy", ChecksumPolicy)
    assert praxis("replay", record, "--bundle", bundle.path, "--output", tmp_path / "again") == 0
    summary = summary_of(tmp_path / "again")
    assert summary["matches_recording"] is True and summary["stop_counts"]["link_lost"] == 1


def test_a_node_waits_for_its_server_and_takes_a_place_only_while_it_moves(graph, tmp_path):
    port, targets = free_port(), graph.listen("target_pose")
    graph.launch(PATIENT_LINK | {"server": f"localhost:{port}"})
    graph.drive()
    graph.until(lambda: "waiting for the server" in graph.log.read_text())
    with (
        Server(small_bundle(tmp_path / "b").path, "--port", port, "--max-clients", 1) as server,
        loaded(Remote(server.url, PATIENCE)) as other,
    ):
        other.begin(None, 0)
        graph.status("inference", level="ok")
        graph.until(lambda: "the server is full" in graph.call("start").message)
        assert not targets
        other.end()
        graph.until(lambda: server.health["moving"] == 0)
        move(graph, targets)
        assert server.health["moving"] == 1
        graph.call("stop")
        graph.until(lambda: server.health["moving"] == 0)
        assert graph.finish()["chunks"] > 0


@pytest.mark.slow
def test_three_nodes_share_a_server_while_one_is_killed(graph, tiny_bundle, tmp_path):
    with ExitStack() as stack:
        graphs = [graph]
        for name in ("second", "third"):
            (tmp_path / name).mkdir()
            graphs.append(stack.enter_context(closing(type(graph)(tmp_path / name))))
        server = stack.enter_context(Server(tiny_bundle, "--max-load", "inf", real=True))
        tasks = Bundle.open(tiny_bundle).manifest.tasks
        targets = [each.listen("target_pose") for each in graphs]
        for number, each in enumerate(graphs):
            own = {"seed": 10 * number, "task": tasks[number % 2].text}
            own |= {"record": str(each.folder / "run.mcap"), "server": server.url}
            each.launch(own | ANYWHERE | PATIENT_LINK)
            each.drive(hz=15)
        for each, heard in zip(graphs, targets, strict=True):
            move(each, heard)
        assert server.health["moving"] == 3
        graphs.pop().process.kill()
        graph.until(lambda: server.health["moving"] == 2)
        wanted = [len(heard) + 26 for heard in targets[:2]]
        graph.until(lambda: all(map(int.__ge__, map(len, targets), wanted)))
        assert [each.finish()["stop_counts"] for each in graphs] == [{"requested": 1}] * 2
    for each in graphs:
        run, alone = each.folder / "run.mcap", each.folder / "alone"
        assert praxis("replay", run, "--bundle", tiny_bundle, "--output", alone) == 0
        summary = summary_of(alone)
        assert summary["matches_recording"] is True and summary["largest_difference"] == 0


def test_a_server_of_stand_in_weights_gets_no_live_start(graph, tmp_path):
    made = Origin(checkpoint="lab/run", text_encoder="enc", text_padding=32, synthetic=True)
    with Server(write_bundle(tmp_path / "toy", origin=made).path) as server:
        real_arm = {"simulated_robot": False, "guard.check_config": False}
        graph.launch(PATIENT_LINK | real_arm | {"server": server.url})
        graph.drive()
        graph.until(lambda: "simulated_robot" in graph.call("start").message)
        assert graph.finish()["chunks"] == 0


def test_added_tasks_need_no_reload(graph, tiny_bundle, tmp_path):
    from praxis_ros.bundle.weights import read_tensors
    from praxis_ros.bundle.writer import EncodedTask

    bundle = Bundle.open(shutil.copytree(tiny_bundle, tmp_path / "copy"))
    known, targets = bundle.manifest.tasks[1], graph.listen("target_pose")
    graph.launch(ANYWHERE | {"task": known.text}, bundle=bundle.path)
    graph.drive()
    worker = graph.status("inference")["pid"]
    add_tasks(
        bundle.path, [EncodedTask("wipe", known.tokens, read_tensors(bundle.path / known.file))]
    )
    graph.until(lambda: graph.call("next_task").message == "wipe")
    move(graph, targets)
    assert graph.status("inference")["pid"] == worker
    assert graph.finish()["task"] == "wipe"


@pytest.mark.slow
@pytest.mark.parametrize("served", [False, True])
def test_free_text_is_recorded_as_it_was_encoded(graph, tmp_path, monkeypatch, request, served):
    bundle, record, targets = free_text.bundle(), tmp_path / "run.mcap", graph.listen("target_pose")
    first, second = free_text.SENTENCES[1:3]
    values = ANYWHERE | {"task": first, "record": str(record)}
    if served:
        request.addfinalizer((server := Server(bundle, real=True)).__exit__)
        graph.launch(values | PATIENT_LINK | {"server": server.url})
    else:
        graph.launch(values, bundle=bundle)
    graph.drive()
    move(graph, targets)
    refused = graph.set_parameter("task", "x" * 65)  # a slow link's refusal comes as a stop
    assert "takes 64 tokens" in (
        refused.reason or graph.status("guard", message="tokens")["message"]
    )
    assert graph.set_parameter("task", second).successful
    graph.status("guard", task=second)
    move(graph, targets, 25)
    assert graph.finish()["torch_loaded"] is False

    monkeypatch.setattr(TextEncoder, "encode", None)
    assert praxis("replay", record, "--bundle", bundle, "--output", tmp_path / "again") == 0
    assert summary_of(tmp_path / "again")["matches_recording"] is True


@pytest.mark.slow
def test_on_two_machines(tiny_bundle):
    """Runs `two_machines.py` in a network namespace, from which it makes the server's."""
    alone = ["unshare", "--net", "--map-root-user"]
    probe = [*alone, "ip", "link", "add", "name", "robot", "type", "veth", "peer", "name", "gpu"]
    if not shutil.which("ip") or subprocess.run(probe, capture_output=True).returncode:
        pytest.skip("no network namespaces")
    tests = Path(__file__).with_name("two_machines.py")
    done = subprocess.run([*alone, sys.executable, "-m", "pytest", "-n0", "-xqs", tests])
    assert done.returncode == 0
