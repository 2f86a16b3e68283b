"""Drafts a config from the topics and joints that a bag or a graph has."""

import itertools
import math
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress

from praxis_ros.doctor.draft_cameras import match_cameras
from praxis_ros.doctor.draft_controllers import ArmControllers
from praxis_ros.doctor.draft_joints import ArmJoints
from praxis_ros.doctor.findings import warning
from praxis_ros.doctor.survey import COMMANDED, TopicSurvey
from praxis_ros.doctor.topic_source import TopicSource
from praxis_ros.errors import PraxisError
from praxis_ros.inputs import Kind
from praxis_ros.replay.feed import SettingsOptions
from praxis_ros.rigs import Arm, Rig, yam
from praxis_ros.rigs.grippers import known_gripper
from praxis_ros.rigs.kinematics import Chain, RobotModel
from praxis_ros.settings import Settings, dump_settings, make_settings
from praxis_ros.settings.declaration import NO_OFFSET, ArmSettings
from praxis_ros.settings.mistakes import FULL_TURN
from praxis_ros.settings.parameters import arm_groups

FRANKA_JOINT = re.compile(r"(.*(?:fr3|panda|fer)\w*?_)joint1")
# A URDF's usual names for the base, and for the flange with z along the tool.
BASE_LINK = re.compile(r"(base_link|link_base|link0)$")
FLANGE_LINK = re.compile(r"(tool0|link_eef|link8|end_effector_link)$")
# These cannot be inferred from topics, so a draft lists them even at their defaults.
TO_EDIT = ("command.type", "command.topic", "gripper.type", "gripper.topic")
TO_EDIT_FOR_POSES = ("workspace_min", "workspace_max", "base_offset", "command.offset")
TO_EDIT_FOR_SOLVED = ("workspace_min", "workspace_max", "base_offset", "table_height")
FLOOR = "The workspace's floor must be the table's height plus the length of the gripper."
TABLE = "Set table_height, then lower the workspace's floor to it, so that the fingers can slide."
FRANKA_HAND_TOPIC = re.compile(r"(.*franka_gripper)/joint_states")
SO101_ACCELERATION = 30.0  # rad/s², as in config/so101.yaml
# As in config/droid.yaml, which gives the reasons.
FRANKA_HAND_ACTION = {"type": "action", "open": 0.039, "binary": True, "min_interval": 1.0}
TO_CHECK = ("joints", "joint_topics", "gripper.joint", "gripper.open", "gripper.closed")


