"""The demo's sequence of episodes. It commands the node through its services, as a user would."""

import math
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial

from export_tools.demo.cell import LOAD_TIMEOUT, Process, cell_namespace, check_alive, terminate
from export_tools.demo.video import GREEN, GREY, RED, Video
from praxis_ros.control import RATE_HZ, Cause, Phase
from praxis_ros.errors import PraxisError
from praxis_ros.evaluation.episodes import EpisodeResult
from praxis_ros.evaluation.simulated import PICKED, TIMEOUT
from praxis_ros.ros.client import POLL_SECONDS, NodeClient, connect
from praxis_ros.settings import NODE_NAME
from praxis_ros.sim.cell import Cell
from praxis_ros.sim.drivers import Drivers, open_drivers
from praxis_ros.sim.loop import CAMERA_TOPICS
from praxis_ros.sim.scene import COLOURS, TASKS

PICKS, MAX_ATTEMPTS = 2, 5
MAX_TARGETS = 20 * RATE_HZ  # per attempt. Not a time, since a busy computer is slow with chunks
STEP_TIMEOUT = 60.0  # s
UNPLUGGED_VIEW = "wrist"


@contextmanager
def open_script(process: Process, seed: int) -> Iterator["Script"]:
    """Wait for the node to load, then run the simulated cell on a thread until the block ends."""
    namespace, done = cell_namespace(), threading.Event()
    deadline = time.time() + LOAD_TIMEOUT

    def is_loading() -> bool:
        check_alive(process)
        return time.time() < deadline

    with ExitStack() as stack:
        drivers = stack.enter_context(open_drivers("praxis_sim", namespace, Cell(seed)))
        drivers.add_cell()
        client = stack.enter_context(connect(f"{namespace}/{NODE_NAME}", is_loading))
        script = Script(drivers, client, process, seed)
        cell_thread = stack.enter_context(ThreadPoolExecutor(1, "cell"))
        stack.callback(cell_thread.submit(drivers.run, done.is_set).result)
        stack.callback(done.set)
        stack.callback(terminate, process)  # first, or the guard would stop on stale inputs
        yield script


class Script:
    def __init__(
        self, drivers: Drivers[Cell], client: NodeClient, process: Process, seed: int
    ) -> None:
        self.episodes: list[EpisodeResult] = []
        self.video = Video(drivers)
        self.failed = False  # a pick failed, or the guard stopped the arm unexpectedly
        self._drivers, self._client, self._process, self._seed = drivers, client, process, seed

    def wait_for_first_action(self) -> None:
        self._ensure_running(LOAD_TIMEOUT, lambda: self._drivers.targets > 0)
        self.video.start = time.time()

    def run_task(self, task: str, seconds: float) -> None:
        """One unjudged episode, for a policy that was not trained on the cubes."""
        self.video.task, start = task, time.time()
        self._report(f"Running {seconds:g} s.")
        self._wait(seconds, self._is_stopped)
        self._add_episode(start, Cause.REQUESTED, None)

    def pick_cubes(self, seconds: float | None) -> None:
        """Pick two cubes or, with `seconds`, one after another that long. Then unplug a camera."""
        picks = 0
        while True:
            colour = picks % len(COLOURS)
            self._set_task(TASKS[colour])
            start, targets = time.time(), self._drivers.targets
            if seconds is None and (picks == PICKS or len(self.episodes) == MAX_ATTEMPTS):
                break
            time_left = (seconds or math.inf) - self.video.elapsed()
            outcome = self._wait(time_left, partial(self._outcome, colour, targets + MAX_TARGETS))
            if not outcome:
                break
            if outcome == PICKED:
                self._report(f"Picked up the {COLOURS[colour]} cube.", GREEN)
                self._add_episode(start, PICKED, True)
                picks += 1
                self._wait(0.8)
            else:
                self._add_episode(start, TIMEOUT, False)
        if seconds is None:  # so that the arm is moving when the camera fails
            self._wait(STEP_TIMEOUT, lambda: self._drivers.targets > targets + 2)
        self._unplug_camera(start)

    def _outcome(self, colour: int, last_target: int) -> str | None:
        if self._drivers.cell.picked == colour:
            return PICKED
        return TIMEOUT if self._drivers.targets > last_target or self._is_stopped() else None

    def _set_task(self, task: str) -> None:
        if self._client.state.task != task:
            self._client.set({"task": task})
        self._ensure_running(STEP_TIMEOUT)
        self._report(f'Task: "{task}"')
        self.video.task, self.video.caption = task, ""

    def _ensure_running(self, timeout: float, also: Callable[[], bool] = lambda: True) -> None:
        """Wait until an episode runs. After a stop by the guard, request a start."""

        def is_running() -> bool:
            if self._is_stopped():
                self._client.call("start")
                self._wait(1.0, lambda: not self._is_stopped())
            return self._client.state.state in (Phase.WAITING, Phase.MOVING) and also()

        if not self._wait(timeout, is_running):
            raise PraxisError("the node published no action; its messages above say why")

    def _unplug_camera(self, start: float) -> None:
        if self._is_stopped():
            self._add_episode(start, Cause.REQUESTED, None)
            self._ensure_running(STEP_TIMEOUT)
            start = time.time()
        self._drivers.unplugged.add(UNPLUGGED_VIEW)
        self._report(f"Pulling the {UNPLUGGED_VIEW} camera's cable.", RED)
        self._wait(STEP_TIMEOUT, self._is_stopped)
        topic = f"{cell_namespace()}/{CAMERA_TOPICS[UNPLUGGED_VIEW]}"
        failed = self.failed or topic not in self._client.state.sources
        self._add_episode(start, Cause.REQUESTED, None)
        self.failed = failed  # this stop was expected
        self.video.caption = "Camera lost: the guard stopped the arm." if self._is_stopped() else ""
        self._wait(2.0)

    def _add_episode(self, start: float, cause: str, success: bool | None) -> None:
        """Unless the episode succeeded, a stop by the guard replaces `cause`."""
        detail = ""
        if self._is_stopped() and not success:
            cause, detail = self._client.state.cause, self._client.state.message
            self._report(f"The guard stopped the arm: {detail}", RED)
        elif success is False:
            self._report("The cube was not picked up.", RED)
        self.failed |= bool(detail) or success is False
        fields = (self.video.task, self._seed, start, time.time() - start, cause, success, detail)
        self.episodes.append(EpisodeResult(len(self.episodes) + 1, *fields))

    def _wait(self, seconds: float, until: Callable[[], object] = bool) -> object:
        """Returns the last value of `until`, which is false after a timeout."""
        deadline = time.time() + seconds
        while not (value := until()) and time.time() < deadline:
            check_alive(self._process)
            time.sleep(POLL_SECONDS)
        return value

    def _is_stopped(self) -> bool:
        state = self._client.state
        return state.state == Phase.STOPPED and bool(state.cause)

    def _report(self, text: str, colour: tuple[int, int, int] = GREY) -> None:
        self.video.caption, self.video.colour = text, colour
        print(f"{self.video.elapsed():5.1f} s  {text}", flush=True)
