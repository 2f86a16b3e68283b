"""States that cannot be true stop the arm, and what real cells do passes."""

import math
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
from support import messages
from support.cell import START, Cell, cell_settings
from support.episode import DROID_EPISODES, droid_record

from praxis_ros.control import PERIOD, Cause
from praxis_ros.control.input_guard import InputGuard
from praxis_ros.control.motion_guard import MotionGuard, outside_limits
from praxis_ros.inputs import SECOND, Inputs, Reading
from praxis_ros.inputs.plausibility import HAND_TCP, franka_chain
from praxis_ros.inputs.reading import Damaged, OtherPublisher
from praxis_ros.rigs import pose
from praxis_ros.settings import make_settings

NAMES = [f"fr3_joint{number}" for number in range(1, 8)]
FINGER = "fr3_finger_joint1"
REST = np.array([0.1, -0.3, 0.2, -2.2, 0.1, 1.9, 0.4])
CHAIN = franka_chain()
FLANGE = CHAIN.pose(REST)
TOPIC, TF = {"arm.pose.source": "topic"}, {"arm.pose.source": "tf"}
TWO_TOPICS = {"arm.joint_topics": ["joint_states", "hand"]}


def joints(now, values=REST, finger=0.04, topic="/joint_states"):
    return topic, messages.joints(now, dict(zip(NAMES, values, strict=False)) | {FINGER: finger})


def hand(now, finger=0.04, topic="/joint_states"):
    return joints(now, (), finger, topic)


def flange(now, values=FLANGE, tool=(0,) * 6, source="topic"):
    values = pose.transform_to_pose(pose.pose_to_transform(values) @ pose.pose_to_transform(tool))
    if source == "tf":
        return "/tf", messages.transform(now, "fr3_link0", "fr3_link8", values)
    return "/current_pose", messages.pose(now, values)


def faults(send, values=None, ticks=12):
    """Each tick's faults. `send(tick, now)` gives its messages; cameras that it omits are good."""
    settings = make_settings(values)
    inputs, guard, found = Inputs(settings), InputGuard(settings.guard), []
    for tick in range(ticks):
        now = START + tick * PERIOD
        sent = send(tick, now)
        for camera in inputs.cameras.values():
            if camera.topic not in dict(sent):
                sent += [(camera.topic, messages.image(now, np.full((2, 2, 3), tick % 251, "u1")))]
        for topic, message in sent:
            inputs.receive(topic, message, now)
        found.append(guard.faults(now, inputs.read(now)))
    return found


def assert_refused(send, values, switch, words, cause=Cause.IMPLAUSIBLE_STATE, at=-1):
    stop = faults(send, values)[at][0]
    assert stop.cause is cause and words in stop.text and f"guard.{switch}" in stop.text
    assert stop.sources and stop.setting == f"guard.{switch}"
    assert not any(words in s.text for s in faults(send, values | {f"guard.{switch}": False})[at])


@pytest.mark.parametrize("episode", DROID_EPISODES)
@pytest.mark.parametrize("source", ["franka", "topic", "tf"])
@pytest.mark.parametrize(("lag", "every"), [(0, 1), (2, 1), (0, 2)])
def test_the_operators_motion_passes_at_the_default_limits(data_dir, episode, source, lag, every):
    """Also beside a merged topic that lags under new stamps, and from drivers at 7.5 Hz."""
    record = droid_record(data_dir, episode)
    angles, poses, grips = (
        record[f"observation.state.{name}_position"] for name in ("joint", "cartesian", "gripper")
    )
    fingers = 0.04 * (1 - np.ravel(grips))

    def send(tick, now):
        if tick % every:
            return []
        old = max(tick - lag, 0)
        sent = [joints(now, angles[old], fingers[old])]
        if source == "franka":
            return [*sent, joints(now, angles[tick], fingers[tick], "/hand")]
        return [*sent, hand(now, fingers[tick], "/hand"), flange(now, poses[tick], source=source)]

    assert not any(faults(send, TWO_TOPICS | {"arm.pose.source": source}, len(angles)))


@pytest.mark.parametrize(
    ("values", "finger", "words"),
    [
        (np.degrees(REST), 0.04, "as if in degrees"),
        (np.zeros(7), 0.0, "every joint is 0"),
        (REST + np.eye(7)[3] * 2.4, 0.04, "fr3_joint4 is at 0.200"),
        (REST, 40.0, "fr3_finger_joint1 is at 40"),
    ],
)
def test_joints_outside_the_arms_range(values, finger, words):
    assert_refused(lambda _, now: [joints(now, values, finger)], {}, "check_range", words, at=0)


