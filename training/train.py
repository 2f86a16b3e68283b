"""Trains the vision, then the actor on its latents, while demonstrations keep arriving."""

import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from queue import SimpleQueue
from statistics import fmean

import torch

from export_tools.checkpoint import Checkpoint
from export_tools.synthetic.writer import synthesize
from training.actor import Actor
from training.demonstrations import Demonstration
from training.optimizer import Trainer
from training.store import Store
from training.vision import Vision
from training.writer import write_checkpoint

STATE_FILE = "state.pt"
RATE = 3e-3
WARM_UP = 0.03  # of a stage's time
VISION_SHARE = 0.42  # of the time
AUXILIARY_WEIGHT = 0.3
BYTES_PER_TICK = 55_000
MAX_TICKS = 700_000
REPORT_SECONDS = 5


def train(
    arriving: "SimpleQueue[Demonstration]",
    output: Path,
    seconds: float,
    batch: int,
    resume: Path | None = None,
) -> None:
    """Writes `checkpoint` and the float32 state in `output`, also when it is interrupted."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.benchmark = device == "cuda"
    torch.manual_seed(0)
    memory_bytes = torch.cuda.mem_get_info()[0] // 2 if device == "cuda" else 2**26
    with tempfile.TemporaryDirectory() as scratch:
        base = Checkpoint.open(synthesize(scratch))
        vision, actor = Vision(device), Actor(base, device)
        if resume is not None:
            state = torch.load(resume, weights_only=True)
            for name, tensor in (vision | actor).items():
                tensor.data.copy_(state[name])
        store = Store(arriving.get(), min(memory_bytes // BYTES_PER_TICK, MAX_TICKS), device)
        auxiliary_weight = torch.zeros((), device=device)
        vision_trainer = Trainer(vision, lambda: vision.loss(*store.vision_batch(batch)))
        actor_trainer = Trainer(
            actor, lambda: actor.loss(*store.actor_batch(batch), auxiliary_weight)
        )

        def collect(left: float) -> None:
            for _ in range(arriving.qsize()):
                store.add(arriving.get())

        def collect_and_encode(left: float) -> None:
            collect(left)
            store.encode(vision, 4 * batch)
            auxiliary_weight.fill_(AUXILIARY_WEIGHT * left**2)

        try:
            _run("vision", vision_trainer, VISION_SHARE * seconds, collect, store)
            _run("actor", actor_trainer, (1 - VISION_SHARE) * seconds, collect_and_encode, store)
        finally:
            torch.save(vision.detached() | actor.detached(), output / STATE_FILE)
            write_checkpoint(output / "checkpoint", base, vision, actor)


def _run(
    name: str, trainer: Trainer, seconds: float, prepare: Callable[[float], None], store: Store
) -> None:
    """`prepare` is called before each step with the share of the time that is left."""
    prepare(1.0)
    started = reported = time.monotonic()
    steps, losses, left = 0, [], 1.0
    while left > 0:
        loss = trainer.step(RATE * min((1 - left) / WARM_UP, 1.5 * left, 1.0))
        prepare(left)
        losses.append(loss.item())
        steps, now = steps + 1, time.monotonic()
        left = 1 - (now - started) / seconds
        if now - reported > REPORT_SECONDS or left <= 0:
            print(
                f"{name}: {now - started:.0f} s, {steps} steps, loss {fmean(losses):.4f}, "
                f"{store.episodes} episodes, {store.count} ticks",
                flush=True,
            )
            reported, losses = now, []
