// A linear layer in tiles of 128 tokens by COLUMNS outputs. Its epilogue adds a residual or applies
// the gate. With a head WIDTH, it rotates and norms the queries and keys, and splits the heads into
// three outputs.

constexpr int STEPS = ceil_div(INPUTS * VALUE_BYTES, LINE), ACROSS = ceil_div(OUTPUTS, COLUMNS);
constexpr int TOKEN_BYTES = 128 * LINE, STAGE_BYTES = TOKEN_BYTES + COLUMNS * LINE;
constexpr bool RAGGED = OUTPUTS % COLUMNS;

struct Shared {
  u8 stages[STAGES][STAGE_BYTES];
  u64 barriers[2 * STAGES];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

struct Tensors {
  const float *x_scales, *weight_scales, *bias, *angles, *query_scale, *key_scale;
  const u8* residual;
  u8 *out, *keys_values, *gates;
  int rows, band, positions;

  INLINE int tiles() const { return ceil_div(rows, 128) * ACROSS; }
  // The first column and row of a tile: bands of row tiles, column by column, for the L2 cache.
  INLINE int2 corner(int tile) const {
    int first = tile / (band * ACROSS) * band, height = min(ceil_div(rows, 128) - first, band);
    int within = tile - first * ACROSS;
    return {within / height * COLUMNS, (first + within % height) * 128};
  }
};

INLINE void produce(Shared& shared, const Map& x, const Map& weight, const Tensors& tensors) {
  Ring<STAGES> ring(shared.barriers);
  for (int tile = blockIdx.x; tile < tensors.tiles(); tile += gridDim.x) {
    const int2 corner = tensors.corner(tile);
    _Pragma("unroll 1") for (int depth = 0; depth < INPUTS; depth += LINE / VALUE_BYTES) {
      ring.await_empty();
      expect(ring.full(), STAGE_BYTES);
      load(address(shared.stages[ring.slot]), ring.full(), x, depth, corner.y);
      load(address(shared.stages[ring.slot]) + TOKEN_BYTES, ring.full(), weight, depth, corner.x);
      ring.advance();
    }
  }
}

// Row h of 32 columns of sums, as this thread's 8 adjacent values.
INLINE void round_part(const float* sums, int h, u32* pairs) {
  UNROLL for (int j = 0; j < 4; j++) pairs[j] = as_bfloat16(sums[4 * j + 2 * h], sums[4 * j + 2 * h + 1]);
  make_adjacent(pairs);
}

#if WIDTH
INLINE void store_head(float* sums, int head, int row, const Tensors& tensors) {
  constexpr int HIGH = WIDTH / 4;  // registers between the two channels of a rotary pair
  const int quarter = threadIdx.x % 4;
  if (head < HEADS + KEY_HEADS) {
    float inverse[2];
    UNROLL for (int h = 0; h < 2; h++) {
      const float2* angles = (const float2*)(tensors.angles + (row + 8 * h) % tensors.positions * WIDTH);
      float squares = 0;
      UNROLL for (int j = 0; j < WIDTH / 16; j++) {
        const float2 cos = __ldg(angles + 4 * j + quarter), sin = __ldg(angles + WIDTH / 4 + 4 * j + quarter);
        UNROLL for (int i = 0; i < 2; i++) {
          float &low = sums[4 * j + 2 * h + i], &high = sums[HIGH + 4 * j + 2 * h + i];
          const float c = i ? cos.y : cos.x, s = i ? sin.y : sin.x, rotated = low * c - high * s;
          high = high * c + low * s, low = rotated;
          squares = fmaf(low, low, fmaf(high, high, squares));
        }
      }
      inverse[h] = rsqrtf(quad_sum(squares) * (1.0f / WIDTH) + EPSILON);
    }
    UNROLL for (int j = 0; j < WIDTH / 8; j++) {
      const float2 scale = load_pair((head < HEADS ? tensors.query_scale : tensors.key_scale) + 8 * j + 2 * quarter);
      UNROLL for (int i = 0; i < 4; i++) sums[4 * j + i] *= inverse[i / 2] * (i % 2 ? scale.y : scale.x);
    }
  }
  constexpr int QUERIES_END = HEADS * WIDTH, VALUES_END = (HEADS + 2 * KEY_HEADS) * WIDTH;
  const int kind = (head >= HEADS) + (head >= HEADS + 2 * KEY_HEADS);
  u8* out = kind == 0 ? tensors.out : kind == 1 ? tensors.keys_values : tensors.gates;
  const int first = kind == 0 ? 0 : kind == 1 ? QUERIES_END : VALUES_END;
  const int stop = kind == 0 ? QUERIES_END : kind == 1 ? VALUES_END : OUTPUTS;
  UNROLL for (int h = 0; h < 2; h++) UNROLL for (int part = 0; part < WIDTH / 32; part++) {
    const int column = head * WIDTH + 32 * part + 8 * quarter;
    u32 pairs[4];
    round_part(sums + 16 * part, h, pairs);
    if (row + 8 * h < tensors.rows && column < stop)
      store_eight<2>(out, (row + 8 * h) * (stop - first) + column - first, pairs);
  }
}
#endif

// Columns alternate gate and value, so a thread has every fourth result.
INLINE void store_gated(const float (&total)[COLUMNS / 2], int row, int column, const Tensors& tensors) {
  UNROLL for (int h = 0; h < 2; h++) UNROLL for (int part = 0; part < COLUMNS / 64; part++) {
    u32 spaced[4];
    UNROLL for (int j = 0; j < 4; j++) {
      const float* sums = total + 32 * part + 8 * j + 2 * h;
      spaced[j] = as_bfloat16(silu_of_2x(0.5f * sums[0]) * sums[1], silu_of_2x(0.5f * sums[4]) * sums[5]);
    }
    make_adjacent(spaced);
    const u32 pairs[4] = {__byte_perm(spaced[0], spaced[1], 0x5410), __byte_perm(spaced[2], spaced[3], 0x5410),
                          __byte_perm(spaced[0], spaced[1], 0x7632), __byte_perm(spaced[2], spaced[3], 0x7632)};
    const int first = column / 2 + 32 * part + threadIdx.x % 4 * 8;
    if (row + 8 * h < tensors.rows && (!RAGGED || first < OUTPUTS / 2))
      store_eight<2>(tensors.out, (row + 8 * h) * (OUTPUTS / 2) + first, pairs);
  }
}

INLINE void store_plain(const float (&total)[COLUMNS / 2], int row, int column, const Tensors& tensors) {
  column += threadIdx.x % 4 * 8;
  uint4 residuals[2][COLUMNS / 32];
  UNROLL for (int h = 0; h < 2; h++) UNROLL for (int part = 0; ADD && part < COLUMNS / 32; part++) {
    const int own = RAGGED ? min(column + 32 * part, OUTPUTS - 8) : column + 32 * part;
    residuals[h][part] = __ldg((const uint4*)(tensors.residual + 2 * (u64(min(row + 8 * h, tensors.rows - 1)) * OUTPUTS + own)));
  }
  UNROLL for (int h = 0; h < 2; h++) UNROLL for (int part = 0; part < COLUMNS / 32; part++) {
    u32 pairs[4];
    round_part(total + 16 * part, h, pairs);
    const uint4& other = residuals[h][part];
    UNROLL for (int i = 0; ADD && i < 4; i++)
      asm("add.rn.bf16x2 %0, %0, %1;" : "+r"(pairs[i])
          : "r"(i == 0 ? other.x : i == 1 ? other.y : i == 2 ? other.z : other.w));
    if (row + 8 * h < tensors.rows && (!RAGGED || column + 32 * part < OUTPUTS))
      store_eight<2>(tensors.out, (row + 8 * h) * OUTPUTS + column + 32 * part, pairs);
  }
}

INLINE void consume(Shared& shared, int consumer, const Tensors& tensors) {
  Ring<STAGES> ring(shared.barriers);
  const int quarter = threadIdx.x % 4;
  for (int tile = blockIdx.x; tile < tensors.tiles(); tile += gridDim.x) {
    const int2 corner = tensors.corner(tile);
    const int row = corner.y + 64 * consumer + threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 4;
    const int last = tensors.rows - 1;
    float total[COLUMNS / 2], row_scale[2];
    clear(total);
    UNROLL for (int h = 0; h < 2; h++) {
      const int column = min(corner.x + 64 * quarter % COLUMNS, OUTPUTS - 1);
      if (ADD) prefetch(tensors.residual + 2 * (u64(min(row + 8 * h, last)) * OUTPUTS + column));
      if (FP8) row_scale[h] = __ldg(tensors.x_scales + min(row + 8 * h, last) * SCALE_STRIDE);
    }
    u32 previous = 0;
    _Pragma("unroll 1") for (int step = 0; step < STEPS; step++) {
      ring.await_full();
      const u32 stage = address(shared.stages) + ring.slot * STAGE_BYTES;
      const u64 tokens = matrix(stage + consumer * 64 * LINE), weights = matrix(stage + TOKEN_BYTES);
      begin_products();
      UNROLL for (int k = 0; k < LINE; k += SLICE) multiply(total, tokens + k / 16, weights + k / 16, 1);
      end_products();
      await_products<1>();
      if (step) release(previous);
      previous = ring.empty();
      ring.advance();
    }
    await_products<0>();
    pin(total);
    release(previous);

    UNROLL for (int j = 0; j < COLUMNS / 8; j++) {
      int column = corner.x + 8 * j + 2 * quarter;
      if (RAGGED) column = min(column, OUTPUTS - 2);
      const float2 scale = FP8 ? load_pair(tensors.weight_scales + column) : float2{};
      const float2 bias = BIASED ? load_pair(tensors.bias + column) : float2{};
      UNROLL for (int i = 0; i < 4; i++) {
        if (FP8) total[4 * j + i] *= row_scale[i / 2] * (i % 2 ? scale.y : scale.x);
        if (BIASED) total[4 * j + i] += i % 2 ? bias.y : bias.x;
      }
    }
    pin(total);
#if WIDTH
    UNROLL for (int head = 0; head < COLUMNS / WIDTH; head++)
      store_head(total + head * WIDTH / 2, corner.x / WIDTH + head, row, tensors);
#else
    if (GATE) store_gated(total, row, corner.x, tensors);
    else store_plain(total, row, corner.x, tensors);
#endif
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) hopper_matmul_kernel(
    MAP factor_x, const float* x_scales, MAP factor_weight, const float* weight_scales,
    const float* bias, const u8* residual, const float* angles, const float* query_scale,
    const float* key_scale, u8* out, u8* keys_values, u8* gates, int rows, int band, int positions) {
  Shared& shared = *(Shared*)shared_memory;
  const Tensors tensors{x_scales, weight_scales, bias, angles, query_scale, key_scale,
                        residual, out, keys_values, gates, rows, band, positions};
  if (threadIdx.x == 0) Ring<STAGES>(shared.barriers).start(1, 8);
  __syncthreads();
  int warpgroup = uniform(threadIdx.x / 128);
  if (warpgroup == 0) {
    decrease_registers<40>();
    if (threadIdx.x == 0) produce(shared, factor_x, factor_weight, tensors);
  } else {
    increase_registers<232>();
    consume(shared, warpgroup - 1, tensors);
  }
}
