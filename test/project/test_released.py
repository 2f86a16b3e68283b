"""What a release wrote still opens, and means the same. The files lie beside the test data."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import yaml
from support.replay import actions_of, praxis, summary_of

from praxis_ros import Policy
from praxis_ros.bags import Bag
from praxis_ros.recording.journal import TICK_TOPIC
from praxis_ros.recording.reader import Recording
from praxis_ros.settings import flatten, load_settings

# For each release, its GPU bundle's format and precision.
RELEASES = {"524d0f8": (2, "bfloat16+nvfp4"), "fd72ce0": (3, "bfloat16+nvfp4+dense-fp8")}


@pytest.fixture(scope="module", params=RELEASES)
def release(request, data_dir):
    return data_dir.parent / "released" / request.param


@pytest.fixture(scope="module")
def files(release, tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    shutil.unpack_archive(release / "files.tar.xz", folder, filter="data")
    return folder


def test_the_cpu_bundle_passes_its_self_test(files):
    assert Policy.load(files / "cpu").tasks


def test_the_gpu_bundle_is_intact(release, files, capsys):
    assert praxis("inspect", files / "cuda-sm90-nvfp4", "--json") == 0
    facts = json.loads(capsys.readouterr().out)
    assert (facts["format_version"], facts["precision"]) == RELEASES[release.name]


def test_the_recording_opens_whole(files):
    recording = Recording(Bag(files / "run.mcap"))
    ticks = [entry.tick for entry in recording.entries()]
    assert len(ticks) == recording.bag.topics[TICK_TOPIC].count and not recording.bag.warnings
    actions = [tick.action.values for tick in ticks if tick.action]
    np.testing.assert_allclose(actions, actions_of(files)[:, 1:], rtol=1e-8)  # it has 9 digits


def test_the_recording_replays_to_its_actions(files, tmp_path, capsys):
    output = tmp_path / "out"
    assert praxis("replay", files / "run.mcap", "--bundle", files / "cpu", "--output", output) == 0
    summary = summary_of(output)
    assert summary["matches_recording"] is True
    expected = "within rounding" if summary["largest_difference"] else "exactly the live run's"
    assert expected in capsys.readouterr().out
    then, now = (
        np.genfromtxt(folder / "actions.csv", delimiter=",", names=True)
        for folder in (files, output)
    )
    assert now.dtype.names[: len(then.dtype.names)] == then.dtype.names
    assert len(now) == len(then) > 24
    for name in then.dtype.names:
        np.testing.assert_allclose(now[name], then[name], rtol=0, atol=1e-5, err_msg=name)


def test_the_recording_makes_a_dataset_of_its_actions(files, tmp_path, monkeypatch):
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    assert praxis("dataset", files / "run.mcap", "--output", tmp_path / "dataset") == 0
    (origin,) = json.loads((tmp_path / "dataset/meta/praxis.json").read_text())["episodes"]
    assert origin["simulated"]  # a second episode, if there is one, failed and is left out
    dataset = LeRobotDataset("local/test", tmp_path / "dataset", video_backend="pyav")
    actions = [row["action"].numpy() for row in dataset.hf_dataset if not row["intervention"]]
    recording = Recording(Bag(files / "run.mcap"))
    ticks = [entry.tick for entry in recording.entries() if entry.tick.episode == 1]
    assert np.array_equal(
        actions, np.float32([tick.action.values for tick in ticks if tick.action])
    )
    assert dataset[0]["task"] == recording.run.task
    assert (len(dataset) > len(actions)) == any(tick.taken_over for tick in ticks)


def test_each_config_loads_with_the_values_that_it_sets(release):
    def leaves(tree, prefix=""):
        for key, value in tree.items():
            if isinstance(value, dict):
                yield from leaves(value, f"{prefix}{key}.")
            else:
                yield f"{prefix}{key}", value

    configs = sorted((release / "configs").rglob("*.yaml"))
    assert len(configs) >= 9
    for config in configs:
        (section,) = yaml.safe_load(config.read_text()).values()
        written = dict(leaves(section["ros__parameters"]))
        loaded = json.loads(json.dumps(flatten(load_settings(config))))
        assert {name: loaded[name] for name in written} == written, config.name


@pytest.mark.slow
def test_no_name_flag_or_parameter_is_lost(release):
    command = [sys.executable, release.parent / "interface.py", release / "interface.txt"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
