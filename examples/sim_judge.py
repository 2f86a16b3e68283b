"""A detector and a reset command for unattended episodes on `praxis sim`.

    praxis sim
    ros2 launch praxis_ros policy.launch.py bundle:=bundle config:=config/sim.yaml
    python examples/sim_judge.py judge
    praxis eval --home --seconds 20 --reset "python examples/sim_judge.py reset" --output night

On a real cell, `judge` would look at a camera or a scale, and `reset` would run your mechanism.
For a namespace, add `--ros-args -r __ns:=/NAME`.
"""

import contextlib
import json
import os
import sys

import rclpy
from rcl_interfaces.srv import SetParameters
from rclpy.executors import ExternalShutdownException
from rclpy.node import Node
from rclpy.parameter import Parameter
from std_msgs.msg import String
from std_srvs.srv import SetBool


def judge(node: Node) -> None:
    """An episode ends with the first cube that is picked up: a success if the task names it."""
    finish, state = node.create_client(SetBool, "praxis/finish"), {"state": "", "task": ""}

    def on_picked(colour: String) -> None:
        if colour.data and state["state"] in ("waiting", "moving"):
            finish.call_async(SetBool.Request(data=colour.data in state["task"].split()))

    node.create_subscription(String, "praxis/state", lambda m: state.update(json.loads(m.data)), 1)
    node.create_subscription(String, "picked", on_picked, 1)
    with contextlib.suppress(KeyboardInterrupt, ExternalShutdownException):
        rclpy.spin(node)


def reset(node: Node) -> None:
    """The episode's seed chooses the scene, so that two evaluations can be compared in pairs."""
    scene = Parameter("scene", value=int(os.environ["PRAXIS_SEED"])).to_parameter_msg()
    client = node.create_client(SetParameters, "praxis_sim/set_parameters")
    for _ in range(10):  # DDS can lose a new client's first response
        if client.wait_for_service(3):
            answer = client.call_async(SetParameters.Request(parameters=[scene]))
            rclpy.spin_until_future_complete(node, answer, timeout_sec=3)
            if answer.done():
                break
    else:
        sys.exit("praxis sim does not answer")
    if not (result := answer.result().results[0]).successful:
        sys.exit(result.reason)


if __name__ == "__main__":
    if (role := {"judge": judge, "reset": reset}.get("".join(sys.argv[1:2]))) is None:
        sys.exit(__doc__)
    rclpy.init()
    role(Node(f"sim_{role.__name__}"))
