"""Checks a bundle's kernels in a child process, since a wrong kernel may hang or crash it."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import islice

from tqdm import tqdm

from praxis_ros.bundle.folder import Bundle
from praxis_ros.bundle.tuning import Tuning
from praxis_ros.checks.kernel_cases import CaseResult, CaseRunner, KernelCase, list_cases
from praxis_ros.checks.record import CheckRecord
from praxis_ros.errors import PraxisError
from praxis_ros.jobs import Job, JobCrashed, JobTimedOut
from praxis_ros.runtime.programs import Programs

TIMEOUT_S = 60.0  # for the set-up, and for each case; the slowest takes a few seconds
NAMED_FAILURES = 4

type CaseResults = Sequence[tuple[KernelCase, CaseResult]]


def require_right_kernels(bundle: Bundle) -> None:
    """For a load: verifies them, unless they have already passed on this machine."""
    if bundle.manifest.kernel_checks_file and not CheckRecord(bundle).kernels_passed():
        verify_kernels(bundle)


def verify_kernels(bundle: Bundle) -> CaseResults:
    """Checks the kernels that the bundle's tuning selects, and raises if any is wrong."""
    results = check_kernels(bundle, bundle.tuning)
    CheckRecord(bundle).store_kernels(passed=not any(result.failure for _, result in results))
    refuse_failures(bundle, results)
    return results


def check_kernels(bundle: Bundle, tuning: Tuning | None) -> CaseResults:
    """None checks every variant. After a hang, a crash or a GPU fault, a new child continues."""
    cases = list_cases(Programs(bundle), tuning)
    results: list[CaseResult] = []
    with tqdm(desc="kernels", total=len(cases), leave=False, disable=None) as progress:
        while len(results) < len(cases):
            for result in _run_in_child(bundle, cases[len(results) :]):
                results.append(result)
                progress.update()
    return list(zip(cases, results, strict=True))


def refuse_failures(bundle: Bundle, results: CaseResults, *, can_tune: bool = True) -> None:
    failed = [(case, result.failure) for case, result in results if result.failure]
    if not failed:
        return
    first_by_kernels = {case.kernels: f"{case} {failure}" for case, failure in reversed(failed)}
    named = list(reversed(first_by_kernels.values()))[:NAMED_FAILURES]
    fix = "Check the driver, and report this message with the GPU's name"
    if can_tune and any(any(case.operation.variants) for case, _ in failed):
        fix = "Run `praxis tune`, which looks for other variants that are right"
    raise PraxisError(
        f"the bundle {bundle.path} failed {len(failed)} of its kernel checks on this machine: "
        f"{'; '.join(named)}. {fix}."
    )


def _run_in_child(bundle: Bundle, cases: Sequence[KernelCase]) -> Iterator[CaseResult]:
    """The results of the first cases, and of at least one."""
    job = Job(
        "the process that checks the kernels", _run, {"bundle": bundle, "cases": cases}, TIMEOUT_S
    )
    with closing(job.run()) as results:
        try:
            next(results)
        except (JobCrashed, JobTimedOut) as error:
            raise PraxisError(f"the GPU could not be set up: {error} Check `nvidia-smi`.") from None
        try:
            yield from islice(results, len(cases))
        except JobTimedOut:
            yield CaseResult(f"did not finish in {TIMEOUT_S:.0f} s")
        except JobCrashed:
            yield CaseResult("ended the process that ran it")


def _run(bundle: Bundle, cases: Sequence[KernelCase]) -> Iterator[CaseResult | None]:
    runner = CaseRunner(bundle, cases)
    yield None  # the set-up is done
    yield from (runner.run(case) for case in cases if not runner.gpu_faulted)
