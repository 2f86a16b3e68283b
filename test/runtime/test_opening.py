import ast
import subprocess
import sys
from pathlib import Path

from praxis_ros.runtime.opening import LOADERS

RUNTIMES = {f"praxis_ros.runtime.{name.partition(':')[0]}" for name in LOADERS.values()}


def runtimes_loaded_by(code):
    script = f"import sys; {code}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True)
    return RUNTIMES.intersection(loaded.split())


def test_the_policy_imports_no_runtime():
    assert runtimes_loaded_by("from praxis_ros import Policy") == set()


def test_a_bundle_imports_only_its_own_runtime(tiny_bundle):
    code = (
        "from praxis_ros.bundle.folder import Bundle; "
        "from praxis_ros.runtime.opening import loader_for; "
        f"loader_for(Bundle.open({str(tiny_bundle)!r})).open()"
    )
    assert runtimes_loaded_by(code) == {"praxis_ros.runtime.executorch"}


def test_only_the_runtimes_and_the_stored_format_branch_on_tensorrt_or_executorch():
    def names_one(node):
        return isinstance(node, ast.Compare | ast.Attribute | ast.ImportFrom) and any(
            word in ast.unparse(node).lower() for word in ("tensorrt", "executorch")
        )

    root = Path(__file__).parents[2] / "praxis_ros"
    found = {
        str(path.relative_to(root))
        for path in root.rglob("*.py")
        if any(map(names_one, ast.walk(ast.parse(path.read_text()))))
    }
    assert found == {
        *("bundle/manifest.py", "bundle/manifest_file.py", "bundle/inspect.py"),
        *("runtime/executorch.py", "runtime/executorch_cuda.py", "runtime/tensorrt.py"),
        "runtime/text_encoder.py",  # always runs on ExecuTorch's CPU runtime
    }
