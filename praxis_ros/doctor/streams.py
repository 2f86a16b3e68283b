"""Checks on topics: types, QoS, rates and stamps, and who listens to the commands."""

from collections.abc import Callable, Iterator, Mapping

from praxis_ros.control import RATE_HZ, Cause
from praxis_ros.control.setup import is_live
from praxis_ros.doctor.findings import Finding, error, ok, warning
from praxis_ros.doctor.monitor import InputMonitor
from praxis_ros.doctor.topic_source import TopicSource
from praxis_ros.inputs import OTHER_CLOCK, SECOND, Kind
from praxis_ros.outputs import MessageBuilder
from praxis_ros.recording.writer import make_message
from praxis_ros.replay.sources import OTHER_CLOCK_FIX
from praxis_ros.settings import NODE_NAME, Settings

SUBJECTS = {Cause.OTHER_CLOCK: "stamps", Cause.STALE_INPUT: "rates"}
FIXES = {
    Cause.STALE_INPUT: "Raise the driver's rate or cut its delay; failing that, raise that limit",
    Cause.STOP_TOPIC: "Publish false on it",
}
LATE_STAMP = 0.15 * SECOND  # more than exposure, transfer and encoding take
LARGE_MESSAGE_BYTES = 256 * 1024  # beyond the default UDP buffers, best effort loses most


def check_topic(
    source: TopicSource, monitor: InputMonitor, name: str, kind: Kind
) -> Iterator[Finding]:
    """For a topic that exists and has a right type."""
    traffic, offers = monitor.traffic.get(name), source.publishers(name)
    if kind.latched and offers and not any(offer.latched for offer in offers):
        yield warning(
            "qos",
            f"{name} is volatile, so a node that starts later misses it",
            "Publish it with transient-local durability, as robot_state_publisher does",
        )
    if traffic is None:
        if not kind.optional:
            fix = "Check that its driver is running, and the firewall between the machines"
            fix = fix if source.is_live else "Examine more of the bag, or record it again"
            yield error("topics", f"no readable message came on {name}", fix)
        return
    if kind.latched or kind is Kind.STOP:
        yield ok("topics", f"{name}: {source.topics[name].type}")
        return

    if traffic.count == 1:
        yield error("rates", f"only one message came on {name}", "Check that its driver streams")
        return

    rate = source.rate_hz(name) or traffic.rate_hz
    delay = traffic.total_delay / traffic.count
    text = f"{name}: {source.topics[name].type}, {rate:.1f} Hz"
    text += f", longest gap {traffic.longest_gap / 1e6:.0f} ms"
    if kind is not Kind.TF and abs(delay) < OTHER_CLOCK:
        text += f", stamps {1000 * delay / SECOND:.0f} ms old"
    if offers:
        text += ", reliable" if all(offer.reliable for offer in offers) else ", best effort"
    yield ok("topics", text)
    if rate < 0.95 * RATE_HZ:
        yield warning(
            "rates",
            f"{name} runs at {rate:.1f} Hz, so the policy's {RATE_HZ} Hz history repeats samples",
            f"Set its driver to {RATE_HZ} Hz or more",
        )
    if any(offer.node.endswith("/joint_state_publisher") for offer in offers):
        text = f"{name} comes from joint_state_publisher, which repeats a dead driver's last values"
        yield warning("topics", text, "Set joint_topics to the drivers' own topics")
    if kind in (Kind.IMAGE, Kind.POSE):  # joints and TF may come from several publishers
        if traffic.backward_stamps:
            yield warning(
                "stamps",
                f"the stamps of {name} went backwards {traffic.backward_stamps} times",
                "Check for a second publisher, and that the driver's clock is not being stepped",
            )
        if source.is_live and len(offers) > 1:
            nodes = ", ".join(offer.node for offer in offers)
            yield error(
                "topics", f"{name} has {len(offers)} publishers: {nodes}", "Stop all but one"
            )
    large = kind is Kind.IMAGE and len(traffic.newest.data) > LARGE_MESSAGE_BYTES
    if large and not all(offer.reliable for offer in offers):
        yield warning(
            "qos",
            f"{name} sends large images best effort, which can lose most of them",
            "Set the driver's reliability to reliable, or use its compressed topic",
        )


def check_camera_stamps(
    settings: Settings, monitor: InputMonitor, topics: Mapping[str, str]
) -> Iterator[Finding]:
    """A delay that passes now may not pass at the driver's next launch. `topics` is by view."""
    for view, name in topics.items():
        traffic = monitor.traffic.get(name)
        if traffic is None or not (settings.guard.use_stamps and settings.cameras[view].use_stamps):
            continue
        if LATE_STAMP < (delay := traffic.total_delay / traffic.count) < OTHER_CLOCK:
            yield warning(
                "stamps",
                f"{name} is stamped {delay / SECOND:.2f} s before it arrives; usb_cam 0.8.1 does "
                "that to fresh frames, by up to 1 s and differently at each launch",
                f"If the frames are not really late, set cameras.{view}.use_stamps to false",
            )


def check_faults(source: TopicSource, monitor: InputMonitor) -> Iterator[Finding]:
    """What would have stopped the arm."""
    for fault in monitor.faults.values():
        stop = fault.stop
        fix = stop.fix or FIXES.get(stop.cause, "Check the driver that publishes it")
        if stop.cause is Cause.OTHER_CLOCK and not source.is_live:
            is_camera = stop.setting != "guard.use_stamps"
            fix = OTHER_CLOCK_FIX + (
                f" ({stop.setting} for this camera alone)" if is_camera else ""
            )
        share = f"{fault.ticks} of {monitor.ticks} ticks, first at {fault.seconds:.1f} s"
        yield error(
            SUBJECTS.get(stop.cause, "inputs"), f"{stop.message} ({share})", fix.rstrip(".")
        )


def check_commands(
    source: TopicSource, settings: Settings, resolve: Callable[[str], str]
) -> Iterator[Finding]:
    """On a live graph: would the commands reach a controller?"""
    refusal = error if is_live(settings) else warning  # the node would refuse a start
    for arm in settings.arms.values():
        for stop in source.controller_blockers(arm, resolve):
            yield refusal("commands", stop.message, stop.fix or "Check that it is running")
    for configured, type_name in MessageBuilder(settings, make_message).command_topics().items():
        name = resolve(configured)
        listeners = [s for s in source.subscribers(name) if s.node != resolve(NODE_NAME)]
        if not listeners:
            others = [
                topic
                for topic, found in source.topics.items()
                if found.type == type_name and source.subscribers(topic)
            ]
            hint = f"; {type_name} is listened for on {', '.join(others[:8])}" if others else ""
            fix = f"Start the controller, or change the topic in the config{hint}"
            yield refusal("commands", f"nothing listens on {name}", fix)
        for listener in listeners:
            if listener.type != type_name:
                text = f"{listener.node} expects {listener.type} on {name}, not {type_name}"
                yield error("commands", text, "Change command.type or gripper.type in the config")
            elif listener.latched:
                text = f"{listener.node} asks for transient-local durability on {name}"
                yield error("qos", text, "Make it volatile: commands are never latched")
            else:
                yield ok("commands", f"{listener.node} listens on {name}")
        if others := [p.node for p in source.publishers(name) if p.node != resolve(NODE_NAME)]:
            yield warning(
                "commands",
                f"{', '.join(others)} also publishes on {name}",
                "Stop it before the policy starts; CRISP ignores all targets while there are two",
            )
