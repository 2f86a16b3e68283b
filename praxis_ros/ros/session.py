"""All that exists between the lifecycle's configure and its cleanup."""

import dataclasses
import time
from collections.abc import Callable, Mapping
from concurrent.futures import wait
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from rclpy.node import Node

from praxis_ros.control import Controller, Phase, Stop, Tick
from praxis_ros.errors import PraxisError
from praxis_ros.inference.endpoint import Description, Endpoint
from praxis_ros.inputs import Inputs, Kind, Reading, Values
from praxis_ros.inputs.stops import StopTopics
from praxis_ros.outputs.received import ReceivedCommands
from praxis_ros.recording.files import RunFiles
from praxis_ros.recording.journal import Call
from praxis_ros.ros.next_task import NextTask
from praxis_ros.ros.publishers import Publishers
from praxis_ros.ros.subscriptions import Subscription, prepare_readers
from praxis_ros.ros.tuning import set_realtime_priority
from praxis_ros.settings import Settings, flatten
from praxis_ros.settings.changes import can_change, changed
from praxis_ros.settings.files import check_rig


class Session:
    def __init__(
        self,
        node: Node,
        settings: Settings,
        endpoint: Endpoint,
        *,
        stops: StopTopics,
        used_paths: set[Path],
        interrupted: Callable[[], bool],
    ) -> None:
        """`stops` and `used_paths` are the node's, and outlive the session."""
        self._node, self.settings = node, settings
        self.endpoint, self.next_task = endpoint, NextTask(endpoint)
        self.last_tick: Tick | None = None
        self._last_tick_at = time.monotonic()
        self._used_paths = used_paths
        self._last_action: Values | None = None  # of this episode
        self._received: ReceivedCommands | None = None  # since the last takeover
        self.heard: set[str] = set()  # topics
        self._names: dict[str, str] = {}  # as configured, by resolved topic
        with ExitStack() as resources:
            resources.callback(endpoint.close)
            check_rig(settings.rig.name, self.description.policy.rig)
            self.description.task(settings.task)
            encoding = endpoint.prepare(settings.task)
            # Tried before the long load and created after it, so a failed launch leaves nothing.
            open_files = partial(
                RunFiles, settings, self.description, node.resolve_topic_name, used_paths
            )
            open_files().discard()
            self.inputs = Inputs(settings, self.description.policy.views, self._resolve, stops)
            self.subscriptions: dict[str, Subscription] = {}
            for topic, kind in self.inputs.topics.items():
                if kind is not Kind.STOP:  # the node listens to those at all times
                    self.subscriptions[topic] = Subscription(node, self._names[topic], kind)
                    resources.callback(self.subscriptions[topic].close)
            self.publishers = Publishers(node, settings, self.inputs.topics)
            resources.callback(lambda: self.publishers.close())
            endpoint.load(lambda: self._loading(interrupted))
            while not wait([encoding], 0.1).done:
                if self._loading(interrupted):
                    raise PraxisError("interrupted while encoding the task")
            prepare_readers()

            self.controller = Controller(
                settings, endpoint, bundle_seed=self.description.policy.seed
            )
            self.controller.set_task(settings.task, encoding.result())
            self.watch()
            self.files = open_files()
            used_paths |= self.files.paths
            self._begin_recording()
            resources.callback(self._close_files)
            self._resources = resources.pop_all()
        # A fast simulated clock could keep a real-time thread busy without a pause.
        priority = 0 if settings.use_sim_time else settings.realtime_priority
        self.is_realtime = set_realtime_priority(priority)
        self._last_tick_at = time.monotonic()

    @property
    def description(self) -> Description:
        return self.endpoint.description

    @property
    def task(self) -> str:
        return self.description.task(self.controller.task)

    def read(self) -> tuple[int, Reading]:
        """A tick's time and inputs."""
        taken = [(topic, source.take_timed()) for topic, source in self.subscriptions.items()]
        now = self._node.get_clock().now().nanoseconds
        for topic, messages in taken:
            for message, waited in messages:
                self.heard.add(topic)
                self.inputs.receive(topic, message, now, waited)
        return now, self.inputs.read(now)

    def publish(self, tick: Tick) -> None:
        self.publishers.publish(tick, [arm.chain for arm in self.inputs.arms])
        self.files.add_tick(tick, self.controller.task)
        if tick.action is not None or tick.begins or tick.stop is not None:
            self._last_action = tick.action.values if tick.action else None
        self.last_tick, self._last_tick_at = tick, time.monotonic()

    @property
    def clock_stands_still(self) -> bool:
        return time.monotonic() - self._last_tick_at > self.settings.guard.max_tick_gap

    def watch(self) -> None:
        """What must go on even while simulated time stands still."""
        self.endpoint.health()
        for subscription in self.subscriptions.values():
            subscription.match_publishers()
        self.publishers.watch()
        if self.settings.use_sim_time and self.clock_stands_still:
            self.publishers.halt()

    def other_commander(self) -> Stop | None:
        if not self.settings.guard.check_other_commands:
            return None
        return self.publishers.other_commander()

    def person_command(self, now: int, reading: Reading) -> Values | None:
        controller = self.controller
        if self._received and (controller.taken_over or controller.phase is Phase.TAKEN_OVER):
            return self._received.read(now, self.publishers.overheard(), reading.state)
        return None

    def apply(self, call: Call) -> None:
        """The one way to the controller between ticks, so that a recording misses no call."""
        call.apply(self.controller)
        self.files.add_call(call)
        if call.name not in ("start", "mark"):
            self.publishers.halt()
        if call.name == "take_over":
            self._received = ReceivedCommands(self.settings, self._last_action)
        if call.name in ("take_over", "hand_back"):
            self.publishers.give_way(self.controller.taken_over)

    def changes_in(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Those that are new. Refuses what a configured node cannot follow."""
        now, is_stopped = flatten(self.settings), self.controller.phase is Phase.STOPPED
        changes = {name: value for name, value in values.items() if value != now[name]}
        if fixed := [name for name in changes if not can_change(name)]:
            raise PraxisError(
                f"{fixed[0]} is read at configure. Clean the node up first, or relaunch"
            )
        if changes and not is_stopped:
            raise PraxisError(f"stop the node before changing {', '.join(changes)}")
        if "seed" in values and is_stopped:  # also the same seed, which `seed_step` has left
            changes["seed"] = values["seed"]
        return changes

    def change(self, changes: dict[str, Any]) -> None:
        """All of them, or none."""
        settings, publishers = changed(self.settings, changes), self.publishers
        with ExitStack() as on_failure:
            if "dry_run" in changes:
                publishers = Publishers(self._node, settings, self.inputs.topics)
                on_failure.callback(publishers.close)
            if changes.keys() & {"record", "record_limit_mb"}:
                self._switch_recording(settings, keeps_seed="seed" not in changes)
            on_failure.pop_all()
        self.apply(Call("set", settings=changes))
        if publishers is not self.publishers:
            self.publishers.close()
            publishers.give_way(self.controller.taken_over)
        self.settings, self.publishers = settings, publishers
        publishers.follow(settings)
        self.inputs.follow(settings)
        self.inputs.stops.follow(settings.guard, self._node.resolve_topic_name)

    def close(self) -> None:
        self._resources.close()

    def _switch_recording(self, settings: Settings, keeps_seed: bool) -> None:
        controller, recorder = self.controller, None
        if settings.record:
            seed = controller.next_seed if keeps_seed else None
            recorder = self.files.open_recorder(
                dataclasses.replace(
                    settings, task=controller.task, seed=settings.seed if seed is None else seed
                ),
                self.description,
                self._node.resolve_topic_name,
                self._used_paths,
                controller.episode,
            )
            self._used_paths.add(recorder.path)
        self.files.record_with(recorder)
        self._begin_recording()

    def _begin_recording(self) -> None:
        """The calls that bring a replay's controller to where this one is."""
        if self.controller.encoding is not None:
            self.files.add_call(Call("set_task", self.controller.task, self.controller.encoding))
        if self.controller.taken_over:
            self.files.add_call(Call("take_over"))

    def _loading(self, interrupted: Callable[[], bool]) -> bool:
        self.publishers.watch()  # so that `autostart` already knows of another commander
        prepare_readers()  # beside the load, if there is one to wait for
        return interrupted()

    def _resolve(self, name: str) -> str:
        topic: str = self._node.resolve_topic_name(name)
        self._names[topic] = name
        return topic

    def _close_files(self) -> None:
        self.files.close(
            torch_loaded=self.endpoint.health().torch_loaded,
            synthetic_weights=self.description.synthetic,
            bundle_digest=self.description.digest,
            task=self.task,
            dry_run=self.settings.dry_run,
        )
