"""Episodes on a real cell, through the running node, judged by its operator.

The command holds the node's lease, so the node stops the arm and takes its own settings back even
if this process is killed. Each episode's row is written before the arm moves.
"""

import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import cv2
import msgspec

from praxis_ros.control import Cause, Phase
from praxis_ros.errors import PraxisError
from praxis_ros.evaluation.episodes import EpisodeResult
from praxis_ros.evaluation.operator import Operator
from praxis_ros.evaluation.plan import SavedProgress, begin
from praxis_ros.evaluation.report import endings, picture_path
from praxis_ros.evaluation.results import Results
from praxis_ros.inputs.images import decode_image
from praxis_ros.replay.sources import resolver
from praxis_ros.ros.client import NodeClient, NodeLostError, connect
from praxis_ros.ros.state import State
from praxis_ros.settings import NODE_NAME

NODE_LOST, INTERRUPTED = "node_lost", "interrupted"
DRY_RUN = "The node is in a dry run, so the arm does not move."
LEASE_WAIT = 3.0  # s, for the lease of a command that has just been killed to expire
PICTURE_WAIT = 1.0  # s, for an episode that was over before its first canvas
JPEG_OPTIONS = cv2.IMWRITE_JPEG_QUALITY, 85


def evaluate(
    folder: Path, options: Mapping[str, Any], kind: Callable[..., "Evaluation"], *, resumes: bool
) -> Results:
    """`options` are the fields of `EvaluationPlan` that the user gave."""
    saved = begin(folder, options, resumes=resumes)
    results = Results(folder, "Evaluation on a cell", resumes=True)
    results.episodes, results.written = saved.rows, list(saved.rows)
    with connect(resolver(saved.plan.namespace or "")(NODE_NAME)) as client:
        evaluation = kind(client, results, saved)
        try:
            with suppress(EOFError):
                evaluation.run()
        finally:
            count = len(results.written)
            if count and (count < saved.plan.episodes or saved.awaits_mark):
                with suppress(OSError):  # the terminal has closed
                    print(f"\n{count} episodes are in {folder}. To go on, add --resume.")
    return results


