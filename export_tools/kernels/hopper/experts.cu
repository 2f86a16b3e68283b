// A product of a mixture of experts, transposed: a tile is 256 of an expert's outputs by any
// multiple of 16 of its tokens, so tiles have little padding. The producer gathers the tokens.
// Tiles differ in size, so each block claims its next tile from an atomic counter.

constexpr int ROW_BYTES = INPUTS * VALUE_BYTES, STEPS = ROW_BYTES / LINE, ACROSS = OUTPUTS / 256;
constexpr int HALF_BYTES = 128 * LINE, STAGE_BYTES = 2 * HALF_BYTES + TILE_ROWS * LINE;
constexpr int UNITS = TILE_ROWS / 16, OUT_WIDTH = GATED ? OUTPUTS / 2 : OUTPUTS;
static_assert(STEPS > STAGES, "or the producer could overwrite scales that are still needed");

struct __align__(16) Tile { int row, rows, column, expert; };  // rows == 0 means no more tiles

struct Shared {
  u8 stages[STAGES][STAGE_BYTES];
  u8 transposed[2][2][16 * LINE];  // for each consumer, two buffers of 16 tokens by 64 outputs
  float scales[2][TILE_ROWS];  // of the tokens of two tiles
  Tile claimed[2], starting[STAGES];
  u64 barriers[2 * STAGES];
  int loads[1 + EXPERTS];  // tokens of the shared expert, then of each routed one
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

// Finds tiles by their numbers, which must increase. An expert's tokens are split evenly into
// tiles.
struct Cursor {
  int group = 0, first_piece = 0, first_row = 0;

  INLINE Tile seek(int tile, const int* loads) {
    int piece = tile / ACROSS, pieces;
    while (piece >= first_piece + (pieces = ceil_div(loads[group], TILE_ROWS)))
      first_piece += pieces, first_row += ceil_div(loads[group++], ALIGNMENT) * ALIGNMENT;
    piece -= first_piece;
    int units = ceil_div(loads[group], 16), start = units * piece / pieces * 16;
    int stop = min(loads[group], units * (piece + 1) / pieces * 16);
    return {first_row + start, stop - start, tile % ACROSS, group ? group - 1 : EXPERTS};
  }
};

INLINE void arrive_after_copies(u32 barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

INLINE void produce(Shared& shared, const u8* x, const float* x_scales, const int* sources,
                    const Map& weight, u32* counter) {
  Ring<STAGES> ring(shared.barriers);
  const int part = threadIdx.x % 8, thread_row = threadIdx.x / 8;
  const u32 place = 2 * HALF_BYTES + thread_row * LINE + (part ^ thread_row % 8) * 16;
  int tiles = 0;
  for (int group = threadIdx.x % 32; group <= EXPERTS; group += 32)
    tiles += ceil_div(shared.loads[group], TILE_ROWS) * ACROSS;
  tiles = __reduce_add_sync(WARP, tiles);

  Cursor cursor;
  for (int turn = 0;; turn ^= 1) {
    if (threadIdx.x == 0) {
      // Every block claims one number past the last tile. The last such claim wraps the counter to
      // zero.
      u32 number = atomicInc(counter, tiles + gridDim.x - 1);
      shared.claimed[turn] = number < tiles ? cursor.seek(number, shared.loads) : Tile{};
    }
    sync_barrier(1, 128);
    const Tile tile = shared.claimed[turn];
    u32 tokens[UNITS];
    UNROLL for (int unit = 0; unit < UNITS; unit++) {
      int row = tile.row + min(16 * unit + thread_row, tile.rows - 1);
      tokens[unit] = GATHER && 16 * unit < tile.rows ? __ldg(sources + row) : row;
    }
    ring.await_empty();
    if (threadIdx.x == 0) shared.starting[ring.slot] = tile;
    if (!tile.rows) break;
    UNROLL for (int unit = 0; unit < UNITS; unit++)
      if (FP8 && part == 0 && 16 * unit < tile.rows)
        asm volatile("cp.async.ca.shared.global [%0], [%1], 4;"
                     ::"r"(address(shared.scales[turn] + 16 * unit + thread_row)),
                     "l"(x_scales + tokens[unit]) : "memory");

    // A gated matrix's tensor map has each gate row and its value row side by side.
    const int weight_row = ((tile.expert * PARTS + PART) * ACROSS + tile.column) * (GATED ? 128 : 256);
    _Pragma("unroll 1") for (int step = 0; step < STEPS; step++) {
      if (step) ring.await_empty();
      const u32 stage = address(shared.stages[ring.slot]);
      if (threadIdx.x == 0) {
        const int depth = step * LINE / VALUE_BYTES;
        expect(ring.full(), 2 * HALF_BYTES);
        load(stage, ring.full(), weight, depth, weight_row);
        load(stage + HALF_BYTES, ring.full(), weight, GATED ? INPUTS + depth : depth,
             GATED ? weight_row : weight_row + 128);
      }
      const u8* column = x + step * LINE + 16 * part;
      UNROLL for (int unit = 0; unit < UNITS; unit++)
        if (16 * unit < tile.rows)
          asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16;"
                       ::"r"(stage + place + unit * 16 * LINE),
                       "l"(column + u64(tokens[unit]) * ROW_BYTES) : "memory");
      arrive_after_copies(ring.full());
      ring.advance();
    }
  }
  asm volatile("cp.async.wait_all;" ::: "memory");
  arrive(ring.full());
  if (threadIdx.x == 0) arrive(ring.full());
}

struct Consumer {
  Shared& shared;
  Ring<STAGES> ring;
  int number;
  const float* weight_scales;
  u8* out;
  int turn = 0, buffer = 0;

