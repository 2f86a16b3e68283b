// Attention with heads 128 wide. Each consumer takes 64 queries of one head, and a block's
// consumers share their keys. They start their products alternately, so that one's softmax overlaps
// the other's products, and also its own product with the previous block of values.

constexpr int CONSUMERS = THREADS / 128 - 1, WIDTH = 128, GROUP = HEADS / KEY_HEADS;
constexpr int QUERY_BYTES = 2 * 64 * LINE, KEY_BYTES = 2 * TILE_KEYS * LINE;
constexpr int SEQUENCES = BRANCHES * KEY_HEADS, RUNS = (QUERIES - LEAD) / RUN;
constexpr int RUN_TILES = ceil_div(ceil_div(RUN, 64) * GROUP, CONSUMERS);
constexpr int LEAD_TILES = ceil_div(ceil_div(LEAD, 64) * GROUP, CONSUMERS);
constexpr int TILES = SEQUENCES * (RUNS * RUN_TILES + LEAD_TILES);

struct Shared {
  u8 queries[CONSUMERS * QUERY_BYTES], blocks[STAGES][KEY_BYTES];  // keys and values alternate
  u64 query_barriers[2], barriers[2 * STAGES];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

struct Tile {
  int branch, key_head, first, stop, number, key_start, key_count;

