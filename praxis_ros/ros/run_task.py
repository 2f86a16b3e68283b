"""The action `~/run_task`, served through the inbox. One goal is one episode.

rclpy's `ActionServer` does not tell when a goal was sent, and leaves a cancel in its queue while a
tick runs. With it, a goal could undo a later stop.
"""

import importlib.util
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from action_msgs.msg import GoalInfo, GoalStatus, GoalStatusArray
from action_msgs.srv import CancelGoal
from rclpy.node import Node
from rclpy.qos import qos_profile_action_status_default

from praxis_ros.control import Cause, Phase
from praxis_ros.control.requests import ControlRequest
from praxis_ros.control.snapshot import Goal, Snapshot
from praxis_ros.control.stop_history import Receipt
from praxis_ros.ros.inbox import Inbox, Translation, intercept, respond
from praxis_ros.ros.interfaces import interface
from praxis_ros.ros.log import Log

PACKAGE = "praxis_ros_interfaces"
REFUSED = "refused"
CANCELLED = "the goal was cancelled"
RESULTS_KEPT = 32
PREFIX = "~/run_task/_action"


def is_built() -> bool:
    return importlib.util.find_spec(PACKAGE) is not None


@dataclass
class GoalHandle:
    info: Any
    goal: Goal
    cancel: Receipt | None = None
    response: Any = None  # to a request for the result, once the goal has ended
    waiting: list[Any] = field(default_factory=list)  # headers of the requests for that

    @property
    def status(self) -> Any:
        if self.response is not None:
            return self.response.status
        return GoalStatus.STATUS_CANCELING if self.cancel else GoalStatus.STATUS_EXECUTING


class RunTaskServer:
    """Accepts every goal, because a rejection could not say why. A refusal is a result."""

    def __init__(self, node: Node, inbox: Inbox, log: Log) -> None:
        self._node, self._log = node, log
        self._action = interface(f"{PACKAGE}/action/RunTask")
        self._types = types = self._action.Impl
        self._handles: dict[bytes, GoalHandle] = {}  # by goal id
        self._feedback = node.create_publisher(types.FeedbackMessage, f"{PREFIX}/feedback", 10)
        self._status = node.create_publisher(
            GoalStatusArray, f"{PREFIX}/status", qos_profile_action_status_default
        )
        inbox.route(node.create_service(CancelGoal, f"{PREFIX}/cancel_goal", None), self._cancel)
        send = node.create_service(types.SendGoalService, f"{PREFIX}/send_goal", None)
        inbox.route(send, self._accept)
        self._results = node.create_service(types.GetResultService, f"{PREFIX}/get_result", None)
        intercept(self._results, self._get_result)

    def publish_results(self) -> None:
        for handle in self._open():
            if handle.goal.stop or handle.goal.refusal:
                self._finish(handle)

    def publish_feedback(self, snapshot: Snapshot) -> None:
        for handle in self._open():
            feedback = self._action.Feedback(state=Phase.STARTING)
            if snapshot.progress and handle.goal.episode == snapshot.episode:
                feedback.episode, feedback.state = snapshot.episode, snapshot.phase
                feedback.elapsed = snapshot.progress.duration
            message = self._types.FeedbackMessage(goal_id=handle.info.goal_id, feedback=feedback)
            self._feedback.publish(message)

    def _open(self) -> list[GoalHandle]:
        return [handle for handle in self._handles.values() if handle.response is None]

    def _accept(self, request: Any, _: Receipt) -> Translation:
        key, stamp = bytes(request.goal_id.uuid), self._node.get_clock().now().to_msg()
        response = self._types.SendGoalService.Response(accepted=False, stamp=stamp)
        if key in self._handles:
            return Translation(ControlRequest("wait"), lambda *_: response)
        asked = request.goal
        goal = Goal(asked.task, None if asked.seed == -1 else asked.seed, asked.time_limit)
        self._handles[key] = GoalHandle(GoalInfo(goal_id=request.goal_id, stamp=stamp), goal)
        self._publish_status()

        def accepted(granted: bool, reason: str) -> Any:
            goal.refusal, response.accepted = goal.refusal if granted else reason, True
            return response

        return Translation(ControlRequest("goal", goal), accepted)

    def _cancel(self, request: Any, receipt: Receipt) -> Translation:
        """A cancel stops the arm unless it names a finished goal: its goal may not be here yet."""
        key, stamp = bytes(request.goal_info.goal_id.uuid), request.goal_info.stamp
        if not any(key) or stamp.sec or stamp.nanosec:  # without an id, or with a time: all goals
            named = list(self._handles.values())
        else:
            named = [self._handles[key]] if key in self._handles else []
        cancelled = [handle for handle in named if handle.response is None]
        for handle in cancelled:
            handle.cancel = receipt
        self._publish_status()
        response = CancelGoal.Response(goals_canceling=[handle.info for handle in cancelled])
        if not cancelled:
            unknown = not named and any(key)
            response.return_code = (
                response.ERROR_UNKNOWN_GOAL_ID if unknown else response.ERROR_GOAL_TERMINATED
            )
        is_finished = key in self._handles and len(named) == 1 and not cancelled
        stop = ControlRequest("wait") if is_finished else ControlRequest("cancel", CANCELLED)
        return Translation(stop, lambda *_: response)

    def _finish(self, handle: GoalHandle) -> None:
        goal, status = handle.goal, GoalStatus.STATUS_ABORTED
        result = partial(self._action.Result, task=goal.task, seed=-1)
        if goal.stop is None:
            cause, why = (Cause.CANCELLED, CANCELLED) if handle.cancel else (REFUSED, goal.refusal)
            self._log.warning(f"a goal was not run: {why}")
            outcome = result(cause=cause, message=why)
        else:
            outcome = result(cause=goal.stop.cause, message=goal.stop.text)
            is_success = goal.stop.cause is Cause.JUDGED and goal.progress and goal.progress.success
            if is_success or goal.stop.cause in (Cause.TIME_LIMIT, Cause.AT_REST):
                status = GoalStatus.STATUS_SUCCEEDED
        if progress := goal.progress:
            outcome.episode, outcome.seed = progress.episode, progress.seed
            outcome.duration, outcome.person_duration = progress.duration, progress.person_duration
        handle.response = self._types.GetResultService.Response(
            status=GoalStatus.STATUS_CANCELED if handle.cancel else status, result=outcome
        )
        while handle.waiting:
            respond(self._results, handle.response, handle.waiting.pop())
        ended = [key for key, each in self._handles.items() if each.response is not None]
        for key in ended[:-RESULTS_KEPT]:
            if self._handles[key] is not handle:
                del self._handles[key]
        self._publish_status()

    def _get_result(self, request: Any, header: Any) -> None:
        handle = self._handles.get(bytes(request.goal_id.uuid))
        if handle is None:
            respond(self._results, self._types.GetResultService.Response(), header)  # "unknown"
        elif handle.response is None:
            handle.waiting.append(header)
        else:
            respond(self._results, handle.response, header)

    def _publish_status(self) -> None:
        handles = self._handles.values()
        statuses = [GoalStatus(goal_info=each.info, status=each.status) for each in handles]
        self._status.publish(GoalStatusArray(status_list=statuses))
