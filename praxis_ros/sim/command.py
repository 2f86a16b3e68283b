"""`praxis sim`"""

import argparse
import contextlib
import importlib.util

from praxis_ros.errors import PraxisError, needs_extra
from praxis_ros.replay.commands import options
from praxis_ros.settings.shipped import shipped_config
from praxis_ros.sim.scene import COLOURS, SEEDS

CONFIG = shipped_config("sim.yaml")
EXAMPLE = f"""
praxis sim --seed 7
# and in another terminal:
ros2 launch praxis_ros policy.launch.py bundle:=bundle config:={CONFIG}
"""
SPECTATOR_HZ, SPECTATOR_HEIGHT = 15, 360


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--seed", type=int, default=0, metavar="N", help="Lay out this scene (default: 0).")
    add("--namespace", default="", help="Put the cell's topics in this ROS namespace.")


def require_packages() -> None:
    """Check for MuJoCo and ROS without importing them."""
    with needs_extra("sim"):
        if importlib.util.find_spec("mujoco") is None:
            raise ModuleNotFoundError(name="mujoco")
    require_ros()


def require_ros() -> None:
    if importlib.util.find_spec("rclpy") is None:
        raise PraxisError(
            "this command needs ROS 2. Run it as `uv run praxis ...` in a clone of praxis_ros, "
            "or source /opt/ros/jazzy/setup.bash. If a plain `uv sync` has removed rclpy, "
            "`uv sync --reinstall` restores it"
        )


def check_seed(seed: int) -> None:
    if not 0 <= seed < SEEDS:
        raise PraxisError(f"--seed must be from 0 to {SEEDS - 1}")


def run(arguments: argparse.Namespace) -> int:
    check_seed(arguments.seed)
    namespace = options.read_namespace(arguments)
    require_packages()
    from praxis_ros.sim.drivers import open_drivers

    with open_drivers("praxis_sim", namespace, arguments.seed) as drivers:
        picked = None

        def report_pick(now: int) -> None:
            nonlocal picked
            before, picked = picked, drivers.cell.picked
            if picked not in (before, None):
                print(f"The {COLOURS[picked]} cube is picked up.", flush=True)

        drivers.add_droid_cell()
        drivers.add_camera("spectator", SPECTATOR_HZ, SPECTATOR_HEIGHT, always=False)
        drivers.jobs.append((SPECTATOR_HZ, report_pick))
        print(
            f"Scene {arguments.seed} is running. Give the node config:={CONFIG}. Watch it on "
            "spectator/image_raw. Ctrl-C ends it.",
            flush=True,
        )
        with contextlib.suppress(KeyboardInterrupt), options.tidy_when_terminated():
            drivers.run()
    return 0
