"""A config against a bag or a graph."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from praxis_ros.doctor.arms import check_arms
from praxis_ros.doctor.cameras import check_cameras
from praxis_ros.doctor.findings import Finding, as_warning, error
from praxis_ros.doctor.samples import sounds_measured
from praxis_ros.doctor.scene import Scene
from praxis_ros.doctor.streams import check_camera_stamps, check_commands, check_faults, check_topic
from praxis_ros.doctor.watch import Watch
from praxis_ros.inputs import Frame, Inputs, Kind
from praxis_ros.replay.sources import CLOCK_TOPIC, topic_problem
from praxis_ros.settings import Settings
from praxis_ros.settings.rules import settings_warnings


class Examination(NamedTuple):
    findings: list[Finding]
    frames: dict[str, Frame]  # by view, for those that gave one
    camera_topics: dict[str, str]  # by view


def examine(
    scene: Scene, settings: Settings, views: Sequence[str], resolve: Callable[[str], str]
) -> Examination:
    inputs = Inputs(settings, views, resolve)
    findings, present = [], {}
    for name, kind in inputs.topics.items():
        if problem := topic_problem(inputs, name, scene.topics, scene.place):
            findings.append(error("topics", *problem))
        elif name in scene.topics and scene.topics[name].count:
            present[name] = kind

    watch = Watch(settings, inputs)
    if present:
        others = {
            name: Kind.JOINTS
            for name, topic in scene.topics.items()
            if topic.count and topic.type in Kind.JOINTS.types and sounds_measured(name)
            if name not in inputs.topics
        }
        watch.run(scene, present | others)
    limits = watch.last.joint_limits if watch.last else None
    findings += [as_warning("config", text) for text in settings_warnings(settings, limits)]
    for name, kind in present.items():
        findings += check_topic(scene, watch, name, kind)
    for name, topic in inputs.stops.topics.items():
        if topic.is_heartbeat and topic.heard is None:
            fix = "Start that device, or take the topic out of guard.heartbeat_topics"
            findings.append(error("topics", f"no heartbeat came on {name}", fix))
    if scene.is_live and settings.use_sim_time and not scene.publishers(CLOCK_TOPIC):
        text = f"use_sim_time is set, and nothing publishes {CLOCK_TOPIC}"
        findings.append(error("stamps", text, "Play the bag with --clock, or start the simulator"))
    camera_topics = {view: camera.topic for view, camera in inputs.cameras.items()}
    findings += check_camera_stamps(settings, watch, camera_topics)
    findings += check_faults(scene, watch)
    findings += check_arms(settings, watch)
    findings += check_cameras(settings.rig, watch.frames, camera_topics)
    if scene.is_live:
        findings += check_commands(scene, settings, resolve)
    return Examination(findings, watch.frames, camera_topics)
