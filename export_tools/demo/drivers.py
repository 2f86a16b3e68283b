"""The simulated arm and cameras as a ROS program, on the topics of `config/droid.yaml`."""

import argparse
import array
import contextlib
import itertools
import signal
import time
from collections.abc import Callable
from typing import Any

import cv2
import numpy as np
import rclpy
from geometry_msgs.msg import PoseStamped
from rclpy.signals import SignalHandlerOptions
from rclpy.time import Time
from rosgraph_msgs.msg import Clock
from sensor_msgs.msg import Image, JointState
from std_msgs.msg import Float64

from export_tools.demo.arm import SimulatedArm
from export_tools.demo.cameras import SimulatedCamera
from praxis_ros.inputs import SECOND
from praxis_ros.inputs.memory import reuse_frame_memory
from praxis_ros.inputs.transforms import to_transform

PARTS = ("arm", "exterior", "wrist")
PHYSICS_HZ = 30

Job = Callable[[Any], None]  # takes the stamp


def arm_jobs(node: Any, arm: SimulatedArm, hz: float) -> list[tuple[float, Job]]:
    def set_target(message: Any) -> None:
        arm.target = to_transform(message.pose.position, message.pose.orientation, "target_pose")

    def set_finger(message: Any) -> None:
        arm.finger_target = message.data

    def move(stamp: Any) -> None:
        for _ in range(2):  # one turn for each subscription
            rclpy.spin_once(node, timeout_sec=0)
        arm.advance(1 / PHYSICS_HZ)
        state.position = [*arm.joints.tolist(), arm.finger]

    def report(stamp: Any) -> None:
        state.header.stamp = stamp
        publisher.publish(state)

    node.create_subscription(PoseStamped, "target_pose", set_target, 1)
    node.create_subscription(Float64, "target_gripper", set_finger, 1)
    publisher = node.create_publisher(JointState, "joint_states", 10)
    state = JointState(name=arm.names)
    return [(PHYSICS_HZ, move), (hz, report)]


def camera_job(node: Any, arm: SimulatedArm, view: str, height: int) -> Job:
    width = height * 16 // 9
    image = Image(height=height, width=width, step=width * 4, encoding="bgra8")
    image.data = array.array("B", bytes(height * width * 4))
    pixels = np.frombuffer(image.data, np.uint8).reshape(height, width, 4)
    camera = SimulatedCamera(view == "wrist", pixels)
    publisher = node.create_publisher(Image, f"{view}/image_raw", 2)

    def shoot(stamp: Any) -> None:
        image.header.stamp = stamp
        camera.draw(arm)
        publisher.publish(image)

    return shoot


def run_jobs(jobs: list[tuple[float, Job]]) -> None:
    """Call each job at its rate, for ever."""
    due = [time.monotonic()] * len(jobs)
    while True:
        index = due.index(min(due))
        time.sleep(max(due[index] - time.monotonic(), 0))
        hz, job = jobs[index]
        job(Time(nanoseconds=time.time_ns()).to_msg())
        due[index] = max(due[index] + 1 / hz, time.monotonic() - 0.02)


def run_simulated(node: Any, jobs: list[tuple[float, Job]], speed: float) -> None:
    """Publish a clock that runs at up to `speed` times real time, and call every job each step."""
    publisher = node.create_publisher(Clock, "clock", 1)
    steps = itertools.count(PHYSICS_HZ)

    def step(_: Any) -> None:
        stamp = Time(nanoseconds=next(steps) * SECOND // PHYSICS_HZ).to_msg()
        publisher.publish(Clock(clock=stamp))
        for _, job in jobs:
            job(stamp)

    run_jobs([(PHYSICS_HZ * speed, step)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--namespace", default="/")
    parser.add_argument("--height", type=int, default=180, help="of the 16:9 images")
    parser.add_argument("--camera-hz", type=float, default=30)
    parser.add_argument("--joint-hz", type=float, default=60)
    parser.add_argument("--speed", type=float, help="run on simulated time, this much faster")
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    cv2.setNumThreads(1)
    reuse_frame_memory()
    rclpy.init(args=[], signal_handler_options=SignalHandlerOptions.NO)
    node = rclpy.create_node("simulated_" + "_".join(options.parts), namespace=options.namespace)
    arm = SimulatedArm()
    jobs = arm_jobs(node, arm, options.joint_hz) if "arm" in options.parts else []
    views = [part for part in options.parts if part != "arm"]
    jobs += [(options.camera_hz, camera_job(node, arm, view, options.height)) for view in views]
    with contextlib.suppress(KeyboardInterrupt):
        if options.speed:
            run_simulated(node, jobs, options.speed)
        else:
            run_jobs(jobs)
    node.destroy_node()
    rclpy.shutdown()


if __name__ == "__main__":
    main()
