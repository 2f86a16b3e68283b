"""Runs kernel trials in a child process, which a kernel may hang or bring down."""

import multiprocessing
from collections.abc import Iterator, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection

from tqdm import tqdm

from praxis_ros.bundle.folder import Bundle
from praxis_ros.errors import PraxisError
from praxis_ros.runtime.programs import Programs
from praxis_ros.runtime.trials import Bench, Outcome, Trial

PATIENCE_S = 60.0  # for one trial; the slowest takes a few seconds


def run_trials(
    bundle: Bundle, programs: Programs, trials: Sequence[Trial]
) -> list[tuple[Trial, Outcome]]:
    """Call it before this process uses the GPU: CUDA does not survive a fork."""
    outcomes: list[Outcome] = []
    with tqdm(desc="kernels", total=len(trials), leave=False, disable=None) as progress:
        while len(outcomes) < len(trials):
            for outcome in _until_one_breaks(bundle, programs, trials[len(outcomes) :]):
                outcomes.append(outcome)
                progress.update()
    return list(zip(trials, outcomes, strict=True))


def _until_one_breaks(
    bundle: Bundle, programs: Programs, trials: Sequence[Trial]
) -> Iterator[Outcome]:
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe(duplex=False)
    child = context.Process(target=_serve, args=(bundle, programs, trials, theirs), daemon=True)
    child.start()
    theirs.close()
    try:
        refusal = "the GPU could not be set up to check the kernels. Check `nvidia-smi`."
        with suppress(EOFError):
            refusal = ours.recv()
        if refusal:
            raise PraxisError(refusal)
        for _ in trials:
            if not ours.poll(PATIENCE_S):
                yield Outcome(f"did not finish in {PATIENCE_S:.0f} s")
                return
            outcome, broken = ours.recv()
            yield outcome
            if broken:
                return
    except EOFError:
        yield Outcome("ended the process that ran it")
    finally:
        child.kill()
        child.join()
        ours.close()


def _serve(bundle: Bundle, programs: Programs, trials: Sequence[Trial], parent: Connection) -> None:
    try:
        bench = Bench(bundle, programs, trials)
    except PraxisError as error:
        parent.send(str(error))
        return
    parent.send(None)
    with suppress(KeyboardInterrupt):
        for trial in (trial for trial in trials if not bench.broken):
            parent.send((bench.run(trial), bench.broken))
