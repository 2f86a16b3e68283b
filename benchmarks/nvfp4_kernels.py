"""Times the NVFP4 kernels on this GPU, each beside the obvious way to the same result.

    python benchmarks/nvfp4_kernels.py

Figures are medians in microseconds, of graph replays with the L2 cache flushed before each.
"""

import torch
from torch.nn import functional
from triton.testing import do_bench

from export_tools.kernels import block_scaled, nvfp4, nvfp4_linear
from export_tools.kernels.launch import kernels_for
from export_tools.kernels.linear import matmul
from export_tools.kernels.norm import Norm, enter_block
from export_tools.kernels.routing import Routes
from export_tools.kernels.tiles import tile_for
from export_tools.targets.target import Target, local_chip

HALF = torch.bfloat16
DUAL_SHAPES = [(7168, 128, 16384), (4096, 128, 7168), (7168, 128, 2048)]
UNPACKED_SHAPES = [(8192, 8192), (25600, 8192), (8192, 25600)]
EXPERTS, WIDTH, HIDDEN = 128, 3072, 1280
TILES_AN_EXPERT = {"later step": 1, "encoder": 3, "decoder": 5}  # of 128 rows, on DROID


def random(*shape):
    return torch.randn(shape, dtype=HALF, device="cuda")


def microseconds(operation):
    operation()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        operation()
    return 1000 * do_bench(graph.replay, warmup=10, rep=60, return_mode="median")


def matrices(count, outputs, inputs):
    one = nvfp4.pack(random(1, outputs, inputs) * inputs**-0.5, (-2, -1))
    return nvfp4.Nvfp4(*(field.repeat(count, 1, 1) for field in one))


def dual(m, n, k):
    x, packed = nvfp4.pack_rows(random(m, k)), matrices(1, 2 * n, k)
    weight = nvfp4.Nvfp4Weights.of(packed)

    def unpacked():
        gates, values = (nvfp4.unpack(x, HALF) @ nvfp4.unpack(packed, HALF)[0].T).chunk(2, dim=-1)
        return functional.silu(gates) * values

    fused = microseconds(lambda: nvfp4_linear.dual_linear(x, weight, HALF))
    print(f"dual {m}x{n}x{k}: {fused:.0f}; unpacked, then cuBLAS {microseconds(unpacked):.0f}")


def grouped(name, tiles):
    packed, tile = matrices(EXPERTS, 2 * HIDDEN, WIDTH), tile_for("nvfp4.up")
    weight, x = nvfp4.Nvfp4Weights.of(packed), random(EXPERTS * tiles * 128, WIDTH)

    owners = torch.arange(EXPERTS).repeat_interleave(tiles * 128 // tile.rows).tolist()
    tables = ([len(owners), *owners], range(len(x)), [0, 0, *[tiles * 128] * EXPERTS])
    routes = Routes(x, x, *(torch.tensor(t).int().cuda() for t in tables), tile.rows)
    multiply, placed = nvfp4_linear.matmul, nvfp4.place_decoded_rows(x)
    if block_scaled.has_block_scaled_cores():
        multiply, placed = block_scaled.matmul, nvfp4.pack_rows(x)
    fused = microseconds(lambda: multiply(placed, weight, tile, routes, HALF, gated=True))
    wide = tile_for("experts.up")
    unpacked = microseconds(
        lambda: matmul(x, nvfp4.unpack(packed, HALF), wide, HALF, gate="silu", routes=routes)
    )
    print(
        f"grouped dual, {name}, {EXPERTS} of {tiles * 128}x{HIDDEN}x{WIDTH}: {fused:.0f}; "
        f"unpacked, then our bfloat16 kernel {unpacked:.0f}"
    )


def unpack(rows, columns):
    x = random(rows, columns)
    packed = nvfp4.pack_rows(x)._replace(scale=torch.full((1, 1), 317.224, device="cuda"))
    time = microseconds(lambda: nvfp4.unpack(packed, HALF))
    rate = (packed.codes.nbytes + packed.block_scales.nbytes + x.nbytes) / time / 1e3
    copy = 2 * x.nbytes / (1000 * do_bench(x.clone, return_mode="median")) / 1e3
    print(f"unpack {rows}x{columns}: {time:.0f}, {rate:.0f} GB/s, {rate / copy:.0%} of a copy's")


def modulation(tokens=8744):
    x, table, scale = random(tokens, WIDTH), random(tokens // 4, 2 * WIDTH), random(WIDTH).float()
    rows = torch.arange(tokens, dtype=torch.int32, device="cuda") // 4
    fused = microseconds(lambda: nvfp4.modulate_pack(x, table, rows))
    apart = microseconds(
        lambda: nvfp4.pack_rows(enter_block(x, Norm(scale, 1e-6, (table, rows)))[0])
    )
    print(f"modulate and pack {tokens}x{WIDTH}: {fused:.0f}; enter_block, then pack {apart:.0f}")


def main():
    print(torch.cuda.get_device_name())
    with kernels_for(Target.of(local_chip())):
        for shape in DUAL_SHAPES:
            dual(*shape)
        for case in TILES_AN_EXPERT.items():
            grouped(*case)
        for shape in UNPACKED_SHAPES:
            unpack(*shape)
        modulation()


if __name__ == "__main__":
    main()
