"""The keys, frames and units that Runway's clients use for each rig's state and commands."""

from collections.abc import Mapping
from math import pi
from typing import Any, NamedTuple

import numpy as np

from praxis_ros.errors import PraxisError
from praxis_ros.inputs import Values
from praxis_ros.rigs import Rig, pose
from praxis_ros.rigs.kinematics import builtin
from praxis_ros.server import wire

type Fields = Mapping[Any, Any]

NAMES = {"droid": "franka_ee", "yam": "yam_ee2", "so101": "so101_joints"}
# The handshake declares the first key of each view. Runway's server accepts the others too.
VIEW_KEYS = {
    "exterior": ("image.exterior", "exterior_image", "observation.images.side"),
    "wrist": ("image.wrist", "wrist_image", "observation.images.left"),
    "top_left": ("image.exterior", "image.top", "image.top_left"),
    "wrist_left": ("image.wrist_left", "image.left_wrist"),
    "wrist_right": ("image.wrist_right", "image.right_wrist"),
}
DROID_IMPEDANCE = {
    "type": "impedance",
    "kq": [40.0, 30.0, 50.0, 25.0, 35.0, 25.0, 10.0],
    "kqd": [4.0, 6.0, 5.0, 5.0, 3.0, 2.0, 1.0],
    "kx": [750.0, 750.0, 750.0, 15.0, 15.0, 15.0],
    "kxd": [37.0, 37.0, 37.0, 2.0, 2.0, 2.0],
}
MAX_JOINTS_DISAGREEMENT = 0.005  # m
MAX_QUATERNION_ERROR = 0.01  # of its length
MAX_DEGREES = 200.0  # a larger reading is in other units


class PoseFrame(NamedTuple):
    """Where a DROID client measures its pose."""

    reach: float = 0.0  # m along the flange's z axis
    turn: float = 0.0  # rad about it
    base_height: float = 0.0  # m above the client's origin

    def transforms(self) -> tuple[Values, Values]:
        """The base in the client's world frame, and the client's tool frame in the flange's."""
        base, tool = (0, 0, self.base_height, 0, 0, 0), (0, 0, self.reach, 0, 0, self.turn)
        return pose.pose_to_transform(base), pose.pose_to_transform(tool)


HAND = PoseFrame(0.1034, -pi / 4)
POSE_FRAMES = {
    "": HAND,
    "remote.robolab.droid": HAND,
    "praxis.sim": PoseFrame(turn=-pi / 4),
    "remote.molmo_spaces.droid": PoseFrame(0.155, base_height=0.58),
    "mujoco.franka": PoseFrame(0.0584, -pi / 4),  # the site `end_effector` in Positronic's model
    "flange": PoseFrame(),
}


def first_of(fields: Fields, keys: tuple[str, ...]) -> tuple[str, Any]:
    key = next((key for key in keys if key in fields), keys[0])
    return key, fields.get(key)


def text_of(name: str, value: Any) -> str:
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if value is not None and not isinstance(value, str):
        raise PraxisError(f"{name} must be text")
    return value or ""


