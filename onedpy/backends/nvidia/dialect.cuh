// The portable kernels' dialect, in CUDA C++. NVRTC has no headers, so conversions are PTX.

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef long long i64;
typedef uint2 u32x2;
typedef uint4 u32x4;

#define as_float __uint_as_float
#define as_uint __float_as_uint
#define as_double(bits) __longlong_as_double((i64)(bits))
#define as_ulong(x) ((u64)__double_as_longlong(x))

#define KERNEL(name) extern "C" __global__ void __launch_bounds__(THREADS) name
// Unless it is told that two blocks will do, ptxas saves registers by issuing loads one at a time.
#define DEEP_KERNEL(name) extern "C" __global__ void __launch_bounds__(THREADS, 2) name
#define FUNCTION static __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define GLOBAL
#define SHARED __shared__
#define SHARED_POINTER
#define THREAD_ID threadIdx.x
#define BLOCK_ID blockIdx.x
#define BARRIER() __syncthreads()
// A narrow kernel takes only the low half of each size. Given whole ones, ptxas 13.0 compiles the
// minimum of two truncated parameters into a register whose upper 16 bits are stale.
#define SIZE index_t
#define PREFETCH(address) asm volatile("prefetch.global.L2 [%0];" ::"l"(address))
#define WAVE 32
#define SHUFFLE_XOR(value, lanes) __shfl_xor_sync(0xffffffffu, value, lanes)

#if __CUDA_ARCH__ >= 900
// Programmatic dependent launch: a grid may start while the one before it still runs, and must not
// write global memory, or rely on what it reads there, until `await_previous_grid` returns.
FUNCTION void await_previous_grid() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
// Without the early trigger, the next grid starts when all of this one's blocks have ended.
FUNCTION void launch_dependent_grids() {
  if (EARLY_TRIGGER) asm volatile("griddepcontrol.launch_dependents;");
}
// The next grid's blocks go wherever there is room, so they would crowd onto some SMs if this grid
// held more than the few that a matmul leaves idle.
#define SPARE_SMS 4
#define ENTER()          \
  await_previous_grid(); \
  if (gridDim.x <= SPARE_SMS) launch_dependent_grids()
// Quantising rows leaves the SMs room enough, and a matmul that follows gains from the early start.
#define ENTER_BEFORE_MATMUL() await_previous_grid(), launch_dependent_grids()

#define CLUSTER_KERNEL(name, blocks_per_sm)                            \
  extern "C" __global__ void __launch_bounds__(THREADS, blocks_per_sm) \
      __cluster_dims__(CLUSTER, 1, 1) name

// Waits for the threads of the cluster that have not exited. It orders no memory.
FUNCTION void cluster_sync_relaxed() {
  asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

// Synchronises the cluster, so that each block sees what the others stored in their own shared
// memory. A full release fence would also wait for global memory, which takes about a microsecond.
FUNCTION void cluster_sync() {
  asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
  cluster_sync_relaxed();
}

// Maps `pointer` to the same place in the shared memory of the cluster's block `rank`.
template <class T> FUNCTION const T* map_shared_rank(const T* pointer, int rank) {
  const T* mapped;
  asm("mapa.u64 %0, %1, %2;" : "=l"(mapped) : "l"(pointer), "r"(rank));
  return mapped;
}
#else
// On older cards, grids do not overlap. Nor are there clusters, so only dead code names the rest.
FUNCTION void await_previous_grid() {}
FUNCTION void launch_dependent_grids() {}
void cluster_sync_relaxed(), cluster_sync();
template <class T> const T* map_shared_rank(const T* pointer, int rank);
#endif

#define NATIVE_ROUND
FUNCTION int round_float(float x) { return __float2int_rn(x); }

// This takes two special-function instructions, and is accurate to a few units in the last place.
#define NATIVE_LOGISTIC
FUNCTION float fast_logistic(float x) {
  constexpr float LOG2_E = 1.4426950408889634f;
  float power, reciprocal;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x * -LOG2_E));
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(reciprocal) : "f"(1.0f + power));
  return reciprocal;
}

#define NATIVE_DOT
FUNCTION int dot_s8x4(int a, int b, int sum) {
  asm("dp4a.s32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(a), "r"(b));
  return sum;
}

#define NATIVE_F16
FUNCTION float decode_f16(u32 code) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"((u16)code));
  return x;
}
FUNCTION u32 encode_f16(float x) {
  u16 code;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(code) : "f"(x));
  return code;
}

#if __CUDA_ARCH__ >= 800
#define WARP_MAX(word) __reduce_max_sync(0xffffffffu, (u32)(word))

#define NATIVE_BF16
FUNCTION u32 encode_bf16(float x) {
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, 0f00000000, %1;" : "=r"(pair) : "f"(x));
  return pair;
}
#endif

#if __CUDA_ARCH__ >= 890
#define NATIVE_F8
FUNCTION float decode_f8_e4m3(u32 code) {
  u32 pair;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"((u16)code));
  return decode_f16(pair);
}
FUNCTION u32 encode_f8_e4m3(float x) {
  u16 pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, 0f00000000, %1;" : "=h"(pair) : "f"(x));
  return pair;
}
FUNCTION u32 encode_f8_e5m2(float x) {
  u16 pair;
  asm("cvt.rn.satfinite.e5m2x2.f32 %0, 0f00000000, %1;" : "=h"(pair) : "f"(x));
  return pair;
}
#endif
