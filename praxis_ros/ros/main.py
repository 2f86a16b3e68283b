"""The `policy_node` program."""

import sys

from praxis_ros.errors import PraxisError
from praxis_ros.ros.process import Signals

USAGE = """usage: policy_node --ros-args -p bundle:=DIR [-p config:=YAML] [-p NAME:=VALUE ...]

Runs a bundle on a robot's topics. Nothing moves until the service ~/start is called.
`python -m praxis_ros.settings.reference` lists every parameter.

example: ros2 run praxis_ros policy_node --ros-args -p bundle:=my_bundle -p dry_run:=true"""


def main(worker: str | None = None) -> int:
    if {"-h", "--help"} & set(sys.argv[1:]):
        print(USAGE)
        return 0
    signals = Signals()  # before the slow imports: a launcher that has died cannot be found
    try:
        _run(worker, signals)
    except (PraxisError, OSError) as error:
        if not signals.ending:
            print(f"policy_node: {error}", file=sys.stderr)
            return 2
    return 0


def _run(worker: str | None, signals: Signals) -> None:
    import cv2

    from praxis_ros.inference.process import WORKER
    from praxis_ros.inputs.memory import reuse_frame_memory

    cv2.setNumThreads(1)  # its thread pool would wait for cores that inference is using
    reuse_frame_memory()
    try:
        import rclpy
        from rclpy.executors import SingleThreadedExecutor
        from rclpy.signals import SignalHandlerOptions

        from praxis_ros.ros.node import PolicyNode
    except ModuleNotFoundError as error:
        raise PraxisError(
            f"the node needs ROS 2, and {error.name} is missing. Source /opt/ros/jazzy/setup.bash"
        ) from None
    try:
        rclpy.init(signal_handler_options=SignalHandlerOptions.NO)
    except RuntimeError as error:
        raise PraxisError(
            f"ROS refused the arguments: {error}. For a parameter file, -p config:=FILE is more "
            "forgiving than --params-file"
        ) from None
    node = None
    try:
        node = PolicyNode(worker or WORKER, signals)
        node.bring_up()
        executor = SingleThreadedExecutor()
        executor.add_node(node)
        while not node.obey_signals():
            executor.spin_once()
    finally:
        if node is not None:
            node.close()
            node.destroy_node()
        rclpy.shutdown()


if __name__ == "__main__":
    sys.exit(main())
