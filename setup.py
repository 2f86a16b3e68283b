"""What a ROS 2 workspace needs on top of `pyproject.toml`: the files under `share/`."""

from pathlib import Path

from setuptools import setup

SHARE = Path("share/praxis_ros")
shared = [Path("package.xml"), *Path("launch").glob("*.py"), *Path("config").rglob("*.yaml")]

setup(
    data_files=[
        ("share/ament_index/resource_index/packages", ["resource/praxis_ros"]),
        *((str(SHARE / file.parent), [str(file)]) for file in sorted(shared)),
    ]
)
