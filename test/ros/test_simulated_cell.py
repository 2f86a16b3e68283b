"""The demo's arm, and its cache."""

import numpy as np
from support.manifests import write_bundle

from export_tools.demo import cache
from export_tools.demo.arm import SimulatedArm
from praxis_ros.rigs import pose


def test_the_arm_reaches_a_target():
    arm = SimulatedArm()
    arm.target = arm.flange() @ pose.pose_to_transform([0.05, -0.1, 0.08, 0.2, -0.1, 0.3])
    arm.finger_target = 0.01
    for _ in range(45):
        arm.advance(1 / 30)
    assert np.abs(arm.flange() - arm.target).max() < 1e-4 and abs(arm.finger - 0.01) < 1e-9


def test_the_bundle_is_built_once_and_again_if_damaged(tmp_path, monkeypatch):
    exports = []

    def praxis(*words):
        if words[0] == "export":
            exports.append(write_bundle(words[3]))

    monkeypatch.setenv("PRAXIS_CACHE", str(tmp_path))
    monkeypatch.setattr(cache, "_praxis", praxis)
    monkeypatch.setattr(cache, "_exporter_digest", lambda: "fixed")
    bundle = cache.demo_bundle()
    assert cache.demo_bundle() == bundle and len(exports) == 1
    (bundle / "programs/add.pte").write_bytes(b"")
    assert cache.demo_bundle() == bundle and len(exports) == 2
