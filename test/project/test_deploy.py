"""What `deploy/` refuses and declares. `.ci/run` lints it, and makes an install with its script."""

import argparse
import re
import subprocess
import tomllib
from pathlib import Path
from xml.etree import ElementTree

import pytest

from praxis_ros.server.command import add_arguments

ROOT = Path(__file__).parents[2]
SCRIPT = ROOT / "deploy/install.sh"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["cuda", "sever"], "sever is no option or extra"),
        (["cuda,motoin"], "motoin is no option or extra"),
        (["--no_ros"], "--no_ros is no option or extra"),
        (["--venv"], "--venv needs a folder"),
        (["cuda"], "run this in the root of the workspace"),
    ],
)
def test_the_script_refuses_a_mistake_before_it_writes_anything(tmp_path, words, message):
    command = [SCRIPT, "--venv", "venv", *words]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 2 and message in result.stderr and not any(tmp_path.iterdir())


def test_the_script_and_the_image_name_extras_that_exist():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    offered = re.search(r"EXTRAS=\((.+)\)", SCRIPT.read_text())[1].split()
    default = re.search(r"ARG EXTRAS=(.+)", (ROOT / "deploy/Dockerfile").read_text())[1].split(",")
    assert set(default) <= set(offered) <= project["optional-dependencies"].keys()


def test_the_servers_unit_makes_a_failed_policy_end_the_process():
    unit = (ROOT / "deploy/praxis-server@.service").read_text()
    words = re.search(r"^ExecStart=.+/praxis serve (.+)", unit, re.MULTILINE)[1].split()
    add_arguments(parser := argparse.ArgumentParser())
    assert parser.parse_args(words).exit_on_failure and "Restart=on-failure" in unit


def test_package_xml_declares_every_ros_package_that_the_code_names():
    files = [*ROOT.glob("praxis_ros/**/*.py"), *ROOT.glob("launch/*.py")]
    code = "".join(path.read_text() for path in files)
    types = re.findall(r"\b(\w+_(?:msgs|srvs|interfaces))[./](?:msg|srv|action)\b", code)
    imported = re.findall(r"(?:from|import) (rclpy|launch\w*|ament\w+|tf2\w+)\b", code)
    used = {*types, *imported} - {"praxis_ros_interfaces"}  # optional, and built after the node
    declared = {each.text for each in ElementTree.parse(ROOT / "package.xml").iter("exec_depend")}
    assert {"moveit_msgs", "rclpy"} <= used <= declared
