"""The channel to the inference process. It needs no ROS."""

import os
import signal
import zlib

import msgspec
import numpy as np
import pytest
from support.fake_node import WORKER
from support.manifests import TASKS, policy_settings, write_bundle
from support.ros_graph import TESTS, until

from praxis_ros.control import InferenceError, Request
from praxis_ros.errors import PraxisError
from praxis_ros.inference.endpoint import Description
from praxis_ros.inference.messages import MAX_QUEUED_TICKS
from praxis_ros.inference.process import InferenceProcess
from praxis_ros.policy.tasks import Encoding

STATE = np.zeros(7)


def frames(value, size=(4, 6)):
    return {"exterior": np.full((*size, 3), value, np.uint8), "wrist": np.ones((2, 9, 3), np.uint8)}


def queued_ticks(process):
    return process.health().details["queued_ticks"]


@pytest.fixture
def spawn(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(TESTS))
    monkeypatch.setenv("FAKE_ECHO", "1")
    processes = []

    def spawn(bundle):
        processes.append(InferenceProcess(bundle, WORKER))
        processes[-1].load(lambda: False)
        return processes[-1]

    yield spawn
    for process in processes:
        process.close()


def test_the_tick_queue_is_bounded_and_begin_clears_a_failure(spawn, tmp_path):
    process = spawn(write_bundle(tmp_path / "bundle"))
    pid = process.health().details["pid"]
    os.kill(pid, signal.SIGSTOP)  # so a call that blocked on the worker would never return
    process.begin(None, 7)
    for value in range(MAX_QUEUED_TICKS):
        process.observe(frames(value, (4 + value, 100)), STATE, None)
    process.request(Request(1, 0, 5))
    assert process.poll(0) is None and queued_ticks(process) == MAX_QUEUED_TICKS
    os.kill(pid, signal.SIGCONT)
    result = until(lambda: process.poll(0))
    assert result.request == Request(1, 0, 5) and queued_ticks(process) == 0
    assert result.rows[0, :4].tolist() == [MAX_QUEUED_TICKS - 1, 1, MAX_QUEUED_TICKS, 7]

    process.observe(frames(0, (6, 4)), STATE, None)
    with pytest.raises(InferenceError, match="upright"):
        until(lambda: process.poll(0))
    process.begin(None, 8)
    process.observe(frames(3), STATE, None)
    process.request(Request(2, 0, 6))
    assert until(lambda: process.poll(0)).rows[0, :4].tolist() == [3, 1, 1, 8]

    os.kill(pid, signal.SIGSTOP)
    for _ in range(MAX_QUEUED_TICKS + 1):
        process.observe(frames(0), STATE, None)
    with pytest.raises(InferenceError, match="48 ticks behind"):
        process.poll(0)


def test_an_encoded_task_reaches_the_policy_through_shared_memory(spawn, tmp_path):
    process = spawn(write_bundle(tmp_path / "bundle"))
    for chunk, size in enumerate((1 << 22, 5)):  # the first is too large for a message
        rows = np.random.default_rng(size).bytes(size)
        process.begin(Encoding("wipe", rows), 0)
        process.observe(frames(0), STATE, None)
        process.request(Request(1, chunk, 0))
        assert until(lambda: process.poll(0)).rows[0, 4] == zlib.crc32(rows) % 10_000


def test_a_bundle_that_cannot_be_loaded_gives_its_own_message(spawn, tmp_path):
    bundle = write_bundle(tmp_path / "bundle")
    (bundle.path / "manifest.json").unlink()
    with pytest.raises(InferenceError, match="is not a bundle"):
        spawn(bundle)


def test_a_replaced_bundle_folder_is_refused(spawn, tmp_path):
    bundle = write_bundle(tmp_path / "bundle")
    process = spawn(bundle)
    os.kill(process.health().details["pid"], signal.SIGKILL)
    until(lambda: process.health().failure)
    bundle.path.rename(tmp_path / "old")
    write_bundle(bundle.path, policy=policy_settings("so101"))
    with pytest.raises(InferenceError, match="no longer the bundle"):
        process.revive(1.0)
    with pytest.raises(InferenceError, match="no longer the bundle"):
        spawn(bundle)  # the worker's own check

    bundle.path.rename(tmp_path / "other")
    (tmp_path / "old").rename(bundle.path)
    with pytest.raises(InferenceError, match=r"died.*loading"):
        process.revive(1.0)
    until(lambda: process.health().ready)


def test_a_description_needs_no_load_and_round_trips_through_json(tmp_path):
    process = InferenceProcess(write_bundle(tmp_path / "bundle"))
    process.close()
    received = msgspec.json.decode(msgspec.json.encode(process.description), type=Description)
    assert received == process.description
    assert (received.task(), received.task(f" {TASKS[1]} ")) == tuple(TASKS[:2])
    with pytest.raises(PraxisError, match="bundle has no task 'juggle'"):
        received.task("juggle")
