import math
import random
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from support import messages
from support.episode import droid_record

from praxis_ros.control import Cause
from praxis_ros.control.input_guard import InputGuard
from praxis_ros.errors import PraxisError
from praxis_ros.inputs import SECOND, Inputs
from praxis_ros.rigs import pose
from praxis_ros.settings import load_settings, make_settings

CONFIG = Path(__file__).parents[2] / "config"
NOW = 1000 * SECOND
ARM = {f"fr3_joint{n}": q for n, q in enumerate([0.1, -0.3, 0.2, -2.2, 0.1, 1.9, 0.4], 1)}
FINGER = {"fr3_finger_joint1": 0.01}
HAND = [0, 0, 0.1034, 0, 0, -math.pi / 4]


class Bench:
    def __init__(self, values=None, settings=None):
        self.settings = settings or make_settings(values)
        self.inputs = Inputs(self.settings)
        for camera in self.inputs.cameras.values():
            self.send(camera.topic, messages.image(NOW, np.zeros((2, 2, 3), np.uint8)))

    def send(self, topic, message, now=NOW):
        self.inputs.receive(topic, message, now)
        return self

    def joints(self, positions, stamp=NOW, topic="/joint_states"):
        return self.send(topic, messages.joints(stamp, positions))

    def state(self):
        assert self.verdict() is None
        return self.inputs.read(NOW).state

    def verdict(self):
        return InputGuard(self.settings.guard).check(NOW, self.inputs.read(NOW))


@pytest.fixture(scope="module")
def expected():
    return Bench().joints(ARM | FINGER).state()


@pytest.mark.parametrize("source", ["franka", "urdf"])
def test_the_recorded_flange_pose_is_reproduced_from_shuffled_joints(data_dir, source):
    record, shuffle = droid_record(data_dir), random.Random(0)
    urdf = str(data_dir / "urdf/fr3/fr3.urdf") if source == "urdf" else ""
    bench = Bench({"arm.pose.source": source, "arm.pose.urdf": urdf})
    fields = ("joint_position", "cartesian_position", "gripper_position")
    for joints, flange, grip in zip(
        *(record[f"observation.state.{f}"] for f in fields), strict=True
    ):
        items = [*zip(ARM, joints, strict=True), ("fr3_finger_joint1", 0.04 * (1 - grip)), ("x", 1)]
        state = bench.joints(dict(shuffle.sample(items, len(items)))).state()
        assert np.abs(bench.settings.rig.difference(state, [*flange, grip])).max() < 1e-6


def test_joints_may_be_split_over_messages_and_topics_and_each_has_its_age(expected):
    bench = Bench({"arm.joint_topics": ["arm", "hand"]})
    names = list(ARM)
    for part in (names[3:], names[:3]):
        bench.joints({name: ARM[name] for name in part}, topic="/arm")
    assert "fr3_finger_joint1 on /arm or /hand (it has fr3_joint1," in bench.verdict().text
    bench.joints(FINGER, NOW - SECOND, "/hand")
    assert "/hand (fr3_finger_joint1) is 1.00 s old" in bench.verdict().text
    assert np.array_equal(bench.joints(FINGER, topic="/hand").state(), expected)
    assert expected[6] == 0.75


def test_an_out_of_order_message_is_dropped_and_one_from_the_future_is_not_kept(expected):
    bench, wrong = Bench(), dict.fromkeys(ARM | FINGER, 0.0)
    assert bench.joints(wrong, NOW + 5 * SECOND).verdict().cause is Cause.OTHER_CLOCK
    assert np.array_equal(bench.joints(ARM | FINGER).joints(wrong, NOW - 1).state(), expected)


def test_unstamped_messages_need_use_stamps_off(expected):
    assert "no stamps" in Bench().joints(ARM | FINGER, 0).verdict().text
    assert np.array_equal(
        Bench({"guard.use_stamps": False}).joints(ARM | FINGER, 0).state(), expected
    )


