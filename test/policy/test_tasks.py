"""Tasks that are added to a bundle which is in use, or was recorded."""

import shutil
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest
from support.manifests import TASKS, encoded_task
from support.replay import praxis, small_bundle, summary_of

from praxis_ros.bundle.folder import Bundle
from praxis_ros.bundle.lineage import lineage
from praxis_ros.bundle.manifest_file import read_manifest
from praxis_ros.bundle.weights import read_tensors
from praxis_ros.bundle.writer import EncodedTask, add_tasks
from praxis_ros.errors import PraxisError
from praxis_ros.policy.tasks import Encoding, Tasks


def test_the_lineage_holds_every_digest_that_a_bundle_has_had(tmp_path):
    stages = [small_bundle(tmp_path / "bundle")]
    stages += [add_tasks(stages[0].path, [encoded_task(text)]) for text in ("wipe", "sweep")]
    assert lineage(stages[-1].manifest)[1:] == tuple(stage.digest for stage in stages)
    assert len({stage.identity for stage in stages}) == 1
    assert small_bundle(tmp_path / "other", seed=1).identity != stages[0].identity


def test_added_tasks_are_found_and_those_of_another_bundle_are_not(tmp_path):
    tasks = Tasks(small_bundle(tmp_path / "bundle"))
    add_tasks(tmp_path / "bundle", [encoded_task("wipe")])
    text, tensors = tasks.read(" wipe\n")
    assert text == "wipe" and (tensors["text"] == len("wipe")).all()

    shutil.rmtree(tmp_path / "bundle")
    add_tasks(small_bundle(tmp_path / "bundle", seed=1).path, [encoded_task("sweep")])
    with pytest.raises(PraxisError, match=f"has no task 'sweep'. Choose one of '{TASKS[0]}'"):
        tasks.read("sweep")


def test_a_slow_refresh_does_not_drop_a_task_that_another_thread_found(tmp_path, monkeypatch):
    tasks, others = Tasks(small_bundle(tmp_path / "bundle")), []

    def read_slowly(path):
        found = read_manifest(path)
        if not others:
            others.append(None)
            add_tasks(path, [encoded_task("sweep")])
            others[0] = thread.submit(tasks.refresh)
            wait(others, timeout=0.5)  # time to overtake this refresh, if nothing prevents it
        return found

    add_tasks(tmp_path / "bundle", [encoded_task("wipe")])
    monkeypatch.setattr("praxis_ros.policy.tasks.read_manifest", read_slowly)
    with ThreadPoolExecutor(1) as thread:
        tasks.refresh()
    assert [task.text for task in tasks.bundle.manifest.tasks[-2:]] == ["wipe", "sweep"]


def test_an_encoding_gives_the_tensors_of_a_task_s_file(tiny_bundle):
    bundle = Bundle.open(tiny_bundle)
    task = bundle.manifest.tasks[1]
    stored = read_tensors(bundle.path / task.file)
    rows = stored["text"][0, -task.tokens :]
    _, tensors = Tasks(bundle).read(Encoding("again", rows.tobytes()))
    np.testing.assert_equal(tensors, stored)
    with pytest.raises(PraxisError, match="NaN"):
        Tasks(bundle).read(Encoding("again", (rows * np.nan).tobytes()))


def test_a_recording_of_the_first_release_is_repeated_after_a_task_was_added(data_dir, tmp_path):
    shutil.unpack_archive(
        data_dir.parent / "released/524d0f8/files.tar.xz", tmp_path, filter="data"
    )
    bundle = Bundle.open(tmp_path / "cpu")
    first = bundle.task()
    add_tasks(
        bundle.path, [EncodedTask("new", first.tokens, read_tensors(bundle.path / first.file))]
    )
    praxis("replay", tmp_path / "run.mcap", "--bundle", bundle.path, "--output", tmp_path / "out")
    assert summary_of(tmp_path / "out")["matches_recording"] is not None  # None: served as a bag
