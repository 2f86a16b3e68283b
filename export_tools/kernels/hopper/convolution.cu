// The VAE's causal 3 x 3 x 3 convolution, with the norm and SiLU that follow it. A tile is a patch
// of one frame. The patch is loaded with one extra row above and below, and serves the three
// vertical taps: each starts one row further down. TMA fills pixels outside the frame with zeros.
//
// A consumer has one or two blocks of 64 pixels by COLUMNS channels: TALL by WIDE.
//
// FP8 tensor cores truncate the accumulator's low bits, so a long sum comes out too small. With
// SPLIT_SUM, each of the three frames is summed separately, and the three sums are added in
// float32.

constexpr int BLOCKS = TALL * WIDE, SPAN = WIDE * COLUMNS, PATCH_HEIGHT = 128 * TALL / PATCH_WIDTH;
constexpr int PATCH_BYTES = (PATCH_HEIGHT + 2) * PATCH_WIDTH * LINE, WEIGHT_BYTES = SPAN * LINE;
constexpr int LINES = INPUTS * VALUE_BYTES / LINE, LAST_SLICES = INPUTS * VALUE_BYTES % LINE / SLICE;
constexpr int ACROSS = OUTPUTS / SPAN, IN_A_ROW = ceil_div(WIDTH, PATCH_WIDTH);
constexpr int IN_A_FRAME = ACROSS * IN_A_ROW * ceil_div(HEIGHT, PATCH_HEIGHT);
static_assert(!NORM || ACROSS == 1, "the norm needs all channels of a pixel");
static_assert(!SPLIT_SUM || BLOCKS == 1, "a second block would not fit in the registers");

struct Shared {
  u8 patches[PATCHES][PATCH_BYTES], weights[STAGES][WEIGHT_BYTES];
  u64 patch_barriers[2 * PATCHES], barriers[2 * STAGES];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

struct Tile {
  int frame, y, x, column, first_tap;  // taps on the zero frames before a clip are skipped

  INLINE Tile(int index, int frames) {
    int patch = index % IN_A_FRAME / ACROSS;
    frame = frames - 1 - index / IN_A_FRAME;  // the first frames have fewer taps and run last
    y = patch / IN_A_ROW * PATCH_HEIGHT, x = patch % IN_A_ROW * PATCH_WIDTH;
    column = index % ACROSS * SPAN, first_tap = PAST ? 0 : max(0, 2 - frame);
  }
};

INLINE void produce(Shared& shared, const Map& x, const Map& past, const Map& weight, int frames) {
  Ring<PATCHES> patches(shared.patch_barriers);
  Ring<STAGES> ring(shared.barriers);
  for (int index = blockIdx.x; index < frames * IN_A_FRAME; index += gridDim.x) {
    Tile tile(index, frames);
    for (int dt = tile.first_tap; dt < 3; dt++) {
      const int frame = tile.frame + dt - 2;
      for (int depth = 0; depth < INPUTS; depth += LINE / VALUE_BYTES) {
        _Pragma("unroll 1") for (int dx = 0; dx < 3; dx++) {
          patches.await_empty();
          expect(patches.full(), PATCH_BYTES);
          load(address(shared.patches[patches.slot]), patches.full(), frame < 0 ? past : x, depth,
               tile.x + dx - 1, tile.y - 1, frame < 0 ? frame + 2 : frame);
          patches.advance();
          for (int dy = 0; dy < 3; dy++) {
            ring.await_empty();
            expect(ring.full(), WEIGHT_BYTES);
            for (int block = 0; block < WIDE; block++)
              load(address(shared.weights[ring.slot]) + block * COLUMNS * LINE, ring.full(), weight,
                   depth, 9 * dt + 3 * dy + dx, tile.column + block * COLUMNS);
            ring.advance();
          }
        }
      }
    }
  }
}

struct Sums {
  Shared& shared;
  Ring<PATCHES> patches;
  Ring<STAGES> ring;
  int consumer;
  bool started;
  u32 previous_patch, previous_weights;  // barriers that free the last products' operands

