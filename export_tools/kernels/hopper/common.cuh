// Code shared by Hopper's kernels. Blocks are persistent: each loops over tiles. The first
// warpgroup, the producer, fills ring buffers in shared memory. The others, the consumers, multiply
// from them.
//
// A warpgroup's accumulator is 64 rows by N columns. Thread t of warp w holds d[4 j + 2 h + i] for
// row 16 w + 8 h + t / 4 and column 8 j + 2 (t % 4) + i. Four neighbouring threads are a quad.

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
struct __align__(64) Map { u8 bytes[128]; };

#define INLINE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define MAP const __grid_constant__ Map

#if FACTOR_TYPE == 0
#define FACTORS "k16.f32.bf16.bf16"
#elif FACTOR_TYPE == 1
#define FACTORS "k16.f32.f16.f16"
#else
#define FACTORS "k32.f32.e4m3.e4m3"
#endif
#if FACTOR_TYPE == 2
#define UNTRANSPOSED ""
#else
#define UNTRANSPOSED ", 0, 0"
#endif

constexpr bool FP8 = FACTOR_TYPE == 2;
constexpr int VALUE_BYTES = FP8 ? 1 : 2;
constexpr int LINE = 128;  // bytes of a row in shared memory; its 16-byte parts are swizzled
constexpr int SLICE = 32;  // bytes of a row that one instruction multiplies
constexpr u32 WARP = 0xFFFFFFFF;

extern __shared__ __align__(1024) u8 shared_memory[];

__host__ __device__ constexpr int ceil_div(int count, int size) { return (count + size - 1) / size; }
INLINE u32 address(const void* pointer) { return __cvta_generic_to_shared(pointer); }
// Tells the compiler that the value is uniform across the warp.
INLINE int uniform(int value) { return __shfl_sync(WARP, value, 0); }

template <int COUNT> INLINE void decrease_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}
template <int COUNT> INLINE void increase_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}

INLINE void sync_barrier(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}
INLINE void arrive(u32 barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}
INLINE void release(u32 barrier) {
  if (threadIdx.x % 32 == 0) arrive(barrier);
}
INLINE void expect(u32 barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}
INLINE void await(u32 barrier, u32 phase) {
  asm volatile("{ .reg .pred p; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1;"
               "@!p bra AGAIN; }" ::"r"(barrier), "r"(phase) : "memory");
}

// One thread's position in a ring buffer. Each slot has a "full" and an "empty" barrier.
template <int SLOTS> struct Ring {
  u32 barriers, slot = 0, phase = 0;

  INLINE Ring(u64 (&memory)[2 * SLOTS]) : barriers(address(memory)) {}
  INLINE void start(int writers, int reading_warps) const {
    for (int index = 0; index < 2 * SLOTS; index++)
      asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barriers + 8 * index),
                   "r"(index < SLOTS ? writers : reading_warps) : "memory");
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  }
  INLINE u32 full() const { return barriers + 8 * slot; }
  INLINE u32 empty() const { return barriers + 8 * (SLOTS + slot); }
  INLINE void await_full() const { await(full(), phase); }
  INLINE void await_empty() const { await(empty(), phase ^ 1); }
  INLINE void advance() {
    if (++slot == SLOTS) slot = 0, phase ^= 1;
  }
};

// Copies of a block by the tensor memory accelerator. Coordinates are innermost first.
#define LOAD(AXES) "cp.async.bulk.tensor." AXES ".shared::cluster.global.mbarrier::complete_tx::bytes"
INLINE void load(u32 to, u32 barrier, const Map& map, int a, int b) {
  asm volatile(LOAD("2d") " [%0], [%1, {%3, %4}], [%2];"
               ::"r"(to), "l"(&map), "r"(barrier), "r"(a), "r"(b) : "memory");
}
INLINE void load(u32 to, u32 barrier, const Map& map, int a, int b, int c) {
  asm volatile(LOAD("3d") " [%0], [%1, {%3, %4, %5}], [%2];"
               ::"r"(to), "l"(&map), "r"(barrier), "r"(a), "r"(b), "r"(c) : "memory");
}
INLINE void load(u32 to, u32 barrier, const Map& map, int a, int b, int c, int d) {
  asm volatile(LOAD("4d") " [%0], [%1, {%3, %4, %5, %6}], [%2];"
               ::"r"(to), "l"(&map), "r"(barrier), "r"(a), "r"(b), "r"(c), "r"(d) : "memory");
}

