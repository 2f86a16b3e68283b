"""Drafts a config from the topics and joints that a bag or a graph has."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from praxis_ros.doctor.scene import Scene
from praxis_ros.doctor.watch import JointRanges
from praxis_ros.errors import PraxisError
from praxis_ros.inputs import Kind, decode_image
from praxis_ros.replay.feed import Choices
from praxis_ros.rigs import Arm, Rig, kinematics
from praxis_ros.settings import Settings, dump_settings, make_settings
from praxis_ros.settings.parameters import arm_groups

# Words in a topic's name that speak for a word in a view's name.
VIEW_WORDS = {
    "wrist": "wrist|hand|gripper|eye_in|ee_",
    "exterior": "exterior|external|scene|front|side|top|overhead|base|third",
    "top": "top|head|overhead|high|scene|exterior",
    "left": "left",
    "right": "right",
}
GRIPPER = re.compile("finger|gripper|knuckle|jaw", re.IGNORECASE)
COMMANDED = re.compile("target|command|cmd|goal|desired|leader|teleop|gello", re.IGNORECASE)
# A joint's name -> its positions when open and when closed.
KNOWN_GRIPPERS = {
    re.compile(r"(fr3|panda|fer).*finger_joint\d"): (0.04, 0.0),
    re.compile("robotiq_85_left_knuckle_joint"): (0.0, 0.7929),
}
FRANKA_JOINT = re.compile(r"(.*(?:fr3|panda|fer)\w*?_)joint1")
MAX_SAMPLED_TOPICS = 64


class Samples:
    """The first message of every topic that could be an input, and all joints' ranges."""

    def __init__(self, scene: Scene, namespace: str) -> None:
        kinds = {
            name: _kind(name, topic.type) for name, topic in scene.topics.items() if topic.count
        }
        # Where the node's namespace has topics of a kind, the others are another robot's.
        inside = {name for name in kinds if name.startswith(f"/{namespace.strip('/')}/")}
        covered = {kinds[name] for name in inside}
        self.kinds = {
            name: kind
            for name, kind in sorted(kinds.items())
            if kind and (name in inside or kind not in covered)
        }
        self.first: dict[str, Any] = {}
        self.joints = JointRanges()
        sampled = dict(list(self.kinds.items())[:MAX_SAMPLED_TOPICS])
        for _, topic, message in scene.listen(sampled, use_sim_time=False) if sampled else ():
            self.first.setdefault(topic, message)
            if self.kinds[topic] is Kind.JOINTS and not COMMANDED.search(topic):
                self.joints.add(topic, message)

    def of(self, kind: Kind) -> list[str]:
        return [name for name in self.kinds if name in self.first and self.kinds[name] is kind]


