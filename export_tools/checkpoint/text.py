"""The frozen text encoder, which turns a task into the states that the policy reads."""

import importlib.util
from pathlib import Path

import torch
from lerobot.policies.praxis.praxis_core.text_encoder import TextEncoder
from transformers.utils.logging import disable_progress_bar

from praxis_ros.errors import PraxisError


def load_text_encoder(folder: Path, padding: int) -> TextEncoder:
    # With flash-linear-attention installed, transformers calls kernels that run only on a GPU.
    # Otherwise use the CPU: a few sentences take seconds, and GPU memory stays free.
    needs_gpu = importlib.util.find_spec("fla") is not None and torch.cuda.is_available()
    disable_progress_bar()  # type: ignore[no-untyped-call]
    try:
        return TextEncoder(folder, "cuda" if needs_gpu else "cpu", pad_to_multiple_of=padding)
    except Exception as error:  # transformers has no one type for a folder it cannot read
        reason = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise PraxisError(
            f"the text encoder in {folder} cannot be loaded ({reason}). Copy or download it again."
        ) from error


def encode(encoder: TextEncoder, text: str) -> torch.Tensor:
    """(tokens, width) on the CPU. One text a call, since a batch's padding changes the rounding."""
    states: torch.Tensor = encoder.encode([text])[0]
    return states[0].cpu()