  // Tiles with the most keys come first, and the tiles of one sequence are adjacent.
  INLINE Tile(int index, const int* padding) {
    int run = RUNS - index / (SEQUENCES * RUN_TILES), sequence;
    if (LEAD == 0 || run > 0) {
      sequence = index / RUN_TILES % SEQUENCES, number = index % RUN_TILES;
      first = LEAD + (run - 1) * RUN, stop = first + RUN;
    } else {
      constexpr int EACH = LEAD_TILES ? LEAD_TILES : 1;
      index -= RUNS * SEQUENCES * RUN_TILES;
      sequence = index / EACH, number = index % EACH, first = 0, stop = LEAD;
    }
    branch = sequence / KEY_HEADS, key_head = sequence % KEY_HEADS;
    int unused = PADDED ? padding[branch] : 0;
    key_start = branch * KEYS + unused, key_count = max(1, KEYS - QUERIES + stop - unused);
  }
  INLINE int head(int consumer) const {
    return key_head * GROUP + (number * CONSUMERS + consumer) % GROUP;
  }
  INLINE int query(int consumer) const { return first + (number * CONSUMERS + consumer) / GROUP * 64; }
};

// Successive rounds assign tiles to blocks in opposite orders, which balances long and short tiles.
INLINE int tile_in(int round) {
  bool back = round % 2 || (round + 1) * gridDim.x >= TILES;
  return round * gridDim.x + (back ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
}

INLINE void produce(Shared& shared, const Map& queries, const Map& keys_values, const int* padding) {
  Ring<1> query_ring(shared.query_barriers);
  Ring<STAGES> ring(shared.barriers);
  auto load_block = [&](int head, int row) {
    ring.await_empty();
    expect(ring.full(), KEY_BYTES);
    for (int half = 0; half < 2; half++)
      load(address(shared.blocks[ring.slot]) + half * KEY_BYTES / 2, ring.full(), keys_values,
           head * WIDTH + half * 64, row);
    ring.advance();
  };
  for (int round = 0; tile_in(round) < TILES; round++) {
    Tile tile(tile_in(round), padding);
    // Backwards, so that the only block that needs a mask comes first.
    int row = tile.key_start + (tile.key_count - 1) / TILE_KEYS * TILE_KEYS;
    load_block(tile.key_head, row);
    query_ring.await_empty();
    expect(query_ring.full(), CONSUMERS * QUERY_BYTES);
    for (int part = 0; part < 2 * CONSUMERS; part++)
      load(address(shared.queries) + part * QUERY_BYTES / 2, query_ring.full(), queries,
           tile.head(part / 2) * WIDTH + part % 2 * 64, tile.branch * QUERIES + tile.query(part / 2));
    query_ring.advance();
    for (; row > tile.key_start; row -= TILE_KEYS) {
      load_block(tile.key_head, row - TILE_KEYS);
      load_block(KEY_HEADS + tile.key_head, row);
    }
    load_block(KEY_HEADS + tile.key_head, row);
  }
}

// An online softmax in base 2, relative to each row's running maximum.
struct Softmax {
  float row_max[2], row_sum[2], decay[2];

  template <bool FIRST> INLINE void add(float (&scores)[TILE_KEYS / 2]) {
    UNROLL for (int h = 0; h < 2; h++) {
      float top = fmaxf(scores[2 * h], scores[2 * h + 1]), sum = 0;
      UNROLL for (int j = 1; j < TILE_KEYS / 8; j++)
        top = fmaxf(top, fmaxf(scores[4 * j + 2 * h], scores[4 * j + 2 * h + 1]));
      top = quad_max(top) * SCALE;
      if (!FIRST) top = fmaxf(top, row_max[h]), decay[h] = power_of_two(row_max[h] - top);
      UNROLL for (int i = 0; i < TILE_KEYS / 4; i++) {
        float& score = scores[i / 2 * 4 + 2 * h + i % 2];
        sum += score = power_of_two(fmaf(score, SCALE, -top));
      }
      row_max[h] = top, row_sum[h] = FIRST ? sum : fmaf(row_sum[h], decay[h], sum);
    }
  }
};

INLINE void consume(Shared& shared, int consumer, const int* padding, const u16* gates,
                    const float* out_scale, u8* out) {
  Ring<1> query_ring(shared.query_barriers);
  Ring<STAGES> ring(shared.barriers);
  const u32 query = address(shared.queries) + consumer * QUERY_BYTES, blocks = address(shared.blocks);
  const int quarter = threadIdx.x % 4, thread_row = threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 4;
  float total[WIDTH / 2], scores[TILE_KEYS / 2];
  u32 weights[TILE_KEYS / 4];

  auto take_turn = [&] { sync_barrier(1 + consumer, 256); };
  auto pass_turn = [&] {
    asm volatile("bar.arrive %0, 256;" ::"r"(1 + (consumer + 1) % CONSUMERS) : "memory");
  };
  // Each of these two starts a product with the next block, and returns the barrier that frees it.
  auto score = [&] {
    u64 left = matrix(query), right = matrix(blocks + ring.slot * KEY_BYTES);
    u32 done = ring.empty();
    begin_products();
    UNROLL for (int k = 0; k < 8; k++)
      multiply(scores, left + (k / 4 * QUERY_BYTES / 2 + k % 4 * SLICE) / 16,
               right + (k / 4 * KEY_BYTES / 2 + k % 4 * SLICE) / 16, k > 0);
    end_products();
    ring.advance();
    return done;
  };
  auto multiply_values = [&] {
    u64 right = matrix(blocks + ring.slot * KEY_BYTES, KEY_BYTES / 2);
    u32 done = ring.empty();
    ring.await_full();
    pin(total);
    begin_products();
    UNROLL for (int k = 0; k < TILE_KEYS / 16; k++) multiply(total, weights + 4 * k, right + k * LINE, 1);
    end_products();
    ring.advance();
    return done;
  };
  auto round_weights = [&] {
    UNROLL for (int i = 0; i < TILE_KEYS / 4; i++) weights[i] = as_bfloat16(scores[2 * i], scores[2 * i + 1]);
    pin(weights);
  };

  if (consumer == CONSUMERS - 1) pass_turn();
  for (int round = 0; tile_in(round) < TILES; round++) {
    Tile tile(tile_in(round), padding);
    const int whole_blocks = uniform((tile.key_count - 1) / TILE_KEYS), head = tile.head(consumer);
    const int row = tile.branch * QUERIES + tile.query(consumer) + thread_row;
    const int rows_left = tile.stop - tile.query(consumer) - thread_row;
    Softmax softmax;

    query_ring.await_full();
    ring.await_full();
    take_turn();
    u32 keys_done = score();
    pass_turn();
    await_products<0>();
    pin(scores);
    release(keys_done);
    const int valid_keys = tile.key_count - whole_blocks * TILE_KEYS - 2 * quarter;
    UNROLL for (int i = 0; i < TILE_KEYS / 2; i++)
      if (i / 4 * 8 + i % 2 >= valid_keys) scores[i] = __int_as_float(0xFF800000);
    softmax.add<true>(scores);
    round_weights();
    clear(total);

    _Pragma("unroll 1") for (int block = 0; block < whole_blocks; block++) {
      ring.await_full();
      take_turn();
      keys_done = score();
      u32 values_done = multiply_values();
      pass_turn();
      await_products<1>();
      pin(scores);
      release(keys_done);
      softmax.add<false>(scores);
      pin(scores);
      await_products<0>();
      pin(total);
      release(values_done);
      UNROLL for (int i = 0; i < WIDTH / 2; i++) total[i] *= softmax.decay[i / 2 % 2];
      pin(total);
      round_weights();
    }
    release(query_ring.empty());
    query_ring.advance();
    u32 values_done = multiply_values();
    float factor[2];
    UNROLL for (int h = 0; h < 2; h++) {
      float divisor = quad_sum(softmax.row_sum[h]) * (PACKED ? *out_scale : 1);
      if (GATE_STRIDE && 8 * h < rows_left)
        divisor *= 1 + __expf(-__uint_as_float(gates[(row + 8 * h) * GATE_STRIDE + head] << 16));
      factor[h] = __fdividef(1, divisor);
    }
    await_products<0>();
    pin(total);
    release(values_done);

    UNROLL for (int h = 0; h < 2; h++) UNROLL for (int part = 0; part < WIDTH / 32; part++) {
      u32 pairs[4];
      UNROLL for (int j = 0; j < 4; j++) {
        const float* pair = total + 16 * part + 4 * j + 2 * h;
        float low = pair[0] * factor[h], high = pair[1] * factor[h];
        pairs[j] = PACKED ? as_e4m3(low, high) : as_bfloat16(low, high);
      }
      make_adjacent(pairs);
      u32 offset = ((row + 8 * h) * HEADS + head) * WIDTH + 32 * part + 8 * quarter;
      if (8 * h < rows_left) store_eight<PACKED ? 1 : 2>(out, offset, pairs);
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) hopper_attention_kernel(
    MAP queries, MAP keys_values, const int* padding, const u16* gates, const float* out_scale, u8* out) {
  Shared& shared = *(Shared*)shared_memory;
  if (threadIdx.x == 0) {
    Ring<1>(shared.query_barriers).start(1, 4 * CONSUMERS);
    Ring<STAGES>(shared.barriers).start(1, 4 * CONSUMERS);
  }
  __syncthreads();
  int warpgroup = uniform(threadIdx.x / 128);
  if (warpgroup == 0) {
    decrease_registers<CONSUMERS == 2 ? 40 : 32>();
    if (threadIdx.x == 0) produce(shared, queries, keys_values, padding);
  } else {
    increase_registers<CONSUMERS == 2 ? 232 : 160>();
    consume(shared, warpgroup - 1, padding, gates, out_scale, out);
  }
}