class PoseArms:
    """DROID and YAM. A client's row is laid out as the rig's, but is in the client's frame."""

    def __init__(self, rig: Rig, impedance: bool) -> None:
        self._rig, self._mode = rig, {"mode": DROID_IMPEDANCE} if impedance else {}
        self._sides = [f".{arm.name}" if len(rig.arms) > 1 else "" for arm in rig.arms]
        self._frame = PoseFrame()
        self._flange = builtin("fr3").chain("fr3_link0", "fr3_link8")
        self.state_keys = [
            *(f"robot_state{side}.ee_pose" for side in self._sides),
            *(f"grip{side}" for side in self._sides),
        ]
        commands = ("robot_command", "target_grip")
        self.meta = {"wire_commands": [name + side for name in commands for side in self._sides]}

    def state(self, observation: Fields) -> Values:
        """The newest state, in the policy's frame. Later commands use this observation's frame."""
        if self._rig.name == "droid":
            descriptor = text_of("descriptor", observation.get("descriptor"))
            if descriptor not in POSE_FRAMES:
                known = ", ".join(map(repr, POSE_FRAMES))
                raise PraxisError(f"the descriptor {descriptor!r:.80} is not one of {known}")
            self._frame = POSE_FRAMES[descriptor]
        base, tool = map(np.linalg.inv, self._frame.transforms())
        state = np.empty(len(self._rig.value_names))
        for arm, side in zip(self._rig.arms, self._sides, strict=True):
            key, given = first_of(observation, (f"robot_state{side}.ee_pose", f"ee_pose{side}"))
            x, y, z, w, *vector = wire.numbers(key, given, 7)[-1]
            if abs(np.linalg.norm([w, *vector]) - 1) > MAX_QUATERNION_ERROR:
                raise PraxisError(f"{key} is not a position and a unit quaternion, w first")
            transform = np.eye(4)
            transform[:3, :3], transform[:3, 3] = pose.quaternion_to_matrix([*vector, w]), (x, y, z)
            state[arm.pose] = pose.transform_to_pose(base @ transform @ tool)
            keys = (f"grip{side}", f"robot_state{side}.grip", f"gripper{side}")
            state[arm.gripper] = wire.numbers(*first_of(observation, keys), 1)[-1, 0]
        if self._rig.name == "droid" and observation.get("robot_state.q") is not None:
            self._check_joints(observation["robot_state.q"], state[:3])
        return state

    def _check_joints(self, given: Any, position: Values) -> None:
        joints = wire.numbers("robot_state.q", given, 7)[-1]
        distance = np.linalg.norm(self._flange.pose(joints)[:3] - position)
        if distance > MAX_JOINTS_DISAGREEMENT:
            raise PraxisError(
                f"the pose is {1000 * distance:.0f} mm from where robot_state.q puts it, and the "
                f"limit is {1000 * MAX_JOINTS_DISAGREEMENT:g}. Name its frame in `descriptor`"
            )

    def to_client(self, rows: Values) -> Values:
        rows, (base, tool) = rows.copy(), self._frame.transforms()
        for arm in self._rig.arms:
            flange = pose.pose_to_transform(rows[:, arm.pose])
            rows[:, arm.pose] = pose.transform_to_pose(base @ flange @ tool)
        return rows

    def command(self, row: Values) -> dict[str, Any]:
        command: dict[str, Any] = {}
        for arm, side in zip(self._rig.arms, self._sides, strict=True):
            place = row[arm.pose]
            flat = np.concatenate([place[:3], pose.rpy_to_matrix(place[3:]).ravel()], dtype="f4")
            command[f"robot_command{side}"] = {"type": "cartesian_pos", "pose": flat, **self._mode}
            command[f"target_grip{side}"] = float(row[arm.gripper])
        return command

    def row(self, command: Fields) -> Values:
        """The inverse of `command`."""
        row = np.empty(len(self._rig.value_names))
        for arm, side in zip(self._rig.arms, self._sides, strict=True):
            key, grip = f"robot_command{side}", f"target_grip{side}"
            target = command.get(key)
            flat = wire.numbers(key, target.get("pose") if isinstance(target, dict) else None, 12)
            row[arm.pose] = [*flat[0, :3], *pose.matrix_to_rpy(flat[0, 3:].reshape(3, 3))]
            row[arm.gripper] = wire.numbers(grip, command.get(grip), 1)[0, 0]
        return row

    def reply_fields(self, rows: Values, rate_hz: float) -> dict[str, Any]:
        return {}


class JointArm:
    """SO-101. A client's row is in degrees, and ends with the gripper's own reading."""

    state_keys = ("state",)

    def __init__(self, rig: Rig, closed: float, opened: float) -> None:
        if not abs(closed - opened) >= 1:
            raise PraxisError("grip_closed and grip_open must differ by 1 or more")
        self._names = list(rig.value_names)
        self._scale = np.array([*[180 / pi] * 5, closed - opened])
        self._offset = np.array([*[0.0] * 5, opened])
        self.meta = {"wire_commands": ["joints"], "grip_range": {"closed": closed, "open": opened}}

    def state(self, observation: Fields) -> Values:
        reading = wire.numbers("state", observation.get("state"), 6)[-1]
        if np.abs(reading[:5]).max() > MAX_DEGREES:
            raise PraxisError(f"a joint reads over {MAX_DEGREES:g}. Send `state` in degrees")
        state: Values = (reading - self._offset) / self._scale
        state[5] = state[5].clip(0, 1)
        return state

    def to_client(self, rows: Values) -> Values:
        return np.asarray(rows * self._scale + self._offset)

    def command(self, row: Values) -> dict[str, Any]:
        return {"joints": row.astype(np.float32)}

    def row(self, command: Fields) -> Values:
        row: Values = wire.numbers("joints", command.get("joints"), 6)[0]
        return row

    def reply_fields(self, rows: Values, rate_hz: float) -> dict[str, Any]:
        """The reply's extra keys, besides `result`."""
        times = np.arange(len(rows), dtype=np.float32) / np.float32(rate_hz)
        return {"actions": rows.astype(np.float32), "timestamps": times, "joint_names": self._names}


type Embodiment = PoseArms | JointArm
