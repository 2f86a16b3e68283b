"""Measures the node under a real cell's load: `python benchmarks/node_load.py`.

Two 720p `bgra8` cameras at 30 Hz and joints at 1 kHz, from processes on the same cores as the
node and its policy. `--speed` instead runs small cameras on a fast simulated clock, to watch
memory over hours of ticks.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import psutil
import rclpy
from diagnostic_msgs.msg import DiagnosticArray

from export_tools.demo import cell
from export_tools.demo.cache import demo_bundle
from praxis_ros.errors import PraxisError
from praxis_ros.outputs.markers import MARKERS_TYPE
from praxis_ros.outputs.messages import IMAGE_TYPE
from praxis_ros.ros.interfaces import interface
from praxis_ros.settings.files import read_values
from praxis_ros.settings.shipped import shipped_config

DRIVERS = str(Path(__file__).with_name("sim_drivers.py"))
REAL_LOAD = (
    ("--parts", "arm", "--joint-hz", "1000"),
    ("--parts", "exterior", "wrist", "--height", "720", "--camera-hz", "30"),
)
VIEW = {"praxis/markers": MARKERS_TYPE, "praxis/canvas/compressed": IMAGE_TYPE}
SUMMARY_KEYS = (
    *("ticks", "missed_ticks", "tick_lateness_p99_ms", "tick_lateness_max_ms"),
    *("actions", "chunks", "rate_hz", "mean_chunk_wait_s", "stop_counts", "torch_loaded"),
)


class Watcher:
    """Samples, with each report of the node, its input rates and ages and its memory."""

    def __init__(self, pid: int) -> None:
        node = psutil.Process(pid)
        self._processes = {"node": node, "inference": node.children()[0]}
        self._began = time.monotonic(), self._cpu_seconds()
        self._memory: dict[str, list[float]] = defaultdict(list)
        self._inputs: dict[str, list[dict[str, str]]] = defaultdict(list)
        self.ticks, self._realtime = 0, False

    def receive(self, report: Any) -> None:
        for name, process in self._processes.items():
            self._memory[name].append(process.memory_info().rss / 2**20)
        for status in report.status:
            values = {pair.key: pair.value for pair in status.values}
            if "age_s" in values:
                self._inputs[status.name.split(cell.cell_namespace())[-1]].append(values)
            if "ticks" in values:
                self.ticks = int(values["ticks"]) + int(values["missed_ticks"])
                self._realtime = values["realtime"] == "true"

    def figures(self) -> dict[str, Any]:
        seconds, cpu = time.monotonic() - self._began[0], self._cpu_seconds()
        return {
            "realtime": self._realtime,
            "wall_seconds": round(seconds),
            "cores_used": {
                name: round((cpu[name] - self._began[1][name]) / seconds, 2) for name in cpu
            },
            "resident_mib_by_quarter": {
                name: [round(max(part, default=0)) for part in _quarters(samples)]
                for name, samples in self._memory.items()
            },
            "inputs": {
                topic: {
                    "median_rate_hz": statistics.median(float(v["rate_hz"]) for v in samples),
                    "max_sampled_age_s": max(float(v["age_s"]) for v in samples),
                }
                for topic, samples in self._inputs.items()
            },
        }

    def _cpu_seconds(self) -> dict[str, float]:
        return {name: sum(process.cpu_times()[:2]) for name, process in self._processes.items()}


def _quarters(samples: list[float]) -> list[list[float]]:
    return [samples[len(samples) * n // 4 : len(samples) * (n + 1) // 4] for n in range(4)]


@contextmanager
def running_cell(bundle: Path, output: Path, values: dict[str, object], drivers: Any) -> Any:
    """Yields the node once it has published an action. `drivers`: each driver's arguments."""
    with ExitStack() as children:
        for arguments in drivers:
            namespace = ("--namespace", cell.cell_namespace())
            children.enter_context(cell.running_python(DRIVERS, *namespace, *arguments))
        node = cell.running_node(bundle, output, cell.SYNTHETIC_LIMITS | values)
        process, actions = children.enter_context(node), output / "actions.csv"
        deadline = time.monotonic() + cell.LOAD_TIMEOUT
        while not (actions.exists() and actions.read_bytes().count(b"\n") > 1):
            if time.monotonic() > deadline:
                raise PraxisError("the node published no action; its messages above say why")
            cell.check_alive(process)
            time.sleep(0.01)
        yield process


def measure(options: argparse.Namespace, output: Path) -> dict[str, Any]:
    values: dict[str, object] = {"schedule.mode": options.schedule, "max_episode_time": 0.0}
    if options.no_realtime:
        values["realtime_priority"] = 0
    drivers: Any = REAL_LOAD
    if options.speed:
        # The limits are in simulated seconds, which pass quickly while a process waits for a core.
        values |= {"use_sim_time": True, "guard.inference_timeout": 600.0}
        values |= {f"guard.max_{name}": 5.0 for name in ("stamp_lead", "tick_gap")}
        values |= {f"guard.max_{name}_age": 5.0 for name in ("camera", "state")}
        drivers = [("--speed", str(options.speed), "--height", "72")]
    if options.arm != "franka":
        values = read_values(shipped_config(f"sim_{options.arm}.yaml")) | values
        drivers = [(*arguments, "--arm", options.arm) for arguments in drivers]
    with running_cell(options.bundle or demo_bundle(), output, values, drivers) as process:
        watcher = Watcher(process.pid)
        node = rclpy.create_node("benchmark", namespace=cell.cell_namespace())
        node.create_subscription(DiagnosticArray, "diagnostics", watcher.receive, 10)
        for topic, name in VIEW.items() if options.view else ():
            node.create_subscription(interface(name), topic, lambda _: None, 1, raw=True)
        while watcher.ticks < options.seconds * 15:
            rclpy.spin_once(node, timeout_sec=1.0)
            cell.check_alive(process)
        figures = watcher.figures()
    summary = json.loads((output / "summary.json").read_text("utf-8"))
    return {key: summary[key] for key in SUMMARY_KEYS} | figures


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bundle", type=Path, help="a DROID bundle; default: the demo's")
    parser.add_argument("--seconds", type=float, default=600, help="by the node's clock")
    parser.add_argument("--arm", choices=("franka", "ur5", "xarm7"), default="franka")
    parser.add_argument("--view", action="store_true", help="subscribe to the live view")
    parser.add_argument("--cores", type=int, default=2)
    parser.add_argument("--schedule", choices=("synchronous", "overlap"), default="synchronous")
    parser.add_argument("--no-realtime", action="store_true", help="as without that permission")
    parser.add_argument("--speed", type=float, help="of a simulated clock, against real time")
    options = parser.parse_args()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: options.cores])
    os.environ.update(cell.LOOPBACK)
    rclpy.init(args=[])
    try:
        with tempfile.TemporaryDirectory() as folder:
            print(json.dumps(measure(options, Path(folder)), indent=2))
    except PraxisError as error:
        print(error, file=sys.stderr)
        return 2
    finally:
        rclpy.try_shutdown()
    return 0


if __name__ == "__main__":
    sys.exit(main())