def test_a_urdf_gives_the_range_and_zeros_pass_where_an_arm_can_be_there(data_dir):
    names = [f"joint{number}" for number in range(1, 7)]
    values = {"pose.source": "urdf", "pose.urdf": str(data_dir / "urdf/yam/yam.urdf")}
    values |= {"joints": names, "base_frame": "base", "tool_frame": "gripper"}
    values = {f"arm.{name}": value for name, value in values.items()}

    def at(angle):
        positions = dict.fromkeys([*names, FINGER], 0.0) | {"joint2": angle}
        return lambda _, now: [("/joint_states", messages.joints(now, positions))]

    assert not any(faults(at(0.0), values) + faults(at(-0.1), values))
    assert_refused(at(-0.3), values, "check_range", "joint2 is at -0.300")


@pytest.mark.parametrize(
    ("source", "step", "words"),
    [
        ("franka", np.eye(7)[6] * 0.5, "fr3_joint7 jumped 0.500 rad"),
        ("franka", np.eye(7)[0] * 0.35, "the flange jumped 0.16"),
        ("topic", np.eye(6)[1] * 0.15, "/current_pose: the flange jumped 0.150 m"),
        ("tf", np.eye(6)[5] * 0.5, "the flange jumped 0.500 rad"),
    ],
)
def test_a_jump(source, step, words):
    def send(tick, now):
        if source == "franka":
            return [joints(now, REST + step * (tick == 11))]
        return [hand(now), flange(now, FLANGE + step * (tick == 11), source=source)]

    assert_refused(send, {"arm.pose.source": source}, "check_jumps", words)


def test_the_same_step_after_a_silence_is_no_jump():
    def send(tick, now):
        return [] if 4 < tick < 11 else [joints(now, REST + 0.5 * (tick == 11))]

    assert not faults(send)[-1]


def test_joints_that_catch_up_beside_a_slow_gripper_do_not_jump():
    def send(tick, now):
        arm = dict(zip(NAMES, REST + np.eye(7)[6] * 0.25 * tick, strict=True))
        sent = [("/joint_states", messages.joints(now, arm))] * (tick % 2 == 0)
        return sent + [hand(now, topic="/hand")] * (tick % 2 == 1)

    assert not any(faults(send, TWO_TOPICS, ticks=8)[1:])


def test_zeros_after_a_jump_block_starts_while_they_last():
    values = {"rig": "so101", "arm.joints": NAMES[:5], "arm.command.type": "joint_positions"}
    values |= {"arm.pose.source": "none", "arm.joint_min": [-3] * 5, "arm.joint_max": [3] * 5}

    def moving(angles):
        return lambda tick, now: [joints(now, [0, angles[tick], 0, 0, 0])]

    falls = moving([1, 1, 0, 0, 0, 0, 1, 1])
    assert [bool(stops) for stops in faults(falls, values, 8)] == [0, 0, 1, 1, 1, 1, 1, 0]
    assert_refused(moving([1] + [0] * 11), values, "check_jumps", "has stayed there")
    assert not any(faults(falls, values | {"guard.check_frozen": False}, 6)[3:])
    assert not any(faults(moving([0, 0, 0.3, 0.6, 0.3, 0, 0, 0]), values, 8))


@pytest.mark.parametrize("source", ["topic", "tf"])
def test_a_pose_that_was_never_filled_in(source):
    def send(_, now):
        return [hand(now), flange(now, np.zeros(6), source=source)]

    assert_refused(send, {"arm.pose.source": source}, "check_range", "all zeros", at=0)
    assert not any(faults(send, {"arm.pose.source": source, "arm.workspace_min": [-0.2] * 3}))


@pytest.fixture
def other_arm(tmp_path):
    """Settings for an arm of one endless joint, whose tool is 0.3 m from the axis."""
    joint = '<joint name="{}" type="{}"><parent link="{}"/><child link="{}"/>{}</joint>'
    (tmp_path / "arm.urdf").write_text(
        "<robot>"
        + joint.format("turn", "continuous", "fr3_link0", "upper", '<axis xyz="0 0 1"/>')
        + joint.format("end", "fixed", "upper", "fr3_link8", '<origin xyz="0.3 0 0"/>')
        + "</robot>"
    )
    return {"arm.joints": ["turn"], "arm.pose.urdf": str(tmp_path / "arm.urdf")}