class Evaluation:
    judge = "its operator"

    def __init__(self, client: NodeClient, results: Results, saved: SavedProgress) -> None:
        self._client, self._operator, self._results = client, Operator(), results
        self._saved, self._plan, self._rows = saved, saved.plan, saved.rows
        deadline = time.monotonic() + LEASE_WAIT
        state = client.wait(lambda state: not state.lease_holder or time.monotonic() > deadline)
        saved.bundle_digest = saved.bundle_digest or state.bundle_digest
        self._require_same_bundle(state)
        self._plan.tasks = self._plan.tasks or list(state.tasks)
        self._notices, self._starts = state.notices, state.starts  # as of our own last move
        if self._rows and self._rows[-1].cause == INTERRUPTED:
            self._update_row(state)
        client.watch_canvas()
        results.subtitle = f"Played by {client.name}, and judged by {self.judge}."

    def run(self) -> None:
        client, plan, rows = self._client, self._plan, self._rows
        is_lost = False
        try:
            client.lease(plan.set)
            for task in plan.tasks:  # refuse an unknown task before the first episode
                if task not in client.state.tasks:
                    self._set_task(task)
            self._write()
            if self._saved.awaits_mark:
                self._operator.say(f"Episode {len(rows)}, {rows[-1].task!r}, has no mark yet.")
                self._mark()
            while len(rows) < plan.episodes and self._play(len(rows) + 1):
                self._mark()
                if plan.record:
                    self._set_at_rest({"record": ""})
        except NodeLostError:
            is_lost = True
            raise
        finally:
            try:
                client.end_lease(waits=not is_lost)
            except PraxisError as error:
                self._operator.say(f"The node may keep a setting of the evaluation: {error}")

    def _play(self, number: int) -> bool:
        """False if the operator quits."""
        operator, plan = self._operator, self._plan
        operator.say(f"\nEpisode {number} of {plan.episodes}: {plan.task(number)}")
        refusal = None
        while True:
            # Encode the task before the prompt, so that the arm never starts long after Enter.
            if (ready := self._set_task(plan.task(number))).dry_run:
                operator.say(DRY_RUN)
            if not self._prepare(number, refusal):
                return False
            if (refusal := self._run_episode(number, ready)) is None:
                return True
            operator.say(f"Not started: {refusal}")

    def _set_task(self, task: str) -> State:
        """With the plan's settings. Returns once the task is encoded."""
        self._set_at_rest({**self._plan.set, "task": task})
        self._client.fresh_state()
        ready = self._client.wait(lambda state: bool(state.task_failure) or not state.next_task)
        if ready.task_failure:
            raise PraxisError(ready.task_failure)
        return ready

    def _prepare(self, number: int, refusal: str | None) -> bool:
        """Get the cell ready, or again after a refused start. False if the operator quits."""
        while self._plan.home and refusal is None:
            if not self._operator.confirms("Enter sends the arm home"):
                return False
            # The lease may have expired at the prompt, and the settings with it.
            self._set_at_rest({**self._plan.set, "task": self._plan.task(number)})
            if (problem := self._go_home()) is None:
                break
            self._operator.say(f"Not at home: {problem}")
        return self._operator.confirms("Reset the scene. Enter starts the arm")

    def _go_home(self) -> str | None:
        """Returns None once the arm is there, or the reason why it is not."""
        starts = self._client.state.starts
        granted, answer = self._client.move_leased("home")
        if not granted:
            return answer
        ended = self._wait_for_end(starts)
        return None if ended.cause == Cause.HOMED else f"{ended.cause}: {ended.message}"

    def _wait_for_end(self, starts: int) -> State:
        """Of the move that was granted after so many starts. The operator may stop it."""

        def has_ended(state: State) -> bool:
            return state.starts != starts and state.state == Phase.STOPPED

        client, self._starts = self._client, starts + 1
        if not has_ended(client.wait(lambda s: has_ended(s) or self._operator.wants_to_stop())):
            client.call("stop")
        return client.wait(has_ended)

    def _run_episode(self, number: int, ready: State) -> str | None:
        """Returns None, or the reason why no episode began."""
        client, plan, seed = self._client, self._plan, self._plan.seed_of(number)
        before = client.wait(lambda _: True)
        self._require_same_bundle(before)
        if before.lease_holder != client.holder:
            return "the node has lost contact with this command meanwhile"
        if before.state != Phase.STOPPED:
            return "the arm is going home"
        values: dict[str, Any] = {"seed": seed, "max_episode_time": plan.seconds}
        if plan.record:
            values["record"] = f"{self._results.folder.resolve() / 'recordings'}/"
        client.lease(values, is_held=True)
        row = EpisodeResult(
            *(number, ready.task, seed, 0.0, 0.0, INTERRUPTED, None, "its end was not seen"),
            node_episode=before.episode + 1,
            dry_run=ready.dry_run,
        )
        self._rows.append(row)
        self._write(awaits_mark=True)
        try:
            refusal = self._start_and_wait(before)
        except NodeLostError as error:
            client.send("stop")  # in case the node still receives requests
            lost = {"end_cause": NODE_LOST, "end_message": str(error)}
            self._finish_row(msgspec.structs.replace(client.last_configured, **lost))
            raise
        except BaseException:  # Ctrl-C, or a closed terminal
            client.call("stop")
            self._finish_row(client.fresh_state())
            raise
        ended = client.state
        if not self._finish_row(ended):
            return refusal or f"{ended.cause}: {ended.message}"
        self._operator.say(f"Ended after {ended.duration_s:.1f} s: {ended.end_message}.")
        if ended.recording_problem:
            self._operator.say(f"The recording is incomplete: {ended.recording_problem}.")
        return None

    def _start_and_wait(self, before: State) -> str | None:
        """Returns None once the episode is over, or the reason for a refusal."""
        client, operator = self._client, self._operator
        started, answer = client.move_leased("start")
        if not started:
            return answer
        operator.say(f"{answer[0].upper()}{answer[1:]}." + " Enter stops." * operator.can_interrupt)
        client.wait(
            lambda state: (
                self._update_row(state)
                or (state.starts != before.starts and state.state == Phase.STOPPED)
                or operator.wants_to_stop()
            )
        )
        if not operator.wants_to_stop():
            self._write()
        self._wait_for_end(before.starts)
        return None

    def _set_at_rest(self, values: Mapping[str, Any]) -> None:
        """Somebody may have sent the arm home between two episodes."""
        self._client.wait(lambda state: state.state == Phase.STOPPED)
        self._client.lease(values)

    def _require_same_bundle(self, state: State) -> None:
        if state.bundle_digest != self._saved.bundle_digest:
            raise PraxisError(
                f"{self._client.name} runs another bundle than this evaluation began with. "
                "Launch that one, or choose another --output"
            )

    def _update_row(self, state: State) -> bool:
        """Fill in what the node knows of the last row. False if it speaks of another episode."""
        row = self._rows[-1]
        if (state.episode, state.seed) != (row.node_episode, row.seed):
            return False
        if row.start not in (0.0, state.start):  # the node has been launched again
            return False
        row = replace(row, start=state.start, duration_s=state.duration_s, person_s=state.person_s)
        if state.lease_holder == self._client.holder:  # afterwards the recording is the node's own
            row = replace(row, recording=row.recording or state.recording)
        if state.end_cause:
            detail = state.end_message + " (dry run)" * row.dry_run
            row = replace(row, cause=state.end_cause, detail=detail)
        self._rows[-1] = row
        return True

    def _finish_row(self, ended: State) -> bool:
        """False, and the row is removed, if its episode never began."""
        began = self._update_row(ended) or self._rows[-1].start != 0.0
        if began:
            self._keep_pictures(self._rows[-1])
        else:
            self._rows.pop()
        self._write(awaits_mark=began)
        return began

    def _keep_pictures(self, row: EpisodeResult) -> None:
        client, deadline = self._client, time.monotonic() + PICTURE_WAIT
        path = picture_path(self._results.folder, row)
        with suppress(NodeLostError, OSError):  # on a full disk, the row's error says so
            client.wait(lambda _: client.canvas[0] >= row.start or time.monotonic() > deadline)
            if client.canvas[0] >= row.start:
                pixels = cv2.cvtColor(decode_image(client.canvas[1]), cv2.COLOR_RGB2BGR)
                path.parent.mkdir(exist_ok=True)
                path.write_bytes(cv2.imencode(".jpg", pixels, JPEG_OPTIONS)[1].tobytes())

    def _nodes_mark(self) -> bool | None:
        """The mark that a detector, or anybody else, has given the last row's episode."""
        state, row = self._client.state, self._rows[-1]
        is_latest = (state.episode, state.start) == (row.node_episode, row.start)
        return state.success if is_latest else None

    def _verdict(self) -> bool | None:
        if (success := self._nodes_mark()) is None:
            return self._operator.mark()
        self._operator.say(f"It is marked as a {'success' if success else 'failure'} already.")
        return success

    def _mark(self) -> None:
        success = self._verdict()
        row = self._rows[-1] = replace(self._rows[-1], success=success)
        self._write(awaits_mark=False)
        if success == self._nodes_mark():
            return
        state = self._client.state
        is_latest = (state.episode, state.start) == (row.node_episode, row.start)
        if row.success is not None and is_latest:
            self._client.call("mark", data=row.success)
        if row.success is not None and row.recording not in ("", is_latest and state.recording):
            self._operator.say("That episode's recording has ended, so it lacks this mark.")

    def _notes(self) -> list[str]:
        return list(self._notices)

    def _write(self, *, awaits_mark: bool | None = None) -> None:
        if awaits_mark is not None:
            self._saved.awaits_mark = awaits_mark
        self._results.details = msgspec.to_builtins(self._saved)
        self._results.notes = self._notes()
        self._results.sections = endings(self._results.folder, self._rows)
        self._results.write()
