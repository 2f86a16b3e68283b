"""The cell's drivers as a ROS node, on the default topics."""

import array
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import cv2
import numpy as np
import rclpy
from geometry_msgs.msg import PoseStamped
from rclpy.executors import SingleThreadedExecutor
from rclpy.signals import SignalHandlerOptions
from rclpy.time import Time
from sensor_msgs.msg import Image, JointState
from std_msgs.msg import Float64

from praxis_ros.errors import PraxisError
from praxis_ros.inputs import SECOND
from praxis_ros.inputs.memory import reuse_frame_memory
from praxis_ros.inputs.transforms import to_transform
from praxis_ros.sim.cell import CAMERA_SIZE, CONTROL_HZ, Cell
from praxis_ros.sim.loop import CAMERA_TOPICS, JOINT_NAMES, JOINT_TOPIC

CAMERA_HZ = 30
LONGEST_STEP = 0.1  # s; the rest of a longer stall is not simulated, so that the cell catches up
CALLBACKS_PER_STEP = 4

type Job = Callable[[int], None]  # takes the time in ns


class Drivers:
    """Add parts, then `run`. Everything happens on the caller's thread."""

    def __init__(self, node: Any, cell: Cell) -> None:
        self.node, self.cell = node, cell
        self.jobs: list[tuple[float, Job]] = []  # each with its rate in Hz
        self.unplugged: set[str] = set()  # cameras that send nothing
        self.targets = 0  # how many valid pose targets have arrived

    def add_arm(self, hz: float = CONTROL_HZ) -> None:
        node, cell = self.node, self.cell
        executor, moved = SingleThreadedExecutor(), 0
        executor.add_node(node)
        node.create_subscription(PoseStamped, "target_pose", self._set_target, 1)
        node.create_subscription(Float64, "target_gripper", self._set_finger, 1)
        publisher = node.create_publisher(JointState, JOINT_TOPIC, 10)
        state = JointState(name=JOINT_NAMES)

        def move(now: int) -> None:
            nonlocal moved
            for _ in range(CALLBACKS_PER_STEP):
                executor.spin_once(timeout_sec=0)
            cell.advance(min(max(now - moved, 0) / SECOND, LONGEST_STEP))
            moved = now
            state.position, state.velocity = (values.tolist() for values in cell.joints())

        def publish(now: int) -> None:
            state.header.stamp = Time(nanoseconds=now).to_msg()
            publisher.publish(state)

        self.jobs += [(CONTROL_HZ, move), (hz, publish)]

    def add_camera(
        self, view: str, hz: float = CAMERA_HZ, height: int = CAMERA_SIZE[0], always: bool = True
    ) -> None:
        """`bgra8`, as DROID's ZED cameras send. Unless `always`, only while subscribed to."""
        cell, width = self.cell, height * 16 // 9
        image = Image(height=height, width=width, step=width * 4, encoding="bgra8")
        image.header.frame_id = f"{view}_camera"
        image.data = array.array("B", bytes(height * width * 4))
        pixels = np.frombuffer(image.data, np.uint8).reshape(height, width, 4)
        publisher = self.node.create_publisher(Image, f"{view}/image_raw", 2)

        def publish(now: int) -> None:
            if view not in self.unplugged and (always or publisher.get_subscription_count()):
                frame = cell.camera_frame(view) if always else cell.draw(view, (height, width))
                bgra = cv2.cvtColor(frame, cv2.COLOR_RGB2BGRA)
                cv2.resize(bgra, (width, height), pixels, interpolation=cv2.INTER_NEAREST)
                image.header.stamp = Time(nanoseconds=now).to_msg()
                publisher.publish(image)

        self.jobs.append((hz, publish))

    def add_droid_cell(self) -> None:
        """The arm and both of the policy's cameras, at their default rates."""
        self.add_arm()
        for view in CAMERA_TOPICS:
            self.add_camera(view)

    def run(self, until: Callable[[], bool] = bool) -> None:
        """Call each job at its rate."""
        due = [time.monotonic()] * len(self.jobs)
        while not until():
            index = due.index(min(due))
            time.sleep(max(due[index] - time.monotonic(), 0))
            hz, job = self.jobs[index]
            job(time.time_ns())
            due[index] = max(due[index] + 1 / hz, time.monotonic() - 0.02)

    def _set_target(self, message: Any) -> None:
        try:
            target = to_transform(message.pose.position, message.pose.orientation, "target_pose")
        except PraxisError as error:
            self._ignore(str(error))
            return
        if message.header.frame_id not in ("", "fr3_link0"):
            self._ignore(f"target_pose is in {message.header.frame_id}, and not in fr3_link0")
        elif not np.abs(target).max() < 100:
            self._ignore("target_pose is not finite, or not in metres")
        else:
            self.cell.target, self.targets = target, self.targets + 1

    def _set_finger(self, message: Any) -> None:
        if math.isfinite(message.data):
            self.cell.finger_target = message.data
        else:
            self._ignore("target_gripper is not finite")

    def _ignore(self, reason: str) -> None:
        self.node.get_logger().warning(f"a command is ignored: {reason}", throttle_duration_sec=5)


@contextmanager
def open_drivers(name: str, namespace: str, seed: int) -> Iterator[Drivers]:
    cv2.setNumThreads(1)
    reuse_frame_memory()
    rclpy.init(args=[], signal_handler_options=SignalHandlerOptions.NO)
    node = rclpy.create_node(name, namespace=namespace)
    try:
        yield Drivers(node, Cell(seed))
    finally:
        node.destroy_node()
        rclpy.shutdown()
