"""Which part of the project may import which."""

import ast
import graphlib
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
# A part imports only parts of an earlier layer.
LAYERS = [
    {"errors"},
    {"jobs", "local_state", "machine"},
    {"rigs", "bundle"},
    {"runtime", "settings"},
    {"policy"},
    {"inputs"},
    {"control"},
    {"checks"},
    {"loading"},
    {"outputs", "bags", "inference"},
    {"recording", "server"},
    {"report"},
    {"replay", "ros"},
    {"doctor", "sim"},
    {"evaluation"},
    {"cli", "__init__"},
    {"__main__"},
]
LAYER_OF = {part: number for number, parts in enumerate(LAYERS) for part in parts}
WORKSTATION_ONLY = {"export_tools", "lerobot", "torch", "torchao", "transformers", "triton"}
NEEDS_ROS = ("ros", "doctor", "sim")


def source_files():
    return sorted((ROOT / "praxis_ros").rglob("*.py"))


def part_of(path):
    return path.relative_to(ROOT / "praxis_ros").parts[0].removesuffix(".py")


def module_of(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


def loaded_by(*modules):
    script = f"import sys, {', '.join(modules)}; print(*sys.modules)"
    return subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True).split()


def imported_names(path):
    """Every module that the file names in an import, inside functions too."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def breaches(forbidden):
    """`forbidden(part, words)` gets the importing part and the imported name, split at its dots."""
    return [
        f"{path.relative_to(ROOT)} imports {name}"
        for path in source_files()
        for name in imported_names(path)
        if forbidden(part_of(path), name.split("."))
    ]


def is_ros(package):
    return package in ("rclpy", "rcl_interfaces") or package.endswith(("_msgs", "_srvs"))


def test_every_part_has_a_layer():
    assert {part_of(path) for path in source_files()} - LAYER_OF.keys() == set()


def test_imports_point_one_way():
    def points_up(part, words):
        if words[0] != "praxis_ros" or words[1:2] in ([], [part]):
            return False
        target = {"Policy": "loading", "__version__": "errors"}.get(words[1], words[1])
        return LAYER_OF[target] >= LAYER_OF[part]

    assert breaches(points_up) == []


def test_no_modules_import_each_other_in_a_circle():
    files = [*source_files(), *(ROOT / "export_tools").rglob("*.py")]
    modules = {module_of(path): path for path in files}

    def imported(path):
        for name in imported_names(path):
            yield name if name in modules else name.rpartition(".")[0]

    graph = {name: set(imported(path)) & modules.keys() for name, path in modules.items()}
    assert graph["praxis_ros.cli"] >= {"praxis_ros.errors"}
    graphlib.TopologicalSorter(graph).prepare()  # raises, and names the circle


def test_the_error_type_loads_neither_opencv_nor_a_runtime():
    loaded = loaded_by("praxis_ros.errors")
    assert "praxis_ros.errors" in loaded
    assert {"cv2", "numpy", "praxis_ros.runtime"}.isdisjoint(loaded)


def test_the_robot_side_names_nothing_of_the_workstation():
    assert breaches(lambda _, words: words[0] in WORKSTATION_ONLY) == []


def test_only_the_node_the_doctor_and_the_simulator_import_ros():
    assert breaches(lambda part, words: part not in NEEDS_ROS and is_ros(words[0])) == []


def test_control_has_no_threads():
    concurrency = {"threading", "multiprocessing", "concurrent", "asyncio"}
    assert breaches(lambda part, words: part == "control" and words[0] in concurrency) == []


def test_importing_every_module_loads_nothing_of_the_workstation():
    loaded = loaded_by(*(module_of(path) for path in source_files() if path.name != "__main__.py"))
    assert "praxis_ros.ros.main" in loaded
    assert WORKSTATION_ONLY.isdisjoint(loaded)
