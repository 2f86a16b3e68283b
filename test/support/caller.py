"""A script that sends one goal and waits for its end. Run it with `python -m`: NODE SECONDS."""

import sys

import rclpy
from praxis_ros_interfaces.action import RunTask
from rclpy.action import ActionClient
from support.ros_graph import discovery_request

if __name__ == "__main__":
    rclpy.init()
    node = rclpy.create_node("caller")
    client = ActionClient(node, RunTask, f"{sys.argv[1]}/run_task")
    client.wait_for_server()
    request = discovery_request(node, sys.argv[1])
    while not request.poll():
        rclpy.spin_once(node, timeout_sec=0.1)
    sent = client.send_goal_async(RunTask.Goal(time_limit=float(sys.argv[2])))
    rclpy.spin_until_future_complete(node, sent)
    rclpy.spin_until_future_complete(node, sent.result().get_result_async())