// The `wgmma` descriptor of a matrix in shared memory. A transposed operand that is wider than a
// line continues `continued` bytes further on.
INLINE u64 matrix(u32 start, u32 continued = 16) {
  return (start >> 4 | continued >> 4 << 16) | u64(8 * LINE >> 4) << 32 | u64(1) << 62;
}
INLINE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void end_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int STILL_RUNNING> INLINE void await_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(STILL_RUNNING) : "memory");
}
// Keeps the compiler from moving arithmetic on these registers past this point.
template <int COUNT> INLINE void pin(float (&values)[COUNT]) {
  UNROLL for (int i = 0; i < COUNT; i++) asm volatile("" : "+f"(values[i])::"memory");
}

template <int COUNT> INLINE void pin(u32 (&values)[COUNT]) {
  UNROLL for (int i = 0; i < COUNT; i++) asm volatile("" : "+r"(values[i])::"memory");
}
template <int COUNT> INLINE void clear(float (&values)[COUNT]) {
  UNROLL for (int i = 0; i < COUNT; i++) values[i] = 0;
  pin(values);
}
// Volatile loads, because hoisting them out of the loop over tiles would cost registers.
INLINE float2 load_pair(const float* at) {
  float2 pair;
  asm volatile("ld.global.nc.v2.f32 {%0, %1}, [%2];" : "=f"(pair.x), "=f"(pair.y) : "l"(at));
  return pair;
}

INLINE uint4 load_eight(const u8* at) {
  uint4 x;
  asm volatile("ld.global.nc.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(x.x), "=r"(x.y), "=r"(x.z), "=r"(x.w) : "l"(at));
  return x;
}
INLINE void prefetch(const u8* at) { asm volatile("prefetch.global.L2 [%0];" ::"l"(at)); }

INLINE u32 as_bfloat16(float low, float high) {
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}
INLINE u32 as_float16(float low, float high) {
  u32 pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}
INLINE u32 as_e4m3(float low, float high) {
  u16 pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  return pair;
}
INLINE float power_of_two(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
// silu(2 x), with one special-function instruction instead of two.
INLINE float silu_of_2x(float x) {
  float tanh;
  asm("tanh.approx.f32 %0, %1;" : "=f"(tanh) : "f"(x));
  return fmaf(x, tanh, x);
}

INLINE float quad_sum(float x) {
  x += __shfl_xor_sync(WARP, x, 1);
  return x + __shfl_xor_sync(WARP, x, 2);
}
INLINE float quad_max(float x) {
  x = fmaxf(x, __shfl_xor_sync(WARP, x, 1));
  return fmaxf(x, __shfl_xor_sync(WARP, x, 2));
}
INLINE void exchange(u32& first, u32& second, int partner) {
  bool upper = threadIdx.x & partner;
  u32 received = __shfl_xor_sync(WARP, upper ? first : second, partner);
  first = upper ? received : first, second = upper ? second : received;
}
// Shuffles within a quad, so that each thread holds 8 adjacent columns of 32 and stores fill whole
// memory sectors.
INLINE void make_adjacent(u32* pairs) {
  exchange(pairs[0], pairs[1], 1), exchange(pairs[2], pairs[3], 1);
  exchange(pairs[0], pairs[2], 2), exchange(pairs[1], pairs[3], 2);
}
// Stores four pairs as 8 adjacent values of BYTES each, starting at element `index` of `tensor`.
template <int BYTES> INLINE void store_eight(u8* tensor, u32 index, const u32* pairs) {
  if (BYTES == 1)
    *(uint2*)(tensor + index) = {pairs[0] | pairs[1] << 16, pairs[2] | pairs[3] << 16};
  else
    *(uint4*)(tensor + 2 * u64(index)) = {pairs[0], pairs[1], pairs[2], pairs[3]};
}
