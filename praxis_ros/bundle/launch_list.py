"""A program of the `graph` runtime: kernels as machine code, and the launches that call them."""

from pathlib import Path
from typing import ClassVar

import msgspec
from msgspec import Struct

from praxis_ros.errors import PraxisError

VECTOR_BYTES = 16  # kernels assume that tensors start on such a boundary


class _Entry(Struct, frozen=True, array_like=True):
    """A program has thousands of these, so they are stored as arrays."""


class Address(_Entry, frozen=True, tag="address"):
    tensor: int  # an index into the inputs, then the outputs, then the scratch memory
    offset: int  # bytes
    size: ClassVar[int] = 8


class Integer(_Entry, frozen=True, tag="integer"):
    value: int
    size: int  # bytes


class TensorMap(_Entry, frozen=True, tag="map"):
    """A TMA descriptor: the arguments of `cuTensorMapEncodeTiled`, innermost axis first."""

    address: Address
    dtype: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # bytes
    block: tuple[int, ...]
    swizzle: int
    size: ClassVar[int] = 128


type Argument = Address | Integer | TensorMap


class Kernel(_Entry, frozen=True):
    name: str
    start: int  # of its cubin, in the program's data file
    size: int
    threads: int
    shared_bytes: int


class Launch(_Entry, frozen=True):
    kernel: int
    grid: tuple[int, int, int]
    arguments: tuple[Argument, ...]


class Operation(_Entry, frozen=True):
    """A run of launches that together compute one plain definition."""

    name: str
    key: str  # of its check and its tuning; equal for operations that compute one function
    first: int  # in the program's launches
    stop: int
    inputs: tuple[Address | None, ...]  # None: no launch reads it
    results: tuple[Address, ...]
    parts: tuple["Operation", ...]  # those among its launches that have a definition of their own
    # Other launches that leave the same results in the same places. Variant 0 is the program's
    # own, so the first here is variant 1. One that is empty does not exist for this operation.
    variants: tuple[tuple[Launch, ...], ...]
    portable: tuple[Launch, ...] = ()  # from format 4: the variant `tuning.PORTABLE`


class LaunchList(Struct, frozen=True, forbid_unknown_fields=True):
    kernels: tuple[Kernel, ...]
    launches: tuple[Launch, ...]
    scratch_bytes: int
    operations: tuple[Operation, ...] = ()  # from format 3: all of the launches, in order


def read_launch_list(path: Path) -> LaunchList:
    return decode_file(path.read_bytes(), LaunchList, path)


def decode_file[Content](data: bytes, kind: type[Content], path: Path) -> Content:
    try:
        return msgspec.json.decode(data, type=kind)
    except msgspec.DecodeError as error:
        raise PraxisError(f"{path} is not valid: {error}", "Export the bundle again.") from error
