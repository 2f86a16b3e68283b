"""Reads a Praxis-1 checkpoint as LeRobot or Runway saves it, one tensor at a time."""

import copy
import functools
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from lerobot.policies.praxis.configuration_praxis import PraxisConfig
from lerobot.policies.praxis.praxis_core import vae
from lerobot.policies.praxis.praxis_core.checkpoint import model_variant
from lerobot.policies.praxis.praxis_core.model import PraxisModel
from lerobot.policies.praxis.praxis_core.text_encoder import TextEncoder
from msgspec import UNSET
from torch import Tensor

from export_tools.checkpoint import adapter, fields, hub, text
from export_tools.checkpoint.adapter import Adapter, AdapterConfig
from export_tools.checkpoint.config import (
    CONFIG_FILE,
    config_errors,
    policy_settings,
    read_config,
    set_inputs,
)
from export_tools.checkpoint.stored import Shape, StoredWeights
from export_tools.synthetic.weights import SyntheticWeights
from praxis_ros.bundle.manifest import Origin
from praxis_ros.errors import PraxisError

VAE_FILE = "Wan2.2_VAE.pth"
VAE_WIDTH = 160  # of the published one
BASE = "the adapter's base checkpoint"


class CheckpointSummary(NamedTuple):
    """What is known of a checkpoint before its weights are fetched."""

    rig: str
    shapes: Mapping[str, Shape]
    download_bytes: int


