"""Episodes on a real cell, through the running node, judged by its operator."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from praxis_ros.control import Phase
from praxis_ros.errors import PraxisError
from praxis_ros.evaluation.episodes import EpisodeResult
from praxis_ros.evaluation.operator import Operator
from praxis_ros.evaluation.plan import (
    SEED_STEP,
    EvaluationPlan,
    SavedProgress,
    keep_edited_table,
    resume,
)
from praxis_ros.evaluation.results import Results
from praxis_ros.ros.client import NodeClient, NodeLostError, connect
from praxis_ros.ros.state import State
from praxis_ros.settings.declaration import MAX_SEED

NODE_LOST = "node_lost"
OWN_OPTIONS = {"task": "--task", "seed": "--seed", "max_episode_time": "--seconds"}
DRY_RUN = "The node is in a dry run, so the arm does not move."


def evaluate(node: str, folder: Path, overrides: Mapping[str, Any], *, resumes: bool) -> Results:
    """`overrides` are the fields of `EvaluationPlan` that the user gave."""
    saved = (
        resume(folder.expanduser(), overrides)
        if resumes
        else SavedProgress(plan=EvaluationPlan(**overrides))
    )
    plan = saved.plan
    highest = MAX_SEED - SEED_STEP * plan.episodes
    if not 0 <= plan.seed <= highest:
        raise PraxisError(f"--seed must be from 0 to {highest}")
    for name in plan.set.keys() & OWN_OPTIONS.keys():
        raise PraxisError(f"an evaluation sets {name} itself. Give {OWN_OPTIONS[name]}")
    if not resumes and (folder.expanduser() / "summary.json").exists():
        raise PraxisError(
            f"{folder} holds results already. Add --resume, or choose another --output"
        )
    results = Results(folder, "Evaluation on a cell", resumes=resumes)
    with connect(node) as client:
        evaluation = Evaluation(client, Operator(), results, saved)
        try:
            with suppress(EOFError):
                evaluation.run()
        finally:
            if saved.rows and (len(saved.rows) < plan.episodes or saved.awaits_mark):
                print(f"\n{len(saved.rows)} episodes are in {folder}. To go on, add --resume.")
    return results


class Evaluation:
    def __init__(
        self, client: NodeClient, operator: Operator, results: Results, saved: SavedProgress
    ) -> None:
        self._client, self._operator, self._results = client, operator, results
        self._saved, self._plan = saved, saved.plan
        state = client.state
        saved.bundle_digest = saved.bundle_digest or state.bundle_digest
        self._require_same_bundle(state)
        if state.state != Phase.STOPPED:
            raise PraxisError(f"{client.name} is running an episode. Call {client.name}/stop first")
        self._plan.tasks = self._plan.tasks or list(state.tasks)
        results.episodes, results.notes = saved.rows, list(state.notices)
        results.subtitle = f"Played by {client.name}, and judged by its operator."
        if saved.rows and (copy := keep_edited_table(results.folder, saved)):
            operator.say(f"episodes.csv was edited, and is rewritten. Yours is now {copy}.")

    def run(self) -> None:
        rows = self._saved.rows
        if self._saved.awaits_mark:
            self._operator.say(f"Episode {len(rows)}, {rows[-1].task!r}, has no mark yet.")
            self._mark()
        with self._restoring_parameters():
            for task in self._plan.tasks:  # refuse an unknown task before the first episode
                self._client.set({"task": task, **self._plan.set})
            while len(rows) < self._plan.episodes and self._play(len(rows) + 1):
                self._mark()
                if self._plan.record:
                    self._client.set({"record": ""})

    @contextmanager
    def _restoring_parameters(self) -> Iterator[None]:
        names = [*OWN_OPTIONS, *self._client.parse(self._plan.set), *["record"] * self._plan.record]
        before = self._client.get(list(dict.fromkeys(names)))
        try:
            yield
        except NodeLostError:
            before.clear()
            raise
        finally:
            try:
                if before:
                    self._client.set(before)
            except PraxisError as error:
                self._operator.say(f"The node keeps the evaluation's settings: {error}")

    def _play(self, number: int) -> bool:
        """False if the operator quits."""
        client, operator, plan = self._client, self._operator, self._plan
        operator.say(f"\nEpisode {number} of {plan.episodes}: {plan.task(number)}")
        while True:
            # Encode the task before the prompt, so that the arm never starts long after Enter.
            client.set({"task": plan.task(number), **plan.set})
            client.fresh_state()
            ready = client.wait(lambda state: not state.next_task)
            if ready.dry_run:
                operator.say(DRY_RUN)
            if not operator.wants_to_start():
                return False
            if (refusal := self._run_episode(number, ready.task)) is None:
                return True
            operator.say(f"Not started: {refusal}")

    def _run_episode(self, number: int, task: str) -> str | None:
        """Returns None, or the reason why no episode began."""
        client, operator, plan = self._client, self._operator, self._plan
        before = client.wait(lambda _: True)
        self._require_same_bundle(before)
        if before.task != task or before.state != Phase.STOPPED:
            client.wait(lambda state: state.state == Phase.STOPPED)
            return "something else has used the node meanwhile"
        # The node keeps the time limit itself, so it holds even if this program is killed.
        values = {**plan.set, "seed": plan.seed_of(number), "max_episode_time": plan.seconds}
        if plan.record:
            values["record"] = f"{self._results.folder.resolve() / 'recordings'}/"
        client.set(values)

        def has_ended(state: State) -> bool:
            return state.starts > before.starts and state.state == Phase.STOPPED

        try:
            started, answer = client.call("start")
            if not started:
                return answer
            operator.say(
                f"{answer[0].upper()}{answer[1:]}." + " Enter stops." * operator.can_interrupt
            )
            client.wait(lambda state: has_ended(state) or operator.wants_to_stop())
            if not has_ended(client.state):
                client.call("stop")
            ended = client.wait(has_ended)
        except NodeLostError as error:
            client.send("stop")  # in case the node still receives requests
            last = client.last_configured
            self._add(
                number, before, msgspec.structs.replace(last, cause=NODE_LOST, message=str(error))
            )
            raise
        except BaseException:  # Ctrl-C, or a closed terminal
            client.call("stop")
            self._add(number, before, client.fresh_state())
            raise
        return None if self._add(number, before, ended) else f"{ended.cause}: {ended.message}"

    def _require_same_bundle(self, state: State) -> None:
        if state.bundle_digest != self._saved.bundle_digest:
            raise PraxisError(
                f"{self._client.name} runs another bundle than this evaluation began with. "
                "Launch that one, or choose another --output"
            )

    def _add(self, number: int, before: State, ended: State) -> bool:
        """False if no episode had begun."""
        if (ended.episode, ended.start) == (before.episode, before.start):
            return False
        self._saved.rows.append(
            EpisodeResult(
                *(number, ended.task, ended.seed, ended.start, ended.duration_s, ended.cause, None),
                detail=ended.message + " (dry run)" * ended.dry_run,
                person_s=ended.person_s,
                node_episode=ended.episode,
                recording=ended.recording,
            )
        )
        self._write(awaits_mark=True)
        self._operator.say(f"Ended after {ended.duration_s:.1f} s: {ended.message}.")
        if ended.recording_problem:
            self._operator.say(f"The recording is incomplete: {ended.recording_problem}.")
        return True

    def _mark(self) -> None:
        rows = self._saved.rows
        row = rows[-1] = replace(rows[-1], success=self._operator.mark())
        self._write(awaits_mark=False)
        state = self._client.state
        is_latest = (state.episode, state.start) == (row.node_episode, row.start)
        if row.success is not None and is_latest:
            self._client.call("mark", data=row.success)
        if row.success is not None and row.recording not in ("", is_latest and state.recording):
            self._operator.say("That episode's recording has ended, so it lacks this mark.")

    def _write(self, *, awaits_mark: bool) -> None:
        self._saved.awaits_mark = awaits_mark
        self._results.details = msgspec.to_builtins(self._saved)
        self._results.write()
