"""The compiler's child processes and its cache, with stages small enough to compile quickly."""

from dataclasses import replace

import pytest
from support import stages

from export_tools.backends import compiler
from export_tools.model.graph import Stage
from export_tools.targets.target import Target
from praxis_ros.bundle.chips import TARGETS
from praxis_ros.bundle.launch_list import read_launch_list
from praxis_ros.bundle.manifest import TensorSpec
from praxis_ros.errors import PraxisError

THOR = Target.of(TARGETS["thor"])
VECTOR = TensorSpec(dtype="float32", shape=(64,))
DOUBLE = Stage(stages.double, (VECTOR,), (VECTOR,))


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("PRAXIS_CACHE", str(tmp_path))
    return tmp_path / "programs"


def test_a_stage_is_compiled_once_and_then_comes_from_the_cache(cache, monkeypatch):
    ((name, folder),) = compiler.compile_stages({"double": DOUBLE}, THOR)
    assert name == "double" and list(cache.iterdir()) == [folder]
    assert len(read_launch_list(folder / "program.json").launches) == 1
    monkeypatch.delattr(compiler, "Job")
    assert list(compiler.compile_stages({"again": DOUBLE}, THOR)) == [("again", folder)]


def test_a_stage_that_does_not_compile_is_named_and_not_cached(cache):
    with pytest.raises(PraxisError, match=r"the compiler of sine failed .*aten\.sin"):
        list(compiler.compile_stages({"sine": replace(DOUBLE, function=stages.sine)}, THOR))
    assert not list(cache.iterdir())
