"""The action `~/run_task`: one goal is one episode, which the node ends by itself."""

import importlib.util
from typing import Any, Protocol

from praxis_ros.control import Cause, Phase
from praxis_ros.errors import PraxisError
from praxis_ros.ros.action import ActionServer, Goal
from praxis_ros.ros.inbox import Inbox
from praxis_ros.ros.interfaces import interface
from praxis_ros.ros.log import Log
from praxis_ros.ros.session import Session
from praxis_ros.ros.supervisor import Receipt, Supervisor
from praxis_ros.settings.declaration import MAX_EPISODE_SECONDS, MAX_SEED

PACKAGE = "praxis_ros_interfaces"
REFUSED = "refused"
CANCELLED = "the goal was cancelled"


class Owner(Protocol):
    """What a goal needs of the node."""

    def prepare_start(self) -> Session: ...

    def choose_task(self, text: str) -> None: ...

    def start(self, receipt: Receipt, seed: int | None, time_limit: float | None) -> bool: ...

    def now(self) -> int: ...


class RunTask:
    """Offers nothing where the interface package is not built."""

    def __init__(self, node: Any, inbox: Inbox, supervisor: Supervisor, log: Log) -> None:
        self._node: Owner = node
        self._supervisor, self._log = supervisor, log
        self._active: tuple[Goal, Session] | None = None
        self._episodes_before: int | None = None  # once the active goal has been started
        self.is_offered = importlib.util.find_spec(PACKAGE) is not None
        if self.is_offered:
            self._type = interface(f"{PACKAGE}/action/RunTask")
            self._server = ActionServer(
                node, inbox, self._type, "~/run_task", begin=self._begin, stop=self._cancel
            )

    def require_idle(self) -> None:
        """Before anything that would make a goal's episode give way to another."""
        if self._active is not None:
            raise PraxisError("a goal of run_task is running. Cancel it, or stop the node, first")

    def update(self) -> None:
        """Call this after anything that may have ended an episode, or a task's encoding."""
        if self._active is None:
            return
        goal, session = self._active
        if self._episodes_before is None:
            self._start_when_encoded(goal, session)
        elif session.controller.phase is Phase.STOPPED:
            self._finish(goal, session, self._episodes_before)

    def report(self) -> None:
        if self._active is not None:
            goal, session = self._active
            feedback, controller = self._type.Feedback(state=Phase.STARTING), session.controller
            if controller.progress and self._episodes_before not in (None, controller.episode):
                feedback.episode, feedback.state = controller.episode, controller.phase
                feedback.elapsed = controller.progress.duration
            self._server.report(goal, feedback)

    def _begin(self, goal: Goal) -> None:
        asked = goal.request
        try:
            if not 0 < asked.time_limit <= MAX_EPISODE_SECONDS:
                raise PraxisError(f"time_limit must be above 0 and up to {MAX_EPISODE_SECONDS:g} s")
            if not -1 <= asked.seed <= MAX_SEED:
                raise PraxisError(f"seed must be from 0 to {MAX_SEED}, or -1")
            session = self._node.prepare_start()
            self.require_idle()
            # Checked twice, so that a goal that is refused leaves the task as it was.
            self._supervisor.check_start(goal.receipt, self._node.now(), alone=True)
            if asked.task.strip():
                self._node.choose_task(asked.task)
        except PraxisError as error:
            self._refuse(goal, str(error))
        else:
            self._active, self._episodes_before = (goal, session), None
            self.update()

    def _cancel(self, receipt: Receipt) -> None:
        self._supervisor.stop(CANCELLED, receipt, cancels=True)

    def _start_when_encoded(self, goal: Goal, session: Session) -> None:
        stops = self._supervisor.overtaken(goal.receipt)
        if session.next_task.is_encoding and not stops:
            return
        seed = None if goal.request.seed < 0 else goal.request.seed
        try:
            if stops:
                raise PraxisError(f"a stop came after this goal ({stops[0]})")
            self._node.start(goal.receipt, seed, goal.request.time_limit)
            self._episodes_before = session.controller.episode
        except PraxisError as error:
            self._active = None
            self._refuse(goal, str(error))

    def _refuse(self, goal: Goal, reason: str) -> None:
        cause, reason = (Cause.CANCELLED, CANCELLED) if goal.cancel else (REFUSED, reason)
        self._log.warning(f"a goal was not run: {reason}")
        result = self._type.Result(task=goal.request.task, seed=-1, cause=cause, message=reason)
        self._server.finish(goal, result, succeeded=False)

    def _finish(self, goal: Goal, session: Session, episodes_before: int) -> None:
        self._active = None
        stop, progress = session.controller.last_stop, session.controller.progress
        assert stop is not None
        result = self._type.Result(task=session.task, seed=-1, cause=stop.cause, message=stop.text)
        if progress is not None and progress.episode > episodes_before:
            result.episode, result.seed = progress.episode, progress.seed
            result.duration, result.person_duration = progress.duration, progress.person_duration
        self._server.finish(goal, result, succeeded=stop.cause is Cause.TIME_LIMIT)