class Draft:
    def __init__(self, scene: Scene, rig: Rig, views: Sequence[str], choices: Choices) -> None:
        self._scene, self._rig = scene, rig
        self._samples = Samples(scene, choices.namespace)
        self._values: dict[str, object] = {"rig": rig.name}
        self.guesses: list[str] = []  # for the user to check
        self._cameras(views)
        for group, layout in zip(arm_groups(rig), rig.arms, strict=True):
            self._values |= {f"{group}.{name}": value for name, value in self._arm(group, layout)}
        self.guesses.append("The guard's limits, the workspace and the commands are defaults.")
        self.settings: Settings = make_settings({**self._values, **choices.overrides})

    def text(self) -> str:
        # Names come from the bag, and a line break in one must not end its comment.
        notes = "".join(f"#  - {' '.join(guess.split())}\n" for guess in self.guesses)
        head = (
            f"# Drafted by `praxis doctor` from {self._scene.place}. Check before moving an arm:\n"
        )
        return head + notes + dump_settings(self.settings)

    def _cameras(self, views: Sequence[str]) -> None:
        in_colour = {}
        for topic in self._samples.of(Kind.IMAGE):
            try:
                in_colour[topic] = bool(
                    np.ptp(decode_image(self._samples.first[topic]), axis=2).any()
                )
            except PraxisError:
                continue  # a depth image, or an encoding that the node would refuse
        free = [t for t in in_colour if t.removesuffix("/compressed") not in in_colour.keys() - {t}]

        def fit(view: str, topic: str) -> tuple[float, bool]:
            words = view.split("_")
            said = [word for word in VIEW_WORDS if re.search(VIEW_WORDS[word], topic.lower())]
            score = sum(1 if word in words else -0.5 * (word == "wrist") for word in said)
            return score + (view in topic), in_colour[topic]

        unassigned = list(views)
        while unassigned and free:
            pairs = ((view, topic) for view in unassigned for topic in free)
            view, topic = max(pairs, key=lambda pair: fit(*pair))
            self._values[f"cameras.{view}.topic"] = topic
            unassigned.remove(view)
            free.remove(topic)
        self.guesses += [f"No usable camera was found for the {view} view." for view in unassigned]
        unused = f" Unused cameras: {', '.join(free)}." if free else ""
        self.guesses.append(f"Cameras were matched to views by name: look at the canvas.{unused}")

    def _arm(self, group: str, layout: Arm) -> Iterator[tuple[str, object]]:
        side = layout.name if len(self._rig.arms) > 1 else ""
        heard: dict[str, tuple[str, tuple[float, float]]] = {}  # topic and range by joint
        # A topic with more joints first: it is the merged one, and makes the others needless.
        for topic, ranges in sorted(
            self._samples.joints.by_topic.items(), key=lambda t: -len(t[1])
        ):
            for name, span in ranges.items():
                if side in topic or name.startswith(side):
                    heard.setdefault(name, (topic, span))
        names = sorted(heard, key=self._joint_order)
        gripper = next((name for name in names if GRIPPER.search(name)), None)
        joints = [name for name in names if not GRIPPER.search(name)]
        count = None if layout.joints is None else layout.joints.stop - layout.joints.start
        if count is not None and len(joints) < count:
            raise PraxisError(
                f"{self._scene.place} has {len(joints)} arm joints, and the rig {self._rig.name} "
                f"has {count}. Start the arm's driver, or give another --rig."
            )
        joints = joints[:count]
        if gripper is None:
            self.guesses.append(f"No gripper joint was found: set {group}.gripper.joint.")
        else:
            yield from self._gripper(group, gripper, heard[gripper][1])
        if joints:
            yield "joints", joints
        if used := [heard[name][0] for name in (*joints, gripper) if name in heard]:
            yield "joint_topics", list(dict.fromkeys(used))
        if side:
            yield "command.topic", f"{side}/target_pose"
            yield "gripper.topic", f"{side}/target_gripper"
        if count is None:
            yield from self._pose(group, side, joints)
            return
        yield from (("command.type", "joint_positions"), ("gripper.type", "with_arm"))
        yield "command.topic", "forward_position_controller/commands"
        if described := dict(self._description(joints)):
            yield from described.items()
        else:
            yield "pose.source", "none"
            yield "joint_min", [round(heard[name][1][0] - 0.1, 3) for name in joints]
            yield "joint_max", [round(heard[name][1][1] + 0.1, 3) for name in joints]
            self.guesses.append(
                f"{group}.joint_min and joint_max are the range seen, plus 0.1 rad."
            )

    def _joint_order(self, name: str) -> tuple[int, list[int]]:
        """The rig's own order for names that it knows, else by the numbers in the name."""
        known = [index for index, value in enumerate(self._rig.value_names) if name.endswith(value)]
        known = known if self._rig.arms[0].joints is not None else []
        return (known[0] if known else 99), [
            int(number) for number in re.findall(r"\d+", name)[-1:]
        ]

    def _gripper(
        self, group: str, name: str, span: tuple[float, float]
    ) -> Iterator[tuple[str, object]]:
        ends = next((ends for known, ends in KNOWN_GRIPPERS.items() if known.search(name)), None)
        if ends is None:
            low, high = round(span[0], 4), round(span[1], 4)
            ends = (high if high > low else low + 1, low)
            self.guesses.append(f"{group}.gripper.open and closed are a guess, and may be swapped.")
        yield from (("gripper.joint", name), ("gripper.open", ends[0]), ("gripper.closed", ends[1]))

    def _pose(self, group: str, side: str, joints: list[str]) -> Iterator[tuple[str, object]]:
        franka = next(filter(None, map(FRANKA_JOINT.fullmatch, joints)), None)
        poses = [t for t in self._samples.of(Kind.POSE) if side in t and not COMMANDED.search(t)]
        if franka is not None:
            yield "joints", [f"{franka[1]}joint{number}" for number in range(1, 8)]
            yield from (("base_frame", f"{franka[1]}link0"), ("tool_frame", f"{franka[1]}link8"))
            return
        if described := dict(self._description(joints)):
            yield from described.items()
        elif poses:
            yield from (("pose.source", "topic"), ("pose.topic", poses[0]), ("tool_frame", "tool"))
            yield "base_frame", self._samples.first[poses[0]].header.frame_id or "base_link"
        else:
            yield from (("pose.source", "tf"), ("base_frame", "base_link"), ("tool_frame", "tool0"))
        self.guesses.append(
            f"{group}.base_frame and tool_frame are a guess. The policy needs the flange: if the "
            f"tool frame is further out, set {group}.pose.offset."
        )

    def _description(self, joints: list[str]) -> Iterator[tuple[str, object]]:
        """The settings for a URDF on a topic, if one has these joints in one chain."""
        for topic in self._samples.of(Kind.DESCRIPTION):
            try:
                model = kinematics.parse_urdf(self._samples.first[topic].data)
                parents = [model.joints[name].parent for name in joints]
                children = [model.joints[name].child for name in joints]
                chains = (model.chain(base, tool) for base in parents for tool in children)
                chain = max(chains, key=lambda chain: len(chain.joint_names))
            except (PraxisError, KeyError, ValueError):
                continue
            if set(chain.joint_names) == set(joints):
                yield from (("pose.source", "description"), ("pose.description_topic", topic))
                yield from (("base_frame", chain.base_frame), ("tool_frame", chain.tool_frame))
                yield "joints", list(chain.joint_names)
                return


def _kind(name: str, type_name: str) -> Kind | None:
    if type_name in Kind.DESCRIPTION.types:
        return Kind.DESCRIPTION if name.endswith("robot_description") else None
    kinds: Mapping[str, Kind] = {
        key: kind for kind in (Kind.IMAGE, Kind.JOINTS, Kind.POSE) for key in kind.types
    }
    return kinds.get(type_name)
