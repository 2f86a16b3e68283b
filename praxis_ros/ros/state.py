"""The latched topic `~/state`: JSON in a `std_msgs/String`, so that it needs no package of ours."""

import msgspec
from rclpy.node import Node
from rclpy.qos import DurabilityPolicy, QoSProfile
from std_msgs.msg import String

from praxis_ros.control.events import Permit
from praxis_ros.inputs import SECOND
from praxis_ros.ros.session import Session
from praxis_ros.ros.supervisor import Supervisor

LATCHED = QoSProfile(depth=1, durability=DurabilityPolicy.TRANSIENT_LOCAL)
UNCONFIGURED = "unconfigured"


class State(msgspec.Struct, kw_only=True):
    state: str = UNCONFIGURED  # or a `Phase`
    permit: str = Permit.NONE
    starts: int = 0  # granted since the launch, so that a script can tell its own start's end
    taken_over: bool = False
    cause: str = ""  # why it is stopped
    message: str = ""
    sources: tuple[str, ...] = ()  # the input topics at fault
    task: str = ""
    next_task: str = ""  # while that is being encoded
    # Of the latest episode.
    episode: int = 0
    seed: int | None = None
    start: float = 0.0  # s by the node's clock
    duration_s: float = 0.0
    person_s: float = 0.0
    # Of the node.
    dry_run: bool = False
    recording: str = ""  # its path
    recording_problem: str = ""
    tasks: tuple[str, ...] = ()
    bundle_digest: str = ""  # which adding tasks does not change
    notices: list[str] = []


class StateTopic:
    def __init__(self, node: Node, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self._publisher = node.create_publisher(String, "~/state", LATCHED)
        self._last: State | None = None

    def publish(self, session: Session | None, only_if_changed: bool = False) -> None:
        """The passing of time is no change."""
        state = State(starts=self._supervisor.starts, taken_over=self._supervisor.taken_over)
        if session is not None:
            _describe(session, state)
        timeless = msgspec.structs.replace(state, duration_s=0.0, person_s=0.0)
        if timeless != self._last or not only_if_changed:
            self._last = timeless
            self._publisher.publish(String(data=msgspec.json.encode(state).decode()))


def _describe(session: Session, state: State) -> None:
    controller, description = session.controller, session.description
    state.state, state.permit = controller.phase, controller.permit
    state.task, state.next_task = session.task, session.next_task.text or ""
    if stop := controller.last_stop:
        state.cause, state.message, state.sources = stop.cause, stop.text, stop.sources
    if progress := controller.progress:
        state.episode, state.seed = progress.episode, progress.seed
        state.start = progress.start / SECOND
        state.duration_s = round(progress.duration, 3)
        state.person_s = round(progress.person_duration, 3)
    if recorder := session.files.recorder:
        state.recording = str(recorder.path).encode(errors="replace").decode()
        state.recording_problem = recorder.problem
    state.dry_run, state.tasks = session.settings.dry_run, description.tasks
    state.bundle_digest, state.notices = description.base_digest, description.notices
