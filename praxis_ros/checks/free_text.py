"""Compares a bundle's text encoder with float32 transformers."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from praxis_ros.bundle.folder import Bundle
from praxis_ros.bundle.reading import load_tensors
from praxis_ros.errors import PraxisError
from praxis_ros.runtime.text_encoder import TextEncoder

TOLERANCE = 0.01  # relative; rounding the rows to bfloat16 alone gives 0.002


def check_text_encoder(bundle: Bundle) -> float:
    """The relative difference on the bundle's first task. Raises if it is over the tolerance."""
    assert bundle.manifest.free_text
    encoder, text = TextEncoder(bundle), bundle.task().text
    wanted = load_tensors(bundle, bundle.manifest.free_text.reference_file)["rows"]
    found = np.frombuffer(encoder.encode(encoder.tokenize(text)), wanted.dtype)
    difference = relative_difference(found, wanted)
    if not difference <= TOLERANCE:
        raise PraxisError(
            f"the bundle's text encoder does not reproduce its task {text!r}. "
            "Export without --free-text, and add tasks with `praxis add-task`."
        )
    return difference


def relative_difference(found: NDArray[Any], wanted: NDArray[Any]) -> float:
    if found.size != wanted.size:
        return np.inf
    found, wanted = (rows.astype(np.float32).ravel() for rows in (found, wanted))
    return float(np.linalg.norm(found - wanted) / np.linalg.norm(wanted))
