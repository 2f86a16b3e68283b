"""The controller's inputs at each tick, from a bag or from a recording that is played as one."""

import dataclasses
import difflib
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from praxis_ros.bags import Bag, Message, RawMessage, Topic
from praxis_ros.bundle.manifest import PolicySettings
from praxis_ros.control import PERIOD
from praxis_ros.control.events import Event
from praxis_ros.errors import PraxisError
from praxis_ros.inputs import SECOND, Inputs, Kind, Reading, resolve_at_root
from praxis_ros.inputs.joint_layouts import JointLayouts
from praxis_ros.inputs.reading import Damaged
from praxis_ros.policy.canvas import Canvas
from praxis_ros.recording.reader import Recording
from praxis_ros.settings import Settings

# After this long without a message every input is stale under any config, so ticks skip ahead.
LONGEST_GAP = 6 * SECOND
MAX_WAITING = 256  # messages
MAX_LISTED_TOPICS = 12
OTHER_CLOCK_FIX = (
    "If the bag has /clock, set use_sim_time; if it was converted or recorded a second time, "
    "set guard.use_stamps to false"
)
CLOCK_TOPIC, CLOCK_TYPE = "/clock", "rosgraph_msgs/msg/Clock"
SETTING_FOR = {
    Kind.IMAGE: "cameras.{view}.topic",
    Kind.JOINTS: "the arm's joint_topics",
    Kind.POSE: "the arm's pose.topic",
    Kind.FORCE: "the arm's force_topic",
    Kind.TF: "another pose.source for the arm",
    Kind.STATIC_TF: "another pose.source for the arm",
    Kind.DESCRIPTION: "the arm's pose.description_topic or pose.urdf",
    Kind.STOP: "guard.stop_topic",
}


class TickInput(NamedTuple):
    time: int  # ns
    reading: Reading
    calls: tuple[Event, ...] = ()  # to make first


def resolver(namespace: str) -> Callable[[str], str]:
    """How a node in that namespace resolves a topic's name."""
    prefix = f"/{namespace.strip('/')}".rstrip("/")
    return lambda name: name if name.startswith("/") else prefix + resolve_at_root(name)


def topic_problem(
    inputs: Inputs, name: str, topics: Mapping[str, Topic], place: str
) -> tuple[str, str] | None:
    """What is wrong with a configured topic in a bag or a graph, and the fix."""
    kind, found = inputs.topics[name], topics.get(name)
    view = next((view for view, camera in inputs.cameras.items() if camera.topic == name), "")
    setting = SETTING_FOR[kind].format(view=view)
    if found is None or not found.count:
        if kind.optional:
            return None
        problem = f"{place} has {'nothing published on' if found else 'no topic'} {name}"
    elif found.type not in kind.types:
        problem = f"{name} is {found.type or 'of no known type'}, not {' or '.join(kind.types)}"
    elif found.encoding not in ("cdr", "ros1"):
        return f"{name} is stored as {found.encoding}", "Record it with `ros2 bag record`"
    else:
        return None
    others = [key for key, topic in topics.items() if topic.type in kind.types and topic.count]
    if not others:
        types = " or ".join(kind.types)
        word = ", or" if kind in (Kind.TF, Kind.STATIC_TF) else " and"
        return f"{problem}, and no topic of type {types}", f"Provide one{word} set {setting}"
    nearest = difflib.get_close_matches(name, others, MAX_LISTED_TOPICS, cutoff=0)
    more = f" and {len(others) - len(nearest)} more" if len(others) > len(nearest) else ""
    return problem, f"Set {setting}; of the right type are {', '.join(nearest)}{more}"


class BagSource:
    """A bag's messages through the node's own `Inputs`, on the bag's clock."""

    def __init__(
        self, bag: Bag, settings: Settings, views: Sequence[str], resolve: Callable[[str], str]
    ) -> None:
        self._bag, self._use_sim_time = bag, settings.use_sim_time
        self._layouts = defaultdict[str, JointLayouts](JointLayouts)  # by topic
        self._images = Counter[str]()
        self.inputs = Inputs(settings, views, resolve)
        if not any(topic.count for topic in bag.topics.values()):
            raise PraxisError(f"{bag.path} holds no messages. {_warnings(bag)}Give another bag.")
        problems = [
            f"\n  {found[0]}. {found[1]}."
            for name in self.inputs.topics
            if (found := topic_problem(self.inputs, name, bag.topics, "the bag"))
        ]
        if problems:
            raise PraxisError(
                f"{bag.path} does not fit the config. {_warnings(bag)}"
                f"`praxis doctor --bag BAG --draft YAML` drafts one that does.{''.join(problems)}"
            )

    def tick_inputs(self) -> Iterator[TickInput]:
        messages = timed_messages(self._bag, self.inputs.topics, self._use_sim_time)
        required = [name for name, kind in self.inputs.topics.items() if not kind.optional]
        decode = partial(decode_input, self._bag)
        return tick_through(messages, self.inputs, required, decode, self._queue)

    def _queue(self, raw: RawMessage) -> Hashable:
        """Keep the newest messages, as the node does: two images, to detect a second publisher."""
        kind = self.inputs.topics[raw.topic]
        if kind is Kind.IMAGE:
            self._images[raw.topic] += 1
            return raw.topic, self._images[raw.topic] % 2
        is_cdr = self._bag.topics[raw.topic].encoding == "cdr"
        if kind is not Kind.JOINTS or not is_cdr or callable(raw.data):
            return None
        key = self._layouts[raw.topic].key(bytes(raw.data))
        return key and (raw.topic, key)