  // The nine taps of one frame, for one line of channels.
  template <int SLICES> INLINE void add(float (&total)[BLOCKS][COLUMNS / 2]) {
    _Pragma("unroll 1") for (int dx = 0; dx < 3; dx++) {
      patches.await_full();
      const u32 patch = address(shared.patches) + patches.slot * PATCH_BYTES;
      UNROLL for (int dy = 0; dy < 3; dy++) {
        ring.await_full();
        const u64 pixels = matrix(patch + (consumer * TALL * 64 + dy * PATCH_WIDTH) * LINE);
        const u64 weights = matrix(address(shared.weights) + ring.slot * WEIGHT_BYTES);
        begin_products();
        UNROLL for (int k = 0; k < SLICES * SLICE; k += SLICE) UNROLL for (int b = 0; b < BLOCKS; b++)
          multiply(total[b], pixels + (b % TALL * 64 * LINE + k) / 16,
                   weights + (b % WIDE * COLUMNS * LINE + k) / 16, 1);
        end_products();
        await_products<1>();
        if (started) release(previous_weights);
        if (started && dy == 0) release(previous_patch);
        started = true, previous_weights = ring.empty();
        ring.advance();
      }
      previous_patch = patches.empty();
      patches.advance();
    }
  }
};

INLINE float2 to_float2(u32 pair) {
  float2 values;
  asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2; cvt.f32.f16 %0, low; cvt.f32.f16 %1, high; }"
      : "=f"(values.x), "=f"(values.y) : "r"(pair));
  return values;
}

struct Tensors {
  const float *x_scale, *weight_scales, *bias, *norm_scale, *normed_scale;
  const u8* residual;
  u8 *out, *normed;
};