class Checkpoint:
    """A checkpoint whose config, file sizes, tensor names and shapes have all been verified.

    Tensors are named `backbone.*`, `action_expert.*`, `vae.encoder.*` and `vae.conv1.*`.
    """

    def __init__(
        self, folder: Path, name: str, config: PraxisConfig, overridden: Collection[str] = ()
    ) -> None:
        """`overridden` names the config's fields whose values are the user's."""
        self.folder = folder
        self.config = config  # LeRobot's
        self.model_config: dict[str, Any] = config.model_config
        with config_errors(name):
            self.blank_caption: str = model_variant(self.model_config).blank_caption
            self.settings = policy_settings(config)
            self._shapes = _model_shapes(self.model_config)

        recipe = _recipe(config)

        def locate(field: str) -> str:
            # A synthetic checkpoint names its own files by absolute paths, which a copy inherits.
            inside_first = recipe is not None and field not in overridden
            return _locate(getattr(config, field), folder, inside_first)

        self._adapter, base = None, folder
        if lora := AdapterConfig.find(folder, config.use_peft):
            self._adapter = Adapter(lora, self._shapes)
            base = hub.fetch_folder(lora.base(), BASE)
        self._weights: StoredWeights | SyntheticWeights
        if recipe and not recipe["stored"]:
            self._weights = SyntheticWeights(self.model_config, config.num_steps, config.t_shift)
            self.vae_width: int = recipe["vae_width"]
            self._shapes |= _vae_shapes(self.vae_width)
        else:
            self._weights = stored = StoredWeights(base)
            trained = self._adapter.whole if self._adapter else {}
            stored.require({k: shape for k, shape in self._shapes.items() if k not in trained})
            if not stored.checksums.matches(folder / CONFIG_FILE):  # editing it is allowed
                print(f"{CONFIG_FILE} of {name} differs from its SHA256SUMS.", file=sys.stderr)
            vae_file = hub.fetch_file(locate("vae_id"), "the VAE", VAE_FILE)
            self.vae_width = stored.add_vae(vae_file)
            self._shapes |= _vae_shapes(self.vae_width)
            stored.require(_vae_shapes(self.vae_width))

        text_encoder = locate("text_encoder_id")
        self.text_encoder_folder = hub.fetch_folder(text_encoder, "the text encoder")
        self.origin = Origin(
            synthetic=recipe is not None,
            checkpoint=name,
            text_encoder=text_encoder,
            text_padding=config.text_pad_to_multiple_of,
            notice=_notice(config) or UNSET,
        )

    @classmethod
    def open(
        cls,
        reference: str | Path,
        *,
        vae: str | None = None,
        text_encoder: str | None = None,
        views: int | None = None,
        history_chunks: int | None = None,
        before_download: Callable[[CheckpointSummary], None] = lambda _: None,
    ) -> "Checkpoint":
        """Open a folder, or download and open a Hugging Face repository (`owner/name[@rev]`).

        `vae` and `text_encoder` override the config's paths, and `views` and `history_chunks` its
        inputs. `before_download` is called when only the configs have been fetched, and may raise
        to refuse the checkpoint.
        """
        reference = str(reference)
        configs = [CONFIG_FILE, adapter.CONFIG_FILE, *fields.PROCESSOR_FILES]
        folder = hub.fetch_folder(reference, "the checkpoint", configs)
        frozen = {"vae_id": vae, "text_encoder_id": text_encoder}
        overrides = {field: value for field, value in frozen.items() if value is not None}
        config = read_config(folder, reference, overrides)
        with config_errors(reference):
            set_inputs(config, views, history_chunks)
            rig, shapes = policy_settings(config).rig, _model_shapes(config.model_config)
        shapes |= _vae_shapes((_recipe(config) or {}).get("vae_width", VAE_WIDTH))
        before_download(CheckpointSummary(rig, shapes, _download_bytes(reference, folder, config)))
        if Path(reference).expanduser().is_dir():
            return cls(folder, folder.name, config, overrides)
        return cls(hub.fetch_folder(reference, "the checkpoint"), reference, config, overrides)

    @classmethod
    def as_exported(cls, reference: str | Path, options: Sequence[str] = ()) -> "Checkpoint":
        """Opens it with the frozen models, inputs and sampler in a bundle's `origin.options`."""
        given = dict(option.partition("=")[::2] for option in options)
        steps, guidance = given.get("--steps"), given.get("--video-guidance")
        views, history = given.get("--views"), given.get("--history-chunks")
        opened = cls.open(
            reference,
            vae=given.get("--vae"),
            text_encoder=given.get("--text-encoder"),
            views=int(views) if views else None,
            history_chunks=int(history) if history else None,
        )
        return opened.with_sampler(
            int(steps) if steps else None, float(guidance) if guidance else None
        )

    def with_sampler(self, steps: int | None, video_guidance: float | None) -> Self:
        """A copy with other sampler settings. None keeps the checkpoint's own setting."""
        changed, config = copy.copy(self), copy.copy(self.config)
        if steps is not None:
            config.num_steps = steps
        if video_guidance is not None:
            config.cfg_video_scale = float(video_guidance)
        changed.config, changed.settings = config, policy_settings(config)
        return changed

    @property
    def fingerprint(self) -> str:
        """Changes with the config and with any file of weights, without reading one."""
        files = self._weights.files if isinstance(self._weights, StoredWeights) else []
        if self._adapter:
            files = [*files, self._adapter.file, self.folder / adapter.CONFIG_FILE]
        stamps = [(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files]
        return repr((self.config, self.origin, stamps))

    @property
    def names(self) -> list[str]:
        return list(self._shapes)

    def shape(self, name: str) -> Shape:
        return self._shapes[name]

    def tensor(self, name: str, device: str | torch.device = "cpu") -> Tensor:
        """The tensor in its stored dtype, or in float32 if an adapter is merged into it.

        The VAE's are rounded as LeRobot rounds them. Thread-safe.
        """
        if self._adapter and name in self._adapter.whole:
            return self._adapter.whole[name].to(device)
        stored = self._weights.tensor(name, self._shapes[name], device)
        return self._adapter.merged(name, stored) if self._adapter else stored

    def expert(self, name: str, index: int, device: str | torch.device = "cpu") -> Tensor:
        """`tensor(name)[index]`, without reading the rest. Thread-safe."""
        return self._weights.row(name, self._shapes[name], index, device)

    @functools.cached_property
    def text_encoder(self) -> TextEncoder:
        return text.load_text_encoder(self.text_encoder_folder, self.origin.text_padding)

    def release_text_encoder(self) -> None:
        """The published one takes 4 GB. It is loaded again when it is needed."""
        vars(self).pop("text_encoder", None)

    def encode_text(self, texts: Sequence[str]) -> list[Tensor]:
        """One (tokens, width) tensor a text. Tasks are stripped, as in LeRobot."""
        prompts = [t if t == self.blank_caption else t.strip() for t in texts]
        states = [text.encode(self.text_encoder, prompt) for prompt in prompts]
        width = self.shape("backbone.encoder.input_projections.TextEncodingTensor.proj.0.weight")[1]
        if states and states[0].shape[1] != width:
            raise PraxisError(
                f"the text encoder {self.origin.text_encoder} gives {states[0].shape[1]} values a "
                f"token, and the policy reads {width}. Name the right one with --text-encoder."
            )
        return states


def _recipe(config: PraxisConfig) -> dict[str, Any] | None:
    """A synthetic checkpoint's parameters, or None for a real one."""
    source = config.model_config.get("source")
    return source.get("synthetic") if isinstance(source, dict) else None


def _notice(config: PraxisConfig) -> str:
    """What the checkpoint's maker wants every user of its bundles to be told."""
    source = config.model_config.get("source")
    return str(source.get("notice") or "") if isinstance(source, dict) else ""


def _locate(reference: str, folder: Path, inside_first: bool = False) -> str:
    """Resolves a path in the config, even if the checkpoint's folder has moved since."""
    path = Path(reference).expanduser()
    candidates = [path, folder / path]
    if path.is_absolute():
        candidates.insert(0 if inside_first else 1, folder / path.name)
    found = next((c for c in candidates if reference and c.exists()), None)
    return str(found.absolute()) if found else reference


def _download_bytes(reference: str, folder: Path, config: PraxisConfig) -> int:
    """For the checkpoint, its base, VAE and text encoder. Raises if one is not available."""
    files = hub.missing_bytes(reference, "the checkpoint")
    inside = {str(part) for file in map(Path, files) for part in (file, *file.parents)}
    frozen: list[tuple[str, str, str | None]] = [(config.text_encoder_id, "the text encoder", None)]
    if (_recipe(config) or {"stored": True})["stored"]:
        frozen.append((config.vae_id, "the VAE", VAE_FILE))
    total = sum(files.values())
    if lora := AdapterConfig.find(folder, config.use_peft, files):
        base = lora.base()
        if base.partition("@")[0] != reference.partition("@")[0]:
            total += sum(hub.missing_bytes(base, BASE).values())
    for place, what, default_name in frozen:
        path = Path(place)
        if (path.name if path.is_absolute() else str(path)) not in inside:
            located = _locate(place, folder)
            total += sum(hub.missing_bytes(located, what, default_name).values())
    return total


def _model_shapes(model_config: dict[str, Any]) -> dict[str, Shape]:
    with torch.device("meta"):
        return _shapes(PraxisModel.from_config(model_config), "")


def _vae_shapes(width: int) -> dict[str, Shape]:
    with torch.device("meta"):
        latent_head = vae.CausalConv3d(2 * vae.Z_DIM, 2 * vae.Z_DIM, 1)
        return _shapes(vae.Encoder(width), "vae.encoder.") | _shapes(latent_head, "vae.conv1.")


def _shapes(module: torch.nn.Module, prefix: str) -> dict[str, Shape]:
    return {name: tuple(t.shape) for name, t in module.state_dict(prefix=prefix).items()}
