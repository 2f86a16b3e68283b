"""The lifecycle node. It turns transitions, services and parameters into requests."""

import gc
import math
import traceback
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from lifecycle_msgs.msg import State, Transition
from rcl_interfaces.msg import Parameter as ParameterMessage
from rcl_interfaces.msg import SetParametersResult
from rcl_interfaces.srv import SetParametersAtomically
from rclpy.clock import Clock, ClockType
from rclpy.exceptions import NameValidationException
from rclpy.impl.implementation_singleton import rclpy_implementation
from rclpy.lifecycle import LifecycleNode, TransitionCallbackReturn
from rclpy.parameter import Parameter
from std_srvs.srv import SetBool, Trigger

from praxis_ros.control import PERIOD, Cause, Controller
from praxis_ros.control.events import Permit
from praxis_ros.control.requests import ControlRequest
from praxis_ros.control.setup import NO_CONFIG
from praxis_ros.control.stop_history import LAUNCH, Receipt
from praxis_ros.errors import PraxisError
from praxis_ros.inference.opening import open_live
from praxis_ros.inputs import SECOND
from praxis_ros.rigs import get_rig
from praxis_ros.ros import run_task
from praxis_ros.ros.inbox import Inbox, Translation, receipt_now
from praxis_ros.ros.log import Log
from praxis_ros.ros.parameters import (
    current_values,
    declare_settings,
    describes_robot,
    plain,
    ros_parameter,
)
from praxis_ros.ros.process import Signals
from praxis_ros.ros.session import Session
from praxis_ros.ros.status import StatusPublisher
from praxis_ros.settings import NODE_NAME, make_settings
from praxis_ros.settings.changes import can_change
from praxis_ros.settings.declaration import Guard
from praxis_ros.settings.parameters import flatten, parameters_for, parse_values

MONITOR_HZ = 5
SUCCESS, FAILURE = TransitionCallbackReturn.SUCCESS, TransitionCallbackReturn.FAILURE
DEACTIVATED, SHUTTING_DOWN = "the node was deactivated", "the node is shutting down"
STOPPING_TRANSITIONS: dict[str | int, str] = {  # a request names one by label or by number
    "deactivate": DEACTIVATED,
    Transition.TRANSITION_DEACTIVATE: DEACTIVATED,
    "shutdown": SHUTTING_DOWN,
    Transition.TRANSITION_ACTIVE_SHUTDOWN: SHUTTING_DOWN,
}
REFUSED_BY_ROS = (rclpy_implementation.RCLError, NameValidationException)


def _result_of(change: Callable[[], str | None]) -> Any:
    try:
        return SetParametersResult(successful=True, reason=change() or "")
    except (PraxisError, OSError, ValueError, *REFUSED_BY_ROS) as error:
        return SetParametersResult(successful=False, reason=str(error))