INLINE void consume(Shared& shared, int consumer, const Tensors& tensors, int frames) {
  Sums sums{shared, Ring<PATCHES>(shared.patch_barriers), Ring<STAGES>(shared.barriers), consumer};
  const int quarter = threadIdx.x % 4;
  const int thread_pixel = consumer * TALL * 64 + threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 4;
  for (int index = blockIdx.x; index < frames * IN_A_FRAME; index += gridDim.x) {
    Tile tile(index, frames);
    // Where row h of block b starts in a result, or -1 outside the frame.
    auto start_of = [&](int b, int h) {
      const int pixel = thread_pixel + b % TALL * 64 + 8 * h;
      const int y = tile.y + pixel / PATCH_WIDTH, x = tile.x + pixel % PATCH_WIDTH;
      const int offset = ((tile.frame * HEIGHT + y) * WIDTH + x) * OUTPUTS + tile.column + b % WIDE * COLUMNS;
      return y < HEIGHT && x < WIDTH ? offset : -1;
    };

    float total[BLOCKS][COLUMNS / 2];
    UNROLL for (int b = 0; b < BLOCKS; b++) clear(total[b]);
    float frame_sums[COLUMNS / 2] = {};
    sums.started = false;
    _Pragma("unroll 1") for (int dt = tile.first_tap; dt < 3; dt++) {
      UNROLL for (int row = 0; row < 2 * BLOCKS; row++)
        if (ADD && dt == 2)
          prefetch(tensors.residual + 2 * u64(max(0, start_of(row / 2, row % 2)) + min(64 * quarter, COLUMNS - 1)));
      _Pragma("unroll 1") for (int line = 0; line < LINES; line++) sums.add<LINE / SLICE>(total);
      if constexpr (LAST_SLICES > 0) sums.add<LAST_SLICES>(total);
      if (SPLIT_SUM) {
        await_products<0>();
        pin(total[0]);
        UNROLL for (int i = 0; i < COLUMNS / 2; i++) frame_sums[i] += total[0][i];
        clear(total[0]);
      }
    }
    await_products<0>();
    UNROLL for (int b = 0; b < BLOCKS; b++) pin(total[b]);
    UNROLL for (int i = 0; SPLIT_SUM && i < COLUMNS / 2; i++) total[0][i] = frame_sums[i];
    release(sums.previous_weights), release(sums.previous_patch);

    // Recomputes the tile, so that only the accumulators occupy registers during the loop.
    asm volatile("" : "+r"(index));
    tile = Tile(index, frames);
    // Rounded to float16 before the residual is added, as in LeRobot.
    u32 values[BLOCKS][2][COLUMNS / 8];
    const float x_scale = FP8 ? __ldg(tensors.x_scale) : 1;
    UNROLL for (int j = 0; j < COLUMNS / 8; j++) UNROLL for (int b = 0; b < BLOCKS; b++) {
      const int channel = tile.column + b % WIDE * COLUMNS + 8 * j + 2 * quarter;
      const float2 bias = load_pair(tensors.bias + channel);
      const float2 scale = FP8 ? load_pair(tensors.weight_scales + channel) : float2{1, 1};
      UNROLL for (int h = 0; h < 2; h++)
        values[b][h][j] = as_float16(fmaf(total[b][4 * j + 2 * h], scale.x * x_scale, bias.x),
                                     fmaf(total[b][4 * j + 2 * h + 1], scale.y * x_scale, bias.y));
    }
    UNROLL for (int b = 0; b < BLOCKS; b++) pin(values[b][0]), pin(values[b][1]);
    uint4 residuals[BLOCKS][2][COLUMNS / 32];
    UNROLL for (int b = 0; b < BLOCKS; b++) UNROLL for (int h = 0; h < 2; h++)
      UNROLL for (int part = 0; ADD && part < COLUMNS / 32; part++)
        residuals[b][h][part] = load_eight(
            tensors.residual + 2 * u64(max(0, start_of(b, h))) + 64 * part + 16 * quarter);

    float squares[TALL][2] = {};
    UNROLL for (int b = 0; b < BLOCKS; b++) UNROLL for (int h = 0; h < 2; h++)
      UNROLL for (int part = 0; part < COLUMNS / 32; part++) {
        u32* pairs = values[b][h] + 4 * part;
        make_adjacent(pairs);
        const uint4& other = residuals[b][h][part];
        UNROLL for (int i = 0; i < 4; i++) {
          if (ADD)
            asm("add.rn.f16x2 %0, %0, %1;" : "+r"(pairs[i])
                : "r"(i == 0 ? other.x : i == 1 ? other.y : i == 2 ? other.z : other.w));
          const float2 pair = to_float2(pairs[i]);
          squares[b % TALL][h] = fmaf(pair.x, pair.x, fmaf(pair.y, pair.y, squares[b % TALL][h]));
        }
        if (KEEP && start_of(b, h) >= 0)
          store_eight<2>(tensors.out, start_of(b, h) + 32 * part + 8 * quarter, pairs);
      }
    if (!NORM) continue;

    const float to_codes = PACKED ? __fdividef(1, __ldg(tensors.normed_scale)) : 1;
    float halved[TALL][2];  // half of each pixel's inverse RMS
    UNROLL for (int b = 0; b < TALL; b++) UNROLL for (int h = 0; h < 2; h++)
      halved[b][h] = 0.5f * rsqrtf(quad_sum(squares[b][h]) * (1.0f / OUTPUTS) + EPSILON);
    UNROLL for (int part = 0; part < COLUMNS / 32; part++) UNROLL for (int b = 0; b < BLOCKS; b++)
      UNROLL for (int h = 0; h < 2; h++) {
        const int channel = 32 * part + 8 * quarter;
        u32 pairs[4];
        UNROLL for (int i = 0; i < 4; i++) {
          u32 stored = values[b][h][4 * part + i];
          asm volatile("" : "+r"(stored));  // converts again, to save registers
          const float2 pair = to_float2(stored);
          const float2 scale = load_pair(tensors.norm_scale + b % WIDE * COLUMNS + channel + 2 * i);
          const float low = silu_of_2x(pair.x * halved[b % TALL][h] * scale.x);
          const float high = silu_of_2x(pair.y * halved[b % TALL][h] * scale.y);
          pairs[i] = PACKED ? as_e4m3(low * to_codes, high * to_codes) : as_float16(low, high);
        }
        if (start_of(b, h) >= 0)
          store_eight<PACKED ? 1 : 2>(tensors.normed, start_of(b, h) + channel, pairs);
      }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) hopper_convolution_kernel(
    MAP x, MAP past, const float* x_scale, MAP factor_weight, const float* weight_scales,
    const float* bias, const u8* residual, const float* norm_scale, const float* normed_scale,
    u8* out, u8* normed, int frames) {
  Shared& shared = *(Shared*)shared_memory;
  if (threadIdx.x == 0) {
    Ring<PATCHES>(shared.patch_barriers).start(1, 8);
    Ring<STAGES>(shared.barriers).start(1, 8);
  }
  __syncthreads();
  int warpgroup = uniform(threadIdx.x / 128);
  if (warpgroup == 0) {
    decrease_registers<24>();
    if (threadIdx.x == 0) produce(shared, x, past, factor_weight, frames);
  } else {
    increase_registers<240>();
    consume(shared, warpgroup - 1,
            {x_scale, weight_scales, bias, norm_scale, normed_scale, residual, out, normed}, frames);
  }
}
