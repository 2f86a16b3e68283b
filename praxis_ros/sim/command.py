"""`praxis sim`"""

import argparse
import contextlib
import importlib.util
from typing import Any

from praxis_ros.errors import PraxisError, needs_extra
from praxis_ros.replay.commands import options
from praxis_ros.settings.shipped import shipped_config
from praxis_ros.sim.robots import ARMS, RIGS
from praxis_ros.sim.scene import SEEDS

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
    add_arm_option(parser)
    add(
        "--rig",
        choices=("droid", *RIGS),
        default="droid",
        help="The rig (default: droid). The others are kinematic, to rehearse wiring and limits.",
    )
    add("--namespace", default="", help="Put the cell's topics in this ROS namespace.")


def add_arm_option(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--arm",
        choices=ARMS,
        help="The simulated arm: a soft Franka that takes poses (the default), or a stiff arm "
        "that takes joint trajectories.",
    )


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
    if arguments.rig in RIGS and (arguments.arm or arguments.seed):
        raise PraxisError(f"--arm and --seed are for --rig droid, not for {arguments.rig}")
    require_packages()
    from praxis_ros.sim.cell import Cell
    from praxis_ros.sim.drivers import add_truth, open_drivers
    from praxis_ros.sim.kinematic import KinematicCell

    is_droid = arguments.rig not in RIGS
    cell: Any = (
        Cell(arguments.seed, arguments.arm or "franka")
        if is_droid
        else KinematicCell(arguments.rig)
    )
    with open_drivers("praxis_sim", namespace, cell) as drivers:
        drivers.add_cell()
        drivers.add_camera("spectator", SPECTATOR_HZ, SPECTATOR_HEIGHT, always=False)
        if is_droid:
            add_truth(drivers, arguments.seed)
        hint = "" if is_droid else ", or for random weights a copy with simulated_robot: true"
        print(
            f"Scene {arguments.seed} is running. Give the node "
            f"config:={shipped_config(cell.robot.config)}{hint}. Watch it on spectator/image_raw. "
            "Ctrl-C ends it.",
            flush=True,
        )
        with contextlib.suppress(KeyboardInterrupt), options.tidy_when_terminated():
            drivers.run()
    return 0
