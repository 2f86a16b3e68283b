"""Checks a bundle's kernels in a child process, since a wrong kernel may hang or crash it."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import islice

from tqdm import tqdm

from praxis_ros.bundle.chips import PORTABLE_CAPABILITY
from praxis_ros.bundle.folder import Bundle
from praxis_ros.bundle.tuning import PORTABLE
from praxis_ros.checks.kernel_cases import (
    CaseResult,
    CaseResults,
    CaseRunner,
    KernelCase,
    list_cases,
)
from praxis_ros.checks.record import CheckRecord
from praxis_ros.checks.variants import VariantSelector
from praxis_ros.errors import PraxisError
from praxis_ros.jobs import Job, JobCrashed, JobTimedOut
from praxis_ros.runtime.programs import Programs

TIMEOUT_S = 60.0  # for the set-up, and for each case; the slowest takes a few seconds
NAMED_FAILURES = 4
MOST_ENDINGS = 3  # a kernel that hangs at every shape would otherwise take many minutes
NOT_TRIED = CaseResult(f"was not tried, since it hung or crashed at {MOST_ENDINGS} other shapes")


def require_right_kernels(bundle: Bundle) -> Bundle:
    """For a load: as `verify_kernels`, unless that has already run on this machine."""
    if not bundle.manifest.kernel_checks_file:
        return bundle
    if known := CheckRecord(bundle).passed_kernels():
        failures = bundle.kernel_failures + known.failures
        return replace(bundle, tuning=known.tuning, kernel_failures=failures)
    return verify_kernels(bundle)[0]


def verify_kernels(bundle: Bundle) -> tuple[Bundle, CaseResults]:
    """Checks the kernels that the bundle's tuning selects, and replaces those that fail.

    Returns the bundle with portable kernels in their place. Raises if any is still wrong.
    """
    programs, record = Programs(bundle), CheckRecord(bundle)
    results = check_kernels(bundle, list_cases(programs, bundle.tuning))
    keys, failures = VariantSelector(bundle.manifest, results).keys_with_failures(), _named(results)
    portable = programs.portable_tuning()
    moved = {k: PORTABLE for k in keys if k in portable and bundle.tuning.get(k) != PORTABLE}
    cases = [case for case in list_cases(programs, moved) if case.key in moved]
    results = [*(x for x in results if x[0].key not in moved), *check_kernels(bundle, cases)]
    record.forget_kernels()
    refuse_failures(bundle, results)
    right = replace(bundle, tuning={**bundle.tuning, **moved}, kernel_failures=failures)
    if record.store_kernels(failures, right.tuning) and moved:
        CheckRecord(right).store_kernels()
    return right, results


def with_portable_kernels(bundle: Bundle) -> Bundle:
    """For `--portable`."""
    gpu = bundle.manifest.gpu
    if gpu and bundle.manifest.kernel_checks_file:
        tuning = Programs(bundle).portable_tuning()
        if tuning or gpu.compute_capability <= PORTABLE_CAPABILITY:
            return replace(bundle, tuning=tuning)
    raise PraxisError(
        f"the bundle {bundle.path} has no portable kernels. Leave out --portable or, if it is an "
        "older bundle for a Blackwell GPU, export it again."
    )


def check_kernels(bundle: Bundle, cases: Sequence[KernelCase]) -> CaseResults:
    """After a hang, a crash or a GPU fault, a new child continues."""
    results: dict[int, CaseResult] = {}
    kinds, endings = [(case.kernels, case.variant) for case in cases], Counter[object]()
    with tqdm(desc="kernels", total=len(cases), leave=False, disable=None) as progress:
        while waiting := [at for at in range(len(cases)) if at not in results]:
            child = _run_in_child(bundle, [cases[at] for at in waiting])
            for result, at in zip(child, waiting, strict=False):
                results[at] = result
                endings[kinds[at]] += result.ends_process
                progress.update(len(results) - progress.n)
            results = {x: NOT_TRIED for x in waiting if endings[kinds[x]] >= MOST_ENDINGS} | results
    return [(case, results[at]) for at, case in enumerate(cases)]


def refuse_failures(bundle: Bundle, results: CaseResults, *, can_tune: bool = True) -> None:
    failed = [(case, result) for case, result in results if result.failure]
    if not failed:
        return
    fix = "Check the driver, and report this message with the GPU's name"
    if can_tune and any(any(case.operation.variants) for case, _ in failed):
        fix = "Run `praxis tune`, which looks for other variants that are right"
    fix = next((result.fix for _, result in failed if result.fix), fix)
    raise PraxisError(
        f"the bundle {bundle.path} failed {len(failed)} of its kernel checks on this machine: "
        f"{'; '.join(_named(failed)[:NAMED_FAILURES])}. {fix}."
    )


def _named(results: CaseResults) -> tuple[str, ...]:
    """The first failure of each kernel."""
    firsts: dict[tuple[str, ...], str] = {}
    for case, result in results:
        if result.failure:
            firsts.setdefault(case.kernels, f"{case} {result.failure}")
    return tuple(firsts.values())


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
            for result in islice(results, len(cases)):
                yield result
                if result.ends_process:
                    return
        except JobTimedOut:
            yield CaseResult(f"did not finish in {TIMEOUT_S:.0f} s", ends_process=True)
        except JobCrashed:
            yield CaseResult("ended the process that ran it", ends_process=True)


def _run(bundle: Bundle, cases: Sequence[KernelCase]) -> Iterator[CaseResult | None]:
    runner = CaseRunner(bundle, cases)
    yield None  # the set-up is done
    yield from map(runner.run, cases)
