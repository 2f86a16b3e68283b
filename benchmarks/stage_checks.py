"""Exports chaotic synthetic checkpoints in one format, and plants faults in the first bundle.

    PYTHONPATH=test python benchmarks/stage_checks.py --quantize nvfp4 --dense fp8 --seeds 5

It prints a line of JSON for each seed and fault. A right bundle must pass its export's checks,
and each fault must be refused with its stage named.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

from support import chaos

from export_tools.export import export_bundle
from export_tools.synthetic.writer import synthesize
from export_tools.verify.expectation import release_memory
from praxis_ros.bundle.folder import Bundle
from praxis_ros.checks import self_test, stages
from praxis_ros.errors import PraxisError
from praxis_ros.policy.bundle_player import BundlePlayer

TASK = "Put the banana in the bowl"
# Published widths, with experts in only two blocks so that several formats share one GPU.
SHAPES = {"encoder_dense": 13, "decoder_depth": 2, "action_spread": 1.0}
SHARPNESS, GAIN = 3.5, 3.0  # with that spread, bfloat16 LeRobot errs about as on trained weights


def say(**fields: object) -> None:
    print(json.dumps(fields), flush=True)


def check_right(bundle: Bundle) -> dict[str, object]:
    manifest, player, started = bundle.manifest, BundlePlayer(bundle), time.monotonic()
    results = stages.verify_stages(player)
    seconds = time.monotonic() - started
    self_test.run_self_test(player)
    assert manifest.check
    return {
        "mean_error": manifest.check.mean_error,
        "lerobot_error": manifest.check.tolerance / 2,  # when it rounds as the bundle does
        "nearest_limit": max((error / stage.limit, stage.name) for stage, error in results),
        "stages_s": seconds,
        "stages": {
            stage.name: (round(error, 4), round(stage.limit, 4)) for stage, error in results
        },
    }


def refusal(folder: Path) -> str:
    try:
        stages.verify_stages(BundlePlayer(Bundle.open(folder)))
    except PraxisError as error:
        return error.message.partition("effect: ")[2]
    return ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quantize")
    parser.add_argument("--dense")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--shapes", type=json.loads, default=SHAPES, help="'{}' is full size")
    given = parser.parse_args()
    formats = {"quantize": given.quantize, "dense": given.dense}
    for seed in range(given.seeds):
        with tempfile.TemporaryDirectory() as scratch, chaos.chaotic_weights(SHARPNESS, GAIN):
            source = synthesize(Path(scratch, "checkpoint"), "droid", "full", seed, **given.shapes)
            folder, started = Path(scratch, "bundle"), time.monotonic()
            try:
                bundle = export_bundle(source, folder, [TASK], **formats)
                seconds = time.monotonic() - started
                release_memory()
                say(**formats, seed=seed, export_s=seconds, **check_right(bundle))
            except PraxisError as error:
                say(**formats, seed=seed, refused=str(error))
                continue
            release_memory()
            faults = chaos.faults(given.shapes.get("encoder_depth", 14) - 1, 1)
            for name, (group, change, stage) in faults.items() if seed == 0 else ():
                with chaos.planted(folder, group, change):
                    message = refusal(folder)
                say(**formats, fault=name, named=message.startswith(stage), message=message)
                release_memory()


if __name__ == "__main__":
    main()
