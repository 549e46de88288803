// Wrappers for the PTX instructions that only Hopper's kernels use.

struct alignas(64) TensorMap {
  u64 opaque[16];
};

template <int REGISTERS> FUNCTION void warpgroup_reg_dealloc() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}
template <int REGISTERS> FUNCTION void warpgroup_reg_alloc() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

// Returns true in exactly one thread of the warp. The compiler knows that, and so does not wrap
// each TMA instruction in a loop over the active threads.
FUNCTION bool elect_one() {
  u32 elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, -1; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
  return elected;
}

// Synchronises one warpgroup on a named barrier. Barrier 0 belongs to __syncthreads.
FUNCTION void sync_warpgroup(int warpgroup) {
  asm volatile("bar.sync %0, %1;" ::"r"(warpgroup + 1), "n"(WARPGROUP_SIZE) : "memory");
}

// Synchronises one warpgroup, and returns whether `condition` holds in any of its threads.
FUNCTION bool any_in_warpgroup(bool condition, int warpgroup) {
  u32 any = condition;
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %0, 0; bar.red.or.pred p, %1, %2, p; selp.u32 %0, 1, 0, p; }"
      : "+r"(any)
      : "r"(warpgroup + 1), "n"(WARPGROUP_SIZE)
      : "memory");
  return any;
}

FUNCTION void sync_consumers() {
  asm volatile("bar.sync %0, %1;" ::"n"(WARPGROUPS + 1), "n"(WARPGROUPS * WARPGROUP_SIZE)
               : "memory");
}

// Maps `address` to the same place in the shared memory of the cluster's block `rank`.
FUNCTION u32 map_shared_rank(u32 address, int rank) {
  u32 mapped;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(mapped) : "r"(address), "r"(rank));
  return mapped;
}

FUNCTION void store_shared_if(bool predicate, u32 address, float first, float second) {
  asm volatile(PREDICATED("st.shared.v2.f32 [%1], {%2, %3}")::"r"(u32(predicate)), "r"(address),
               "f"(first), "f"(second)
               : "memory");
}

FUNCTION void barrier_init(u32 barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

FUNCTION void fence_barrier_init() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

FUNCTION void barrier_arrive(u32 barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

FUNCTION void barrier_arrive_remote(u32 barrier, int rank) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(map_shared_rank(barrier, rank))
               : "memory");
}

FUNCTION void barrier_arrive_expect_tx(u32 barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}

// Returns once the phase with this parity has completed.
FUNCTION void barrier_wait(u32 barrier, u32 parity) {
  asm volatile(
      "{\n"
      ".reg .pred done;\n"
      "AGAIN: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
      "@!done bra AGAIN;\n"
      "}" ::"r"(barrier),
      "r"(parity)
      : "memory");
}

FUNCTION void prefetch_tensor_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// Copies one box of a tensor and counts its bytes on `barrier`. What is out of bounds reads as 0.
// Even a neutral cache hint makes it much slower where many blocks read the same lines.
FUNCTION void tma_load(u32 to, u32 barrier, const TensorMap& map, int x, int y, int z) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%3, %4, %5}], [%2];" ::"r"(to),
      "l"(&map), "r"(barrier), "r"(x), "r"(y), "r"(z)
      : "memory");
}

// Copies one box that no other block reads, and lets L2 drop it before anything else.
FUNCTION void tma_load_streaming(u32 to, u32 barrier, const TensorMap& map, int x, int y, int z) {
  u64 policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%3, %4, %5}], [%2], %6;" ::"r"(to),
      "l"(&map), "r"(barrier), "r"(x), "r"(y), "r"(z), "l"(policy)
      : "memory");
}

// Copies one box into every block of the cluster whose bit is set in `cta_mask`.
FUNCTION void tma_load_multicast(u32 to, u32 barrier, const TensorMap& map, int x, int y, int z,
                                 u16 cta_mask) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster [%0], [%1, {%3, %4, %5}], [%2], %6;" ::"r"(to),
      "l"(&map), "r"(barrier), "r"(x), "r"(y), "r"(z), "h"(cta_mask)
      : "memory");
}

// Arrives once this thread's copies so far have landed. The barrier's count must include it.
FUNCTION void barrier_arrive_after_copies(u32 barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

// Lets wgmma, which reads shared memory through the async proxy, see ordinary stores and copies.
FUNCTION void fence_proxy_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

FUNCTION void stmatrix_x4(u32 row, const u32 (&from)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row),
               "r"(from[0]), "r"(from[1]), "r"(from[2]), "r"(from[3])
               : "memory");
}

// The descriptor of a wgmma operand in shared memory, whose swizzled rows of ROW_BYTES follow one
// another. Only the low word varies: it starts with the address, in units of 16 bytes.
template <int ROW_BYTES> struct Descriptor {
  u32 low;

  FUNCTION Descriptor at(u32 address) { return {(address & 0x3ffff) / 16}; }
  METHOD Descriptor operator+(int bytes) const { return {low + bytes / 16}; }
  // An MN-major operand of several swizzle atoms also needs the bytes between those.
  METHOD Descriptor with_atom_stride(u32 bytes) const { return {low | bytes / 16 << 16}; }
  METHOD operator u64() const {
    constexpr u32 SWIZZLE = (ROW_BYTES == 128 ? 1u : 2u) << 30;
    constexpr u32 ROW_GROUP_STRIDE = 8 * ROW_BYTES / 16;
    u64 whole;
    asm("mov.b64 %0, {%1, %2};" : "=l"(whole) : "r"(low), "n"(SWIZZLE | ROW_GROUP_STRIDE));
    return whole;
  }
};
typedef Descriptor<128> GmmaDescriptor;

FUNCTION void warpgroup_arrive() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
FUNCTION void warpgroup_commit_batch() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}
template <int PENDING> FUNCTION void warpgroup_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// The compiler does not know that wgmma is asynchronous. This keeps it from moving an access to
// these registers across the neighbouring `warpgroup_arrive` or `warpgroup_wait`.
FUNCTION void fence_operand(float& value) { asm volatile("" : "+f"(value)::"memory"); }
FUNCTION void fence_operand(int& value) { asm volatile("" : "+r"(value)::"memory"); }
FUNCTION void fence_operand(u32& value) { asm volatile("" : "+r"(value)::"memory"); }
template <class T, int N> FUNCTION void fence_operand(T (&values)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) fence_operand(values[i]);
}
