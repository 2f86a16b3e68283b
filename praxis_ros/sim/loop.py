"""The cell in a closed loop with the node's own inputs and controller, on simulated time."""

import itertools
from collections.abc import Iterator, Sequence
from types import SimpleNamespace

from praxis_ros.control import RATE_HZ, Controller, Tick, tick_time
from praxis_ros.inputs import SECOND, Inputs
from praxis_ros.outputs.builder import MessageBuilder
from praxis_ros.rigs import pose
from praxis_ros.sim.cell import Cell
from praxis_ros.sim.model import FINGER_OPEN, urdf

CAMERA_TOPICS = {"exterior": "exterior/image_raw", "wrist": "wrist/image_raw"}
JOINT_TOPIC, DESCRIPTION_TOPIC = "joint_states", "robot_description"
FIRST_TICK = SECOND  # ns; a stamp of zero would mean that there is none


class Loop:
    """What the node's topics do: the cell's messages go in, and the commands come out."""

    def __init__(self, cell: Cell, controller: Controller, views: Sequence[str]) -> None:
        self._cell, self._controller, settings = cell, controller, controller.settings
        self._inputs = Inputs(settings, views)
        self._builder = MessageBuilder(settings, lambda _, /, **fields: SimpleNamespace(**fields))
        self._receive(DESCRIPTION_TOPIC, SimpleNamespace(data=urdf(cell.robot)), FIRST_TICK)

    def tick(self, now: int) -> Tick:
        cell = self._cell
        for topic, message in _messages(cell, now):
            self._receive(topic, message, now)
        tick = self._controller.tick(now, self._inputs.read(now))
        if (row := tick.sent) is not None and not self._controller.settings.dry_run:
            if cell.robot.is_stiff:
                cell.command(self._builder.commands(tick)[0].message, now / SECOND)
            cell.target = pose.pose_to_transform(row[:6])
            cell.finger_target = FINGER_OPEN * (1 - row[6])
        return tick

    def __iter__(self) -> Iterator[Tick]:
        """Starts the controller and yields its ticks for ever. The cell moves on between them."""
        self._controller.start()
        for number in itertools.count():
            yield self.tick(tick_time(FIRST_TICK, number))
            self._cell.advance(1 / RATE_HZ)

    def _receive(self, topic: str, message: SimpleNamespace, now: int) -> None:
        if f"/{topic}" in self._inputs.topics:
            self._inputs.receive(f"/{topic}", message, now)


def _messages(cell: Cell, now: int) -> Iterator[tuple[str, SimpleNamespace]]:
    stamp = SimpleNamespace(sec=now // SECOND, nanosec=now % SECOND)
    header = SimpleNamespace(stamp=stamp, frame_id="")
    position, velocity = cell.joints()
    joints = {"name": cell.joint_names, "position": position, "velocity": velocity, "effort": ()}
    yield JOINT_TOPIC, SimpleNamespace(header=header, **joints)
    for view, topic in CAMERA_TOPICS.items():
        frame = cell.camera_frame(view)
        layout = {"height": len(frame), "width": frame.shape[1], "step": frame.strides[0]}
        image = {"encoding": "rgb8", "is_bigendian": 0, "data": frame.ravel()}
        yield topic, SimpleNamespace(header=header, **layout, **image)
