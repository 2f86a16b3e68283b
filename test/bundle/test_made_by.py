"""The version and the machine that a manifest records."""

import json
import shutil

import pytest
from support.manifests import encoded_task, stage_bundle

from praxis_ros import __version__
from praxis_ros.bundle.folder import Bundle
from praxis_ros.bundle.inspect import describe, summarize
from praxis_ros.bundle.lineage import lineage
from praxis_ros.bundle.writer import BundleWriter, add_tasks
from praxis_ros.machine import processor_name


def test_inspect_names_the_version_and_the_hardware(tmp_path):
    with BundleWriter(tmp_path / "bundle") as writer:
        bundle = Bundle.open(writer.commit(stage_bundle(writer), gpu_used="H100").path)
    made_by = {"version": __version__, "processor": processor_name(), "gpu": "H100"}
    assert summarize(bundle)["made_by"] == made_by
    assert f"praxis_ros {__version__}, on {processor_name()} and H100" in describe(bundle)


@pytest.mark.parametrize("release", ["524d0f8", "fd72ce0"])
def test_a_released_bundle_keeps_its_digest_in_its_lineage(data_dir, tmp_path, release):
    archive = data_dir.parent / "released" / release / "files.tar.xz"
    shutil.unpack_archive(archive, tmp_path, filter="data")
    stored = json.loads((tmp_path / "cpu/manifest.json").read_text())["sha256"]
    bundle = add_tasks(tmp_path / "cpu", [encoded_task("wipe")])
    assert lineage(bundle.manifest)[-2:] == (stored, bundle.digest)
    assert "not recorded" in describe(bundle)
