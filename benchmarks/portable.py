"""Runs on a Hopper what can be run there of a Thor bundle, and makes the node fall back.

    python benchmarks/portable.py export CHECKPOINT BUNDLE [--check]
    python benchmarks/portable.py faults BUNDLE

`export` writes an `nvfp4`, dense FP8 bundle for this GPU. Its portable kernels are a Thor bundle's
PTX. Its default kernels have Thor's tiles, and Triton emulates their block-scaled products. Go on
with `praxis verify` and `praxis tune --portable`.

`faults` starts the node on a copy with five broken default kernels, and prints the node's log.
"""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from unittest import mock

import msgspec
from msgspec import structs

from praxis_ros.bundle.chips import TARGETS
from praxis_ros.bundle.files import hash_files
from praxis_ros.bundle.folder import Bundle
from praxis_ros.bundle.manifest_file import write_manifest
from praxis_ros.runtime.programs import Programs

SPIN = "for (long long start = clock64(); clock64() - start < 60000000000LL;) {}"  # 30 s or more
FAULTS = {  # a kernel's name -> the body and the architecture of what replaces it
    "frame_attention_kernel": ("*(volatile int*)0 = 1;", "sm_90"),
    "heads_kernel": ("", "sm_110"),  # which the driver refuses
    "route_kernel": (SPIN, "sm_90"),
}
UNLAUNCHABLE, WRONG = "convolution_kernel", "attention_kernel"


def export(checkpoint, folder, *options):
    from export_tools import export
    from export_tools.commands.bench import SYNTHETIC_TASK
    from export_tools.targets.target import Target

    thor = Target.of(TARGETS["thor"], "nvfp4").with_dense("fp8")
    target = replace(thor, chip=replace(thor.chip, capability=90, name="Hopper"), variants=())
    for_thor, for_hopper = (each.alternatives()[-1] for each in (thor, target))
    assert (for_thor.chip, for_thor.tiles) == (for_hopper.chip, for_hopper.tiles)

    def as_for_a_board(writer, manifest, checkpoint, target, *rest, tested=export._tested):
        """The weights are packed on the GPU, but the export does not run the bundle."""
        return tested(writer, manifest, checkpoint, replace(target, cross_compiling=True), *rest)

    with mock.patch.multiple(export, choose_target=lambda *_: target, _tested=as_for_a_board):
        checked = "--check" in options
        bundle = export.export_bundle(checkpoint, folder, [SYNTHETIC_TASK], checked=checked)
    total, added = sum(file.size for file in bundle.manifest.files.values()), 0
    for listed in Programs(bundle).lists.values():
        launches = [launch for each in listed.operations for launch in each.portable]
        added += len(msgspec.json.encode(launches))
        added += sum(listed.kernels[number].size for number in {x.kernel for x in launches})
    print(f"The portable kernels take {added:,} of {total:,} bytes: {added / total:.3%}.")


def break_kernels(bundle, folder):
    """Writes a copy with valid digests, in which one launch of each kernel is broken."""
    from export_tools.kernels.cuda import _compiled

    shutil.copytree(bundle.path, folder, copy_function=os.link)
    waiting, files = {*FAULTS, UNLAUNCHABLE, WRONG}, dict(bundle.manifest.files)
    for name, listed in Programs(bundle).lists.items():
        program = bundle.manifest.programs[name]
        code, kernels = (folder / program.data_file).read_bytes(), list(listed.kernels)
        launches = list(listed.launches)
        for at, launch in enumerate(listed.launches):
            if (kernel := kernels[launch.kernel]).name not in waiting:
                continue
            waiting.remove(kernel.name)
            if kernel.name == UNLAUNCHABLE:
                kernel = structs.replace(kernel, threads=2048)
            elif kernel.name == WRONG:  # one block of threads is left out
                launch = structs.replace(launch, grid=(launch.grid[0] - 1, *launch.grid[1:]))
                assert launch.grid[0]
            else:
                body, architecture = FAULTS[kernel.name]
                source = f'extern "C" __global__ void {kernel.name}() {{ {body} }}'
                cubin, _ = _compiled(source, architecture)
                kernel = structs.replace(kernel, start=len(code), size=len(cubin))
                code += cubin
            launches[at] = structs.replace(launch, kernel=len(kernels))
            kernels.append(kernel)
        broken = structs.replace(listed, kernels=tuple(kernels), launches=tuple(launches))
        for file, content in (program.file, msgspec.json.encode(broken)), (program.data_file, code):
            (folder / file).unlink()  # it is linked to the original
            (folder / file).write_bytes(content)
            (files[file],) = hash_files([folder / file]).values()
    assert not waiting, f"the bundle has no {waiting}"
    write_manifest(folder, structs.replace(bundle.manifest, files=files))


def faults(folder):
    with tempfile.TemporaryDirectory(dir=Path(folder).parent) as scratch:
        break_kernels(Bundle.open(folder), broken := Path(scratch, "broken"))
        config = Path(__file__).parents[1] / "config/synthetic.yaml"
        command = [sys.executable, "-m", "praxis_ros.ros.main", "--ros-args"]
        command += ["-p", f"bundle:={broken}", "-p", f"config:={config}"]
        started = time.monotonic()
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as node:
            for line in node.stderr:
                print(f"{time.monotonic() - started:4.0f} s  {line}", end="", flush=True)
                if "portable kernels" in line:
                    time.sleep(1)
                    node.send_signal(signal.SIGINT)


if __name__ == "__main__":
    {"export": export, "faults": faults}[sys.argv[1]](*sys.argv[2:])