class PolicyNode(LifecycleNode):  # type: ignore[misc]
    def __init__(self, worker: str, signals: Signals) -> None:
        # Undeclared names are let in so that they can be refused with their nearest match.
        super().__init__(
            NODE_NAME,
            automatically_declare_parameters_from_overrides=True,
            allow_undeclared_parameters=True,
        )
        self._worker, self._signals = worker, signals
        self._log = Log(self.get_logger().name)
        self._controller = Controller(make_settings({}), None, clock=receipt_now)
        self._session: Session | None = None
        self._used_paths: set[Path] = set()
        self._tick_timer: Any = None
        self._activation: Receipt | None = None  # while a request for a transition is served
        self._failure = ""  # of the last transition
        self._awaited = ""  # why it last waited for a server
        self._is_mirroring = False
        self._mirrored: object = None  # the settings and task that the parameters show
        self._has_config = declare_settings(self)
        self.add_on_set_parameters_callback(lambda new: _result_of(partial(self._change, new)))
        self.add_post_set_parameters_callback(self._parameters_changed)
        self._inbox = Inbox(self, self._controller, self._publish)
        self._status = StatusPublisher(self, self._controller, self._inbox)
        self._steady_clock = Clock(clock_type=ClockType.STEADY_TIME)
        self._monitor_timer = self._create_monitor_timer()

        # Those that can stop the arm come first.
        self._offer("stop", lambda _: ControlRequest("stop", "the stop service was called"))
        change_state = self._service_change_state
        self._inbox.route(change_state, partial(self._translate_transition, change_state.callback))
        self._offer("takeover", lambda asked: ControlRequest("takeover", asked.data), SetBool)
        self._goals = None
        if run_task.is_built():
            self._goals = run_task.RunTaskServer(self, self._inbox, self._log)
        self._offer("start", lambda _: ControlRequest("start"), finish=self._with_start_warnings)
        self._offer("home", lambda _: ControlRequest("home"), finish=self._with_start_warnings)
        self._offer("reset", lambda _: ControlRequest("reset"))
        self._offer("next_task", lambda _: ControlRequest("wait"), finish=self._choose_next_task)
        self._offer("mark", lambda asked: ControlRequest("mark", asked.data), SetBool, self._marked)
        self._offer("finish", lambda ask: ControlRequest("finish", ask.data), SetBool, self._marked)
        lease = self.create_service(SetParametersAtomically, "~/lease", None)
        self._inbox.route(lease, self._translate_lease)

    def bring_up(self) -> None:
        """Configure and activate as far as the parameters ask."""
        if self._attempt(self._follow_stop_topics) != SUCCESS:
            raise PraxisError(self._failure)
        autostart = self.get_parameter("autostart").value
        configures = autostart or self.get_parameter("autoconfigure").value
        if configures and self.trigger_configure() != SUCCESS:
            raise PraxisError(self._failure)
        if autostart:
            self._inbox.watch()
            if reason := self._controller.stop_after(LAUNCH):
                self._log.warning(f"autostart is cancelled: {reason}. {self._how_to_start()}")
            else:
                self._controller.request_start(LAUNCH, self._now(), math.inf)
        if self._goals is None:
            self._log.info(f"there is no action run_task, since {run_task.PACKAGE} is not built")
        self._publish()

    def obey_signals(self) -> bool:
        """True if the node must end. After Ctrl-Z it is stopped, and takes a new start."""
        if self._signals.suspending:
            reason = "the node was suspended"
            self._controller.stop(reason)
            if self._session is not None:
                self._session.publishers.flush()
            self._publish()
            self._signals.suspend()
            self._inbox.collect()
            # A start that was sent while the node was suspended is out of date.
            self._controller.stop(reason, Cause.REQUESTED, receipt_now())
        return self._signals.ending

    def close(self) -> None:
        """Stop the arm and end the inference process."""
        if (session := self._session) is None:
            return
        self.destroy_timer(self._tick_timer)
        try:
            self._controller.stop(SHUTTING_DOWN)
            lease = self._controller.lease  # the next configure reads the parameters
            self._attempt(lambda: lease.end(lease.holder, SHUTTING_DOWN, self._now()))
            self._publish(force=True)
        finally:
            self._session = None
            try:
                session.close(SHUTTING_DOWN)
            except PraxisError as error:  # the summary, on a full disk
                self._log.error(str(error))
            self._log.flush()

    def destroy_node(self) -> None:
        """rclpy leaves out the lifecycle's state machine, which keeps the DDS participant alive.

        Fast DDS would delete that in a static destructor, while its threads still run.
        """
        super().destroy_node()
        self._state_machine.destroy_when_not_in_use()

    def _publish(self, force: bool = False) -> None:
        """Show the controller's state in ROS. This never changes that state."""
        snapshot = self._controller.snapshot(self._now())
        is_inactive = self._state_machine.current_state[0] == State.PRIMARY_STATE_INACTIVE
        if snapshot.permit is Permit.GRANTED and is_inactive:
            self.trigger_activate()
        if self._session is not None:
            self._session.publishers.advertise(snapshot.taken_over)
            self._mirror_parameters()
        self._status.update(snapshot, self._session, force=force)
        if self._goals is not None:
            self._goals.publish_results()

    def _now(self) -> int:
        return int(self.get_clock().now().nanoseconds)

    def _how_to_start(self) -> str:
        return f"To start, call {self.get_fully_qualified_name()}/start"

    # Transitions

    def on_configure(self, state: Any) -> Any:
        return self._attempt(self._configure)

    def on_activate(self, state: Any) -> Any:
        if (receipt := self._activation) is None:  # the lifecycle only follows a granted start
            return SUCCESS
        wait = self._controller.settings.guard.start_timeout
        return self._attempt(lambda: self._controller.request_start(receipt, self._now(), wait))

    def on_deactivate(self, state: Any) -> Any:
        return self._attempt(lambda: self._controller.stop(DEACTIVATED))

    def on_cleanup(self, state: Any) -> Any:
        return self._attempt(self.close)

    on_shutdown = on_error = on_cleanup

    def _translate_transition(
        self, change: Callable[[Any, Any], Any], request: Any, receipt: Receipt
    ) -> Translation:
        def make_transition(*_: object) -> Any:
            response = self._service_change_state.srv_type.Response()
            self._activation = receipt
            try:
                change(request, response)
            except RuntimeError as error:  # the state does not offer this transition
                self._log.warning(f"transition refused: {error}")
            self._activation = None
            return response

        reason = STOPPING_TRANSITIONS.get(request.transition.label or request.transition.id)
        return Translation(ControlRequest("stop" if reason else "wait", reason), make_transition)

    def _attempt(self, transition: Callable[[], object]) -> Any:
        try:
            transition()
            return SUCCESS
        except (PraxisError, OSError) as error:
            self._failure = str(error)
        except REFUSED_BY_ROS as error:
            self._failure = (
                f"ROS refused a topic or service: {' '.join(str(error).split())}. Check the names "
                "in the config, and that no two of them are one topic with two types"
            )
        except Exception:  # rclpy would drop it silently
            self._failure = "the transition failed; the log has the traceback"
            self.get_logger().error(traceback.format_exc())
            return TransitionCallbackReturn.ERROR
        if self.executor is not None:  # before that, the caller prints it and exits
            self.get_logger().error(self._failure)
        return FAILURE

    def _follow_stop_topics(self) -> None:
        values = current_values(self)
        guard = Guard(
            stop_topic=values["guard.stop_topic"].strip(),
            heartbeat_topics=tuple(name.strip() for name in values["guard.heartbeat_topics"] or ()),
            heartbeat_timeout=values["guard.heartbeat_timeout"],
        )
        self._inbox.follow(guard)

    def _configure(self) -> None:
        settings = make_settings(current_values(self))
        self._inbox.follow(settings.guard)
        self._session = session = Session(
            self,
            self._controller,
            settings,
            open_live(settings, self._worker, self._keep_waiting),
            log=self._log,
            used_paths=self._used_paths,
            has_config=self._has_config,
            interrupted=self._while_loading,
        )
        gc.collect()
        gc.freeze()  # a full collection over the imported modules would make a tick late
        # A system clock that is set back would stall a timer, so ticks follow the steady one.
        clock = self.get_clock() if settings.use_sim_time else self._steady_clock
        self._tick_timer = self.create_timer((PERIOD + 0.5) / SECOND, self._tick, clock=clock)
        # Restarted now, the monitor runs just after every third tick and never delays one.
        self.destroy_timer(self._monitor_timer)
        self._monitor_timer = self._create_monitor_timer()
        topics = ", ".join(session.publishers.command_topics)
        mode = "dry run: no command is sent" if settings.dry_run else f"live: commands on {topics}"
        autostarts = settings.autostart and self.executor is None
        advice = "It starts once its inputs are good" if autostarts else self._how_to_start()
        if settings.dry_run and not (self._has_config or settings.simulated_robot):
            self._log.warning(f"this is a dry run, because {NO_CONFIG.text}")
        for stop in session.setup_blockers(None):
            self._log.error(f"no start will be granted: {stop.text}")
        self._log.info(f"ready ({mode}). {advice}")

    def _while_loading(self) -> bool:
        """The executor is blocked, and a stop must still be heard. True: give up."""
        self._inbox.watch()
        self._status.monitor(self._controller.snapshot(self._now()), None, loading=True)
        return self.obey_signals()

    def _keep_waiting(self, reason: str) -> bool:
        """For a server that is not up yet, so that the machines may boot in any order."""
        if reason != self._awaited:
            self._awaited = reason
            self._log.warning(f"waiting for the server: {reason}")
        return not self._while_loading()

    # Timers

    def _create_monitor_timer(self) -> Any:
        return self.create_timer(1 / MONITOR_HZ, self._monitor, clock=self._steady_clock)

    def _tick(self) -> None:
        if (session := self._session) is None or self.obey_signals():
            return
        self._inbox.collect()  # a stop that is still in its queue comes before this tick
        session.tick_now()
        self._publish()

    def _monitor(self) -> None:
        self._inbox.watch()
        self._attempt(lambda: self._controller.lease.watch(self._now()))
        self._controller.poll(self._now())
        if self._session is not None:
            self._session.watch()
        self._publish()
        snapshot = self._controller.snapshot(self._now())
        self._status.monitor(snapshot, self._session)
        if self._goals is not None:
            self._goals.publish_feedback(snapshot)

    # Services

    def _offer(
        self,
        name: str,
        translate: Callable[[Any], ControlRequest],
        kind: Any = Trigger,
        finish: Callable[[Session, str], str] | None = None,
    ) -> None:
        """`finish` makes the final answer to a granted request from the controller's."""

        def response(granted: bool, text: str) -> Any:
            try:
                if granted and finish is not None:
                    if self._session is None:
                        raise PraxisError("the node is not configured")
                    text = finish(self._session, text)
            except PraxisError as error:
                granted, text = False, str(error)
            return kind.Response(success=granted, message=text)

        service = self.create_service(kind, f"~/{name}", None)
        self._inbox.route(service, lambda request, _: Translation(translate(request), response))

    def _with_start_warnings(self, session: Session, answer: str) -> str:
        warnings = session.publishers.problems()
        if session.clock_stands_still:
            warnings.append("the clock stands still")
        return f"{answer}, but {'; '.join(warnings)}" if warnings else answer

    def _choose_next_task(self, session: Session, _: str) -> str:
        tasks, task = session.description.tasks, session.task_name(self._controller.task)
        text = tasks[(tasks.index(task) + 1) % len(tasks) if task in tasks else 0]
        self._controller.request_change({"task": text}, self._now())
        return text

    def _marked(self, session: Session, answer: str) -> str:
        self._log.info(answer)
        recorder = session.files.recorder
        is_kept = recorder is not None and recorder.holds(self._controller.episode)
        return answer if is_kept else f"{answer}, but only in the log: it is not being recorded"

    def _translate_lease(self, request: Any, receipt: Receipt) -> Translation:
        """The first parameter names the action and holds the client's name. The rest are set."""
        first, *changes = request.parameters or [ParameterMessage()]
        controller, action, holder = self._controller, first.name, first.value.string_value
        controller.lease.renew(holder)

        def act() -> str:
            if action in ("keep", "home"):
                controller.lease.require_held(holder)
            if action in ("take", "take_unattended", "keep") and holder:
                values = self._parse([Parameter.from_parameter_msg(each) for each in changes])
                controller.lease.take(holder, values, self._now(), action == "take_unattended")
            elif action == "home":
                controller.request_home(receipt, self._now())
            elif action == "start":
                controller.request_leased_start(holder, receipt, self._now())
                assert self._session is not None
                return self._with_start_warnings(self._session, "started")
            elif action == "end":
                controller.lease.end(holder, f"{holder} ended", self._now())
            elif action != "renew":
                raise PraxisError("this service is for `praxis eval`")
            return ""

        response = SetParametersAtomically.Response
        return Translation(ControlRequest("wait"), lambda *_: response(result=_result_of(act)))

    # Parameters

    def _change(self, changes: Sequence[Any]) -> None:
        """Applied during validation, so that a change that fails rejects the parameter."""
        values = self._parse(changes)
        if self._session is None:
            self._has_config |= describes_robot(values)
        elif not self._is_mirroring:
            self._controller.request_change(values, self._now())

    def _parameters_changed(self, _: object) -> None:
        if not self._is_mirroring:
            self._publish(force=True)

    def _parse(self, changes: Sequence[Any]) -> dict[str, Any]:
        given = {change.name: plain(change.value) for change in changes}
        with self._controller.changing_task() if "task" in given else nullcontext():
            parsed = parse_values(given, get_rig(self.get_parameter("rig").value))
        return {name: parsed[name] for name in given if name in parsed}

    def _mirror_parameters(self) -> None:
        """Keep the parameters true when a goal, `~/next_task` or a lease has changed them."""
        settings, task = self._controller.settings, self._controller.chosen_task
        if self._mirrored == (settings, task):
            return
        self._mirrored, shown = (settings, task), current_values(self)
        values = {name: plain(v) for name, v in flatten(settings).items() if can_change(name)}
        declared = parameters_for(settings.rig)
        changes = [
            ros_parameter(declared[name], value)
            for name, value in (values | {"task": task}).items()
            if value != shown[name]
        ]
        if changes:
            self._is_mirroring = True
            self.set_parameters_atomically(changes)
            self._is_mirroring = False
