"""Parts of the simulated cell in a process of their own, at any load: for benchmarks and tests."""

import argparse
import contextlib
import itertools
import signal

from rclpy.time import Time
from rosgraph_msgs.msg import Clock

from praxis_ros.inputs import SECOND
from praxis_ros.sim.cell import Cell
from praxis_ros.sim.drivers import CAMERA_HZ, Drivers, open_drivers

PARTS = ("arm", "exterior", "wrist")


def use_simulated_clock(drivers: Drivers[Cell], speed: float) -> None:
    """Publish a clock of up to `speed` times real time, and run every job at each of its steps."""
    publisher = drivers.node.create_publisher(Clock, "clock", 1)
    steps, jobs = itertools.count(CAMERA_HZ), drivers.jobs

    def step(_: int) -> None:
        now = next(steps) * SECOND // CAMERA_HZ
        publisher.publish(Clock(clock=Time(nanoseconds=now).to_msg()))
        for _hz, job in jobs:
            job(now)

    drivers.jobs = [(CAMERA_HZ * speed, step)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--arm", default="franka")
    parser.add_argument("--namespace", default="/")
    parser.add_argument("--height", type=int, default=180, help="of the 16:9 images")
    parser.add_argument("--camera-hz", type=float, default=30)
    parser.add_argument("--joint-hz", type=float, default=60)
    parser.add_argument("--speed", type=float, help="run on simulated time, this much faster")
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    name = "simulated_" + "_".join(options.parts)
    with (
        open_drivers(name, options.namespace, Cell(arm=options.arm)) as drivers,
        contextlib.suppress(KeyboardInterrupt),
    ):
        for part in options.parts:
            if part == "arm":
                drivers.add_arms(options.joint_hz)
            else:
                drivers.add_camera(part, options.camera_hz, options.height)
        if options.speed:
            use_simulated_clock(drivers, options.speed)
        drivers.run()


if __name__ == "__main__":
    main()
