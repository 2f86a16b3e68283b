"""What a user's options choose, and which changes make the program cache compile again."""

import shutil
from dataclasses import replace

import pytest
from cuda.bindings import nvrtc
from triton.backends.nvidia.compiler import get_ptxas

from export_tools.backends import compiler
from export_tools.kernels.launch import kernels_for
from export_tools.kernels.tiles import tile_for
from export_tools.targets import target
from export_tools.targets.backends import EXECUTORCH_CUDA, TENSORRT
from export_tools.targets.chips import Tile
from export_tools.targets.target import Target, choose_target
from praxis_ros.bundle.chips import Chip
from praxis_ros.errors import PraxisError

H100 = Chip(90, 132, "H100")
GRAPH = Target.of(H100)
TARGETS = {
    "cpu": Target.of(None),
    "graph": GRAPH,
    "executorch": replace(GRAPH, backend=EXECUTORCH_CUDA),
    "tensorrt": replace(GRAPH, backend=TENSORRT),
}


def test_options_choose_the_target(monkeypatch):
    monkeypatch.setattr(target, "local_chip", lambda: H100)
    assert choose_target(None, None, None) == GRAPH
    assert choose_target("cuda", "executorch", None) == TARGETS["executorch"]
    assert choose_target("tensorrt", None, None) == TARGETS["tensorrt"]
    assert choose_target("cpu", None, "nvfp4").precision == "float32+nvfp4"
    assert choose_target(None, None, "fp8").precision == "bfloat16+fp8"
    monkeypatch.setattr(target, "local_chip", lambda: None)
    assert choose_target(None, None, None) == TARGETS["cpu"]
    with pytest.raises(PraxisError, match="PyTorch finds none"):
        choose_target("cuda", None, None)
    with pytest.raises(PraxisError, match=r"T4 has compute capability 7\.5"):
        Target.of(Chip(75, 40, "T4"))


@pytest.mark.parametrize("own", [None, Chip(75, 40, "T4"), H100])
def test_a_named_target_does_not_depend_on_this_machine(own, monkeypatch):
    monkeypatch.setattr(target, "local_chip", lambda: own)
    capabilities = {"thor": 110, "spark": 121, "h100": 90, "a100": 80, "b200": 100, "l40s": 89}
    capabilities |= {"rtx4090": 89, "rtx5090": 120, "rtx-pro-6000": 120}
    for name, capability in capabilities.items():
        chosen = choose_target(None, None, "nvfp4", name)
        assert chosen.cross_compiling and chosen.backend == GRAPH.backend
        assert chosen.chip.capability == capability


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (("cpu", None, None, "thor"), "--target names a GPU"),
        (("tensorrt", None, None, "thor"), "--backend tensorrt compiles only for the GPU of this"),
        ((None, "executorch", None, "thor"), "--runtime executorch .* on the Jetson Thor itself"),
        ((None, None, None, "orin"), "no target 'orin'. Choose from thor, spark"),
        ((None, None, "fp8", "a100"), "A100 has 8.0"),
    ],
)
def test_options_that_conflict_with_a_named_target_are_refused(options, cause):
    with pytest.raises(PraxisError, match=cause):
        choose_target(*options)


def test_graph_programs_are_the_same_from_any_host(monkeypatch):
    keys = {name: compiler.cache_key(target) for name, target in TARGETS.items()}
    assert compiler.cache_key(choose_target(None, None, None, "h100")) == keys["graph"]
    monkeypatch.setattr(compiler.platform, "machine", lambda: "another")
    assert [name for name in keys if compiler.cache_key(TARGETS[name]) == keys[name]] == ["graph"]


def test_kernels_use_the_targets_tiles_and_the_cache_key_includes_them():
    tile = Tile(64, 64, 64, 4, 2)
    tuned = replace(GRAPH, tiles=(("linear", tile),))
    with kernels_for(tuned):
        assert tile_for("linear") == tile
        with kernels_for(GRAPH):
            assert tile_for("linear") != tile
    assert compiler.cache_key(tuned) != compiler.cache_key(GRAPH)
    assert compiler.cache_key(Target.of(Chip(90, 132, "H200"))) == compiler.cache_key(GRAPH)


@pytest.mark.parametrize("capability", [80, 90, 110])
def test_another_assembler_changes_the_cache_key(capability, tmp_path, monkeypatch):
    gpu = Target.of(Chip(capability, 20))
    before = compiler.cache_key(gpu)
    ptxas = tmp_path / "ptxas"  # another build of the same release
    ptxas.write_text(f"#!/bin/sh\necho 'release {get_ptxas(capability).version}, V99'\n")
    ptxas.chmod(0o755)
    changed = []
    for variable in ("TRITON_PTXAS_PATH", "TRITON_PTXAS_BLACKWELL_PATH"):
        with monkeypatch.context() as patch:
            patch.setenv(variable, str(ptxas))
            changed.append(compiler.cache_key(gpu) != before)
            assert changed[-1] == (get_ptxas(capability).path == str(ptxas))
    assert any(changed)


def test_another_nvrtc_changes_the_cache_key_on_hopper_only(monkeypatch):
    targets = [GRAPH, Target.of(Chip(110, 20))]
    hopper, thor = map(compiler.cache_key, targets)
    monkeypatch.setattr(nvrtc, "nvrtcVersion", lambda: (0, 99, 0))
    assert [key in (hopper, thor) for key in map(compiler.cache_key, targets)] == [False, True]


@pytest.mark.parametrize(
    ("edited", "recompiled"),
    [
        ("export_tools/model/block.py", set(TARGETS)),
        ("export_tools/quantization/quantize.py", set(TARGETS)),
        ("export_tools/kernels/new.cu", set(TARGETS)),
        ("export_tools/kernels/__pycache__/linear.pyc", set()),
        ("export_tools/targets/chips.py", set()),  # the tiles in use are in the target
        ("export_tools/backends/cpu/program.py", {"cpu"}),
        ("export_tools/backends/executorch_cuda/program.py", {"executorch", "tensorrt"}),
        ("export_tools/backends/graph/record.py", {"graph"}),
        ("praxis_ros/bundle/launch_list.py", set(TARGETS)),
        ("export_tools/backends/tensorrt/pieces.py", {"tensorrt"}),
    ],
)
def test_an_edit_recompiles_only_the_programs_it_can_change(
    edited, recompiled, tmp_path, monkeypatch
):
    for folder in ("export_tools", "praxis_ros/bundle"):
        shutil.copytree(compiler.ROOT / folder, tmp_path / folder)
    monkeypatch.setattr(compiler, "ROOT", tmp_path)
    keys = {name: compiler.cache_key(target) for name, target in TARGETS.items()}
    (tmp_path / edited).parent.mkdir(exist_ok=True)
    with (tmp_path / edited).open("a") as file:
        file.write("# a comment\n")
    assert {name for name in keys if compiler.cache_key(TARGETS[name]) != keys[name]} == recompiled
