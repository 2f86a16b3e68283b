"""A configured node's topics, files and policy, as the controller's environment."""

import dataclasses
import time
from collections.abc import Callable, Mapping
from concurrent.futures import wait
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from rclpy.node import Node

from praxis_ros.control import Controller, Stop
from praxis_ros.control.environment import Environment, PendingEncoding
from praxis_ros.control.events import Event, Phase
from praxis_ros.control.scheduler import request_stride
from praxis_ros.control.setup import dead_drivers, is_live, setup_blockers
from praxis_ros.errors import PraxisError
from praxis_ros.inference.endpoint import Description, Endpoint
from praxis_ros.inputs import Inputs, Kind, Reading, Values
from praxis_ros.outputs.received import ReceivedCommands
from praxis_ros.recording.files import RunFiles
from praxis_ros.ros.collision_loader import CollisionLoader
from praxis_ros.ros.event_log import EventLog
from praxis_ros.ros.live_view import LiveView
from praxis_ros.ros.log import Log
from praxis_ros.ros.process import set_realtime_priority
from praxis_ros.ros.publishers import Publishers
from praxis_ros.ros.subscriptions import Subscription, prepare_readers
from praxis_ros.settings import Settings
from praxis_ros.settings.files import check_rig


class Session(Environment):
    """Lives from the lifecycle's configure to its cleanup."""

    def __init__(
        self,
        node: Node,
        controller: Controller,
        settings: Settings,
        endpoint: Endpoint,
        *,
        log: Log,
        used_paths: set[Path],
        has_config: bool,
        interrupted: Callable[[], bool],
    ) -> None:
        """Loads the policy, and configures the controller. `used_paths` outlives the session."""
        self._node, self._controller, self.endpoint = node, controller, endpoint
        self._used_paths, self._has_config = used_paths, has_config
        self._last_command: Values | None = None  # of this episode, ours or a person's
        self._names: dict[str, str] = {}  # as configured, by resolved topic
        # A fast simulated clock could keep a real-time thread busy without a pause.
        priority = 0 if settings.use_sim_time else settings.realtime_priority
        with ExitStack() as resources:
            resources.callback(endpoint.close)
            self._collisions = CollisionLoader(log)
            resources.callback(self._collisions.thread.shutdown)
            policy = self.description.policy
            check_rig(settings.rig.name, policy.rig)
            self.description.task(settings.task)
            encoding = endpoint.prepare(settings.task)
            # Tried before the long load and created after it, so a failed launch leaves nothing.
            open_files = partial(
                RunFiles, settings, self.description, node.resolve_topic_name, used_paths
            )
            open_files().discard()
            self._inputs = Inputs(settings, policy.views, self._resolve, controller.stop_topics)
            self.subscriptions: dict[str, Subscription] = {}
            for topic, kind in self._inputs.topics.items():
                if kind is not Kind.STOP:  # the inbox listens to those at all times
                    self.subscriptions[topic] = Subscription(node, self._names[topic], kind)
                    resources.callback(self.subscriptions[topic].close)
            self.publishers = Publishers(node, settings, self._inputs.topics, priority)
            resources.callback(self.publishers.close)
            self._live_view = LiveView(node, policy)
            resources.callback(self._live_view.close)
            endpoint.load(lambda: self._while_loading(interrupted))
            while not wait([encoding], 0.1).done:
                if self._while_loading(interrupted):
                    raise PraxisError("interrupted while encoding the task")
            encoded = encoding.result()
            prepare_readers()
            self.files = open_files()
            used_paths |= self.files.paths
            self._resources = resources.pop_all()
        controller.configure(settings, endpoint, self, policy.seed, encoded)
        self._received = ReceivedCommands(settings, None)  # since the last takeover
        self.publishers.advertise(controller.taken_over)
        self._setup: tuple[object, list[Stop]] = None, []
        self._begin_recording()
        self.event_log = EventLog(log, self.description, settings)
        self.is_realtime = set_realtime_priority(priority)
        self._last_tick_at = time.monotonic()
        self.watch()

    @property
    def description(self) -> Description:
        return self.endpoint.description

    @property
    def clock_stands_still(self) -> bool:
        return time.monotonic() - self._last_tick_at > self._controller.settings.guard.max_tick_gap

    def watch(self) -> None:
        """What must go on even while simulated time stands still."""
        self.endpoint.health()
        for subscription in self.subscriptions.values():
            subscription.match_publishers()
        self.publishers.watch()
        if self._controller.settings.use_sim_time and self.clock_stands_still:
            self.publishers.halt()

    def close(self, reason: str) -> None:
        """Stop the arm, finish the files, and leave the controller unconfigured."""
        with self._resources:
            task, dry_run = self.task_name(self._controller.task), self._controller.settings.dry_run
            try:
                self._controller.cleanup(reason)
            finally:
                self.files.close(
                    torch_loaded=self.endpoint.health().torch_loaded,
                    synthetic_weights=self.description.synthetic,
                    bundle_digest=self.description.digest,
                    task=task,
                    dry_run=dry_run,
                )

    # The controller's environment

    def tick_now(self) -> None:
        """Every tick, regular or extra: read, decide, publish, record."""
        taken = [(topic, source.take_timed()) for topic, source in self.subscriptions.items()]
        now = self._node.get_clock().now().nanoseconds
        for topic, messages in taken:
            for message, waited in messages:
                self._inputs.receive(topic, message, now, waited)
        tick = self._controller.tick(now, self._inputs.read(now))
        self.publishers.publish(tick, [arm.chain for arm in self._inputs.arms])
        self.files.add_tick(tick, self._controller.task)
        settings, task = self._controller.settings, self.task_name(self._controller.task)
        self.event_log.tick(tick, settings, task)
        self._live_view.update(tick, settings, task)
        command = tick.action.values if tick.action else tick.command
        if command is not None or tick.begins or tick.stop is not None:
            self._last_command = command
        if tick.phase is Phase.STOPPED:
            self.endpoint.end()
        self._last_tick_at = time.monotonic()

    def on_event(self, event: Event) -> None:
        self.files.add_event(event)
        if event.name not in ("start", "mark"):
            self.publishers.halt()
        if event.name == "take_over":
            self._received = ReceivedCommands(self._controller.settings, self._last_command)

    def vetoes(self, reading: Reading, starting: bool) -> list[Stop]:
        settings, found = self._controller.settings, []
        if starting and is_live(settings):
            found += self.setup_blockers(reading.joint_limits) + dead_drivers(settings, reading)
            found += self.publishers.controller_blockers()
        if starting:
            found += self._collisions.start_blockers(settings, reading.urdfs)
        if starting and self.files.recorder is not None:
            found += self.files.recorder.start_blockers()
        if settings.guard.check_other_commands and not settings.dry_run:
            found += self.publishers.other_commanders(starting)
        return found

    def setup_blockers(self, joint_limits: Values | None) -> list[Stop]:
        """Kept until the settings or the limits change, since the rules may read a URDF file."""
        settings = self._controller.settings
        key = settings, None if joint_limits is None else joint_limits.tobytes()
        if self._setup[0] != key:
            facts = {"stand_in": self.description.stand_in, "has_config": self._has_config}
            self._setup = key, setup_blockers(settings, joint_limits, **facts)
        return self._setup[1]

    def person_command(self, now: int, reading: Reading) -> Values | None:
        return self._received.read(now, self.publishers.overheard(), reading.state)

    def revive_policy(self) -> None:
        self.endpoint.revive(self._controller.settings.guard.inference_timeout)
        self.endpoint.require_room(request_stride(self._controller.settings))

    def encode_task(self, text: str) -> PendingEncoding:
        return self.endpoint.prepare(text)

    def task_name(self, text: str) -> str:
        return self.description.task(text)

    def change_settings(self, settings: Settings, changes: Mapping[str, Any]) -> None:
        if changes.keys() & {"record", "record_limit_mb"}:
            self._switch_recording(settings, keeps_seed="seed" not in changes)
        self.publishers.follow(settings)
        self._inputs.follow(settings)
        self._inputs.stops.follow(settings.guard, self._node.resolve_topic_name)

    def _switch_recording(self, settings: Settings, keeps_seed: bool) -> None:
        controller, recorder = self._controller, None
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
        """Record the events that bring a replay's controller to the state of this one."""
        controller = self._controller
        if controller.encoding is not None:
            self.files.add_event(Event("set_task", controller.task, controller.encoding))
        if controller.taken_over:
            self.files.add_event(Event("take_over"))

    def _while_loading(self, interrupted: Callable[[], bool]) -> bool:
        self.publishers.watch()  # so that `autostart` already knows of another commander
        prepare_readers()  # while the policy loads, since it takes 0.2 s
        return interrupted()

    def _resolve(self, name: str) -> str:
        topic: str = self._node.resolve_topic_name(name)
        self._names[topic] = name
        return topic
