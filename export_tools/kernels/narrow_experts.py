"""Routed experts in FP8 or NVFP4. The activations that enter both products are narrowed too."""

from collections.abc import Mapping
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional

from export_tools.kernels import fp8, nvfp4, nvfp4_linear
from export_tools.kernels.fp8 import Fp8
from export_tools.kernels.narrow import Placement
from export_tools.kernels.nvfp4_linear import Nvfp4Weights
from export_tools.kernels.routing import Routes
from export_tools.kernels.tiles import Tile, tile_for


class NarrowExperts(NamedTuple):
    up: Fp8 | Nvfp4Weights  # (routed, 2 * hidden, width): all gate rows, then all value rows
    down: Fp8 | Nvfp4Weights

    @classmethod
    def among(cls, weights: Mapping[str, Tensor]) -> Self | None:
        """From a block's `up_codes`, `down_scale` and so on, if it has them."""
        if "up_codes" not in weights:
            return None
        kind = Nvfp4Weights if "up_block_scales" in weights else Fp8
        up, down = ([weights[f"{name}_{key}"] for key in kind._fields] for name in cls._fields)
        return cls(kind(*up), kind(*down))

    def tiles(self) -> tuple[Tile, Tile]:
        name = "fp8" if isinstance(self.up, Fp8) else "nvfp4"
        return tile_for(f"{name}.up"), tile_for(f"{name}.down")


def apply_all(x: Tensor, experts: NarrowExperts) -> Tensor:
    """The plain definition: every expert's answer to every token, (experts, tokens, width)."""
    round_rows = fp8.round_rows if isinstance(experts.up, Fp8) else nvfp4.round_rows
    both = functional.linear(round_rows(x), experts.up.values().flatten(0, 1))
    gates, values = both.view(len(x), len(experts.up.codes), -1).chunk(2, dim=-1)
    hidden = round_rows((functional.silu(gates) * values).to(x.dtype))
    return (hidden.transpose(0, 1) @ experts.down.values().transpose(1, 2)).to(x.dtype)


def apply_chosen(x: Tensor, experts: NarrowExperts, routes: Routes) -> Tensor:
    """The kernels: the answer of each choice, at its row of `routes`."""
    up, down = experts.tiles()
    table = routes.tile_experts
    sort = Placement(places=routes.rows, capacity=(len(table) - 1) * up.rows)
    hidden = _multiply(x, sort, experts.up, up, table, x.dtype, gated=True)
    used = Placement(tile_experts=table, tile_rows=up.rows)
    return _multiply(hidden, used, experts.down, down, table, x.dtype, gated=False)


def _multiply(
    x: Tensor,
    placement: Placement,
    weight: Fp8 | Nvfp4Weights,
    tile: Tile,
    table: Tensor,
    dtype: torch.dtype,
    gated: bool,
) -> Tensor:
    if isinstance(weight, Fp8):
        return fp8.matmul(fp8.place_rows(x, placement), weight, tile, table, dtype, gated=gated)
    placed = nvfp4_linear.place_operand(x, placement)
    return nvfp4_linear.matmul(placed, weight, tile, table, dtype, gated=gated)
