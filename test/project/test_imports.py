"""Which part of the project may import which."""

import ast
import graphlib
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
# A part imports only parts of an earlier layer.
LAYERS = [
    {"credentials"},
    {"errors"},
    {"jobs", "local_state", "machine"},
    {"rigs", "bundle"},
    {"runtime", "settings"},
    {"policy"},
    {"inputs"},
    {"motion"},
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
EXPORT_LAYERS = [
    {"__init__", "common"},
    {"targets"},
    {"kernels"},
    {"quantization"},
    {"checkpoint", "synthetic"},  # a full-size synthetic checkpoint generates weights when read
    {"model"},
    {"backends"},
    {"verify"},
    {"pipeline"},
    {"free_text"},
    {"export"},
    {"bench", "demo", "dataset"},
    {"commands"},
]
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


def export_files():
    return {p.relative_to(ROOT).as_posix(): p for p in (ROOT / "export_tools").rglob("*.py")}


def test_the_export_tools_imports_point_one_way():
    layer_of = {part: number for number, parts in enumerate(EXPORT_LAYERS) for part in parts}

    def points_up(part, other):
        allowed = part == other or {part, other} == {"checkpoint", "synthetic"}
        return layer_of[other] >= layer_of[part] and not allowed

    found = [
        f"{file} imports {name}"
        for file, path in export_files().items()
        for name in imported_names(path)
        if name.startswith("export_tools.")
        and points_up(file.split("/")[1].removesuffix(".py"), name.split(".")[1])
    ]
    assert found == []


def test_only_the_table_and_their_own_folders_name_the_optional_backends():
    names = r"tensorrt|executorch.?cuda|executorch\.backends\.cuda|(?<!-)nvcc"
    own = ("backends/tensorrt/", "backends/executorch_cuda/", "targets/backends.py")
    files = {file: path for file, path in export_files().items() if not any(x in file for x in own)}
    assert [file for file, path in files.items() if re.search(names, path.read_text(), re.I)] == []


def test_only_the_table_of_backends_branches_on_the_runtime():
    def selects_a_runtime(node):
        if isinstance(node, ast.Compare | ast.keyword | ast.IfExp | ast.MatchValue | ast.Dict):
            constants = (x for x in ast.iter_child_nodes(node) if isinstance(x, ast.Constant))
            if any(constant.value in ("executorch", "graph") for constant in constants):
                return True
        text = ast.unparse(node) if isinstance(node, ast.Attribute | ast.Compare) else ""
        return re.search(r"manifest\.workspace$|\.runtime (==|!=|in|not)|[=s] GRAPH$", text)

    found = [
        f"{file}:{node.lineno}"
        for file, path in export_files().items()
        for node in ast.walk(ast.parse(path.read_text()))
        if selects_a_runtime(node)
    ]
    assert {place.partition(":")[0] for place in found} == {"export_tools/targets/backends.py"}, (
        found
    )


def test_the_program_cache_key_covers_what_the_traced_sources_import():
    from export_tools.backends.compiler import TRACED_SOURCES
    from export_tools.backends.graph import GraphBackend

    not_traced = (
        # Only read while weights are converted or kernels run.
        "export_tools.checkpoint",
        "export_tools.common.arrays",
        "export_tools.common.cores",
        "praxis_ros.runtime.driver",
        # Their values reach a program only through its stage or its target, which are in the key.
        "export_tools.common.options",
        "export_tools.targets",
        "praxis_ros.bundle.chips",
        "praxis_ros.bundle.manifest",
        "praxis_ros.runtime.network",
        # The backend's interface to the export.
        "export_tools.backends.protocol",
        "praxis_ros.bundle.writer",
        "praxis_ros.errors",
    )
    sources = [ROOT / source for source in (*TRACED_SOURCES, *GraphBackend.sources)]
    assert all(source.exists() for source in sources)
    known = (*map(module_of, sources), *not_traced)
    files = (path for source in sources for path in (source, *source.rglob("*.py")))
    names = {name for path in files if path.is_file() for name in imported_names(path)}
    ours = [name for name in names if name.startswith(("export_tools", "praxis_ros"))]
    assert [name for name in ours if not name.startswith(known)] == []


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
    assert (
        breaches(lambda part, words: part in ("control", "motion") and words[0] in concurrency)
        == []
    )


def test_importing_every_module_loads_nothing_of_the_workstation():
    loaded = loaded_by(*(module_of(path) for path in source_files() if path.name != "__main__.py"))
    assert "praxis_ros.ros.main" in loaded
    assert WORKSTATION_ONLY.isdisjoint(loaded)
