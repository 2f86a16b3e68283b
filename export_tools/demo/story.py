"""What happens in the demo. It drives the node through its services, as a user would."""

import inspect
import subprocess
import time
from collections.abc import Callable, Generator
from functools import partial
from typing import Any

from diagnostic_msgs.msg import DiagnosticArray
from rcl_interfaces.srv import SetParameters
from rclpy.parameter import Parameter
from std_srvs.srv import Trigger

from export_tools.demo.cell import FIRST_ACTION_TIMEOUT, check_alive
from export_tools.demo.film import FRAMES_PER_SECOND, MOST_SHOTS, Mood, Shot
from praxis_ros.control import RATE_HZ, Cause
from praxis_ros.errors import PraxisError
from praxis_ros.evaluation.episodes import EpisodeResult
from praxis_ros.evaluation.simulated import PICKED, TIMEOUT
from praxis_ros.sim.drivers import Drivers
from praxis_ros.sim.scene import COLOURS, TASKS

PICKS, MOST_TRIES = 2, 5
MOST_TARGETS = 20 * RATE_HZ  # for a cube. Not a time, since a busy computer is slow with chunks
ANSWER_TIMEOUT = 60.0  # s
PULLED = "wrist"
STILL_SHOTS = 5  # that the video keeps of each wait for a chunk

type Steps[T] = Generator[None, None, T]  # each `yield` lets the cell run on for a moment


