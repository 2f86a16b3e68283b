"""Which joints a draft takes for an arm and its gripper, and from which topics."""

import re
from collections.abc import Mapping

from praxis_ros.doctor.findings import Finding, warning
from praxis_ros.doctor.survey import Span, TopicSurvey, is_stale
from praxis_ros.rigs import Arm, Rig
from praxis_ros.rigs.grippers import SO101_JAW, known_gripper

GRIPPER = re.compile("finger|gripper|knuckle|jaw|drive_joint", re.IGNORECASE)
# Without a URDF, only its name tells that a joint mimics another.
MIMIC = re.compile(r"mimic|inner|outer|tip|pad|right_(finger|knuckle)|finger_?(joint)?_?2")
OPEN_AT_ZERO = re.compile(r"knuckle|robotiq|finger_joint$")
YAM_JOINTS = 6  # its fingers are only numbered: joint7 and joint8
SO101_RANGE = -0.175, 1.745  # rad; of the jaw in so101_new_calib.urdf


class ArmJoints:
    def __init__(self, survey: TopicSurvey, rig: Rig, group: str, layout: Arm) -> None:
        self._survey, self._rig, self._group = survey, rig, group
        self.warnings: list[Finding] = []
        self.topics: dict[str, str] = {}  # by joint
        self.spans: dict[str, Span] = {}
        for topic, spans in self._sources(layout.name if len(rig.arms) > 1 else ""):
            for name, span in spans.items():
                if name not in self.spans or is_stale(self.spans[name], span):
                    self.topics[name], self.spans[name] = topic, span
        models = survey.models().values()
        mimics = {name for model in models for name, joint in model.joints.items() if joint.mimic}
        names = [name for name in self.spans if name not in mimics and "mimic" not in name]
        fingers = [name for name in names if GRIPPER.search(name)]
        fingers.sort(key=lambda name: (not known_gripper(rig.name, name), bool(MIMIC.search(name))))
        joints = self._ordered([name for name in names if name not in fingers], layout)
        count = YAM_JOINTS if rig.name == "yam" else layout.joint_count
        self.joints, further = joints[:count], joints[len(joints[:count]) :]
        self.gripper = next(iter(fingers + further), None)
        if not fingers:
            text = f"the gripper's joint is a guess: {self.gripper}"
            self._warn(text if further else "no gripper joint was found", "gripper.joint")

    def travel(self, name: str) -> Span:
        """The gripper's positions when open and when closed."""
        low, high = self.spans[name]
        known = known_gripper(self._rig.name, name)
        if known and known is not SO101_JAW and _is_within((low, high), (known.open, known.closed)):
            return known.open, known.closed
        low, high = round(low, 4), round(high, 4)
        first = self._survey.joints.starts[self.topics[name], name]
        if self._rig.name == "so101" and _is_within((low, high), SO101_RANGE):
            ends = SO101_JAW.open, SO101_JAW.closed
            reason = "as in training, for the radians of so101_new_calib.urdf"
        elif low == high:
            ends, reason = (low, 0.0 if low else 1.0), "it never moved, and was taken to be open"
        elif OPEN_AT_ZERO.search(name):
            ends, reason = (low, high), "the range seen; such a joint is open at its low end"
        elif self._rig.name == "so101":  # it rests closed, so its first position tells nothing
            ends, reason = (high, low), "the range seen; an SO-101 is open at its high end"
        else:
            ends = (low, high) if first - low < high - first else (high, low)
            reason = "the range seen; it was taken to be open at first"
        self._warn(
            f"{self._group}.gripper.open and closed are a guess, and may be swapped: {name} at "
            f"{ends[0]:g} and {ends[1]:g} ({reason})",
            "gripper.open and closed, after you have opened and closed the gripper",
        )
        return ends

    def _sources(self, side: str) -> list[tuple[str, Mapping[str, Span]]]:
        """The best topic first: one without stale joints, a driver's own, with most joints."""
        found = {
            topic: {name: span for name, span in spans.items() if side in topic or side in name}
            for topic, spans in self._survey.joints.by_topic.items()
            if not self._survey.joints.holds_only_efforts(topic)
        }

        def rank(topic: str) -> tuple[bool, bool, int, bool, str]:
            stale = any(
                is_stale(span, others.get(name, span))
                for name, span in found[topic].items()
                for others in found.values()
            )
            is_merged = any(
                spans and spans.keys() < found[topic].keys() for spans in found.values()
            )
            return stale, is_merged, -len(found[topic]), "joint_states" not in topic, topic

        return [(topic, found[topic]) for topic in sorted(found, key=rank)]

    def _ordered(self, names: list[str], layout: Arm) -> list[str]:
        """As published, unless the names give the order: broadcasters may sort them."""
        if layout.joints is not None:
            usual = self._rig.value_names[layout.joints]
            known = [name for value in usual for name in names if value in name.lower()]
            if len(known) == len(usual):
                return known + [name for name in names if name not in known]
        numbers = {name: re.findall(r"\d{1,9}", name) for name in names}
        if all(numbers.values()):
            return sorted(names, key=lambda name: int(numbers[name][-1]))
        if layout.joints is not None and not self._survey.models():
            text = f"the joints' order is a guess: as published, {', '.join(names)}"
            self._warn(text, "joints from base to tool, as the controller lists them")
        return names

    def _warn(self, text: str, setting: str) -> None:
        self.warnings.append(warning("draft", text, f"Set {self._group}.{setting}"))


def _is_within(span: Span, ends: Span) -> bool:
    slack = 0.1 * abs(ends[0] - ends[1])
    return min(ends) - slack <= span[0] and span[1] <= max(ends) + slack
