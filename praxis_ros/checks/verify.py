"""`praxis verify`: all that a first load does, done afresh and told."""

import argparse
import time

from praxis_ros.bundle.folder import Bundle
from praxis_ros.bundle.reading import load_tensors
from praxis_ros.bundle.state import tuning_name
from praxis_ros.checks.isolation import run_trials
from praxis_ros.errors import PraxisError
from praxis_ros.policy.policy import Policy
from praxis_ros.policy.proof import Proof
from praxis_ros.policy.self_test import LEROBOT_ACTIONS, Rows, errors_by_value
from praxis_ros.runtime.programs import Programs
from praxis_ros.runtime.text_encoder import TextEncoder
from praxis_ros.runtime.trials import list_trials, refuse_failures

EXAMPLE = "praxis verify bundle"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "bundle", metavar="BUNDLE", help="the bundle: a folder that `praxis export` wrote"
    )


def run(arguments: argparse.Namespace) -> int:
    started, bundle = time.monotonic(), Bundle.open(arguments.bundle)
    if bundle.manifest.self_test is None:
        raise PraxisError(f"{bundle.path} holds no episode to verify it on. Export it again.")
    say("kernels", _verify_kernels(bundle))
    if bundle.manifest.free_text:
        difference = TextEncoder(bundle).check()
        say("free text", f"its relative difference from float32 transformers is {difference:.2g}")
    Proof(bundle).forget_actions()
    policy = Policy(bundle)
    say("weights", f"all {bundle.manifest.weight_bytes:,} bytes match their digests")
    say("policy", _against_stored(policy, policy.self_test()))
    if not bundle.manifest.tensorrt:
        say("repeats", "a second run gave the same bits, and every load here now has to")
    for notice in bundle.notices():
        print(notice)
    print(f"{bundle.path} passed on this machine, in {time.monotonic() - started:.0f} s.")
    return 0


def say(label: str, text: str) -> None:
    print(f"{label:10}{text}".replace("\n", f"\n{'':10}"), flush=True)


def _verify_kernels(bundle: Bundle) -> str:
    if not bundle.manifest.workspace:
        return "not checked one by one: only the graph runtime's can be"
    if not bundle.manifest.kernel_checks_file:
        return "not checked one by one: this bundle is older than that check. Export it again"
    programs = Programs(bundle)
    results = run_trials(bundle, programs, list_trials(programs, bundle.tuning))
    Proof(bundle).note_kernels(not any(outcome.problem for _, outcome in results))
    refuse_failures(bundle, results)
    trial, outcome = max(results, key=lambda result: result[1].share)
    return (
        f"{len(results)} operations agree with their plain definitions "
        f"(tuning: {tuning_name(bundle.tuning)})\n"
        f"nearest to its limit, at {outcome.share:.0%}: {trial}"
    )


def _against_stored(policy: Policy, actions: Rows) -> str:
    test, reference = policy.bundle.manifest.self_test, policy.bundle.manifest.reference
    assert test is not None
    if not reference:
        if test.reference is None:
            return "its actions are finite; the bundle holds none to compare them with"
        source = "PyTorch's" if test.reference == "pytorch" else "those at its export"
        return f"its actions match {source}; the bundle holds none of LeRobot's"
    expected = load_tensors(policy.bundle, test.file)[LEROBOT_ACTIONS]
    errors = errors_by_value(policy.rig, actions, expected)
    rows = zip(policy.rig.value_names, errors, reference.tolerances, strict=True)
    width = max(map(len, policy.rig.value_names))
    lines = [f"{name:{width}}  {error:<9.2g} (limit {limit:.2g})" for name, error, limit in rows]
    return "\n".join(["mean error against float32 LeRobot, as a share of the range:", *lines])
