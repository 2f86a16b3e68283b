"""What a release wrote still opens, and means the same. The files lie beside the test data."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import yaml

from praxis_ros import Policy, cli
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
    assert cli.main(["inspect", str(files / "cuda-sm90-nvfp4"), "--json"]) == 0
    facts = json.loads(capsys.readouterr().out)
    assert (facts["format_version"], facts["precision"]) == RELEASES[release.name]


def test_the_recording_replays_to_its_actions(files, tmp_path):
    words = ["replay", files / "run.mcap", "--bundle", files / "cpu", "--output", tmp_path / "out"]
    status = cli.main([str(word) for word in words])
    then, now = (
        np.genfromtxt(folder / "actions.csv", delimiter=",", names=True)
        for folder in (files, tmp_path / "out")
    )
    assert now.dtype.names[: len(then.dtype.names)] == then.dtype.names
    assert len(now) == len(then) > 24
    # Another kind of processor may round differently, which replay reports with status 1.
    assert status in (0, 1)
    for name in then.dtype.names:
        np.testing.assert_allclose(now[name], then[name], rtol=0, atol=1e-5, err_msg=name)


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