class Story:
    def __init__(self, drivers: Drivers, process: "subprocess.Popen[bytes]", seed: int) -> None:
        self.episodes: list[EpisodeResult] = []
        self.shots: list[Shot] = []
        self.went_wrong = False
        self._drivers, self._process, self._seed = drivers, process, seed
        node = drivers.node
        node.create_subscription(DiagnosticArray, "diagnostics", self._hear, 10)
        self._starter = node.create_client(Trigger, "praxis/start")
        self._setter = node.create_client(SetParameters, "praxis/set_parameters")
        self._guard: dict[str, str] = {}  # its newest status
        self._first_action = 0.0  # s, as all times here, on the clock of the node
        self._task, self._line, self._mood = "", "", Mood.PLAIN

    def tell(self, plot: Steps[None], launched: float) -> None:
        """Runs the cell until the plot is over and the node has ended."""
        steps, targets, still = self._whole(plot, launched), 0, 0

        def step(now: int) -> None:
            nonlocal targets, still
            next(steps, None)
            still = 0 if self._drivers.targets > targets or self._mood != Mood.PLAIN else still + 1
            targets = self._drivers.targets
            if self._first_action and still <= STILL_SHOTS and len(self.shots) < MOST_SHOTS:
                looks = (self._task, self._line, self._mood, frozenset(self._drivers.unplugged))
                self.shots.append(Shot(self._elapsed(), self._drivers.cell.snapshot(), *looks))

        self._drivers.jobs.append((FRAMES_PER_SECOND, step))
        self._drivers.run(until=lambda: inspect.getgeneratorstate(steps) == inspect.GEN_CLOSED)

    def just_move(self, task: str, seconds: float) -> Steps[None]:
        """For a policy that knows nothing of the cubes."""
        self._task, start = task, time.time()
        self._say(f"Running {seconds:g} s.")
        yield from self._wait(seconds, self._stopped)
        self._end(start, Cause.REQUESTED, None)

    def pick_cubes(self, seconds: float | None) -> Steps[None]:
        """Two cubes or, with `seconds`, one after another for that long. Then a camera fails."""
        colour, picks = 0, 0
        while True:
            yield from self._begin(TASKS[colour])
            start, left = time.time(), (seconds or float("inf")) - self._elapsed()
            if seconds is None and (picks == PICKS or len(self.episodes) == MOST_TRIES):
                yield from self._wait_for_motion()
                break
            decided = partial(self._decided, colour, self._drivers.targets + MOST_TARGETS)
            yield from self._wait(left, decided)
            if self._drivers.cell.picked == colour:
                self._say(f"Picked up the {COLOURS[colour]} cube.", Mood.GOOD)
                self._end(start, PICKED, True)
                colour, picks = (colour + 1) % len(COLOURS), picks + 1
                yield from self._wait(0.8)
            elif decided():
                self._end(start, TIMEOUT, False)
            else:
                break
        yield from self._pull_camera(start)

    def _whole(self, plot: Steps[None], launched: float) -> Steps[None]:
        yield from self._resume(FIRST_ACTION_TIMEOUT, lambda: self._drivers.targets > 0)
        self._first_action = time.time()
        print(f"First action after {self._first_action - launched:.1f} s.", flush=True)
        for _ in plot:
            check_alive(self._process)
            yield
        self._process.terminate()  # while its inputs still come
        yield from self._wait(ANSWER_TIMEOUT, lambda: self._process.poll() is not None)

    def _begin(self, task: str) -> Steps[None]:
        if self._guard["task"] != task:
            request = SetParameters.Request()
            request.parameters = [Parameter("task", value=task).to_parameter_msg()]
            yield from self._call(self._setter, request)
        yield from self._resume(ANSWER_TIMEOUT)
        self._task = task
        self._say(f'Task: "{task}"')
        self._line = ""

    def _resume(self, timeout: float, also: Callable[[], bool] = lambda: True) -> Steps[None]:
        """Until an episode runs. After a stop by the guard, that takes a new start."""
        deadline = time.time() + timeout
        while not (self._guard.get("state") in ("waiting", "moving") and also()):
            check_alive(self._process)
            if time.time() > deadline:
                raise PraxisError("the node published no action; its messages above say why")
            if self._stopped():
                yield from self._call(self._starter, Trigger.Request())
                yield from self._wait(1.0, lambda: not self._stopped())
            yield

    def _wait_for_motion(self) -> Steps[None]:
        targets = self._drivers.targets
        yield from self._wait(ANSWER_TIMEOUT, lambda: self._drivers.targets > targets + 2)

    def _pull_camera(self, start: float) -> Steps[None]:
        if self._stopped():
            self._end(start, Cause.REQUESTED, None)
            yield from self._resume(ANSWER_TIMEOUT)
            start = time.time()
        self._drivers.unplugged.add(PULLED)
        self._say(f"Pulling the {PULLED} camera's cable.", Mood.BAD)
        yield from self._wait(ANSWER_TIMEOUT, self._stopped)
        went_wrong = self.went_wrong
        self._end(start, Cause.REQUESTED, None)
        self.went_wrong = went_wrong or PULLED not in self.episodes[-1].detail
        self._line = "Camera lost: the guard stopped the arm." if self._stopped() else ""
        yield from self._wait(2.0)

    def _end(self, start: float, cause: str, success: bool | None) -> None:
        """Records the episode. A stop by the guard overrules any cause but a success."""
        detail = ""
        if self._stopped() and not success:
            cause, detail = self._guard["cause"], self._guard["message"].partition(": ")[2]
            self._say(f"The guard stopped the arm: {detail}", Mood.BAD)
        elif success is False:
            self._say("No luck this time.", Mood.BAD)
        self.went_wrong |= bool(detail) or success is False
        facts = (self._task, self._seed, start, time.time() - start, cause, success, detail)
        self.episodes.append(EpisodeResult(len(self.episodes) + 1, *facts))

    def _call(self, client: Any, request: Any) -> Steps[None]:
        yield from self._wait(ANSWER_TIMEOUT, client.service_is_ready)
        future = client.call_async(request)
        yield from self._wait(ANSWER_TIMEOUT, future.done)
        if not future.done():
            raise PraxisError("the node does not answer; its messages above may say why")

    def _wait(self, seconds: float, until: Callable[[], bool] = bool) -> Steps[None]:
        deadline = time.time() + seconds
        while time.time() < deadline and not until():
            yield

    def _decided(self, colour: int, last_target: int) -> bool:
        drivers = self._drivers
        return drivers.cell.picked == colour or drivers.targets > last_target or self._stopped()

    def _stopped(self) -> bool:
        return self._guard.get("state") == "stopped" and bool(self._guard["cause"])

    def _elapsed(self) -> float:
        return time.time() - self._first_action

    def _say(self, line: str, mood: Mood = Mood.PLAIN) -> None:
        self._line, self._mood = line, mood
        print(f"{self._elapsed():5.1f} s  {line}", flush=True)

    def _hear(self, report: Any) -> None:
        for status in report.status:
            values = {pair.key: pair.value for pair in status.values}
            if "permit" in values:
                self._guard = values | {"message": status.message.removeprefix("stopped: ")}
