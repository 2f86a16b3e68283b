"""Routed experts in FP8 or NVFP4. A product's input is quantized to its weights' format."""

from collections.abc import Mapping
from functools import partial
from typing import NamedTuple, Self

from torch import Tensor
from torch.nn import functional

from export_tools.kernels import block_scaled, fp8, linear, mxfp8, nvfp4, nvfp4_linear
from export_tools.kernels.combine import Product
from export_tools.kernels.expert_inputs import ExpertInputs
from export_tools.kernels.fp8 import Fp8
from export_tools.kernels.nvfp4 import Nvfp4Weights
from export_tools.kernels.quantized import Placement
from export_tools.kernels.routing import Routes
from export_tools.kernels.tiles import Part, tile_for
from export_tools.targets.chips import Tile

type Matrices = Fp8 | Nvfp4Weights


class QuantizedExperts(NamedTuple):
    # (routed, 2 * hidden, width). In FP8 rows alternate gate and value; in NVFP4 gates come first.
    up: Matrices
    down: Matrices

    @classmethod
    def from_weights(cls, weights: Mapping[str, Tensor]) -> Self | None:
        """Reads a block's `up_codes`, `down_scale` and so on. None if it is not quantized."""

        def matrices(name: str) -> Matrices:
            kind = Nvfp4Weights if f"{name}_block_scales" in weights else Fp8
            return kind(*(weights[f"{name}_{key}"] for key in kind._fields))

        return cls(*map(matrices, cls._fields)) if "up_codes" in weights else None

    def tiles(self) -> tuple[Tile, Tile]:
        up, down = ("fp8" if isinstance(matrices, Fp8) else "nvfp4" for matrices in self)
        return tile_for(f"{up}.up"), tile_for(f"{down}.down")


def apply_all(x: Tensor, experts: QuantizedExperts) -> Tensor:
    """The plain definition: every expert's output for every token, (experts, tokens, width)."""
    up, down = experts
    matrix, shape = up.values().flatten(0, 1), (len(x), len(up.codes), -1)
    if isinstance(up, Fp8):
        hidden = linear.gated(functional.linear(fp8.round_rows(x), matrix), "silu").view(shape)
    else:
        gates, values = functional.linear(nvfp4.round_rows(x), matrix).view(shape).chunk(2, dim=-1)
        hidden = functional.silu(gates) * values
    hidden = hidden.to(x.dtype)
    hidden = fp8.round_rows(hidden) if isinstance(down, Fp8) else nvfp4.round_rows(hidden, True)
    return (hidden.transpose(0, 1) @ down.values().transpose(1, 2)).to(x.dtype)


def apply_chosen(
    x: ExpertInputs, experts: QuantizedExperts, routes: Routes, parts: int, packed: bool
) -> list[Product]:
    """The kernels: the chosen experts' outputs, sorted as `routes` gives, in up to `parts` parts.

    The up product runs now. Each returned function runs the down product for one part of the
    columns. An NVFP4 down product always has one part, whose result is MXFP8 if `packed`.
    """
    (up, down), (up_tile, tile), dtype = experts, experts.tiles(), x.rows.dtype
    if x.nvfp4 and isinstance(up, Nvfp4Weights) and isinstance(down, Nvfp4Weights):
        factors = (block_scaled.packed_up(x.nvfp4, up, up_tile, routes, dtype), down, tile, routes)
        if packed:
            return [partial(block_scaled.packed_down, *factors)]
        return [partial(block_scaled.matmul, *factors, dtype, gated=False)]

    hidden = _hidden(x, up, up_tile, routes)
    used = Placement(tile_experts=routes.tile_experts, tile_rows=routes.tile_rows)
    if isinstance(down, Fp8):
        rows = fp8.place_rows(hidden, used)
        second = partial(linear.matmul, rows, down, tile, dtype, routes=routes)
        return [partial(second, part=Part(number, parts)) for number in range(parts)]
    decoded = nvfp4.place_decoded_rows(hidden, used, binary=True)
    results = nvfp4_linear.matmul(decoded, down, tile, routes, dtype, gated=False)
    return [lambda: mxfp8.pack_blocks(results) if packed else results]


def _hidden(x: ExpertInputs, up: Matrices, tile: Tile, routes: Routes) -> Tensor:
    dtype = x.rows.dtype
    if isinstance(up, Fp8):
        assert x.fp8 is not None
        return linear.matmul(x.fp8, up, tile, dtype, gate="silu", routes=routes, gather=True)
    if x.nvfp4:
        return block_scaled.matmul(x.nvfp4, up, tile, routes, dtype, gated=True)
    # Without block-scaled cores, decoding a row once beats decoding it for each column tile.
    decoded = nvfp4.place_decoded_rows(x.rows, Placement(routes.rows, routes.capacity))
    return nvfp4_linear.matmul(decoded, up, tile, routes, dtype, gated=True)
