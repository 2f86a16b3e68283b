"""The latched topic `~/state`: JSON in a `std_msgs/String`, so that it needs no package of ours."""

import msgspec
from rclpy.qos import DurabilityPolicy, QoSProfile

from praxis_ros.control.events import Permit, Phase
from praxis_ros.control.snapshot import Snapshot
from praxis_ros.inputs import SECOND
from praxis_ros.ros.session import Session

LATCHED = QoSProfile(depth=1, durability=DurabilityPolicy.TRANSIENT_LOCAL)
UNCONFIGURED = Phase.UNCONFIGURED


class State(msgspec.Struct, kw_only=True):
    state: str = UNCONFIGURED  # a `Phase`
    permit: str = Permit.NONE
    starts: int = 0  # granted since the launch, so that a script can tell its own start's end
    taken_over: bool = False
    lease_holder: str = ""  # the client that has the node to itself
    cause: str = ""  # why it is stopped
    message: str = ""
    sources: tuple[str, ...] = ()  # the input topics at fault
    task: str = ""
    next_task: str = ""  # while that is being encoded
    task_failure: str = ""  # why it never will be
    # Of the latest episode.
    episode: int = 0
    seed: int | None = None
    start: float = 0.0  # s by the node's clock
    duration_s: float = 0.0
    person_s: float = 0.0
    end_cause: str = ""  # as `cause`, but a move home does not replace it
    end_message: str = ""
    success: bool | None = None  # its mark
    # Of the node.
    dry_run: bool = False
    recording: str = ""  # its path
    recording_problem: str = ""
    tasks: tuple[str, ...] = ()
    bundle_digest: str = ""  # which adding tasks does not change
    notices: list[str] = []


def state_of(snapshot: Snapshot, session: Session | None) -> State:
    state = State(
        state=snapshot.phase,
        permit=snapshot.permit,
        starts=snapshot.starts,
        taken_over=snapshot.taken_over,
        lease_holder=snapshot.lease_holder,
        task=snapshot.task,
        next_task=snapshot.next_task,
        task_failure=snapshot.task_failure or "",
        dry_run=snapshot.dry_run,
    )
    if stop := snapshot.stop:
        state.cause, state.message, state.sources = stop.cause, stop.text, stop.sources
    if progress := snapshot.progress:
        state.episode, state.seed = progress.episode, progress.seed
        state.start, state.success = progress.start / SECOND, progress.success
        if progress.stop:
            state.end_cause, state.end_message = progress.stop.cause, progress.stop.text
        state.duration_s = round(progress.duration, 3)
        state.person_s = round(progress.person_duration, 3)
    if session is not None:
        description = session.description
        state.tasks, state.notices = description.tasks, description.notices
        state.bundle_digest = description.base_digest
        if recorder := session.files.recorder:
            state.recording = str(recorder.path).encode(errors="replace").decode()
            state.recording_problem = recorder.problem
    return state
