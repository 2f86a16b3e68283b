"""A machine that does not reproduce a bundle's stored actions never gets to move an arm."""

import shutil

import numpy as np
from msgspec.structs import replace

from praxis_ros.bundle.manifest_file import read_manifest, write_manifest
from praxis_ros.bundle.weights import read_tensors, write_tensors


def test_the_node_ends_before_it_is_active(graph, tiny_bundle, tmp_path):
    bundle = shutil.copytree(tiny_bundle, tmp_path / "copy")
    manifest, _ = read_manifest(bundle)
    name = manifest.self_test.file
    stored = dict(read_tensors(tiny_bundle / name))
    stored["actions"] = stored["actions"] + np.float32(0.002)  # 2 mm
    (bundle / name).unlink()
    files = manifest.files | {name: write_tensors(bundle / name, stored)}
    write_manifest(bundle, replace(manifest, files=files))

    graph.launch({"autostart": True}, bundle=bundle)
    assert graph.process.wait(120) == 2
    log = graph.log.read_text()
    assert "failed its self-test" in log and "Traceback" not in log
    assert not graph.output.exists()  # where a node that ticks writes its actions
