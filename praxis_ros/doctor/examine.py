"""Checks a config against a bag or a graph."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from praxis_ros.control.homing import homes_outside_limits
from praxis_ros.control.setup import dead_drivers, missing_collision_checks, setup_blockers
from praxis_ros.doctor.arms import check_arms
from praxis_ros.doctor.cameras import check_cameras
from praxis_ros.doctor.findings import Finding, error, warning
from praxis_ros.doctor.monitor import InputMonitor
from praxis_ros.doctor.streams import check_camera_stamps, check_commands, check_faults, check_topic
from praxis_ros.doctor.survey import is_state_topic
from praxis_ros.doctor.topic_source import TopicSource
from praxis_ros.inputs import Frame, Inputs, Kind, Values
from praxis_ros.replay.sources import CLOCK_TOPIC, topic_problem
from praxis_ros.settings import Settings
from praxis_ros.settings.rules import Severity, find_problems

HOME_FIX = "Choose a home within the limits, or widen them"


class Examination(NamedTuple):
    findings: list[Finding]
    frames: dict[str, Frame]  # by view, for those that gave one
    camera_topics: dict[str, str]  # by view


def check_config(settings: Settings, joint_limits: Values | None = None) -> list[Finding]:
    """Errors are what the node would refuse a start or the move home for."""
    refusals = setup_blockers(settings, joint_limits, stand_in=False, has_config=True)
    problems = find_problems(settings, Severity.WARNING, joint_limits, live=bool(refusals))
    return [
        *(error("config", stop.message, stop.fix) for stop in refusals),
        *(
            error("config", f"{group}.home would be refused: {stop.message}", HOME_FIX)
            for group, stop in homes_outside_limits(settings, joint_limits)
        ),
        *(warning("config", message, fix) for message, fix in problems),
    ]


def examine(
    source: TopicSource, settings: Settings, views: Sequence[str], resolve: Callable[[str], str]
) -> Examination:
    inputs = Inputs(settings, views, resolve)
    findings, present = [], {}
    for name, kind in inputs.topics.items():
        if problem := topic_problem(inputs, name, source.topics, source.place):
            findings.append(error("topics", *problem))
        elif name in source.topics and source.topics[name].count:
            present[name] = kind

    monitor = InputMonitor(settings, inputs)
    if present:
        others = {
            name: Kind.JOINTS
            for name, topic in source.topics.items()
            if topic.count and topic.type in Kind.JOINTS.types and is_state_topic(name)
            if name not in inputs.topics
        }
        monitor.run(source, present | others)
    findings += check_config(settings, monitor.last.joint_limits if monitor.last else None)
    if monitor.last and (missing := missing_collision_checks(settings, monitor.last.urdfs)):
        stop, refuses = missing
        findings.append((error if refuses else warning)("config", stop.message, stop.fix))
    for name, kind in present.items():
        findings += check_topic(source, monitor, name, kind)
    for name, topic in inputs.stops.topics.items():
        if topic.is_heartbeat and topic.heard is None:
            fix = "Start that device, or take the topic out of guard.heartbeat_topics"
            findings.append(error("topics", f"no heartbeat came on {name}", fix))
    if source.is_live and settings.use_sim_time and not source.publishers(CLOCK_TOPIC):
        text = f"use_sim_time is set, and nothing publishes {CLOCK_TOPIC}"
        findings.append(error("stamps", text, "Play the bag with --clock, or start the simulator"))
    camera_topics = {view: camera.topic for view, camera in inputs.cameras.items()}
    findings += check_camera_stamps(settings, monitor, camera_topics)
    findings += check_faults(source, monitor)
    findings += check_arms(settings, monitor)
    findings += check_cameras(settings.rig, monitor.frames, camera_topics)
    if source.is_live:
        dead = dead_drivers(settings, monitor.last) if monitor.last else []
        findings += (error("inputs", stop.message, stop.fix) for stop in dead)
        findings += check_commands(source, settings, resolve)
    return Examination(findings, monitor.frames, camera_topics)
