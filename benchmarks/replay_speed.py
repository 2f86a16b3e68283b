"""Replay's speed and memory on a bag and on one ten times as long.

    python benchmarks/replay_speed.py --data DIR [--form mcap|sqlite3|jpeg|zstd] [--bundle DIR]

The bag has two 1280x720 cameras at 30 Hz, filled from the DROID episode under DIR, and joints at
1 kHz. A raw bag takes 220 MB a second of the temporary folder. Without a bundle, a stand-in policy
that takes the published 224x416 tiles leaves everything but the network to be timed.

Each run prints a line. It had the cores and the page cache to itself if `others_processor_s` and
`read_from_disk_mb` are near 0.
"""

import argparse
import hashlib
import heapq
import json
import os
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import cv2
import numpy as np
import psutil

TESTS = str(Path(__file__).parents[1] / "test")
sys.path.insert(0, TESTS)

from support import bags  # noqa: E402
from support.browser import open_page  # noqa: E402
from support.manifests import write_bundle  # noqa: E402

CAMERA_HZ, JOINT_HZ, DISTINCT_FRAMES = 30, 1000, 16
# encoding, storage, compression
FORMS = {
    "mcap": ("bgra8", "mcap", "none"),
    "sqlite3": ("bgra8", "sqlite3", "none"),
    "jpeg": ("jpeg", "mcap", "none"),
    "zstd": ("bgra8", "mcap", "storage"),
}
# `praxis`, then its peak memory in KiB. getrusage would include this script's own.
MEASURED = """
import re, sys
import praxis_ros.cli
if tests := sys.argv.pop(1):
    sys.path.insert(0, tests)
    from support.replay import ChecksumPolicy
    praxis_ros.Policy = ChecksumPolicy
status = praxis_ros.cli.main()
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
sys.exit(status)
"""


def messages(rows, seconds, encoding, size, grain=0.0):
    random = np.random.default_rng(0)

    def camera(view):
        stills = [cv2.resize(row[0][view], size) for row in rows[:: len(rows) // DISTINCT_FRAMES]]
        noisy = (still + random.normal(0, grain, (*still.shape[:2], 1)) for still in stills)
        stills = [still.round().clip(0, 255).astype(np.uint8) for still in noisy]
        images = [bags.image(still, 0, encoding) for still in stills]
        for number in range(round(seconds * CAMERA_HZ)):
            now = bags.START_NS + number * 10**9 // CAMERA_HZ
            image = images[number % len(images)]
            image.header = bags.header(now)
            yield now, f"/{view}/image_raw", image

    def joints():
        for number in range(round(seconds * JOINT_HZ)):
            now = bags.START_NS + number * 10**9 // JOINT_HZ
            _, angles, closure = rows[number * 15 // JOINT_HZ % len(rows)]
            positions = np.append(angles, 0.04 * (1 - closure))
            yield now, "/joint_states", bags.joint_state(bags.FR3_JOINTS, positions, now)

    return heapq.merge(camera("exterior"), camera("wrist"), joints(), key=lambda item: item[0])


def usage():
    """So far: processor seconds of the children and of the machine, and the children's reads."""
    children, machine = resource.getrusage(resource.RUSAGE_CHILDREN), psutil.cpu_times()
    busy = machine.user + machine.nice + machine.system + machine.steal
    return np.array([children.ru_utime + children.ru_stime, busy, 512 * children.ru_inblock])


def measure(bundle, bag, output):
    command = [sys.executable, "-c", MEASURED, "" if bundle else TESTS, "replay", bag]
    command += ["--bundle", bundle or output.with_name("bundle")]
    command += ["--output", output, "--ignore-limits"]
    before = usage()
    printed = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    processor, busy, read = usage() - before  # start-up included
    summary = json.loads((output / "summary.json").read_text())
    report = output / "report.html"
    started = time.perf_counter()
    open_page(report, output / "report.png")
    own_seconds = summary["wall_s"] - summary["inference_s"]
    return {
        **{name: summary[name] for name in ("duration_s", "actions", "wall_s", "inference_s")},
        "times_real_time_without_inference": round(summary["duration_s"] / own_seconds, 1),
        "processor_s": round(processor, 1),
        "peak_memory_mib": int(printed.split()[-1]) // 1024,
        "bag_mb": sum(file.stat().st_size for file in bag.iterdir()) // 10**6,
        "report_mb": round(report.stat().st_size / 1e6, 2),
        "browser_start_to_screenshot_s": round(time.perf_counter() - started, 1),
        "others_processor_s": round(max(busy - processor, 0), 1),
        "read_from_disk_mb": round(read / 1e6),
        "actions_digest": hashlib.sha256((output / "actions.csv").read_bytes()).hexdigest()[:12],
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bundle", type=Path)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--seconds", type=float, default=6.0, help="of the shorter bag")
    parser.add_argument("--form", choices=FORMS, default="mcap")
    parser.add_argument("--width", type=int, default=1280)
    parser.add_argument("--grain", type=float, default=0.0, help="sensor noise, in grey levels")
    parser.add_argument("--runs", type=int, default=1, help="on each bag")
    arguments = parser.parse_args()
    rows = bags.droid_rows(arguments.data)
    encoding, storage, compression = FORMS[arguments.form]
    size = (arguments.width, arguments.width * 9 // 16)
    for seconds in (arguments.seconds, 10 * arguments.seconds):
        with tempfile.TemporaryDirectory() as folder:
            stream = messages(rows, seconds, encoding, size, arguments.grain)
            bag = bags.write_bag(Path(folder, "bag"), stream, storage, compression)
            os.sync()
            write_bundle(Path(folder, "bundle"))
            for _ in range(arguments.runs):
                output = Path(folder, "output")
                print(json.dumps(measure(arguments.bundle, bag, output)), flush=True)
                shutil.rmtree(output)


if __name__ == "__main__":
    main()
