"""Episodes on a real cell without an operator: a command resets the scene, a detector judges.

Nobody confirms a start, so the node ends this lease at any stop that somebody sends, and only
an ordinary end of an episode is followed by another.
"""

import time
from contextlib import closing
from dataclasses import replace

from praxis_ros.control import Cause, Phase
from praxis_ros.errors import PraxisError
from praxis_ros.evaluation.cell import Evaluation
from praxis_ros.evaluation.plan import SavedProgress
from praxis_ros.evaluation.reset import reset_job
from praxis_ros.evaluation.results import Results
from praxis_ros.ros.client import NodeClient

ORDINARY_ENDS = (
    *(Cause.JUDGED, Cause.AT_REST, Cause.TIME_LIMIT),
    # The guard refused a target, so the arm did not go there.
    *(Cause.WORKSPACE, Cause.JOINT_LIMIT, Cause.UNREACHABLE, Cause.SINGULARITY),
    *(Cause.COLLISION, Cause.SPEED),
)
# Ends that count against the policy. After any other, the episode stays unjudged.
POLICY_ENDS = (*ORDINARY_ENDS, Cause.NOT_FOLLOWING, Cause.CONTACT)
# s. A start is refused for a while after a reset has moved the arm or covered a camera.
START_PATIENCE, START_INTERVAL = 10.0, 0.5
NO_DETECTOR = "No detector has called ~/finish, so no episode could succeed. Does yours run?"
NO_RESTART = "The arm does not start again by itself after that. Check the cell"


class UnattendedEvaluation(Evaluation):
    judge = "a detector"

    def __init__(
        self, client: NodeClient, results: Results, saved: SavedProgress, reset: str, wait: float
    ) -> None:
        """`wait` is for a verdict after an episode's end, in s."""
        super().__init__(client, results, saved)
        self._reset, self._verdict_wait = reset, wait
        self._has_seen_detector = False  # as a client of the service; a shell script is none
        if saved.awaits_mark:  # that scene is gone, so only a verdict that the node has counts
            saved.rows[-1] = replace(saved.rows[-1], success=self._nodes_mark())
        self._has_verdict, saved.awaits_mark = any(row.success for row in saved.rows), False
        self._deadline = 0.0  # for a start that has been refused
        client.is_unattended = True

    def _prepare(self, number: int, refusal: str | None) -> bool:
        if refusal is None:
            self._reset_scene(number)
        elif time.monotonic() > self._deadline:
            raise PraxisError(f"episode {number} could not start: {refusal}")
        else:
            time.sleep(START_INTERVAL)
        self._client.wait(lambda state: state.state == Phase.STOPPED)
        if refusal is None:
            self._deadline = time.monotonic() + START_PATIENCE
        self._require_no_stop()
        return True

    def _reset_scene(self, number: int) -> None:
        self._require_no_stop()
        if self._plan.home and (problem := self._go_home()):
            raise PraxisError(f"the arm did not go home: {problem}")
        task, seed = self._plan.task(number), self._plan.seed_of(number)
        told = {"PRAXIS_EPISODE": str(number), "PRAXIS_TASK": task, "PRAXIS_SEED": str(seed)}
        with closing(reset_job(self._reset, told).run()) as running:
            for _ in running:
                self._require_no_stop()
        self._has_seen_detector |= self._client.has_detector()

    def _require_no_stop(self) -> None:
        """Between episodes. Others, such as the reset command, may send the arm home."""
        if (state := self._client.wait(lambda _: True)).lease_holder != self._client.holder:
            self._client.lease({}, is_held=True)  # its refusal says why
        if state.starts != self._starts and state.cause not in ("", Cause.HOMED):
            raise PraxisError(f"a move home ended as {state.cause}: {state.message}", NO_RESTART)
        if self._operator.wants_to_stop():
            raise PraxisError("Enter was pressed", NO_RESTART)

    def _verdict(self) -> bool | None:
        """Without one, an episode that ended in the ordinary way has failed."""
        client, row = self._client, self._rows[-1]
        deadline = time.monotonic() + self._verdict_wait * (row.cause in POLICY_ENDS)
        client.wait(lambda state: state.success is not None or time.monotonic() >= deadline)
        if (success := self._nodes_mark()) is not None or row.cause not in POLICY_ENDS:
            self._has_verdict |= success is not None
            return success
        if self._has_seen_detector and not client.has_detector():
            self._write(awaits_mark=True)
            raise PraxisError(f"the detector has gone, so episode {row.episode} is not judged")
        self._operator.say("No verdict came, so it counts as a failure.")
        self._rows[-1] = replace(row, detail=f"{row.detail}; no verdict came")
        return False

    def _mark(self) -> None:
        super()._mark()
        if (row := self._rows[-1]).cause not in ORDINARY_ENDS:
            raise PraxisError(
                f"episode {row.episode} ended as {row.cause}: {row.detail}", NO_RESTART
            )

    def _notes(self) -> list[str]:
        is_missing = bool(self._rows) and not (self._has_verdict or self._has_seen_detector)
        return super()._notes() + [NO_DETECTOR] * is_missing
