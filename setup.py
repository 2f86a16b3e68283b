"""What colcon needs. `colcon build --symlink-install` runs this file without `pyproject.toml`."""

from pathlib import Path
from xml.etree import ElementTree

from setuptools import Distribution, find_packages, setup

SHARE = Path("share/praxis_ros")
shared = [Path("package.xml"), *Path("launch").glob("*.py"), *Path("config").rglob("*.*")]


class ColconReadable(Distribution):
    """colcon reads the fields back from their `repr`, which fails on a parsed `requires-python`."""

    def parse_config_files(self, *args, **kwargs):
        super().parse_config_files(*args, **kwargs)
        self.python_requires = self.metadata.python_requires = str(self.python_requires or "")


setup(
    distclass=ColconReadable,
    name="praxis_ros",
    version=ElementTree.parse("package.xml").findtext("version"),
    packages=find_packages(include=["praxis_ros*", "export_tools*"]),
    include_package_data=False,  # or pip warns at length of folders that hold only data
    package_data={
        "": ["py.typed", "*.css", "*.html", "*.js", "*.cu", "*.cuh"],
        "export_tools.demo": ["checkpoint/*.*", "checkpoint/*/*"],
    },
    data_files=[
        ("share/ament_index/resource_index/packages", ["resource/praxis_ros"]),
        *((str(SHARE / file.parent), [str(file)]) for file in sorted(shared)),
    ],
    entry_points={
        "console_scripts": [
            "praxis = praxis_ros.cli:main",
            "policy_node = praxis_ros.ros.main:main",
        ]
    },
)
