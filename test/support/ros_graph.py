"""A robot cell on real DDS, on loopback, for tests of the node in a process of its own."""

import itertools
import json
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import rclpy
from rclpy.executors import SingleThreadedExecutor
from rclpy.parameter import Parameter
from rclpy.qos import QoSProfile
from support.cell import Cell, cell_settings
from support.manifests import policy_settings, write_bundle

from praxis_ros.inputs import Kind
from praxis_ros.inputs.transforms import to_transform
from praxis_ros.rigs import pose
from praxis_ros.ros.interfaces import interface
from praxis_ros.ros.read_request import ReadRequest
from praxis_ros.ros.state import LATCHED
from praxis_ros.settings import dump_settings

TESTS = Path(__file__).parents[1]
DOMAIN = 60 + os.getpid() % 40
PATIENCE = 60.0  # s; only a failing test waits this long
# A busy machine must not trip the guard. Tests of a limit set it themselves.
PATIENT = {
    "simulated_robot": True,
    "max_episode_time": 0.0,
    "guard.max_camera_age": 5.0,
    "guard.max_state_age": 5.0,
    "guard.max_tick_gap": 5.0,
    "guard.frozen_time": 60.0,
    "guard.inference_timeout": 60.0,
    "guard.start_timeout": 60.0,
    "guard.max_speed": 100.0,
    "guard.max_turn_speed": 100.0,
    "guard.max_joint_speed": 100.0,
    "guard.following_time": 60.0,
}
REAL = {"simulated_robot": False, "guard.check_config": False}  # which would refuse those limits
_namespaces = itertools.count()


def fill(message, stand_in):
    """Copy one of `support.messages` into a real message."""
    for name, value in vars(stand_in).items():
        if hasattr(value, "__dict__"):
            fill(getattr(message, name), value)
        elif name == "position" or isinstance(getattr(message, name), float):
            setattr(message, name, np.asarray(value, float).tolist())
        else:
            setattr(message, name, value)
    return message


def nanoseconds(stamp):
    return stamp.sec * 10**9 + stamp.nanosec


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def until(condition, explain=lambda: ""):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out. {explain()}"
        time.sleep(0.01)
    return result


def discovery_request(node, name):
    kind = interface("lifecycle_msgs/srv/GetState")
    return ReadRequest(node.create_client(kind, f"{name}/get_state"), kind.Request())


