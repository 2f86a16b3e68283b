"""Fast DDS drops the response to a client that the server has not discovered yet."""

import subprocess
import sys
from pathlib import Path

import rclpy
from geometry_msgs.msg import TwistStamped
from rcl_interfaces.msg import SetParametersResult
from rcl_interfaces.srv import SetParameters
from std_msgs.msg import String
from support.ros_graph import DOMAIN, PATIENCE, REAL

from praxis_ros.ros import client
from praxis_ros.ros.state import LATCHED


def lose_first_response(node, name):
    (service,) = (each for each in node.services if each.srv_name.endswith(name))
    send, lost = service.send_response, []
    service.send_response = lambda *sent: send(*sent) if lost else lost.append(sent)
    return lost


def test_servo_is_asked_again_for_its_units(graph):
    lost = lose_first_response(graph.node, "/get_parameters")
    graph.node.declare_parameter("moveit_servo.command_in_type", "unitless")
    graph.node.create_subscription(TwistStamped, "target_pose", lambda _: None, 1)
    graph.launch(REAL | {"arm.command.type": "twist"})
    graph.drive()
    graph.status("guard", message="unitless")
    assert lost


def test_a_client_of_the_node_connects(graph, monkeypatch):
    monkeypatch.setenv("ROS_DOMAIN_ID", str(DOMAIN))
    lost = lose_first_response(graph.node, "/get_parameters")
    graph.node.declare_parameter("rig", "droid")
    for name, kind in client.SERVICES.items():
        if "parameters" not in name:  # every node has those
            graph.node.create_service(kind, f"~/{name}", lambda _, response: response)
    graph.publish("~/state", "std_msgs/msg/String", String(data='{"state": "stopped"}'), LATCHED)
    with client.connect(graph.node.get_fully_qualified_name()) as connected:
        assert lost and connected.get(["rig"]) == {"rig": "droid"}


def test_the_examples_reset_ends(graph):
    scenes = []

    def set_scene(request, response):
        scenes.append(rclpy.Parameter.from_parameter_msg(request.parameters[0]).value)
        response.results = [SetParametersResult(successful=True)]
        return response

    graph.node.create_service(SetParameters, "praxis_sim/set_parameters", set_scene)
    lose_first_response(graph.node, "praxis_sim/set_parameters")
    script = Path(__file__).parents[2] / "examples/sim_judge.py"
    words = [sys.executable, script, "reset", "--ros-args", "-r", f"__ns:={graph.namespace}"]
    subprocess.run(
        words, env=graph.environment | {"PRAXIS_SEED": "7"}, timeout=PATIENCE, check=True
    )
    assert scenes[:2] == [7, 7]