def turned(now, angle):
    return "/joint_states", messages.joints(now, {"turn": angle, FINGER: 0.04})


def test_a_continuous_joint_may_wrap_at_half_a_turn(other_arm):
    values = other_arm | {"arm.pose.source": "urdf"}
    assert not any(faults(lambda tick, now: [turned(now, 3.1415 * (-1) ** tick)], values))
    assert not any(faults(lambda tick, now: [turned(now, 5 + 0.3 * tick)], values))
    stop = faults(lambda tick, now: [turned(now, -2.5 if tick else 3.0)], values)[1][0]
    assert "turn jumped 0.783 rad" in stop.text


@pytest.mark.parametrize("source", ["topic", "tf"])
def test_a_urdf_checks_any_arms_pose_against_its_joints(other_arm, source):
    def reporting(tool):
        place = (0, 0.3, 0, 0, 0, math.pi / 2)
        return lambda _, now: [turned(now, math.pi / 2), flange(now, place, tool, source)]

    values, tool = other_arm | {"arm.pose.source": source}, (0, 0, 0.15, 0, 0, 0)
    assert not any(faults(reporting((0,) * 6), values))
    assert not any(faults(reporting((0,) * 6), values | {"arm.pose.offset": tool}))
    assert_refused(reporting(tool), values, "check_sources", "offset to [0.0, 0.0, 0.15, 0.0,")
    without_joints = faults(lambda _, now: [hand(now), flange(now, source=source)], values)
    assert "nothing has arrived for turn" in without_joints[0][0].text


@pytest.mark.parametrize("obeys", [True, False])
def test_only_a_jump_towards_our_target_is_allowed(obeys):
    cell = Cell(cell_settings("droid", {"guard.max_speed": 50}))
    predict = cell.policy.predict
    cell.policy.predict = lambda: predict() + np.eye(7)[1] * 0.3
    cell.controller.start()
    while cell.tick().action is None:
        pass
    cell.state[1] *= 1 if obeys else -1
    stop = cell.tick().stop
    assert stop is None if obeys else "jumped" in stop.text


PUBLISHER_PAIRS = {
    "zeros": ({}, joints, lambda now: joints(now, np.zeros(7))),
    "nearby": ({}, joints, lambda now: joints(now, REST + 0.04)),
    "older stamps": ({}, joints, lambda now: joints(now - 10**7, REST + 0.2)),
    "finger": ({}, joints, lambda now: joints(now, REST, 0.0)),
    "fewer names": ({}, joints, lambda now: hand(now, 0.0)),
    "pose": (TOPIC, flange, lambda now: flange(now, tool=(0, 0, 0.03, 0, 0, 0))),
    "tf": (
        TF,
        lambda now: flange(now, source="tf"),
        lambda now: flange(now, FLANGE, HAND_TCP, "tf"),
    ),
}


@pytest.mark.parametrize("pair", PUBLISHER_PAIRS)
@pytest.mark.parametrize("order", ["first", "last", "alternate ticks"])
def test_two_alternating_publishers_are_refused(pair, order):
    values, one, other = PUBLISHER_PAIRS[pair]

    def send(tick, now):
        pair = [one(now), other(now)][:: 1 if order == "last" else -1]
        return [hand(now)] * bool(values) + (pair if " " not in order else [pair[1 - tick % 2]])

    assert_refused(send, values, "check_sources", "two publishers take turns")


def test_a_slow_second_publisher_blocks_starts_until_it_stops():
    def send(tick, now):
        return [joints(now, REST + 0.2)] * (tick % 15 == 1 and tick < 50) + [joints(now)]

    found = faults(send, ticks=80)
    assert not any(found[:16]) and all(found[16:60]) and not any(found[70:])


def test_one_glitch_late_copies_and_a_quaternions_sign_are_not_a_second_publisher():
    def swinging(tick, now):
        return joints(now, REST + np.eye(7)[6] * 0.1 * tick)

    def flipping(tick, now):
        topic, message = flange(now)
        turn = vars(message.pose.orientation)
        turn.update({axis: value * (-1) ** tick for axis, value in turn.items()})
        return [hand(now), (topic, message)]

    assert not any(faults(lambda t, now: [joints(now, REST + (t == 5)), joints(now)]))
    assert not any(faults(lambda t, now: [swinging(t, now), swinging(t - 4, now - 4 * PERIOD)]))
    assert not any(faults(flipping, TOPIC))