def test_every_pose_source_gives_the_flange(data_dir, expected):
    tcp = pose.transform_to_pose(
        pose.pose_to_transform(expected[:6]) @ pose.pose_to_transform(HAND)
    )
    frames = {"arm.base_frame": "panda_link0", "arm.tool_frame": "panda_hand_tcp"}
    frames["arm.pose.offset"] = HAND

    topic = Bench(frames | {"arm.pose.source": "topic"}).joints(FINGER)
    topic.send("/current_pose", messages.pose(NOW, tcp, "panda_link0"))

    tf = Bench(frames | {"arm.pose.source": "tf"}).joints(FINGER)
    mount = [1, 2, 3, 0.1, 0.2, 0.3]
    flange = pose.pose_to_transform(mount) @ pose.pose_to_transform(expected[:6])
    tf.send("/tf_static", messages.transform(0, "world", "panda_link0", mount))
    tf.send("/tf_static", messages.transform(0, "flange", "panda_hand_tcp", HAND))
    assert "TF from panda_link0 to panda_hand_tcp" in tf.verdict().text
    tf.send("/tf", messages.transform(NOW, "/world", "flange", pose.transform_to_pose(flange)))

    panda = {name.replace("fr3", "panda"): value for name, value in ARM.items()}
    described = Bench(frames | {"arm.pose.source": "description", "arm.joints": list(panda)})
    assert "/robot_description" in described.joints(panda | FINGER).verdict().text
    urdf = SimpleNamespace(data=(data_dir / "urdf/panda/panda.urdf").read_text())
    described.send("/robot_description", urdf)

    for bench in (topic, tf, described):
        assert bench.state() == pytest.approx(expected, abs=1e-7)


def test_a_tf_pose_is_as_old_as_its_oldest_link():
    bench = Bench({"arm.pose.source": "tf"}).joints(FINGER)
    bench.send("/tf", messages.transform(NOW - SECOND, "fr3_link0", "elbow", [0] * 6))
    bench.send("/tf", messages.transform(NOW, "elbow", "fr3_link8", [0] * 6))
    assert "TF (elbow) is 1.00 s old" in bench.verdict().text


def test_unusable_state_is_named():
    bench = Bench({"arm.pose.source": "topic"}).joints(FINGER)
    message = messages.pose(NOW, [0] * 6, "camera")
    assert "is in frame camera" in bench.send("/current_pose", message).verdict().text
    message.header.frame_id, message.pose.orientation.w = "", 0.0
    assert "quaternion's length is 0" in bench.verdict().text

    short = messages.joints(NOW, ARM | FINGER)
    short.position.pop()
    assert "8 names and 7 positions" in Bench().send("/joint_states", short).verdict().text
    for name in ("fr3_joint3", "fr3_finger_joint1"):
        assert Bench().joints(ARM | FINGER | {name: math.inf}).verdict().cause is Cause.NOT_FINITE

    bench = Bench({"arm.pose.source": "description"}).joints(ARM | FINGER)
    verdict = bench.send("/robot_description", SimpleNamespace(data="<robot")).verdict()
    assert verdict.cause is Cause.BAD_INPUT and "/robot_description" in verdict.text


def test_a_urdf_with_other_joints_is_refused(data_dir):
    values = {"arm.pose.source": "urdf", "arm.pose.urdf": str(data_dir / "urdf/fr3/fr3.urdf")}
    with pytest.raises(PraxisError, match=r"Set arm\.joints to those"):
        Bench(values | {"arm.tool_frame": "fr3_link6"})


def test_the_so101_config_fits_its_urdf(data_dir):
    bench = Bench(settings=load_settings(CONFIG / "so101.yaml"))
    urdf = (data_dir / "urdf/so101/so101_new_calib.urdf").read_text()
    bench.send("/robot_description", SimpleNamespace(data=urdf))
    positions = dict(zip(bench.settings.rig.value_names, [1, 0.5, 0, -0.5, -1, 0.243], strict=True))
    assert bench.joints(positions).state() == pytest.approx([1, 0.5, 0, -0.5, -1, 0.5])
    assert bench.inputs.read(NOW).joint_limits[:, 2].tolist() == [-1.69, 1.69]


def test_the_yam_config_places_both_arms_in_one_frame(data_dir):
    bench = Bench(settings=load_settings(CONFIG / "yam.yaml"))
    urdf = SimpleNamespace(data=(data_dir / "urdf/yam/yam.urdf").read_text())
    for side, finger in (("left", 0.0), ("right", -0.04695)):
        bench.send(f"/{side}/robot_description", urdf)
        positions = {f"joint{n}": 0.3 for n in range(1, 7)} | {"joint7": finger}
        bench.joints(positions, topic=f"/{side}/joint_states")
    left, right = bench.state().reshape(2, 7)
    assert left - right == pytest.approx([0, 0.61, 0, 0, 0, 0, 1])