def decode_input(bag: Bag, raw: RawMessage) -> Any:
    message = bag.decode(raw)
    return Damaged(bag.topics[raw.topic].type) if message is None else message


def timed_messages(bag: Bag, topics: Collection[str], use_sim_time: bool) -> Iterator[RawMessage]:
    """With `use_sim_time` and a recorded `/clock`, a message's time is that clock's."""
    clock = bag.topics.get(CLOCK_TOPIC)
    if not (use_sim_time and clock and clock.count and clock.type == CLOCK_TYPE):
        yield from bag.raw_messages(topics)
        return
    now = 0
    for raw in bag.raw_messages([*topics, CLOCK_TOPIC]):
        if raw.topic != CLOCK_TOPIC:
            yield raw._replace(time_ns=now)
        elif (message := bag.decode(raw)) is not None:
            now = message.clock.sec * SECOND + message.clock.nanosec


def tick_through[Item: (Message, RawMessage)](
    messages: Iterable[Item],
    inputs: Inputs,
    required: Collection[str],
    decode: Callable[[Item], Any],
    queue: Callable[[Item], Hashable] = lambda _: None,
) -> Iterator[TickInput]:
    """Ticks begin once every required topic has had a message. Each gets those up to its time.

    Of the messages for which `queue` gives the same key, only the last before a tick is decoded.
    """
    waiting: dict[Hashable, Item] = {}  # in order of arrival

    def deliver() -> None:
        for item in waiting.values():
            if (value := decode(item)) is not None:
                inputs.receive(item.topic, value, item.time_ns)
        waiting.clear()

    missing = set(required)
    due: int | None = None
    last = 0
    for number, item in enumerate(messages):
        time = item.time_ns
        if due is not None and time < last:
            due = time
        while due is not None and due < time:
            deliver()
            yield TickInput(due, inputs.read(due))
            due = due + PERIOD if due - last < LONGEST_GAP else time
        last = time
        key = queue(item) or number
        waiting.pop(key, None)
        waiting[key] = item
        if len(waiting) > MAX_WAITING:
            deliver()
        missing.discard(item.topic)
        if due is None and not missing:
            due = time
    deliver()
    if due is not None and due - last < PERIOD // 2:
        yield TickInput(due, inputs.read(due))


def recorded_tick_inputs(recording: Recording, *, follow_tasks: bool) -> Iterator[TickInput]:
    """The ticks at which the policy drove the arm, with its resets and changes of task."""
    followed = ("reset", "set_task") if follow_tasks else ("reset",)
    calls: list[Event] = []
    running = False
    for entry in recording.entries():
        # Without the encoding of a sentence, which only the recorded weights can read.
        calls += [Event(call.name, call.argument) for call in entry.calls if call.name in followed]
        if changes := entry.tick.changes.keys() - {"record", "record_limit_mb", "seed"}:
            names = ", ".join(sorted(changes))
            recording.bag.warn(f"the live run changed {names}; only an exact replay follows that")
        was_running = running
        running = bool(entry.tick.reading.frames) and not entry.tick.taken_over
        if running:
            yield TickInput(entry.tick.time, entry.tick.reading, tuple(calls))
            calls.clear()
        elif was_running:
            calls.append(Event("stop", "the policy did not have the arm before this"))


def with_tiles(tick_inputs: Iterable[TickInput], policy: PolicySettings) -> Iterator[TickInput]:
    """Each frame resized once, for both the policy and the report. Tiles are not resized again."""
    canvas = Canvas(policy)
    for tick_input in tick_inputs:
        given = tick_input.reading.frames
        frames = {view: given[view] for view in policy.views if view in given}
        for view, frame in frames.items():
            with suppress(PraxisError):  # the policy will refuse such a frame itself
                frames[view] = canvas.tile(frame)
        yield tick_input._replace(reading=dataclasses.replace(tick_input.reading, frames=frames))


def _warnings(bag: Bag) -> str:
    return "".join(f"Note that {warning}. " for warning in bag.warnings[:3])