class Draft:
    def __init__(
        self, source: TopicSource, rig: Rig, views: Sequence[str], options: SettingsOptions
    ) -> None:
        self._source, self._rig, self._namespace = source, rig, options.namespace
        self._survey = TopicSurvey(source, options.namespace)
        cameras, self.warnings = match_cameras(self._survey, views)
        values: dict[str, object] = {f"cameras.{view}.topic": cameras[view] for view in cameras}
        self._to_edit: list[str] = []
        self._shown = [f"cameras.{view}.topic" for view in views]
        for group, layout in zip(arm_groups(rig), rig.arms, strict=True):
            values |= {f"{group}.{name}": value for name, value in self._arm(group, layout)}
            is_pose = layout.joints is None
            names = TO_EDIT + TO_EDIT_FOR_POSES * is_pose
            if is_pose and f"{group}.command.type" in values:
                names = TO_EDIT[2:] * (f"{group}.gripper.type" not in values) + TO_EDIT_FOR_SOLVED
            self._to_edit += [f"{group}.{name}" for name in names]
            shown = TO_CHECK + ("pose.source", "pose.offset") * is_pose
            self._shown += [f"{group}.{name}" for name in shown]
            self._to_edit.append("guard.max_speed" if is_pose else "guard.max_joint_speed")
        self._shown += [*values, *self._to_edit]
        self.settings: Settings = make_settings({"rig": rig.name, **values, **options.overrides})
        for group, arm, layout in self.settings.arm_layouts:
            if layout.joints is not None and not arm.joint_offsets:
                text = f"{group}.joint_offsets is unknown, and a driver's zero is seldom LeRobot's"
                fix = "Run `praxis doctor --calibration FILE` on LeRobot's calibration of this arm"
                self.warnings.append(warning("draft", text, fix))

    @property
    def guesses(self) -> list[str]:
        """For the user to check."""
        has_table = any(name.endswith("table_height") for name in self._to_edit)
        return [
            *(f"{guess.text}. {guess.fix}." for guess in self.warnings),
            "Look at the canvas: a camera's name can mislead.",
            *[TABLE if has_table else FLOOR] * any(arm.joints is None for arm in self._rig.arms),
            f"Edit these, which no topic tells: {', '.join(dict.fromkeys(self._to_edit))}.",
        ]

    def text(self) -> str:
        # Names come from the bag, and a line break in one must not end its comment.
        notes = "".join(f"#  - {repr(guess)[1:-1]}\n" for guess in self.guesses)
        head = (
            f"# Drafted by `praxis doctor` from {self._source.place}. Check before moving an arm:\n"
        )
        return head + notes + dump_settings(self.settings, self._shown)

    def _arm(self, group: str, layout: Arm) -> Iterator[tuple[str, object]]:
        side = layout.name if len(self._rig.arms) > 1 else ""
        found = ArmJoints(self._survey, self._rig, group, layout)
        joints, gripper = found.joints, found.gripper
        count = layout.joint_count
        if count is not None and len(joints) < count:
            raise PraxisError(
                f"{self._source.place} has {len(joints)} arm joints, and the rig {self._rig.name} "
                f"has {count}. Start the arm's driver, or give another --rig."
            )
        if gripper is not None:
            yield "gripper.joint", gripper
            yield from zip(("gripper.open", "gripper.closed"), found.travel(gripper), strict=True)
        self.warnings += found.warnings
        if joints:
            yield "joints", joints
        if used := [found.topics[name] for name in (*joints, gripper) if name]:
            yield "joint_topics", list(dict.fromkeys(used))
        if side:
            yield "command.topic", f"{side}/target_pose"
            yield "gripper.topic", f"{side}/target_gripper"
        if count is None:
            controllers = ArmControllers(self._source, self._namespace, group, side)
            # Joint commands need the URDF, for inverse kinematics.
            frames = dict(self._description(joints, side)) if len(joints) >= 6 else {}
            command = dict(controllers.joint_command()) if frames else {}
            frames = dict(self._pose(group, side, joints)) | (frames if command else {})
            yield from (frames | command).items()
            yield from controllers.gripper_action()
            self.warnings += controllers.warnings
            if gripper is not None:
                yield from self._known_gripper(gripper, found.topics[gripper])
            if self._rig.name == "yam":
                yield from self._yam(group, side, str(frames["tool_frame"]), bool(command))
            return
        yield from (("command.type", "joint_positions"), ("gripper.type", "with_arm"))
        yield "command.max_joint_acceleration", SO101_ACCELERATION
        yield "command.topic", "forward_position_controller/commands"
        if described := dict(self._description(joints, side)):
            yield from described.items()
        else:
            yield "pose.source", "none"
            spans = [found.spans[name] for name in joints]
            if max(abs(end) for span in spans for end in span) > FULL_TURN:
                spans = [(-math.pi, math.pi)] * count  # degrees, which the checks then report
            yield "joint_min", [round(low - 0.1, 3) for low, _ in spans]
            yield "joint_max", [round(high + 0.1, 3) for _, high in spans]
            text = f"{group}.joint_min and joint_max are a guess: the range seen, plus 0.1 rad"
            self.warnings.append(warning("draft", text, "Set them to the arm's own limits"))

    def _known_gripper(self, joint: str, topic: str) -> Iterator[tuple[str, object]]:
        if known := known_gripper(self._rig.name, joint):
            yield "workspace_min", [*ArmSettings.workspace_min[:2], known.floor]
            yield "finger_length", known.length
        if server := FRANKA_HAND_TOPIC.fullmatch(topic):
            yield "gripper.topic", f"{server[1]}/gripper_action"
            yield from ((f"gripper.{name}", value) for name, value in FRANKA_HAND_ACTION.items())

    def _yam(self, group: str, side: str, tool: str, solved: bool) -> Iterator[tuple[str, object]]:
        yield "base_offset", [*yam.BASES[side], 0.0, 0.0, 0.0]
        text = f"{group}.base_offset is a guess: the arm's place in training"
        self.warnings.append(warning("draft", text, "Set its y to half your bases' distance"))
        if tool.endswith("gripper"):
            yield "pose.offset", yam.I2RT_WRIST
            yield "command.offset", NO_OFFSET if solved else yam.I2RT_WRIST

    def _pose(self, group: str, side: str, joints: list[str]) -> Iterator[tuple[str, object]]:
        franka = next(filter(None, map(FRANKA_JOINT.fullmatch, joints)), None)
        poses = [t for t in self._survey.of(Kind.POSE) if side in t and not COMMANDED.search(t)]
        if franka is not None:
            yield "joints", [f"{franka[1]}joint{number}" for number in range(1, 8)]
            yield from (("base_frame", f"{franka[1]}link0"), ("tool_frame", f"{franka[1]}link8"))
            return
        if described := dict(self._description(joints, side)):
            yield from described.items()
            if self._rig.name == "droid" and FLANGE_LINK.search(str(described["tool_frame"])):
                return
        elif poses:
            yield from (("pose.source", "topic"), ("pose.topic", poses[0]), ("tool_frame", "tool"))
            yield "base_frame", self._survey.first[poses[0]].header.frame_id or "base_link"
        else:
            yield from (("pose.source", "tf"), ("base_frame", "base_link"), ("tool_frame", "tool0"))
        needed = "grasp site" if self._rig.name == "yam" else "flange"
        text = f"{group}.base_frame and tool_frame are a guess, and the policy needs the {needed}"
        fix = f"Check them; if the tool frame is another, set {group}.pose.offset"
        self.warnings.append(warning("draft", text, fix))

    def _description(self, joints: list[str], side: str) -> Iterator[tuple[str, object]]:
        """The settings for a URDF on a topic, if one has these joints in one chain."""
        models = self._survey.models().items()
        for topic, model in sorted(models, key=lambda item: side not in item[0]):
            try:
                parents = [model.joints[name].parent for name in joints]
                children = [model.joints[name].child for name in joints]
                chains = (model.chain(base, tool) for base in parents for tool in children)
                chain = max(chains, key=lambda chain: len(chain.joint_names))
            except (PraxisError, KeyError, ValueError):
                continue
            if set(chain.joint_names) == set(joints):
                yield from (("pose.source", "description"), ("pose.description_topic", topic))
                if self._rig.name == "droid":
                    chain = _between_usual_links(model, chain)
                yield from (("base_frame", chain.base_frame), ("tool_frame", chain.tool_frame))
                yield "joints", list(chain.joint_names)
                return


def _between_usual_links(model: RobotModel, chain: Chain) -> Chain:
    """A UR's joints begin at base_link_inertia, which is turned by 180°, and end before tool0."""
    bases = [*filter(BASE_LINK.search, model.links)][:8]
    tools = [*filter(FLANGE_LINK.search, model.links)][:8]
    for base, tool in itertools.product([*bases, chain.base_frame], [*tools, chain.tool_frame]):
        with suppress(PraxisError):
            if (found := model.chain(base, tool)).joint_names == chain.joint_names:
                return found
    return chain