def test_a_gripper_following_an_oscillating_target_is_not_a_second_publisher():
    cell = Cell()
    predict = cell.policy.predict

    def dither():
        rows = predict()
        rows[:, 6] = np.arange(len(rows)) % 2
        return rows

    cell.policy.predict = dither
    cell.controller.start()
    ticks = cell.run(60)
    assert not any(tick.stop for tick in ticks) and sum(bool(t.action) for t in ticks) > 40


@pytest.fixture(scope="module")
def videos(data_dir):
    def frames(path):
        file = cv2.VideoCapture(str(path))
        return [file.read()[1] for _ in range(int(file.get(cv2.CAP_PROP_FRAME_COUNT)))]

    return {path.stem: frames(path) for path in (data_dir / "droid").rglob("*.mp4")}


def banded(tick, pixels, axis):
    """Under a mains lamp, a rolling shutter gives dark bands that move from frame to frame."""
    gains = 0.6 + 0.4 * np.sin(np.arange(pixels.shape[axis]) / 15 + np.pi * tick, dtype="f4")
    return (pixels * np.expand_dims(gains, (1 - axis, 2))).astype(np.uint8)


LIGHTS = {
    "unaltered": lambda tick, pixels: pixels,
    "flicker": lambda tick, pixels: cv2.convertScaleAbs(pixels, alpha=(1.6, 0.3)[tick % 2]),
    "bands": lambda tick, pixels: banded(tick, pixels, 0),
    "bands, camera on its side": lambda tick, pixels: banded(tick, pixels, 1),
}


@pytest.mark.parametrize("light", LIGHTS)
def test_every_real_video_passes_at_the_default_limits(videos, light):
    """The wrist video's camera tears a frame now and then, up to three in ten."""
    assert len(videos) == 5
    for frames in videos.values():

        def send(tick, now, frames=frames):
            pixels = LIGHTS[light](tick, frames[tick])
            return [joints(now), ("/wrist/image_raw", messages.image(now, pixels))]

        assert not any(faults(send, ticks=len(frames)))


