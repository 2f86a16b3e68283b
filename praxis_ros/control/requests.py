"""The queue of operators' requests. Stops take effect as they arrive; the rest wait their turn."""

from collections import deque
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from praxis_ros.control.controller import Controller
from praxis_ros.control.events import Cause, Phase
from praxis_ros.control.stop_history import Receipt
from praxis_ros.errors import PraxisError

MAX_WAITING = 1024  # requests; beyond that the oldest go unanswered


class ControlRequest(NamedTuple):
    # "wait" changes nothing: its sender acts in `reply`, when its turn comes.
    kind: Literal[
        "start",
        "home",
        "stop",
        "cancel",
        "takeover",
        "reset",
        "mark",
        "finish",
        "goal",
        "change",
        "wait",
    ]
    value: Any = None  # a reason, a flag, a `Goal`, or settings by name


type Reply = Callable[[bool, str], None]  # whether the request was granted, and a message


class RequestQueue:
    def __init__(self, controller: Controller) -> None:
        self._controller = controller
        self._waiting: deque[tuple[ControlRequest, Receipt, Reply]] = deque(maxlen=MAX_WAITING)

    def __len__(self) -> int:
        return len(self._waiting)

    def put(self, request: ControlRequest, receipt: Receipt, reply: Reply) -> None:
        """Put in all that has arrived before the next `serve` or tick."""
        match request:
            case ("stop", reason):
                self._controller.stop(reason, Cause.REQUESTED, receipt)
            case ("cancel", reason):
                self._controller.stop(reason, Cause.CANCELLED, receipt)
            case ("takeover", True):
                self._controller.take_over(receipt)
        self._waiting.append((request, receipt, reply))

    def serve(self, now: int) -> None:
        """Answer the oldest request."""
        request, receipt, reply = self._waiting.popleft()
        try:
            answer = True, self._answer(request, receipt, now)
        except PraxisError as error:
            answer = False, str(error)
        reply(*answer)

    def _answer(self, request: ControlRequest, receipt: Receipt, now: int) -> str:
        controller = self._controller
        match request:
            case ("start", _):
                answer = "started" if controller.request_start(receipt, now) else "already started"
                return answer + " as a dry run" * controller.settings.dry_run
            case ("home", _):
                controller.request_home(receipt, now)
                return "going home" + " as a dry run" * controller.settings.dry_run
            case ("stop" | "cancel", _):
                return "stopped"
            case ("takeover", True):
                return "the arm is yours"
            case ("takeover", False):
                resumes = controller.request_hand_back(receipt, now)
                return "handed back; " + ("the episode goes on" if resumes else "still stopped")
            case ("reset", _):
                controller.request_reset()
                stopped = controller.phase is Phase.STOPPED
                return "reset; " + ("still stopped" if stopped else "a new episode begins")
            case ("mark" | "finish" as kind, success):
                (controller.request_mark if kind == "mark" else controller.request_finish)(success)
                verdict = "success" if success else "failure"
                return f"episode {controller.episode} is marked as a {verdict}"
            case ("goal", goal):
                controller.request_goal(goal, receipt, now)
            case ("change", values):
                controller.request_change(values, now)
        return ""
