"""What `manifest.json` holds. `docs/bundle-format.md` describes the folder around it."""

import copyreg
import math
import pkgutil
from typing import Any, Literal

import ml_dtypes
import numpy as np
from msgspec import UNSET, Struct, UnsetType

# Version 2 adds the `graph` runtime, and version 3 what `praxis verify` and `praxis tune` need.
# Version 4 adds portable kernels.
# A field that an older manifest lacks is UNSET, so that it is written back with the same digest.
FIRST_FORMAT_VERSION, FORMAT_VERSION = 1, 4
DENSE_PREFIX = "dense-"  # in a precision
TENSORRT_STATUS = "built, never run on hardware"
COLD_ROWS = 21  # of a chunk that is predicted without history

Backend = Literal["cpu", "cuda", "tensorrt"]
Runtime = Literal["graph", "executorch"]  # what runs a bundle's programs
DType = Literal["float32", "bfloat16", "float16", "int32", "uint8"]

# A manifest is pickled for child processes. By default, pickle looks for UNSET in whichever loaded
# module has that name, and the child may be unable to import that module.
copyreg.pickle(UnsetType, lambda _: (pkgutil.resolve_name, ("msgspec:UNSET",)))


class Record(Struct, frozen=True, forbid_unknown_fields=True, kw_only=True):
    """Base of every manifest entry."""


class Normalization(Record, frozen=True, kw_only=True):
    """Statistics of the training data, one value for each dimension of a model row."""

    action_q01: tuple[float, ...]
    action_q99: tuple[float, ...]
    q99_dims: tuple[int, ...]  # the action dimensions that are mapped from [q01, q99] to [-1, 1]
    proprio_mean: tuple[float, ...]
    proprio_std: tuple[float, ...]


class Sampler(Record, frozen=True, kw_only=True):
    """Flow sampler settings. They are compiled into the schedules and recorded for the reader."""

    steps: int
    time_shift: float
    action_guidance: float  # 1 is off
    video_guidance: float


class PolicySettings(Record, frozen=True, kw_only=True):
    """Everything around the network that the checkpoint fixes."""

    rig: str  # a name in `praxis_ros.rigs`
    views: tuple[str, ...]  # cameras, left to right on the canvas
    tile_height: int  # pixels of one view on the canvas
    tile_width: int
    antialias: bool
    aspect_tolerance: float
    rate_hz: float
    played_rows: int  # rows of a chunk that are returned; below 24, every chunk is a cold start
    max_context_chunks: int  # chunks of history that the network reads
    seed: int  # chunk k of an episode draws its noise from seed + k
    normalization: Normalization
    sampler: Sampler

    @property
    def steady_rows(self) -> int:
        """Of each chunk after an episode's first. Without history, all are cold starts."""
        return self.played_rows if self.max_context_chunks else min(self.played_rows, COLD_ROWS)


class Origin(Record, frozen=True, kw_only=True):
    """Where the weights came from."""

    synthetic: bool
    checkpoint: str  # folder name or repository id
    text_encoder: str  # folder or repository id; `praxis add-task` loads it again
    text_padding: int  # the text encoder's input is padded to a multiple of this many tokens
    options: tuple[str, ...] | UnsetType = UNSET  # the export's flags that no other field records
    notice: str | UnsetType = UNSET  # what the checkpoint's maker wants every user to be told


class MadeBy(Record, frozen=True, kw_only=True):
    """The software and the machine that exported a bundle."""

    version: str  # of praxis_ros
    processor: str
    gpu: str | None  # None: the export used no GPU


class Gpu(Record, frozen=True, kw_only=True):
    """The GPU that a bundle's programs were compiled for."""

    name: str
    compute_capability: int  # major * 10 + minor


class TensorRt(Record, frozen=True, kw_only=True):
    """What built a `tensorrt` bundle's engines. Only that version can run them."""

    package: Literal["tensorrt", "tensorrt_rtx"]
    version: str
    status: str = TENSORRT_STATUS  # of the backend, in the praxis_ros that exported the bundle


class Check(Record, frozen=True, kw_only=True):
    """The export's comparison with float32 LeRobot on the same inputs and noise."""

    reference: str  # what was run, in words
    chunks: int
    max_error: float  # absolute difference over the action range
    mean_error: float
    tolerance: float
    quantization_error: float | None = (
        None  # LeRobot's mean error when it rounds as the bundle does
    )


class Reference(Record, frozen=True, kw_only=True):
    """Float32 LeRobot's actions on the self-test's episode, which lie in the self-test's file."""

    description: str  # what was run, in words
    chunks: int  # from the start of the episode
    mean_tolerance: float  # of the mean difference over the action range
    tolerances: tuple[float, ...]  # the same for each of the rig's values on its own
    quantization_error: float | None = None  # as in `Check`
    sampler_error: float | None = None  # LeRobot's mean error from a sampler that the export set


class SelfTest(Record, frozen=True, kw_only=True):
    """A short episode, which every load plays."""

    file: str
    task: str
    chunks: int
    # The source of the file's actions: the bundle at export, or PyTorch. None: it holds none.
    reference: Literal["export", "pytorch"] | None
    tolerance: float  # of the mean difference over the action range


class CheckedStage(Record, frozen=True, kw_only=True):
    """A part of the network that is compared with LeRobot's. Errors are relative to its effect."""

    name: str
    weights: tuple[str, ...] = ()  # with zeros in these it adds nothing
    rounding_error: float = 0.0  # of LeRobot, when it rounds as the bundle does
    limit: float


class StageGroup(Record, frozen=True, kw_only=True):
    """The stages of one call in a schedule. The first is what remains without the others."""

    schedule: str
    call: int
    output: str
    stages: tuple[CheckedStage, ...]


