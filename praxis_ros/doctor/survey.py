"""Samples every topic of a bag or a graph that could be an input, for a draft config."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import cv2
import numpy as np

from praxis_ros.doctor.monitor import JointRanges
from praxis_ros.doctor.topic_source import TopicSource
from praxis_ros.errors import PraxisError
from praxis_ros.inputs import SECOND, Kind, decode_image
from praxis_ros.inputs.reading import Damaged, OtherPublisher
from praxis_ros.rigs import kinematics

COMMANDED = re.compile("target|command|cmd|goal|desired|leader|teleop|gello", re.IGNORECASE)
TORQUES = re.compile(r"(torque|effort|wrench|(?<![a-z])tau)[^/]*$", re.IGNORECASE)
MAX_SAMPLED_TOPICS = 64
MAX_THUMBNAILS = 20  # of each camera, half a second apart

Span = tuple[float, float]  # a joint's lowest and highest position


class TopicSurvey:
    """The first message of every topic, all joints' ranges, and how much each image moves."""

    def __init__(self, source: TopicSource, namespace: str) -> None:
        kinds = {
            name: _kind(name, topic.type) for name, topic in source.topics.items() if topic.count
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
        self._thumbnails: dict[str, list[Any]] = {}
        self._due: dict[str, int] = {}
        sampled = dict(list(self.kinds.items())[:MAX_SAMPLED_TOPICS])
        for time, topic, message in source.listen(sampled, use_sim_time=False) if sampled else ():
            if isinstance(message, Damaged | OtherPublisher):
                continue
            self.first.setdefault(topic, message)
            if self.kinds[topic] is Kind.JOINTS and is_state_topic(topic):
                self.joints.add(topic, message)
            elif self.kinds[topic] is Kind.IMAGE and time >= self._due.get(topic, time):
                self._add_thumbnail(time, topic, message)

    def of(self, kind: Kind) -> list[str]:
        return [name for name in self.kinds if name in self.first and self.kinds[name] is kind]

    def cameras(self) -> dict[str, bool]:
        """The topics whose images decode, and whether each is in colour."""
        found = sorted((topic, small) for topic, small in self._thumbnails.items() if small)
        return {topic: bool(np.ptp(small[-1], axis=2).any()) for topic, small in found}

    def motion(self, topic: str) -> float:
        """The median pixel's change: small for a fixed camera, and large for a wrist camera."""
        steps = np.abs(np.diff(np.array(self._thumbnails[topic], float), axis=0))
        return float(np.median(steps, axis=(1, 2, 3)).mean()) if len(steps) else 0.0

    def models(self) -> dict[str, kinematics.RobotModel]:
        found = {}
        for topic in self.of(Kind.DESCRIPTION):
            with suppress(PraxisError):
                found[topic] = kinematics.parse_urdf(self.first[topic].data)
        return found

    def _add_thumbnail(self, time: int, topic: str, message: Any) -> None:
        kept = self._thumbnails.setdefault(topic, [])
        self._due[topic] = time + SECOND // 2
        if len(kept) < MAX_THUMBNAILS:
            with suppress(PraxisError):  # a depth image, or one that the node would refuse
                frame = decode_image(message)
                kept.append(cv2.resize(frame, (32, 18), interpolation=cv2.INTER_AREA))


def is_state_topic(topic: str) -> bool:
    return not (COMMANDED.search(topic) or TORQUES.search(topic))


def is_stale(span: Span, other: Span) -> bool:
    """Whether one topic holds a joint still, or at a default of 0, while another does not."""
    return span[0] == span[1] and span != other and (other[0] < other[1] or span[0] == 0)


def _kind(name: str, type_name: str) -> Kind | None:
    if type_name in Kind.DESCRIPTION.types:
        return Kind.DESCRIPTION if name.endswith("robot_description") else None
    kinds: Mapping[str, Kind] = {
        key: kind for kind in (Kind.IMAGE, Kind.JOINTS, Kind.POSE) for key in kind.types
    }
    return kinds.get(type_name)
