"""Builds the package as pip and colcon do, from a copy and without a network."""

import os
import shutil
import subprocess
import sys
import tomllib
import zipfile
from email import message_from_bytes
from pathlib import Path
from xml.etree import ElementTree

import pytest
from packaging.requirements import Requirement
from support.manifests import write_bundle

import praxis_ros

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
CODE = ("praxis_ros", "export_tools")


def files_under(*folders):
    return {
        path.relative_to(ROOT).as_posix()
        for folder in folders
        for path in (ROOT / folder).rglob("*")
        if path.is_file() and "__pycache__" not in path.parts
    }


def shared_files():
    assert {"launch/policy.launch.py", "config/droid.yaml"} <= files_under("launch", "config")
    names = {"package.xml", *files_under("launch", "config")}
    return {"share/ament_index/resource_index/packages/praxis_ros"} | {
        f"share/praxis_ros/{name}" for name in names
    }


def run(*command, cwd, env=None):
    result = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture
def source(tmp_path):
    copy = tmp_path / "src" / "praxis_ros"
    top_level = [path.name for path in ROOT.iterdir() if path.is_file()]
    for name in (*top_level, *files_under(*CODE, "launch", "config", "resource")):
        (copy / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, copy / name)
    return copy


def build(kind, source, output):
    script = f"from setuptools import build_meta; build_meta.build_{kind}({str(output)!r})"
    run(sys.executable, "-c", script, cwd=source)
    (built,) = output.iterdir()
    return built


def test_a_wheel_built_from_the_source_archive_holds_everything_and_needs_no_torch(
    source, tmp_path
):
    shutil.unpack_archive(build("sdist", source, tmp_path / "sdist"), tmp_path, filter="data")
    name = f"praxis_ros-{praxis_ros.__version__}"
    with zipfile.ZipFile(build("wheel", tmp_path / name, tmp_path / "wheel")) as wheel:
        packed = {file.removeprefix(f"{name}.data/data/") for file in wheel.namelist()}
        metadata = message_from_bytes(wheel.read(f"{name}.dist-info/METADATA"))

    assert {file for file in packed if ".dist-info/" not in file} == (
        files_under(*CODE) | shared_files()
    )
    assert metadata["Requires-Python"] == ">=3.12"
    requirements = map(Requirement, metadata.get_all("Requires-Dist"))
    always = {requirement.name for requirement in requirements if requirement.marker is None}
    assert "numpy" in always
    assert always.isdisjoint({"torch", "executorch", "lerobot", "transformers"})


@pytest.mark.parametrize("options", [[], ["--symlink-install"]], ids=["copy", "symlink"])
def test_colcon_builds_a_workspace_that_runs(source, tmp_path, options):
    run(sys.executable, "-m", "colcon", "build", *options, cwd=tmp_path)
    prefix = tmp_path / "install" / "praxis_ros"
    assert [name for name in shared_files() if not (prefix / name).is_file()] == []
    assert os.access(prefix / "lib/praxis_ros/policy_node", os.X_OK)

    bundle = write_bundle(tmp_path / "bundle")
    script = f"""
        . install/setup.sh
        {sys.executable} -c 'import praxis_ros.ros.main as node; print(node.__file__)'
        {prefix}/lib/praxis_ros/praxis inspect bundle
    """
    module, description = run("bash", "-ec", script, cwd=tmp_path).split("\n", 1)
    assert Path(module).is_relative_to(tmp_path)
    assert bundle.digest in description


@pytest.mark.slow
def test_colcon_test_passes_with_only_a_robots_install(source, tmp_path):
    shutil.copytree(ROOT / "test", source / "test")
    shutil.copytree(ROOT / "docs", source / "docs")
    absent = tmp_path / "absent"
    absent.mkdir()
    for name in "torch", "lerobot", "executorch", "triton", "safetensors", "scipy", "mujoco":
        (absent / f"{name}.py").write_text(f"raise ModuleNotFoundError(name={name!r})")
    env = {name: value for name, value in os.environ.items() if not name.startswith("PRAXIS_")}
    env |= {"PYTHONPATH": str(absent), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    colcon = (sys.executable, "-m", "colcon")
    run(*colcon, "build", cwd=tmp_path, env=env)
    verbose = ("--event-handlers", "console_direct+")
    run(*colcon, "test", "--return-code-on-test-failure", *verbose, cwd=tmp_path, env=env)
    suite = ElementTree.parse(tmp_path / "build/praxis_ros/pytest.xml").find("testsuite")
    assert int(suite.get("tests")) - int(suite.get("skipped")) > 100
    assert suite.get("errors") == suite.get("failures") == "0"


def test_package_xml_agrees_with_pyproject():
    package = ElementTree.parse(ROOT / "package.xml")
    for field in "name", "description":
        assert package.findtext(field) == PROJECT[field]


@pytest.mark.parametrize("name", ["package.xml", "interfaces/package.xml"])
def test_each_ros_package_has_the_version_of_the_code(name):
    assert ElementTree.parse(ROOT / name).findtext("version") == praxis_ros.__version__
