"""The cell in a closed loop with the node's own inputs and controller, on simulated time."""

import itertools
from collections.abc import Iterator, Sequence
from types import SimpleNamespace

from praxis_ros.control import RATE_HZ, Controller, Tick, tick_time
from praxis_ros.inputs import SECOND, Inputs
from praxis_ros.rigs import pose
from praxis_ros.sim.cell import Cell
from praxis_ros.sim.model import ARM_JOINTS, FINGER_JOINTS, FINGER_OPEN

CAMERA_TOPICS = {"exterior": "exterior/image_raw", "wrist": "wrist/image_raw"}
JOINT_TOPIC = "joint_states"
JOINT_NAMES = [*ARM_JOINTS, *FINGER_JOINTS]
FIRST_TICK = SECOND  # ns; a stamp of zero would mean that there is none


def closed_loop(cell: Cell, controller: Controller, views: Sequence[str]) -> Iterator[Tick]:
    """Starts the controller and yields its ticks for ever. The cell moves on between them."""
    inputs = Inputs(controller.settings, views)
    controller.start()
    for number in itertools.count():
        now = tick_time(FIRST_TICK, number)
        for topic, message in _messages(cell, now):
            if f"/{topic}" in inputs.topics:
                inputs.receive(f"/{topic}", message, now)
        tick = controller.tick(now, inputs.read(now))
        row = tick.action.values if tick.action else tick.hold
        if row is not None and not controller.settings.dry_run:
            cell.target = pose.pose_to_transform(row[:6])
            cell.finger_target = FINGER_OPEN * (1 - row[6])
        yield tick
        cell.advance(1 / RATE_HZ)


def _messages(cell: Cell, now: int) -> Iterator[tuple[str, SimpleNamespace]]:
    stamp = SimpleNamespace(sec=now // SECOND, nanosec=now % SECOND)
    header = SimpleNamespace(stamp=stamp, frame_id="")
    position, velocity = cell.joints()
    joints = {"name": JOINT_NAMES, "position": position, "velocity": velocity, "effort": ()}
    yield JOINT_TOPIC, SimpleNamespace(header=header, **joints)
    for view, topic in CAMERA_TOPICS.items():
        frame = cell.camera_frame(view)
        layout = {"height": len(frame), "width": frame.shape[1], "step": frame.strides[0]}
        image = {"encoding": "rgb8", "is_bigendian": 0, "data": frame.ravel()}
        yield topic, SimpleNamespace(header=header, **layout, **image)
