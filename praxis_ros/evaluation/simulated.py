"""Seeded episodes in the simulated cell, judged by its physics."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import cv2
from tqdm import tqdm

from praxis_ros.control import Controller, Inference
from praxis_ros.errors import PraxisError
from praxis_ros.evaluation.episodes import EpisodeResult
from praxis_ros.evaluation.report import gallery
from praxis_ros.evaluation.results import Results
from praxis_ros.inference.endpoint import Endpoint
from praxis_ros.inputs import SECOND
from praxis_ros.policy.tasks import Encoding
from praxis_ros.settings import Settings
from praxis_ros.settings.declaration import MAX_SEED
from praxis_ros.sim.cell import Cell
from praxis_ros.sim.loop import FIRST_TICK, Loop
from praxis_ros.sim.scene import COLOURS, TASKS, make_scene

PICKED, WRONG_CUBE, TIMEOUT = "picked", "wrong_cube", "timeout"
PICTURES = 8  # the report shows the first 8 episodes, then up to 8 later failures


@dataclass(frozen=True)
class Scenario:
    """The settings that all episodes of an evaluation share."""

    settings: Settings
    views: Sequence[str]
    seconds: float  # the time limit of an episode
    mislead: bool = False  # a control: name another cube to the policy than the one that counts

    def task(self, seed: int) -> tuple[str, int]:
        """What the policy is told, and the colour of the cube that counts."""
        text = self.settings.task or TASKS[make_scene(seed).wanted]
        words = re.findall(r"\w+", text.lower())
        named = [colour for colour, word in enumerate(COLOURS) if word in words]
        if len(named) != 1:
            raise PraxisError(
                f"the simulator judges which cube is picked up, so the task {text!r} must name "
                f"just one of {', '.join(COLOURS)}. Or leave the task out, to have each in turn"
            )
        return TASKS[(named[0] + 1) % len(TASKS)] if self.mislead else text, named[0]

    def play(
        self, cell: Cell, inference: Inference, seed: int, encoding: Encoding | None = None
    ) -> EpisodeResult:
        """Run until a cube is picked up, the guard stops the arm or the time limit is reached."""
        cell.reset(seed)
        task, wanted = self.task(seed)
        controller = Controller(replace(self.settings, task=task), inference)
        controller.set_task(task, encoding)
        for tick in Loop(cell, controller, self.views):
            elapsed, picked = (tick.time - FIRST_TICK) / SECOND, cell.picked
            if tick.stop is not None:
                cause, detail = str(tick.stop.cause), tick.stop.text
            elif picked is not None:
                cause = PICKED if picked == wanted else WRONG_CUBE
                detail = f"the {COLOURS[picked]} cube was picked up"
            elif elapsed >= self.seconds:
                cause, detail = TIMEOUT, "no cube was picked up"
            else:
                continue
            break
        row = (1, task, seed, 0.0, elapsed, cause, cause == PICKED, detail)
        return EpisodeResult(*row, dry_run=self.settings.dry_run)


def evaluate(
    scenario: Scenario, endpoint: Endpoint, seeds: range, results: Results, arm: str
) -> None:
    tasks = dict.fromkeys(scenario.task(seed)[0] for seed in seeds[: len(TASKS)])
    encodings = {task: endpoint.prepare(task).result() for task in tasks}
    endpoint.load(lambda: False)
    cell, start, settings = Cell(arm=arm), 0.0, scenario.settings
    first_noise = endpoint.description.policy.seed if settings.seed < 0 else settings.seed
    pictures: list[tuple[str, bytes]] = []
    for number, seed in enumerate(tqdm(seeds, "episodes", leave=False, disable=None), 1):
        encoding = encodings[scenario.task(seed)[0]]
        noise = min(first_noise + settings.seed_step * (number - 1), MAX_SEED)
        seeded = replace(scenario, settings=replace(settings, seed=noise))
        episode = replace(seeded.play(cell, endpoint, seed, encoding), episode=number, start=start)
        start += episode.duration_s
        if number <= PICTURES or (not episode.success and len(pictures) < 2 * PICTURES):
            picture = cv2.cvtColor(cell.draw("exterior", (270, 480)), cv2.COLOR_RGB2BGR)
            caption = f"{number}. {episode.task}: {episode.cause}"
            pictures.append((caption, cv2.imencode(".jpg", picture)[1].tobytes()))
            lead = "The last frame of the first episodes, and of the first failures after them."
            results.sections = [("Endings", lead, gallery(pictures))]
        results.add(episode)