class Graph:
    def __init__(self, folder):
        self.folder, self.output, self.log = folder, folder / "output", folder / "node.log"
        self.namespace = f"/test_{os.getpid()}_{next(_namespaces)}"
        self.environment = os.environ | {
            "ROS_DOMAIN_ID": str(DOMAIN),
            "ROS_LOG_DIR": str(folder),
            "PYTHONPATH": os.pathsep.join(
                [str(TESTS), str(TESTS.parent), os.environ.get("PYTHONPATH", "")]
            ),
        }
        self.context = rclpy.Context()
        self.context.init(args=[], initialize_logging=False, domain_id=DOMAIN)
        self.node = rclpy.create_node(
            "cell", namespace=self.namespace, context=self.context, enable_rosout=False
        )
        self.process = self.cell = self._states = None
        self.now = time.time_ns  # the drivers' clock
        self.alter = lambda sent: sent  # changes what the drivers send, by topic
        self._children, self._publishers, self._statuses, self._clients = [], {}, {}, {}
        self._reports = 0
        self.subscribe("/diagnostics", "diagnostic_msgs/msg/DiagnosticArray", self._keep_statuses)
        self._executor = SingleThreadedExecutor(context=self.context)
        self._executor.add_node(self.node)
        self._closing = False
        self._thread = threading.Thread(target=self._spin)
        self._thread.start()

    def _spin(self):
        while not self._closing:
            self._executor.spin_once(0.05)

    def on_executor(self, function, *arguments):
        """An action client has no lock: it drops an answer that another thread takes too soon."""
        task = self._executor.create_task(function, *arguments)
        until(task.done)
        return task.result()

    def close(self):
        for child in self._children:
            child.terminate()
            child.send_signal(signal.SIGCONT)
        for child in self._children:
            try:
                child.wait(PATIENCE)
            finally:
                child.kill()
        self._closing = True
        self._thread.join()
        self.node.destroy_node()
        self.context.shutdown()

    # Processes

    def spawn(self, module, *arguments, log=None):
        command = [sys.executable, "-m", module, *map(str, arguments)]
        self._children.append(
            # In a group of its own, as a shell's job is: an orphaned group ignores Ctrl-Z.
            subprocess.Popen(command, env=self.environment, stdout=log, stderr=log, process_group=0)
        )
        return self._children[-1]

    def launch(
        self, values=None, rig="droid", *, arguments=(), bundle=None, config=None, fake_bundle=None
    ):
        """Start the node; with `FakePolicy` unless a bundle is given."""
        served = "server" in (values or {})
        module = "praxis_ros.ros.main" if bundle or served else "support.fake_node"
        if not (bundle or served):
            bundle = (
                fake_bundle
                or write_bundle(self.folder / "bundle", policy=policy_settings(rig)).path
            )
        if config is None:
            self.cell = Cell(cell_settings(rig, PATIENT | (values or {})))
            path = self.folder / "config.yaml"
            path.write_text(dump_settings(self.cell.settings))
            config = ["-p", f"config:={path}"]
        words = ["--ros-args", "-r", f"__ns:={self.namespace}", *config, *arguments]
        words += ["-p", f"bundle:={bundle}"] * (not served) + ["-p", f"output:={self.output}"]
        with self.log.open("w") as log:
            self.process = self.spawn(module, *words, log=log)

    def finish(self, number=signal.SIGINT):
        """End the node, and return its summary."""
        self.process.send_signal(number)
        assert self.process.wait(PATIENCE) == 0, self.log.read_text()
        assert "Traceback" not in self.log.read_text()
        return json.loads((self.output / "summary.json").read_text())

    def actions(self):
        """Times in nanoseconds, and rows."""
        lines = [line.split(",") for line in (self.output / "actions.csv").read_text().split()[1:]]
        times = [int(line[0].replace(".", "")) for line in lines]
        return times, np.array([line[1:] for line in lines], float)

    # Drivers

    def drive(self, qos=10, hz=30):
        """Publish the cell's inputs from now on. Its arm obeys `target_pose`."""
        kinds = self.cell.inputs.topics

        def send():
            self.cell.now = self.now()
            self.cell.state[0] += 1e-9 * (not self.cell.settings.simulated_robot)  # a live driver
            for topic, message in self.alter(self.cell.sense()).items():
                kind = kinds.get(topic, Kind.IMAGE)
                name = kind.types[hasattr(message, "format")]
                self.publish(topic.lstrip("/"), name, fill(interface(name)(), message), qos)

        def obey(message):
            transform = to_transform(message.pose.position, message.pose.orientation, "")
            self.cell.state[:6] = pose.transform_to_pose(transform)

        arm = self.cell.settings.arms.get("arm")
        if arm is not None and arm.command.type == "pose":
            self.subscribe(arm.command.topic, "geometry_msgs/msg/PoseStamped", obey)
        return self.node.create_timer(1 / hz, send)

    def publisher(self, topic, name, qos=10):
        if topic not in self._publishers:
            self._publishers[topic] = self.node.create_publisher(interface(name), topic, qos)
        return self._publishers[topic]

    def publish(self, topic, name, message, qos=10):
        self.publisher(topic, name, qos).publish(message)

    def subscribe(self, topic, name, callback):
        self.node.create_subscription(interface(name), topic, callback, QoSProfile(depth=1000))

    def listen(self, topic, name="geometry_msgs/msg/PoseStamped"):
        heard = []
        self.subscribe(topic, name, heard.append)
        return heard

    # The node's interface

    def until(self, condition):
        def checked():
            result = condition()
            assert result or self.process.poll() is None, self.log.read_text()
            return result

        return until(checked, lambda: f"{self.log.read_text()}\n{self._statuses}")

    def until_discovered(self):
        """Wait until the node can answer every client that has been created so far."""
        self.until(discovery_request(self.node, "praxis").poll)

    def client(self, service, name="std_srvs/srv/Trigger"):
        key = self.process.pid, service
        if key not in self._clients:
            self._clients[key] = self.node.create_client(interface(name), f"praxis/{service}")
            self.until_discovered()
        self.until(self._clients[key].service_is_ready)
        return self._clients[key]

    def call(self, service, name="std_srvs/srv/Trigger", **fields):
        future = self.client(service, name).call_async(interface(name).Request(**fields))
        self.until(future.done)
        return future.result()

    def set_parameter(self, name, value):
        change = Parameter(name, value=value).to_parameter_msg()
        answer = self.call(
            "set_parameters", "rcl_interfaces/srv/SetParameters", parameters=[change]
        )
        return answer.results[0]

    def transition(self, label):
        transition = interface("lifecycle_msgs/msg/Transition")
        change = transition(id=getattr(transition, f"TRANSITION_{label.upper()}"))
        return self.call(
            "change_state", "lifecycle_msgs/srv/ChangeState", transition=change
        ).success

    def lifecycle_state(self):
        return self.call("get_state", "lifecycle_msgs/srv/GetState").current_state.label

    def status(self, name, **expected):
        """Wait for a diagnostic whose values hold the expected texts, and return its values."""

        def matches():
            values = self._statuses.get(name)
            return values and all(text in values[key] for key, text in expected.items()) and values

        return self.until(matches)

    def state(self, **expected):
        """Wait until the latched state has the expected values, and return it."""
        if self._states is None:
            self._states = []
            kind = interface("std_msgs/msg/String")
            self.node.create_subscription(kind, "praxis/state", self._states.append, LATCHED)

        def matches():
            state = json.loads(self._states[-1].data) if self._states else {}
            return state.items() >= expected.items() and state

        return self.until(matches)

    def next_report(self):
        """Wait until the node has run for a while longer."""
        wanted = self._reports + 2
        self.until(lambda: self._reports >= wanted)

    def _keep_statuses(self, report):
        owner = f"{self.namespace[1:]}/praxis: "
        self._reports += report.status[0].name.startswith(owner)
        for status in report.status:
            if status.name.startswith(owner):
                name = status.name.removeprefix(owner).replace(f"{self.namespace}/", "")
                level = ("ok", "warn", "error")[status.level[0]]
                values = {pair.key: pair.value for pair in status.values}
                self._statuses[name] = values | {"message": status.message, "level": level}
