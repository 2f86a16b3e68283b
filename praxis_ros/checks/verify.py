"""`praxis verify`: repeats all the checks of a first load, and prints their results."""

import argparse
import time

from praxis_ros.bundle.folder import Bundle
from praxis_ros.bundle.inspect import add_bundle_argument
from praxis_ros.bundle.tuning import tuning_name
from praxis_ros.checks import self_test
from praxis_ros.checks.free_text import check_text_encoder
from praxis_ros.checks.kernels import verify_kernels, with_portable_kernels
from praxis_ros.checks.record import CheckRecord
from praxis_ros.checks.stages import verify_stages
from praxis_ros.errors import PraxisError
from praxis_ros.policy.bundle_player import BundlePlayer
from praxis_ros.policy.playback import Rows
from praxis_ros.runtime.opening import loader_for

EXAMPLE = """
# Run it as the node's user: the results are kept in $PRAXIS_STATE (~/.local/state/praxis_ros).
praxis verify bundle
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_bundle_argument(parser)
    parser.add_argument(
        "--portable",
        action="store_true",
        help="verify the portable kernel of every operation; `praxis tune --portable` keeps them",
    )


def run(arguments: argparse.Namespace) -> int:
    started, bundle = time.monotonic(), Bundle.open(arguments.bundle)
    if bundle.manifest.self_test is None:
        raise PraxisError(f"{bundle.path} holds no episode to verify it on. Export it again.")
    bundle, verdict = _verify_kernels(
        with_portable_kernels(bundle) if arguments.portable else bundle
    )
    say("kernels", verdict)
    if bundle.manifest.free_text:
        difference = check_text_encoder(bundle)
        say("free text", f"its relative difference from float32 transformers is {difference:.2g}")
    player = BundlePlayer(bundle)
    say("weights", f"all {bundle.manifest.weight_bytes:,} bytes match their digests")
    say("stages", _verify_stages(player))
    actions = self_test.run_self_test(player)
    say("policy", _against_stored(player, actions))
    second_actions = self_test.run_self_test(player)
    if loader_for(bundle).repeatable:
        say("repeats", _verify_repeat(bundle, actions, second_actions))
    for notice in bundle.notices():
        print(notice)
    print(f"{bundle.path} passed on this machine, in {time.monotonic() - started:.0f} s.")
    return 0


def say(label: str, text: str) -> None:
    print(f"{label:10}{text}".replace("\n", f"\n{'':10}"), flush=True)


def _verify_kernels(bundle: Bundle) -> tuple[Bundle, str]:
    if not bundle.manifest.workspace:
        return bundle, "not checked one by one: only the graph runtime's can be"
    if not bundle.manifest.kernel_checks_file:
        return bundle, "not checked one by one: the bundle is older than that. Export it again"
    bundle, results = verify_kernels(bundle)
    case, worst = max(results, key=lambda pair: pair[1].share)
    return bundle, (
        f"{len(results)} operations agree with their plain definitions "
        f"(tuning: {tuning_name(bundle.tuning)})\n"
        f"nearest to its limit, at {worst.share:.0%}: {case}"
    )


def _verify_stages(player: BundlePlayer) -> str:
    if not player.bundle.manifest.stage_checks:
        return "not checked one by one: the bundle holds none of LeRobot's results for them"
    results = verify_stages(player)
    stage, error = max(results, key=lambda pair: pair[1] / pair[0].limit)
    return (
        f"{len(results)} stages agree with LeRobot's modules, on the bundle's weights\n"
        f"nearest to its limit, at {error / stage.limit:.0%}: {stage.name}"
    )


def _verify_repeat(bundle: Bundle, first: Rows, second: Rows) -> str:
    record, digest = CheckRecord(bundle), self_test.digest_of(first)
    if self_test.digest_of(second) != digest:
        problem = "are not, bit for bit, the same in two runs"
        raise self_test.self_test_failure(bundle, problem, self_test.CHECK_HARDWARE)
    later = ", and every load here now has to" if record.store_actions(digest) else ""
    return f"a second run gave the same bits{later}"


def _against_stored(player: BundlePlayer, actions: Rows) -> str:
    test, stored = self_test.stored_episode(player.bundle)
    reference = player.bundle.manifest.reference
    if not reference:
        if test.reference is None:
            return "its actions are finite; the bundle holds none to compare them with"
        source = "PyTorch's" if test.reference == "pytorch" else "those at its export"
        return f"its actions match {source}; the bundle holds none of LeRobot's"
    errors = self_test.errors_by_value(player.rig, actions, stored[self_test.LEROBOT_ACTIONS])
    rows = zip(player.rig.value_names, errors, reference.tolerances, strict=True)
    width = max(map(len, player.rig.value_names))
    lines = [f"{name:{width}}  {error:<9.2g} (limit {limit:.2g})" for name, error, limit in rows]
    return "\n".join(["mean error against float32 LeRobot, as a share of the range:", *lines])
