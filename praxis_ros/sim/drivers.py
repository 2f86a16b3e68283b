"""A cell's drivers as a ROS node, on the topics of its shipped config."""

import array
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import cv2
import numpy as np
import rclpy
from geometry_msgs.msg import Point, Pose, PoseArray, Quaternion
from rcl_interfaces.msg import SetParametersResult
from rclpy.executors import SingleThreadedExecutor
from rclpy.qos import DurabilityPolicy, QoSProfile
from rclpy.signals import SignalHandlerOptions
from rclpy.time import Time
from sensor_msgs.msg import Image, JointState
from std_msgs.msg import Float64, String

from praxis_ros.errors import PraxisError
from praxis_ros.inputs import SECOND
from praxis_ros.inputs.memory import reuse_frame_memory
from praxis_ros.outputs.messages import COMMAND_TYPES
from praxis_ros.rigs import pose
from praxis_ros.ros.interfaces import interface
from praxis_ros.settings.declaration import ArmSettings
from praxis_ros.sim.cell import CONTROL_HZ, Cell
from praxis_ros.sim.kinematic import KinematicArm, KinematicCell
from praxis_ros.sim.model import urdf
from praxis_ros.sim.scene import COLOURS, SEEDS

CAMERA_HZ, TRUTH_HZ = 30, 15
LONGEST_STEP = 0.1  # s; the rest of a longer stall is not simulated, so that the cell catches up
CALLBACKS_PER_STEP = 4
LATCHED = QoSProfile(depth=1, durability=DurabilityPolicy.TRANSIENT_LOCAL)

type Job = Callable[[int], None]  # takes the time in ns


class Drivers[C: (Cell, KinematicCell)]:
    """Add parts, then `run`. Everything happens on the caller's thread."""

    def __init__(self, node: Any, cell: C) -> None:
        self.node = node
        self.cell: C = cell
        self.jobs: list[tuple[float, Job]] = []  # each with its rate in Hz
        self.unplugged: set[str] = set()  # cameras that send nothing
        self.targets = 0  # how many valid commands for an arm have arrived

    def add_arms(self, hz: float = CONTROL_HZ) -> None:
        executor, moved = SingleThreadedExecutor(), 0
        executor.add_node(self.node)

        def move(now: int) -> None:
            nonlocal moved
            for _ in range(CALLBACKS_PER_STEP):
                executor.spin_once(timeout_sec=0)
            self.cell.advance(min(max(now - moved, 0) / SECOND, LONGEST_STEP))
            moved = now

        self.jobs.append((CONTROL_HZ, move))
        cell: Cell | KinematicCell = self.cell
        arms: Sequence[Cell | KinematicArm] = [cell] if isinstance(cell, Cell) else cell.arms
        for arm, settings in zip(arms, self.cell.settings.arms.values(), strict=True):
            self._add_arm(arm, settings, hz)

    def _add_arm(self, arm: Cell | KinematicArm, settings: ArmSettings, hz: float) -> None:
        node, command, gripper = self.node, settings.command, settings.gripper

        def take_command(message: Any) -> None:
            try:
                arm.command(message, time.time())
                self.targets += 1
            except PraxisError as error:
                self._ignore(command.topic, str(error))

        def take_gripper(message: Any) -> None:
            if math.isfinite(message.data):
                arm.finger_target = message.data
            else:
                self._ignore(gripper.topic, "it is not finite")

        kind = interface(COMMAND_TYPES[command.type])
        node.create_subscription(kind, command.topic, take_command, 1)
        if gripper.type == "float":
            node.create_subscription(Float64, gripper.topic, take_gripper, 1)
        if settings.pose.source == "description":
            description = node.create_publisher(String, settings.pose.description_topic, LATCHED)
            description.publish(String(data=urdf(arm.robot)))
        publisher = node.create_publisher(JointState, settings.joint_topics[0], 10)
        state = JointState(name=arm.joint_names)

        def publish(now: int) -> None:
            state.position, state.velocity = (values.tolist() for values in arm.joints())
            state.header.stamp = Time(nanoseconds=now).to_msg()
            publisher.publish(state)

        self.jobs.append((hz, publish))

    def add_camera(
        self, view: str, hz: float = CAMERA_HZ, height: int = 0, always: bool = True
    ) -> None:
        """`bgra8`, as DROID's ZED cameras send. Unless `always`, only while subscribed to."""
        cell, (rows, columns) = self.cell, self.cell.camera_size
        height = height or rows
        width = height * columns // rows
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

    def add_cell(self) -> None:
        """The arms and the policy's cameras, at their default rates."""
        self.add_arms()
        for view in self.cell.settings.cameras:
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

    def _ignore(self, topic: str, reason: str) -> None:
        text = f"a command is ignored: {topic}: {reason}"
        self.node.get_logger().warning(text, throttle_duration_sec=5)


def add_truth(drivers: Drivers[Cell], seed: int) -> None:
    """For whoever judges episodes: the parameter `scene`, and the topics `picked` and `cubes`."""
    node, cell, before = drivers.node, drivers.cell, None
    node.declare_parameter("scene", seed)
    picked = node.create_publisher(String, "picked", 1)
    cubes = node.create_publisher(PoseArray, "cubes", 1)

    def lay_out(parameters: list[Any]) -> Any:
        for scene in (each.value for each in parameters if each.name == "scene"):
            if not (isinstance(scene, int) and 0 <= scene < SEEDS):
                return SetParametersResult(reason=f"scene must be from 0 to {SEEDS - 1}")
            cell.lay_out(scene)
        return SetParametersResult(successful=True)

    def publish(now: int) -> None:
        nonlocal before
        colour = "" if cell.picked is None else COLOURS[cell.picked]
        if colour not in ("", before):
            print(f"The {colour} cube is picked up.", flush=True)
        picked.publish(String(data=(before := colour)))
        message, (centres, rotations) = PoseArray(), cell.cubes()
        message.header.stamp = Time(nanoseconds=now).to_msg()
        message.header.frame_id = cell.robot.joints[0].parent
        for (x, y, z), turn in zip(centres, pose.matrix_to_quaternion(rotations), strict=True):
            orientation = Quaternion(**dict(zip("xyzw", turn, strict=True)))
            message.poses.append(Pose(position=Point(x=x, y=y, z=z), orientation=orientation))
        cubes.publish(message)

    node.add_on_set_parameters_callback(lay_out)
    drivers.jobs.append((TRUTH_HZ, publish))


@contextmanager
def open_drivers[C: (Cell, KinematicCell)](
    name: str, namespace: str, cell: C
) -> Iterator[Drivers[C]]:
    cv2.setNumThreads(1)
    reuse_frame_memory()
    rclpy.init(args=[], signal_handler_options=SignalHandlerOptions.NO)
    node = rclpy.create_node(name, namespace=namespace)
    try:
        yield Drivers(node, cell)
    finally:
        node.destroy_node()
        rclpy.shutdown()
