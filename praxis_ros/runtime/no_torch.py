"""Keeps PyTorch out of a process. ExecuTorch imports it wherever it is installed."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

BLOCKED = ("torch", "lerobot", "transformers")


class _ImportBlocker:
    """An import hook. `sys.modules["torch"] = None` would break ExecuTorch's own check for it."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name.partition(".")[0] in BLOCKED:
            raise ModuleNotFoundError(f"{name} is blocked in this process", name=name)


def block_torch() -> None:
    """From now on, importing PyTorch, LeRobot or transformers fails as if they were absent."""
    sys.meta_path.insert(0, _ImportBlocker())


@contextmanager
def torch_hidden() -> Iterator[None]:
    """Blocks them inside the block only, unless PyTorch is already loaded."""
    blocker = _ImportBlocker()
    if "torch" not in sys.modules:
        sys.meta_path.insert(0, blocker)
    try:
        yield
    finally:
        if blocker in sys.meta_path:
            sys.meta_path.remove(blocker)