@pytest.mark.parametrize("form", ["jpeg", "each frame thrice"])
def test_real_videos_pass_as_other_drivers_send_them(videos, form):
    frames, repeats = videos["wrist_image_left"], 1 if form == "jpeg" else 3

    def send(tick, now):
        message = messages.image(now, pixels := frames[tick // repeats])
        if form == "jpeg":
            message = messages.compressed(now, cv2.imencode(".jpg", pixels)[1], "jpeg")
        return [joints(now), ("/wrist/image_raw", message)]

    assert not any(faults(send, ticks=repeats * len(frames)))


@pytest.mark.parametrize("latency", [0, SECOND // 10])
def test_a_frozen_camera_is_refused_as_soon_as_a_silent_one(latency):
    def first_fault(goes_silent):
        def send(tick, now):
            stamp = min(now, START + 3 * PERIOD) if goes_silent else now
            image = messages.image(stamp - latency, np.full((2, 2, 3), min(tick, 3), np.uint8))
            return [joints(now), ("/wrist/image_raw", image)]

        return next((tick, found[0].cause) for tick, found in enumerate(faults(send)) if found)

    tick, cause = first_fault(goes_silent=True)
    assert cause is Cause.STALE_INPUT and first_fault(False) == (tick, Cause.FROZEN_INPUT)


@pytest.mark.parametrize("sign", ["scene", "jpeg scene", "frame", "size", "count"])
def test_two_cameras_on_one_topic(videos, sign):
    def send(tick, now):
        other = tick % 2
        name = "exterior_image_1_left" if other and "scene" in sign else "wrist_image_left"
        pixels = videos[name][tick][: 170 if other and sign == "size" else None]
        message = messages.image(now, pixels)
        if sign == "jpeg scene":
            message = messages.compressed(now, cv2.imencode(".jpg", pixels)[1], "jpeg")
        message.header.frame_id = "other" if other and sign == "frame" else "wrist"
        sent = [OtherPublisher()] * (other and sign == "count") + [message]
        return [joints(now), *(("/wrist/image_raw", item) for item in sent)]

    assert_refused(send, {}, "check_sources", "take turns on this camera")


@pytest.mark.parametrize("source", ["topic", "tf"])
@pytest.mark.parametrize(
    ("tool", "words"),
    [
        (HAND_TCP, "0.103 m and 45 degrees from where /joint_states puts it: it is the Franka"),
        ((0, 0, 0, 0, 0, -math.pi / 4), "arm.pose.offset to [0.0, 0.0, 0.0, 0.0, 0.0, -0.7854]"),
        ((0, 0, 0.15, 0, 0, 0), "arm.pose.offset to [0.0, 0.0, 0.15, 0.0, 0.0, 0.0]"),
    ],
)
def test_a_tool_frame_taken_for_the_flange(source, tool, words):
    def send(_, now):
        return [joints(now), flange(now, tool=tool, source=source)]

    values = {"arm.pose.source": source}
    assert_refused(send, values, "check_sources", words, at=0)
    assert not any(faults(send, values | {"arm.pose.offset": tool}))


def test_a_source_that_jumps_away_from_the_other_blocks_the_very_next_start():
    def to_tcp(tick, now):
        return [joints(now), flange(now, tool=np.multiply(HAND_TCP, tick > 5))]

    def to_offset(tick, now):
        return [joints(now), joints(now, REST + 0.5 * (tick > 5), topic="/hand")]

    for found in (faults(to_tcp, TOPIC), faults(to_offset, TWO_TOPICS)):
        assert [bool(stops) for stops in found] == [tick > 5 for tick in range(12)]


def test_a_pose_that_stands_still_while_the_joints_move():
    def send(tick, now):
        return [joints(now, REST + np.eye(7)[0] * 0.02 * tick), flange(now)]

    assert_refused(send, TOPIC, "check_sources", "/current_pose puts the flange")


def test_a_merged_topic_that_holds_a_stale_gripper():
    def send(tick, now):
        return [joints(now, REST, 0.0), hand(now + (-1) ** tick, 0.02 + tick / 1000, "/hand")]

    assert_refused(send, TWO_TOPICS, "check_sources", "is 0 on /joint_states and 0.031 on /hand")
    assert all(faults(send, TWO_TOPICS))


@pytest.mark.parametrize("side", [1, -1])
@pytest.mark.parametrize(
    ("rest", "now", "target", "passes"),
    [
        (1.505, 1.505, 1.505, True),
        (1.6, 1.6, 1.55, True),
        (1.6, 1.6, 1.61, False),
        (1.6, 1.49, 1.55, False),
        (1.7, 1.7, 1.69, False),
        (1.49, 1.51, 1.505, False),
    ],
)
def test_a_joint_that_rests_past_its_limit_may_move_inwards(side, rest, now, target, passes):
    settings = cell_settings("so101")  # its limits are 1.5 rad
    guard = MotionGuard(settings, "arm", settings.rig.arms[0])
    rest_row, now_row, target_row = (np.eye(6)[1] * side * q for q in (rest, now, target))
    reading = Reading({}, rest_row, ())
    guard.measure(rest_row)
    guard.measure(now_row)
    assert (guard.check_target(target_row, reading) is None) == passes
    assert len(list(outside_limits(settings, reading))) == (rest > 1.65)


@pytest.mark.parametrize("side", [1, -1])
@pytest.mark.parametrize(
    ("rest", "target", "passes"),
    [
        (1.683, 1.692, True),  # a real SO-101's folded elbow, and its operator's command
        (0.0, 1.692, True),
        (1.705, 1.714, True),
        (1.683, 1.72, False),
        (1.705, 1.73, False),
    ],
)
def test_a_calibrated_range_may_end_just_past_the_urdfs(side, rest, target, passes):
    settings = cell_settings("so101", {"arm.joint_min": [-3] * 5, "arm.joint_max": [3] * 5})
    guard = MotionGuard(settings, "arm", settings.rig.arms[0])
    reading = Reading({}, None, (), joint_limits=np.full((2, 6), [[-1.69], [1.69]]))
    guard.measure(np.eye(6)[2] * side * rest)
    stop = guard.check_target(np.eye(6)[2] * side * target, reading)
    assert (stop is None or stop.cause is not Cause.JOINT_LIMIT) == passes


def changed(sent, **fields):
    vars(sent[1]).update(fields)
    return sent


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda now: ("/joint_states", Damaged("sensor_msgs/msg/JointState")), "are not a whole"),
        (lambda now: changed(joints(now), name=[]), "8 positions and no names"),
        (lambda now: changed(joints(now), position=[0.0] * 3), "8 names and 3 positions"),
        (lambda now: changed(hand(now), name=[FINGER] * 2, position=[0.04, 0]), "twice"),
        (lambda now: changed(hand(now), name=[FINGER] * 2, position=[0.04] * 2), "twice"),
        (lambda now: changed(joints(now), name=[""] * 8), "8 positions and no names"),
    ],
)
def test_a_damaged_joint_message_is_bad_input_even_if_a_good_one_follows(damage, words):
    def between_good_ones(tick, now):
        return [damage(now)] * (tick == 5) + [joints(now)]

    found = faults(between_good_ones)
    assert [bool(stops) for stops in found] == [tick == 5 for tick in range(12)]
    assert found[5][0].cause is Cause.BAD_INPUT and words in found[5][0].text
    assert all(words in stops[0].text for stops in faults(lambda _, now: [damage(now)]))
    assert not any(faults(between_good_ones, {"guard.check_damage": False}))


def test_damage_that_cannot_touch_our_joints_is_ignored():
    def send(_, now):
        names, positions = [*NAMES, FINGER, "wheel", "wheel"], [*REST, 0.04, 1, 2]
        return [changed(joints(now), name=names, position=positions), changed(hand(now), name=[])]

    assert not any(faults(send))


def test_every_bad_input_is_named():
    bad = SimpleNamespace(header=messages.header(START), format="h264", data=b"0")
    sent = [
        ("/wrist/image_raw", bad),
        ("/exterior/image_raw", bad),
        changed(joints(START), name=[]),
    ]
    topics = [topic for stop in faults(lambda *_: sent, ticks=1)[0] for topic in stop.sources]
    assert topics == ["/exterior/image_raw", "/wrist/image_raw", "/joint_states"]


def late_camera(lateness):
    def send(tick, now):
        image = messages.image(now - lateness(tick), np.full((2, 2, 3), tick, np.uint8))
        return [joints(now), ("/wrist/image_raw", image)]

    return send


@pytest.mark.parametrize("late", [SECOND * 8 // 10, START, -SECOND])
def test_a_camera_with_wrong_stamps_says_what_to_set(late):
    send = late_camera(lambda _: late)
    assert "set cameras.wrist.use_stamps to false" in faults(send)[-1][0].text
    assert not any(faults(send, {"cameras.wrist.use_stamps": False}))
    assert all(faults(send, {"cameras.exterior.use_stamps": False}))


@pytest.mark.parametrize("switch", ["guard.use_stamps", "cameras.wrist.use_stamps"])
def test_without_stamps_arrival_alone_orders_frames(switch):
    assert not any(faults(late_camera(lambda tick: SECOND * (tick > 2)), {switch: False}))


def test_without_stamps_arrival_alone_orders_joints():
    inputs = Inputs(make_settings(TWO_TOPICS | {"guard.use_stamps": False}))
    for finger, stamp, topic in ((0.04, START, "/joint_states"), (0.03, 5, "/hand")):
        inputs.receive(*joints(stamp, REST, finger, topic), START)
    inputs.receive(*joints(4, REST, 0.02, "/hand"), START)
    assert inputs.read(START).state[6] == 0.5


def test_without_stamps_every_tf_link_has_its_own_age():
    def send(tick, now):
        links = [(1, "fr3_link0", "a"), (3, "b", "fr3_link8")] + [(2, "a", "b")] * (tick == 0)
        return [hand(now), *(("/tf", messages.transform(*link, [0] * 6)) for link in links)]

    assert "TF (b) is 0.73 s old" in faults(send, TF | {"guard.use_stamps": False})[-1][0].text


@pytest.mark.parametrize(("last_read", "age"), [(None, 40.0), (9 * SECOND, 9.0), (PERIOD, 0.0)])
def test_time_in_a_queue_counts_unless_the_nodes_clock_stood_still(last_read, age):
    settings = make_settings({"guard.use_stamps": False})
    inputs = Inputs(settings)
    if last_read:
        inputs.read(START - last_read)
    inputs.receive(*joints(0), START, waited=40 * SECOND)
    assert InputGuard(settings.guard).age(START, inputs.read(START).streams[-1]) == age