class StageChecks(Record, frozen=True, kw_only=True):
    """See `praxis_ros.checks.stages`. Their tensors lie in the self-test's file."""

    views: tuple[str, ...]  # of the self-test's tiles
    vae: CheckedStage
    groups: tuple[StageGroup, ...]
    decoding: CheckedStage

    @property
    def stages(self) -> list[CheckedStage]:
        return [self.vae, *(x for group in self.groups for x in group.stages), self.decoding]


class File(Record, frozen=True, kw_only=True):
    size: int  # bytes
    sha256: str


class Task(Record, frozen=True, kw_only=True):
    text: str
    tokens: int  # rows of the file's `text` tensor that are not padding
    file: str


class TextStep(Record, frozen=True, kw_only=True):
    """An ExecuTorch program for the CPU: float32 states and weights in, new states out."""

    program_file: str
    weight_file: str
    weights: tuple[str, ...]  # that file's tensors, in the order of the program's inputs


class FreeText(Record, frozen=True, kw_only=True):
    """The text encoder, which turns any sentence into the rows of a task's `text` tensor."""

    tokenizer_file: str
    embedding_files: tuple[str, ...]
    embedding_rows: int  # tokens in each of those files
    steps: tuple[TextStep, ...]
    reference_file: str  # the first task's rows, from transformers in float32
    rounding_error: float  # of that task as it is stored, from LeRobot's bfloat16; relative

    @property
    def files(self) -> list[str]:
        names = (name for step in self.steps for name in (step.program_file, step.weight_file))
        return [self.tokenizer_file, self.reference_file, *self.embedding_files, *names]


class TensorSpec(Record, frozen=True, kw_only=True):
    dtype: DType
    shape: tuple[int, ...]

    @property
    def numpy_dtype(self) -> np.dtype[Any]:
        return np.dtype(ml_dtypes.bfloat16 if self.dtype == "bfloat16" else self.dtype)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.numpy_dtype.itemsize


class Program(Record, frozen=True, kw_only=True):
    """A compiled function of tensors. It holds no weights."""

    runtime: Literal["executorch", "tensorrt", "graph"] = "executorch"
    file: str
    data_file: str | None = None  # on a GPU, the machine code is kept beside the program
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]

    @property
    def tensors(self) -> tuple[TensorSpec, ...]:
        return self.inputs + self.outputs


class Call(Record, frozen=True, kw_only=True):
    """One step of a schedule: a program applied to named buffers and weights."""

    program: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]


class Span(Record, frozen=True, kw_only=True):
    offset: int  # bytes
    size: int

    def overlaps(self, other: "Span") -> bool:
        return max(self.offset, other.offset) < min(s.offset + s.size for s in (self, other))


class Workspace(Record, frozen=True, kw_only=True):
    """The one block of GPU memory that `graph` programs work in."""

    size: int  # bytes
    buffers: dict[str, Span]  # every tensor that the schedules name, except the weights
    scratch: dict[str, Span]  # for each program's values between its launches


def precision_name(dtype: str, quantize: str | None, dense: str | None) -> str:
    """Such as "bfloat16+nvfp4+dense-fp8". A manifest stores its number formats only as this."""
    return "+".join(filter(None, (dtype, quantize, dense and f"{DENSE_PREFIX}{dense}")))


class Manifest(Record, frozen=True, kw_only=True):
    format_version: int = FIRST_FORMAT_VERSION
    backend: Backend
    precision: str  # see `precision_name`
    gpu: Gpu | None
    tensorrt: TensorRt | None = None
    origin: Origin
    made_by: MadeBy | UnsetType = UNSET  # since praxis_ros 0.2.0
    policy: PolicySettings
    check: Check | None  # None: the export did not compare it with LeRobot
    reference: Reference | UnsetType = UNSET
    self_test: SelfTest | None = None  # None only while the export records it
    stage_checks: StageChecks | UnsetType = UNSET  # since format 4
    max_task_tokens: int
    tasks: tuple[Task, ...]
    programs: dict[str, Program]
    schedules: dict[str, tuple[Call, ...]]
    workspace: Workspace | UnsetType = UNSET  # with `graph` programs, and only then
    kernel_checks_file: str | UnsetType = UNSET  # what the operations of `graph` programs must give
    assembler: str | UnsetType = UNSET  # the CUDA release of their machine code, such as "13.0"
    weight_files: tuple[str, ...]  # safetensors that the schedules read, by tensor name
    text_projection_file: str  # turns the text encoder's states into a task
    free_text: FreeText | UnsetType = UNSET
    files: dict[str, File]  # every file but the manifest, by path inside the bundle

    @property
    def dtype(self) -> str:
        """Of the activations, and of every weight that is not quantized."""
        return self.precision.partition("+")[0]

    @property
    def quantize(self) -> str | None:
        """The format of the routed experts' weights, as `--quantize` names it."""
        options = self.precision.split("+")[1:]
        return next((name for name in options if not name.startswith(DENSE_PREFIX)), None)

    @property
    def dense(self) -> str | None:
        """The format of the other large products, as `--dense` names it."""
        return self.precision.partition(DENSE_PREFIX)[2] or None

    @property
    def runtime(self) -> Runtime:
        return "graph" if self.workspace else "executorch"

    @property
    def compiler(self) -> str | None:
        """The package and version that built the programs, if only that can run them."""
        return f"{self.tensorrt.package} {self.tensorrt.version}" if self.tensorrt else None

    @property
    def backend_status(self) -> str | None:
        """How little the backend has been tested, if users must be warned of that."""
        return self.tensorrt.status if self.tensorrt else None

    @property
    def weight_bytes(self) -> int:
        return sum(self.files[file].size for file in self.weight_files)