  // Stores 64 outputs of 16 tokens, transposed through shared memory: the accumulator has one
  // column per token.
  INLINE void store(const float (&values)[8], u8* to) {
    const int thread = threadIdx.x % 128, lane = thread % 32, token = lane / 16 * 8 + lane % 8;
    u8* transposed = shared.transposed[number][buffer ^= 1];
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};"
                 ::"r"(address(transposed) + token * LINE + ((thread / 32 * 2 + lane / 8 % 2) ^ lane % 8) * 16),
                 "r"(as_bfloat16(values[0], values[1])), "r"(as_bfloat16(values[2], values[3])),
                 "r"(as_bfloat16(values[4], values[5])), "r"(as_bfloat16(values[6], values[7]))
                 : "memory");
    sync_barrier(2 + number, 128);
    *(uint4*)to = *(uint4*)(transposed + thread / 8 * LINE + (thread % 8 ^ thread / 8 % 8) * 16);
  }

  template <int N> INLINE void run(const Tile& tile) {
    if constexpr (N > 16)
      if (tile.rows <= N - 16) return run<N - 16>(tile);

    const float weight_scale = FP8 ? __ldg(weight_scales + tile.expert) : 1;
    float first[N / 2], second[N / 2];  // if gated, the gates and the values
    clear(first), clear(second);
    u32 previous = 0;
    _Pragma("unroll 1") for (int step = 0; step < STEPS; step++) {
      ring.await_full();
      const u32 stage = address(shared.stages) + ring.slot * STAGE_BYTES;
      const u64 weights = matrix(stage + number * 64 * LINE), tokens = matrix(stage + 2 * HALF_BYTES);
      begin_products();
      UNROLL for (int k = 0; k < LINE; k += SLICE) {
        multiply(first, weights + k / 16, tokens + k / 16, 1);
        multiply(second, weights + (HALF_BYTES + k) / 16, tokens + k / 16, 1);
      }
      end_products();
      await_products<1>();
      if (step) release(previous);
      previous = ring.empty();
      ring.advance();
    }
    await_products<0>();
    pin(first), pin(second);
    release(previous);

    const int thread = threadIdx.x % 128, column = tile.column * (GATED ? 128 : 256) + 64 * number;
    u8* to = out + 2 * (u64(tile.row + thread / 8) * OUT_WIDTH + column + thread % 8 * 8);
    UNROLL for (int unit = 0; unit < N / 16; unit++, to += 2 * 16 * OUT_WIDTH) {
      float left[8], right[8];
      UNROLL for (int i = 0; i < 8; i++) {
        const int token = 16 * unit + i / 4 * 8 + thread % 4 * 2 + i % 2;
        const float scale = FP8 ? shared.scales[turn][token] * weight_scale : 1;
        left[i] = first[8 * unit + i] * (GATED ? 0.5f * scale : scale);
        right[i] = second[8 * unit + i] * scale;
        if (GATED) left[i] = silu_of_2x(left[i]) * right[i];
      }
      store(left, to);
      if (!GATED) store(right, to + 2 * 128);
    }
  }

  INLINE void run() {
    for (;; turn ^= 1) {
      ring.await_full();
      Tile tile = shared.starting[ring.slot];
      if (!(tile.rows = uniform(tile.rows))) return;
      run<TILE_ROWS>(tile);
    }
  }
};

// `loads` starts with the counter, which is zero.
extern "C" __global__ void __launch_bounds__(THREADS, 1) hopper_experts_kernel(
    const u8* factor_x, const float* x_scales, const int* sources, MAP factor_weight,
    const float* weight_scales, int* loads, u8* out) {
  Shared& shared = *(Shared*)shared_memory;
  if (threadIdx.x == 0) Ring<STAGES>(shared.barriers).start(1 + 128, 8);
  for (int group = threadIdx.x; group <= EXPERTS; group += THREADS) shared.loads[group] = loads[1 + group];
  __syncthreads();
  int warpgroup = uniform(threadIdx.x / 128);
  if (warpgroup == 0) {
    decrease_registers<56>();
    produce(shared, factor_x, x_scales, sources, factor_weight, (u32*)loads);
  } else {
    increase_registers<224>();
    Consumer{shared, Ring<STAGES>(shared.barriers), warpgroup - 1, weight_scales, out}.run();
  }
}
