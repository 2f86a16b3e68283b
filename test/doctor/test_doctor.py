import json
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest
from support import bags
from support.bags import START_NS, episode_messages, made_up_rows, write_bag
from support.manifests import policy_settings, write_bundle
from support.replay import praxis

from praxis_ros.bags import Bag
from praxis_ros.bundle.manifest import Gpu
from praxis_ros.doctor import machine
from praxis_ros.doctor.cameras import canvas_picture
from praxis_ros.doctor.topic_source import BagTopicSource
from praxis_ros.policy.canvas import Canvas
from praxis_ros.rigs import get_rig, kinematics
from praxis_ros.rigs.pose import matrix_to_quaternion
from praxis_ros.rigs.so101 import SO101
from praxis_ros.runtime.gpu import GpuInfo
from praxis_ros.settings import load_settings
from praxis_ros.settings.shipped import shipped_config

EXTERIOR, WRIST, JOINTS = "/exterior/image_raw", "/wrist/image_raw", "/joint_states"


@pytest.fixture
def doctor(capsys, tmp_path, monkeypatch):
    """Runs `praxis doctor`, and returns its warnings and errors as lines."""
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr(
        "praxis_ros.runtime.executorch.load_methods", lambda bundle: bundle.manifest.programs
    )
    monkeypatch.setattr(machine, "ROS_MODULES", ())

    def run(*options):
        status = praxis("doctor", "--json", *options)
        findings = [f for f in json.loads(capsys.readouterr().out) if f["level"] != "ok"]
        assert status == any(finding["level"] == "error" for finding in findings)
        assert all(finding["fix"] for finding in findings)
        return ["{level} {subject}: {text} -> {fix}".format(**finding) for finding in findings]

    return run


def bag_with(tmp_path, edit=lambda *message: [message], count=45):
    """`edit(time, topic, message)` gives the messages that take one's place; None keeps it."""
    messages = episode_messages(made_up_rows(count))
    edited = ((message, edit(*message)) for message in messages)
    flat = (item for message, new in edited for item in ([message] if new is None else new))
    return write_bag(tmp_path / "bag", flat)


def on(wanted, change):
    """An edit that calls `change(message)` for one topic's messages."""

    def edit(time, topic, message):
        if topic == wanted:
            change(message)

    return edit


def setting(**fields):
    return lambda message: vars(message).update(fields)


def pose_stamped(time, frame):
    position = bags.build("geometry_msgs/msg/Point", x=0.5, y=0.0, z=0.3)
    turn = bags.build("geometry_msgs/msg/Quaternion", x=1.0, y=0.0, z=0.0, w=0.0)
    pose = bags.build("geometry_msgs/msg/Pose", position=position, orientation=turn)
    return bags.build("geometry_msgs/msg/PoseStamped", header=bags.header(time, frame), pose=pose)


def transforms(time, parent, child):
    pose = pose_stamped(time, parent)
    offset = bags.build("geometry_msgs/msg/Vector3", x=0.5, y=0.0, z=0.3)
    link = bags.build(
        "geometry_msgs/msg/TransformStamped",
        header=pose.header,
        child_frame_id=child,
        transform=bags.build(
            "geometry_msgs/msg/Transform", translation=offset, rotation=pose.pose.orientation
        ),
    )
    return bags.build("tf2_msgs/msg/TFMessage", transforms=[link])


def adding(topic, make):
    return lambda time, old, message: (
        [(time, old, message), (time, topic, make(time))] if old == JOINTS else None
    )


