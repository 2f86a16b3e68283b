"""Every setting, declared once. ROS parameters, checks and the reference page come from here.

A nested group's name is a prefix: `Guard.max_speed` is the parameter `guard.max_speed`. The
defaults describe a Franka FR3 with a Franka Hand.
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from praxis_ros.rigs import Arm, Rig
from praxis_ros.rigs.grippers import FRANKA_HAND

NO_OFFSET = (0.0,) * 6
MAX_SEED, MAX_EPISODE_SECONDS = 2**62, 86400.0
NO_TABLE = -10.0
JOINT_COMMANDS = ("joint_positions", "joint_trajectory", "joint_state")
POSE_COMMANDS = ("pose", "twist")


@dataclass(frozen=True)
class Rule:
    """What a setting means and which values it takes."""

    description: str
    limits: tuple[float, float] | None = None  # inclusive
    choices: tuple[str, ...] = ()
    length: int | None = None  # of a list
    is_path: bool = False  # relative to the YAML file that gives it
    is_topic: bool = False


def setting(default: Any, description: str, **rule: Any) -> Any:
    return field(default=default, metadata={"rule": Rule(description, **rule)})


@dataclass(frozen=True, kw_only=True)
class ScheduleSettings:
    mode: str = setting(
        "synchronous",
        "`synchronous` waits for each chunk, as the policy was evaluated. `overlap` computes "
        "the next chunk while this one plays.",
        choices=("synchronous", "overlap"),
    )
    stride: int = setting(12, "Overlap: most rows from one request to the next.", limits=(1, 20))
    slowdown: int = setting(
        1, "Ticks for each row: 4 plays the same path at a quarter of the speed.", limits=(1, 20)
    )


@dataclass(frozen=True, kw_only=True)
class Guard:
    max_camera_age: float = setting(0.3, "Oldest usable frame, s.", limits=(0.01, 5.0))
    max_state_age: float = setting(
        0.2, "Oldest usable joint position or pose, s.", limits=(0.01, 5.0)
    )
    use_stamps: bool = setting(
        True, "Take ages from header stamps. Off: from arrival, for drivers that do not stamp."
    )
    max_stamp_lead: float = setting(
        0.1, "How far a stamp may be ahead of this node's clock, s.", limits=(0.0, 5.0)
    )
    max_tick_gap: float = setting(
        0.5, "A longer time between two ticks is a clock jump or a stall, s.", limits=(0.1, 5.0)
    )
    check_frozen: bool = setting(
        True, "Stop on identical data under new stamps. Turn it off for noise-free simulators."
    )
    frozen_time: float = setting(1.0, "How long data may stay identical, s.", limits=(0.1, 60.0))
    repeated_frames_age: bool = setting(
        True, "With `check_frozen`: a repeated frame is as old as the first with its pixels."
    )
    check_damage: bool = setting(
        True,
        "Stop on a JPEG with a gap, an image with too many bytes, a joint named twice and bytes "
        "that are no message.",
    )
    check_range: bool = setting(True, "Stop when a joint reads far outside the arm's range.")
    joint_margin: float = setting(
        0.15,
        "How far past its limit a joint may read, and rest at a start, rad.",
        limits=(0.0, 3.0),
    )
    urdf_tolerance: float = setting(
        0.02,
        "Joint-space rigs: how far a target may pass a URDF's limit, as a calibrated range may, "
        "rad.",
        limits=(0.0, 0.1),
    )
    check_jumps: bool = setting(True, "Stop when the measured state moves as no arm can.")
    jump_speed: float = setting(
        2.0, "Faster measured motion of the flange is a jump, m/s.", limits=(0.1, 100.0)
    )
    jump_turn_speed: float = setting(
        6.0, "Faster measured turning of the flange or a joint is one, rad/s.", limits=(0.1, 100.0)
    )
    check_sources: bool = setting(
        True, "Stop when two publishers take turns on an input, or two sources of it disagree."
    )
    max_speed: float = setting(
        1.5, "Fastest target motion, m/s. One step may be a fifteenth of it.", limits=(0.001, 100.0)
    )
    max_turn_speed: float = setting(4.0, "Fastest target rotation, rad/s.", limits=(0.001, 100.0))
    max_joint_speed: float = setting(
        5.0, "Fastest joint target motion, rad/s.", limits=(0.001, 100.0)
    )
    slow_speed_limits: bool = setting(True, "Divide these three by `schedule.slowdown`.")
    max_following_distance: float = setting(
        0.15, "How far the arm may be from its target, m.", limits=(0.001, 100.0)
    )
    max_following_angle: float = setting(
        0.6, "How far the tool or a joint may be turned from its target, rad.", limits=(0.001, 10.0)
    )
    following_time: float = setting(
        0.5,
        "How long the arm may be further off than that, or it or its gripper may ignore a target, "
        "s.",
        limits=(0.0, 60.0),
    )
    check_response: bool = setting(
        True, "Stop when the arm stands still although its target moves away by 2 cm or 0.1 rad."
    )
    check_gripper: bool = setting(
        True, "Stop when the gripper does not begin to open, or to close from fully open."
    )
    max_force: float = setting(
        40.0,
        "With `force_topic`: the largest change of force since a start, N.",
        limits=(1.0, 500.0),
    )
    inference_timeout: float = setting(5.0, "Longest wait for a chunk, s.", limits=(0.1, 600.0))
    link_timeout: float = setting(
        1.0, "With `server`: the longest round trip or silence of the link, s.", limits=(0.3, 600.0)
    )
    start_timeout: float = setting(
        5.0, "How long activation waits for good inputs, s.", limits=(0.0, 600.0)
    )
    stop_topic: str = setting(
        "~/stop_request",
        "`std_msgs/Bool`: true stops, and blocks a start until the same publisher sends false.",
        is_topic=True,
    )
    check_config: bool = setting(
        True,
        "Refuse settings that seem mistaken, such as a wrong unit, frame or gripper direction.",
    )
    heartbeat_topics: tuple[str, ...] = setting(
        (),
        "Stop topics whose devices keep sending false, so that silence stops the arm too. "
        "`stop_topic` may be one of them.",
        is_topic=True,
    )
    heartbeat_timeout: float = setting(
        0.5, "Longest silence of a heartbeat, s.", limits=(0.05, 60.0)
    )
    start_margin: float = setting(
        0.02, "How far outside the workspace the arm may be at a start, m.", limits=(0.0, 100.0)
    )
    max_table_depth: float = setting(
        0.06, "How far below a declared table the policy may aim the fingers, m.", limits=(0.0, 0.2)
    )
    min_singular_value: float = setting(
        0.02,
        "Inverse kinematics: a pose is singular if a radian of joint motion can move the flange "
        "by less than this, m.",
        limits=(0.0, 0.2),
    )
    check_collisions: bool = setting(
        True, "With a URDF: check each chunk against the arms, the table and the boxes."
    )
    clearance: float = setting(
        0.002, "How near a link may come to anything else, m.", limits=(0.002, 0.1)
    )
    hold_distance: float = setting(
        0.005,
        "At a stop, an arm further than this from its last target is sent its measured pose, m.",
        limits=(0.0, 0.05),
    )
    hold_angle: float = setting(
        0.03, "The same for the tool's rotation or any joint, rad.", limits=(0.0, 0.3)
    )
    check_other_commands: bool = setting(
        True, "Refuse a start, and stop, while another node sends on a command topic."
    )


@dataclass(frozen=True, kw_only=True)
class Camera:
    topic: str = setting(
        "{view}/image_raw", "`sensor_msgs/Image` or `CompressedImage`.", is_topic=True
    )
    use_stamps: bool = setting(
        True, "Off: this camera's age is taken from arrival, for a driver that stamps wrongly."
    )
    crop: tuple[int, ...] = setting(
        (), "The part to use: x, y, width, height in pixels of the image as sent. Empty: all."
    )
    rotate: int = setting(0, "Turn the image clockwise, after the crop: 0, 90, 180 or 270 degrees.")


@dataclass(frozen=True, kw_only=True)
class PoseInput:
    source: str = setting(
        "franka",
        "Where the tool's pose comes from: the built-in Franka chain, a URDF file, a URDF on "
        "a topic, TF or a pose topic. Joint-space rigs need `none`, or a URDF for its limits.",
        choices=("franka", "urdf", "description", "tf", "topic", "none"),
    )
    urdf: str = setting(
        "",
        "A URDF file, with xacro expanded. With source `tf` or `topic`, it checks the pose.",
        is_path=True,
    )
    description_topic: str = setting(
        "robot_description", "Source `description`: `std_msgs/String`.", is_topic=True
    )
    topic: str = setting(
        "current_pose", "Source `topic`: `geometry_msgs/PoseStamped`.", is_topic=True
    )
    offset: tuple[float, ...] = setting(
        NO_OFFSET, "`tool_frame` as seen from the flange: x, y, z, roll, pitch, yaw.", length=6
    )


@dataclass(frozen=True, kw_only=True)
class Command:
    type: str = setting(
        "pose",
        "`PoseStamped`, `TwistStamped`, `Float64MultiArray`, `JointTrajectory` or `JointState`.",
        choices=POSE_COMMANDS + JOINT_COMMANDS,
    )
    topic: str = setting("target_pose", "Where the arm's controller listens.", is_topic=True)
    offset: tuple[float, ...] = setting(
        NO_OFFSET,
        "The frame that the controller moves, as seen from the flange: x, y, z, roll, pitch, yaw.",
        length=6,
    )
    response: str = setting(
        "auto",
        "`droid`: follow the policy's poses with the lag of the soft arm that it learned from, as "
        "a stiff arm must. `auto`: only with joint commands, which are always stiff.",
        choices=("auto", "droid", "none"),
    )
    smooth: bool = setting(
        True, "Joint-space rigs: limit the acceleration of the policy's joint targets."
    )
    max_acceleration: float = setting(
        3.5, "Joint commands on pose rigs: of the flange, m/s².", limits=(0.1, 20.0)
    )
    max_joint_acceleration: float = setting(
        10.0, "Joint commands: of any joint, rad/s².", limits=(0.5, 100.0)
    )
    rate: float = setting(
        15.0, "`joint_positions` and `joint_state`: commands a second.", limits=(15.0, 250.0)
    )
    release_when_blocked: bool = setting(
        True,
        "Hold the arm at a `not_following` or `contact` stop too. Off: it keeps pushing.",
    )
    twist_gain: float = setting(
        8.0, "Twist: velocity for each unit of distance to the target, 1/s.", limits=(0.1, 15.0)
    )
    servo_service: str = setting(
        "",
        "MoveIt Servo's `switch_command_type` service, called at each start. Empty: none.",
        is_topic=True,
    )


@dataclass(frozen=True, kw_only=True)
class Gripper:
    joint: str = setting("fr3_finger_joint1", "The joint that tells how far the gripper is open.")
    open: float = setting(0.04, "That joint's position when open.", limits=(-1000.0, 1000.0))
    closed: float = setting(0.0, "That joint's position when closed.", limits=(-1000.0, 1000.0))
    type: str = setting(
        "float",
        "How the position is sent: a `Float64` or `Float64MultiArray` topic, a `GripperCommand` "
        "or `ParallelGripperCommand` action, as the last joint of a joint command, or not at all.",
        choices=("float", "array", "action", "parallel_action", "with_arm", "none"),
    )
    topic: str = setting("target_gripper", "The topic or action.", is_topic=True)
    max_effort: float = setting(20.0, "Actions: the effort asked for, N.", limits=(0.0, 1000.0))
    min_change: float = setting(
        0.1, "Actions: smallest change worth a goal, as a part of the travel.", limits=(0.0, 1.0)
    )
    min_interval: float = setting(
        0.25, "Actions: shortest time between two goals, s.", limits=(0.0, 10.0)
    )
    max_wait: float = setting(
        3.0,
        "Actions: how long a goal waits for the one before it to end, s. 0 suits a server that "
        "lets a new goal replace a running one.",
        limits=(0.0, 60.0),
    )
    binary: bool = setting(False, "Send only fully open or fully closed.")

    def closure(self, position: float) -> float:
        """0 at `open` and 1 at `closed`; not clipped."""
        return (position - self.open) / (self.closed - self.open)


@dataclass(frozen=True, kw_only=True)
class ArmSettings:
    joints: tuple[str, ...] = setting(
        tuple(f"fr3_joint{number}" for number in range(1, 8)),
        "The arm's joints from base to tool, without the gripper. Joint commands use this order.",
    )
    joint_topics: tuple[str, ...] = setting(
        ("joint_states",),
        "`sensor_msgs/JointState` topics that together hold those joints and the gripper's.",
        is_topic=True,
    )
    force_topic: str = setting(
        "", "`geometry_msgs/WrenchStamped` at the wrist, for `guard.max_force`.", is_topic=True
    )
    base_frame: str = setting("fr3_link0", "The frame that poses are read and commanded in.")
    tool_frame: str = setting("fr3_link8", "The frame whose pose is read.")
    base_offset: tuple[float, ...] = setting(
        NO_OFFSET,
        "`base_frame` in the frame the policy was trained in: x, y, z, roll, pitch, yaw.",
        length=6,
    )
    workspace_min: tuple[float, ...] = setting(
        (-0.2, -0.8, FRANKA_HAND.floor),
        "Lowest x, y, z of the flange's target in `base_frame`, m. The default keeps a Franka "
        "Hand's fingertips above the base's plane.",
        length=3,
    )
    workspace_max: tuple[float, ...] = setting((0.9, 0.8, 1.1), "Highest x, y, z, m.", length=3)
    joint_offsets: tuple[float, ...] = setting(
        (), "Joint-space rigs: what the driver reads at each joint's zero in training, rad."
    )
    joint_min: tuple[float, ...] = setting(
        (),
        "Joint-space rigs: lowest joint targets as sent to the driver, rad. A URDF's limits apply "
        "as well.",
    )
    joint_max: tuple[float, ...] = setting((), "Highest joint targets, rad.")
    posture: tuple[float, ...] = setting(
        (), "Joints that an arm with more than six drifts towards, rad. Empty: those at the start."
    )
    table_height: float = setting(
        NO_TABLE,
        "The z of a table in `base_frame`, m. The fingers slide along it. -10: there is none.",
        limits=(NO_TABLE, 3.0),
    )
    finger_length: float = setting(
        0.112, "From the flange to the ends of the fingers, along its z axis, m.", limits=(0.0, 0.6)
    )
    boxes: tuple[float, ...] = setting(
        (), "Obstacles in `base_frame`: for each, its lowest x, y, z and its highest, m."
    )
    box_names: tuple[str, ...] = setting((), "One word for each box. Empty: box1, box2, ...")
    allowed_contacts: tuple[str, ...] = setting(
        (), "Pairs of links, boxes or `table` that may touch, each as two names in one string."
    )
    home: tuple[float, ...] = setting(
        (),
        "Where `~/home` goes: the flange's x, y, z, roll, pitch and yaw in `base_frame`, or a "
        "joint-space rig's joints as the policy counts them.",
    )
    home_speed: float = setting(
        0.1, "On the way home, m/s. Turns may take four times that, rad/s.", limits=(0.01, 0.25)
    )
    home_opens_gripper: bool = setting(False, "Open the gripper before going home.")
    pose: PoseInput
    command: Command
    gripper: Gripper

    @property
    def workspace_low(self) -> tuple[float, ...]:
        """`workspace_min`, where a declared table takes the place of the default floor."""
        is_default = self.workspace_min[2] == ArmSettings.workspace_min[2]
        if self.table_height > NO_TABLE and is_default:
            return (*self.workspace_min[:2], self.table_height)
        return self.workspace_min

    @property
    def named_boxes(self) -> dict[str, NDArray[np.float64]]:
        """The lowest and the highest corner of each, (2, 3)."""
        corners = np.reshape(self.boxes, (-1, 2, 3))
        names = self.box_names or [f"box{number + 1}" for number in range(len(corners))]
        return dict(zip(names, corners, strict=True))

    @property
    def joint_zeros(self) -> NDArray[np.float64]:
        """Add these to a row's joints to get the driver's, which limits and a URDF refer to."""
        return np.array(self.joint_offsets or [0.0] * len(self.joints))


@dataclass(frozen=True, kw_only=True)
class Settings:
    bundle: str = setting("", "The folder that `praxis export` wrote.", is_path=True)
    server: str = setting("", "In place of `bundle`: ws://HOST:PORT or wss:// of `praxis serve`.")
    jpeg_quality: int = setting(
        0, "With `server`: send frames as JPEG of this quality. 0 is lossless.", limits=(0, 100)
    )
    config: str = setting("", "A YAML file of parameters. Those given directly win over it.")
    rig_name: str = setting("droid", "The robot that the bundle was trained for.")
    task: str = setting(
        "", "A task of the bundle, or free text; empty for its first. A change begins an episode."
    )
    seed: int = setting(
        -1,
        "Chunk k of an episode draws noise from seed + k. -1: the bundle's.",
        limits=(-1, MAX_SEED),
    )
    seed_step: int = setting(
        0, "Added to the seed after each episode, for other noise in the next.", limits=(0, 10**6)
    )
    max_episode_time: float = setting(
        60.0, "End an episode after this long, s. 0: never.", limits=(0.0, MAX_EPISODE_SECONDS)
    )
    max_rest_time: float = setting(
        0.0,
        "End an episode once the policy has kept the arm and gripper still this long, s. 0: never.",
        limits=(0.0, 600.0),
    )
    autoconfigure: bool = setting(
        True, "Configure at launch. Turn it off where a lifecycle manager does that."
    )
    autostart: bool = setting(False, "Activate at once, and move as soon as the inputs are good.")
    dry_run: bool = setting(False, "Publish the plan and no commands.")
    simulated_robot: bool = setting(
        False,
        "The cell is a simulator, so random or stand-in weights may command it, and a doubtful "
        "set-up is a warning. Never set it for a real arm.",
    )
    use_sim_time: bool = setting(False, "Follow `/clock`.")
    restart_on_rewind: bool = setting(
        False, "Begin a new episode when simulated time runs backwards, as a looping bag's does."
    )
    realtime_priority: int = setting(
        10,
        "`SCHED_FIFO` priority of the ticks, where the user may set one (`ulimit -r`). 0: none.",
        limits=(0, 49),
    )
    record: str = setting(
        "",
        "An MCAP file to create, or a folder for it, of what the node consumed and produced.",
        is_path=True,
    )
    record_limit_mb: int = setting(
        0,
        "Most that a recording's files may take together. 0: what the disk has room for.",
        limits=(0, 10**7),
    )
    output: str = setting("", "A folder for `summary.json` and `actions.csv`.", is_path=True)
    schedule: ScheduleSettings
    guard: Guard
    cameras: dict[str, Camera]  # by view: `cameras.<view>.topic`
    arms: dict[str, ArmSettings]  # in the rig's order: `arm.*`, or `left_arm.*` and `right_arm.*`
    rig: Rig

    @property
    def arm_layouts(self) -> list[tuple[str, ArmSettings, Arm]]:
        """Each arm's group name, its settings, and where its values are in a row."""
        pairs = zip(self.arms.items(), self.rig.arms, strict=True)
        return [(group, arm, layout) for (group, arm), layout in pairs]