PANDA = [name.replace("fr3", "panda") for name in bags.FR3_JOINTS]
FAULTS = {
    "renamed topic": (
        lambda time, topic, message: [(time, topic.replace("wrist", "hand"), message)],
        (),
        "error topics: the bag has no topic /wrist/image_raw -> Set cameras.wrist.topic; of the "
        "right type are /exterior/image_raw, /hand/image_raw",
    ),
    "wrong type": (
        lambda time, topic, _: [(time, topic, bags.text("hi"))] if topic == JOINTS else None,
        (),
        "error topics: /joint_states is std_msgs/msg/String, not sensor_msgs/msg/JointState",
    ),
    "depth": (on(WRIST, setting(encoding="16UC1")), (), "this is a depth image"),
    "slow camera": (
        lambda time, topic, _: [] if topic == WRIST and (time - START_NS) % 10**8 else None,
        (),
        "warning rates: /wrist/image_raw runs at 5.0 Hz",
    ),
    "gap": (
        lambda time, topic, _: [] if topic == JOINTS and 1e9 < time - START_NS < 1.5e9 else None,
        (),
        "error rates: /joint_states is 0.20 s old",
    ),
    "no stamps": (on(WRIST, setting(header=bags.header(0))), (), "/wrist/image_raw has no stamps"),
    "other clock": (
        on(JOINTS, lambda message: setattr(message.header.stamp, "sec", 50)),
        (),
        "error stamps: /joint_states is stamped",
    ),
    "late stamps": (
        lambda time, topic, message: (
            vars(message).update(header=bags.header(time - 2 * 10**8)) if topic == WRIST else None
        ),
        (),
        "set cameras.wrist.use_stamps to false",
    ),
    "frozen": (
        on(WRIST, setting(data=np.arange(18 * 32 * 3).astype(np.uint8))),
        (),
        "has sent the same pixels",
    ),
    "dark": (
        on(WRIST, lambda message: setattr(message, "data", message.data // 32)),
        (),
        "is almost black",
    ),
    "joint names": (
        on(JOINTS, setting(name=PANDA)),
        (),
        "Set arm.joints; the nearest names are panda_joint1, panda_joint2",
    ),
    "degrees": (
        on(JOINTS, lambda message: np.degrees(message.position[:7], out=message.position[:7])),
        (),
        "as if in degrees",
    ),
    "gripper units": (
        on(JOINTS, lambda message: message.position.put(7, 0.08)),
        (),
        "Set arm.gripper.open and arm.gripper.closed",
    ),
    "inverted gripper": (
        on(JOINTS, lambda message: message.position.put(7, 0.0)),
        (),
        "which the config calls closed, so it may be inverted",
    ),
    "stale copy": (
        adding("/hand", lambda time: bags.joint_state(bags.FR3_JOINTS[7:], [time % 7 / 200], time)),
        (),
        "fr3_finger_joint1 stays at 0.03, while on /hand it runs",
    ),
    "centimetres": (
        on(JOINTS, setting()),
        ("--set", "arm.workspace_max=[90, 80, 110]"),
        "error config: the arm's workspace reaches 110 m",
    ),
    "not finite": (on(JOINTS, lambda message: message.position.put(0, np.nan)), (), "NaN"),
    "workspace": (
        on(JOINTS, setting()),
        ("--set", "arm.workspace_min=[0, 0, 1]"),
        "error frames: arm starts outside its limits",
    ),
    "pose frame": (
        adding("/current_pose", lambda time: pose_stamped(time, "world")),
        ("--set", "arm.pose.source=topic"),
        "/current_pose is in frame world, and arm.base_frame is fr3_link0",
    ),
    "tf frames": (
        adding("/tf", lambda time: transforms(time, "base", "tool0")),
        ("--set", "arm.pose.source=tf"),
        "error frames: there is no TF from fr3_link0 to fr3_link8 (it has tool0)",
    ),
    "swapped": (
        on(JOINTS, setting()),
        ("--set", f"cameras.wrist.topic={EXTERIOR}", "--set", f"cameras.exterior.topic={WRIST}"),
        "which sounds like the wrist camera",
    ),
}


def test_a_good_bag_has_no_findings(tmp_path, doctor):
    assert doctor("--bag", bag_with(tmp_path)) == []


@pytest.mark.parametrize("name", FAULTS)
def test_each_fault_is_found_with_its_fix(tmp_path, doctor, name):
    edit, options, expected = FAULTS[name]
    lines = doctor("--bag", bag_with(tmp_path, edit), *options)
    assert any(expected in line for line in lines), lines


def test_the_twist_example_takes_franka_ros2s_pose_of_a_real_episode(tmp_path, data_dir, doctor):
    chain = kinematics.builtin("fr3").chain("fr3_link0", "fr3_hand_tcp")

    def messages():
        for time, topic, message in episode_messages(bags.droid_rows(data_dir, 90)):
            yield time, "/franka/joint_states" if topic == JOINTS else topic, message
            if topic == JOINTS:
                fingers = bags.joint_state(message.name[7:], message.position[7:], time)
                yield time, "/franka_gripper/joint_states", fingers
                tcp, stamped = chain.transform(message.position[:7]), pose_stamped(time, "base")
                turn = matrix_to_quaternion(tcp[:3, :3])
                vars(stamped.pose.position).update(zip("xyz", tcp[:3, 3], strict=True))
                vars(stamped.pose.orientation).update(zip("xyzw", turn, strict=True))
                yield time, "/franka_robot_state_broadcaster/current_pose", stamped

    config = Path(__file__).parents[2] / "config/examples/servo_twist.yaml"
    lines = doctor("--bag", write_bag(tmp_path / "bag", messages()), "--config", config)
    assert [line for line in lines if not line.startswith("warning cameras")] == []


def test_one_fault_does_not_hide_another(tmp_path, doctor):
    def edit(time, topic, message):
        return [] if topic == JOINTS else setting(encoding="32FC1")(message)

    lines = doctor("--bag", bag_with(tmp_path, edit))
    assert sum("depth image" in line for line in lines) == 2
    assert sum("no topic /joint_states" in line for line in lines) == 1


def test_a_long_topic_fits_under_its_view():
    topics = {"exterior": "/cell" * 16, "wrist": "/wrist"}
    png = canvas_picture(policy_settings(), get_rig("droid"), {}, topics)
    caption = cv2.imdecode(np.frombuffer(png, np.uint8), cv2.IMREAD_GRAYSCALE)[224:, :416]
    assert caption[:, 380:].min() < 255 == caption[:, -2:].min()


def test_the_picture_is_the_policys_canvas_in_true_colours(tmp_path, doctor):
    frames = next(made_up_rows(1, size=(90, 160)))[0]
    rows = ((frames, *row[1:]) for row in made_up_rows(10))
    bag = write_bag(tmp_path / "bag", episode_messages(rows, encoding="bgr8"))
    bundle = write_bundle(tmp_path / "bundle").path
    still = ("--set", "guard.check_frozen=false")
    assert not doctor("--bag", bag, "--bundle", bundle, "--canvas", tmp_path / "canvas.png", *still)
    picture = cv2.imread(str(tmp_path / "canvas.png"))[..., ::-1]
    assert np.array_equal(picture[:224], Canvas(policy_settings()).compose(list(frames.values())))
    assert picture[224:].min() < 50  # the captions
    assert praxis("doctor", "--bag", bag, "--canvas", tmp_path / "canvas.png") == 2


def test_a_draft_fits_its_bag(tmp_path, doctor):
    exterior, wrist = "/zed_side/rgb/image_rect_color", "/cam_in_hand/color/image_raw"

    def edit(time, topic, message):
        if topic == JOINTS:
            arm = bags.joint_state(PANDA[6::-1], message.position[6::-1], time)
            hand = bags.joint_state(PANDA[7:], message.position[7:], time)
            leader = bags.joint_state([f"joint{n}" for n in range(9)], np.zeros(9), time)
            states = {"/franka/joint_states": arm, "/hand/joint_states": hand, "/gello/js": leader}
            return [(time, *state) for state in states.items()]
        depth = bags.image(np.zeros((4, 4, 3), np.uint8), time, "16UC1")
        name = {EXTERIOR: exterior, WRIST: wrist}[topic]
        return [(time, name, message), (time, f"/a_wrist_depth{topic}", depth)]

    bag, draft = bag_with(tmp_path, edit), tmp_path / "draft.yaml"
    assert doctor("--bag", bag, "--draft", draft) == []
    settings = load_settings(draft)
    assert [camera.topic for camera in settings.cameras.values()] == [exterior, wrist]
    arm = settings.arms["arm"]
    assert [*arm.joints, arm.gripper.joint] == PANDA
    assert (arm.base_frame, arm.tool_frame) == ("panda_link0", "panda_link8")
    assert doctor("--bag", bag, "--config", draft) == []


@pytest.mark.parametrize("described", [True, False])
def test_a_draft_for_a_joint_space_rig(tmp_path, data_dir, doctor, described):
    names = ["gripper", "wrist_roll", "shoulder_pan", "elbow_flex", "wrist_flex", "shoulder_lift"]

    def messages():
        if described:
            urdf = (data_dir / "urdf/so101/so101_new_calib.urdf").read_text()
            yield START_NS, "/robot_description", bags.text(urdf)
        for time, topic, message in episode_messages(made_up_rows(20, size=(24, 32))):
            if topic == JOINTS:
                message = bags.joint_state(names, message.position[:6] / 5, time)
            yield time, topic, message

    bag, draft = write_bag(tmp_path / "bag", messages()), tmp_path / "draft.yaml"
    lines = doctor("--bag", bag, "--rig", "so101", "--draft", draft)
    if described:  # the URDF comes without its meshes
        assert "collisions cannot be checked" in lines.pop()
    assert [line[:14] for line in lines] == ["warning draft:"] * (3 - described)
    settings = load_settings(draft)
    assert settings.arms["arm"].joints == settings.rig.value_names[:5]
    assert settings.arms["arm"].pose.source == ("description" if described else "none")
    assert "gripper.open and closed are a guess" in draft.read_text()
    assert "joint_offsets is unknown" in draft.read_text()


def test_a_draft_for_two_arms(tmp_path, doctor):
    def messages():
        random = np.random.default_rng(0)
        for time in range(START_NS, START_NS + 10**9, 10**9 // 15):
            for camera in ("cam_right_wrist", "cam_high", "cam_left_wrist"):
                frame = random.integers(0, 256, (20, 32, 3), np.uint8)
                yield time, f"/{camera}/image", bags.image(frame, time)
            for side in ("right", "left"):
                state = bags.joint_state(["joint1", "gripper"], [0.1, 0.02], time)
                yield time, f"/{side}/joint_states", state
                yield time, f"/{side}/current_pose", pose_stamped(time, f"{side}_base")

    bag, draft = write_bag(tmp_path / "bag", messages()), tmp_path / "draft.yaml"
    lines = doctor("--bag", bag, "--rig", "yam", "--draft", draft)
    assert all(line.startswith("warning draft") and "cameras." not in line for line in lines)
    settings = load_settings(draft)
    topics = [camera.topic.split("/")[1] for camera in settings.cameras.values()]
    assert topics == ["cam_high", "cam_left_wrist", "cam_right_wrist"]
    assert [arm.base_frame for arm in settings.arms.values()] == ["left_base", "right_base"]


def test_every_real_bag_gets_findings_and_a_draft(tmp_path, data_dir, doctor):
    root = data_dir / "bags"
    before = bags.fingerprint(root)
    for number, path in enumerate([*root.glob("*/*/metadata.yaml"), *root.glob("*/*.bag")]):
        assert doctor("--bag", path)
        assert doctor("--bag", path, "--draft", tmp_path / f"{number}.yaml")
        cameras = load_settings(tmp_path / f"{number}.yaml").cameras
        assert ("hand_color" in cameras["wrist"].topic) == (path.suffix == ".bag")
    assert number == 9
    assert bags.fingerprint(root) == before


def test_the_qos_in_a_real_bag_is_read(data_dir):
    scene = BagTopicSource(Bag(data_dir / "bags/rosbag2/file_compression"), None)
    assert [(o.reliable, o.latched) for o in scene.publishers("/topic")] == [(True, False)]
    assert [(o.reliable, o.latched) for o in scene.publishers("/rosout")] == [(True, True)]


@pytest.mark.parametrize(
    ("gpu", "expected"),
    [
        (GpuInfo("H100", 90, 10**9, 10**9, False), []),
        (GpuInfo("Thor", 110, 10**9, 10**9, True), ["error gpu: the bundle"]),
        (GpuInfo("H100", 90, 1000, 10**9, False), ["error memory: the weights take"]),
        (GpuInfo("H100", 90, 5000, 10**9, False), ["warning memory: the weights take"]),
    ],
)
def test_a_cuda_bundle_against_a_pretended_gpu(tmp_path, doctor, monkeypatch, gpu, expected):
    monkeypatch.setattr("praxis_ros.runtime.gpu.find_gpu", lambda: gpu)
    built_for = Gpu(name="H200", compute_capability=90)
    lines = doctor("--bundle", write_bundle(tmp_path / "b", backend="cuda", gpu=built_for).path)
    assert [line[: len(start)] for line, start in zip(lines, expected, strict=True)] == expected


def test_a_real_bundle_is_checked_without_torch_or_ros(tiny_bundle):
    script = (
        "import sys; sys.modules['rclpy'] = None; from praxis_ros.cli import main; "
        "status = main(); assert 'torch' not in sys.modules; sys.exit(status)"
    )
    command = [
        sys.executable,
        "-c",
        script,
        "doctor",
        "--bundle",
        tiny_bundle,
        "--set=dry_run=true",
    ]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    for expected in ("ExecuTorch loads all", "synthetic weights", "ROS 2 cannot be imported"):
        assert expected in done.stdout
    done = subprocess.run([*command, "--live"], capture_output=True, text=True)
    assert done.returncode == 2
    assert "--live needs ROS 2" in done.stderr


def test_what_would_refuse_a_real_arms_start_is_an_error_and_else_a_warning(doctor, tiny_bundle):
    options = ("--bundle", tiny_bundle, "--set", "guard.max_speed=50")
    errors = [line for line in doctor(*options) if line.startswith("error")]
    assert len(errors) == 2 and "guard.max_speed" in errors[0] and "stand-in" in errors[1]
    for excuse in ("dry_run=true", "simulated_robot=true"):
        text = "\n".join(doctor(*options, "--set", excuse))
        assert "error " not in text and "warning config: guard.max_speed" in text
        assert "warning bundle: This bundle has synthetic weights" in text


@pytest.fixture
def calibration(tmp_path):
    ranges = [(758, 3292), (900, 3400), (800, 3000), (1000, 3200), (0, 4095), (2030, 3480)]
    motors = {
        name: {"id": n, "drive_mode": 0, "homing_offset": -900, "range_min": low, "range_max": high}
        for n, (name, (low, high)) in enumerate(zip(SO101.value_names, ranges, strict=True), 1)
    }
    (tmp_path / "follower.json").write_text(json.dumps(motors, indent=4))
    return tmp_path / "follower.json"


@pytest.mark.parametrize(
    ("config", "home", "words"),
    [
        ("droid.yaml", [0.45, 0.0, 0.4, 3.14, 0.0, 0.0], None),
        ("droid.yaml", [0.45, 0.0, 1.4, 3.14, 0.0, 0.0], "z is 1.400 m, outside"),
        ("so101.yaml", [0.0] * 5, None),
        ("so101.yaml", [3.0, 0.0, 0.0, 0.0, 0.0], "is 3.000 rad, outside"),
    ],
)
def test_a_home_outside_the_limits_is_an_error(doctor, config, home, words):
    values = {"home": home}
    if config == "so101.yaml":  # its URDF comes on a topic
        values |= {"joint_min": [-2.0] * 5, "joint_max": [2.0] * 5}
    options = (f"--set=arm.{name}={value}" for name, value in values.items())
    found = doctor("--config", shipped_config(config), *options)
    assert len(found) == bool(words)
    assert all(line.startswith("error config: arm.home ") and words in line for line in found)


def test_a_config_is_checked_against_lerobots_calibration(doctor, calibration):
    options = ("--calibration", calibration, "--config", shipped_config("so101.yaml"))
    right = {
        "arm.joint_offsets": [-0.035, 0.156, -0.227, 0.08, -0.001],
        "arm.gripper.open": 0.909,
        "arm.gripper.closed": 0.004,
    }
    for line, (name, value) in zip(doctor(*options), right.items(), strict=True):
        assert line.startswith(f"error joints: {name} ") and line.endswith(f"set it to {value}")
    assert doctor(*options, *(f"--set={name}={value}" for name, value in right.items())) == []
    assert doctor("--calibration", calibration) == []


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("gripper", "jaw"),
        ("758", "3900"),
        ("4095", "5000"),
        (": 0", ": 1"),
        ("{", "\xff"),
    ],
)
def test_a_wrong_calibration_file_is_refused(calibration, capsys, old, new):
    calibration.write_text(calibration.read_text().replace(old, new), "latin-1")
    assert praxis("doctor", "--calibration", calibration) == 2
    assert "is not LeRobot's calibration" in capsys.readouterr().err
