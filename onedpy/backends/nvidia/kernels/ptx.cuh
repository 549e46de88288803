// Hopper's asynchronous machinery, one function an instruction. Shared memory is named by 32-bit
// addresses throughout, as these instructions take it.

#define METHOD __device__ __forceinline__

constexpr int WARP = 32;
constexpr int WARPGROUP = 128;

struct alignas(64) TensorMap {
  u64 opaque[16];
};

// Programmatic dependent launch: this grid may start while the one before it still runs, and must
// not touch global memory until `await_previous_grid` returns.
FUNCTION void await_previous_grid() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
FUNCTION void admit_next_grid() { asm volatile("griddepcontrol.launch_dependents;"); }

template <int REGISTERS> FUNCTION void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}
template <int REGISTERS> FUNCTION void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

// Barrier 0 belongs to __syncthreads.
FUNCTION void sync_warpgroup(int warpgroup) {
  asm volatile("bar.sync %0, %1;" ::"r"(warpgroup + 1), "n"(WARPGROUP) : "memory");
}

FUNCTION void sync_consumers() {
  asm volatile("bar.sync %0, %1;" ::"n"(WARPGROUPS + 1), "n"(WARPGROUPS * WARPGROUP) : "memory");
}

// Waits for the threads of the cluster that have not exited. It orders no memory.
FUNCTION void meet_cluster() {
  asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

// The same, and each block then sees what the others stored in their own shared memory. A full
// release would also wait for global memory, which takes about a microsecond.
FUNCTION void sync_cluster() {
  asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
  meet_cluster();
}

// Where `address` lies in the shared memory of the cluster's block `rank`.
FUNCTION u32 in_block(u32 address, int rank) {
  u32 mapped;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(mapped) : "r"(address), "r"(rank));
  return mapped;
}

template <class T> FUNCTION const T* in_block(const T* pointer, int rank) {
  const T* mapped;
  asm("mapa.u64 %0, %1, %2;" : "=l"(mapped) : "l"(pointer), "r"(rank));
  return mapped;
}

// A store under a predicate, where the compiler would branch and so part the work on either side.
#define PREDICATED(instruction) "{ .reg .pred p; setp.ne.u32 p, %0, 0; @p " instruction "; }"
#define STORE_IF(operands, ...) \
  asm volatile(PREDICATED("st.global." operands)::"r"(u32(wanted)), "l"(address), __VA_ARGS__)
template <int BYTES> FUNCTION void store_if(bool wanted, u8* address, const u32 (&w)[4]) {
  if (BYTES == 1) STORE_IF("u8 [%1], %2", "r"(w[0]));
  if (BYTES == 2) STORE_IF("u16 [%1], %2", "r"(w[0]));
  if (BYTES == 4) STORE_IF("u32 [%1], %2", "r"(w[0]));
  if (BYTES == 8) STORE_IF("v2.u32 [%1], {%2, %3}", "r"(w[0]), "r"(w[1]));
  if (BYTES == 16)
    STORE_IF("v4.u32 [%1], {%2, %3, %4, %5}", "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3]));
}

FUNCTION void barrier_init(u32 barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

FUNCTION void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

FUNCTION void barrier_arrive(u32 barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

FUNCTION void barrier_arrive_in(u32 barrier, int rank) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(in_block(barrier, rank))
               : "memory");
}

FUNCTION void barrier_expect(u32 barrier, int bytes) {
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

FUNCTION void prefetch_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// Copies one box of a tensor and counts its bytes on `barrier`. What is out of bounds reads as 0.
FUNCTION void load_box(u32 to, u32 barrier, const TensorMap& map, int x, int y, int z) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%3, %4, %5}], [%2];" ::"r"(to),
      "l"(&map), "r"(barrier), "r"(x), "r"(y), "r"(z)
      : "memory");
}

// The same into every block of the cluster whose bit is set in `blocks`.
FUNCTION void multicast_box(u32 to, u32 barrier, const TensorMap& map, int x, int y, int z,
                            u16 blocks) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster [%0], [%1, {%3, %4, %5}], [%2], %6;" ::"r"(to),
      "l"(&map), "r"(barrier), "r"(x), "r"(y), "r"(z), "h"(blocks)
      : "memory");
}

// A wgmma operand: K-major rows of 128 bytes under the 128-byte swizzle, eight rows 1024 bytes
// apart. Addresses count 16 bytes, so adding `bytes / 16` moves a descriptor.
FUNCTION u64 matrix_descriptor(u32 address) {
  constexpr u64 SWIZZLE_128 = 1ull << 62, ROW_GROUP_STRIDE = (1024ull / 16) << 32;
  return SWIZZLE_128 | ROW_GROUP_STRIDE | (address & 0x3ffff) / 16;
}

FUNCTION void mma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
FUNCTION void mma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING> FUNCTION void mma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// The compiler does not know that wgmma is asynchronous. This keeps it from moving an access to
// these registers across the neighbouring `mma_begin` or `mma_wait`.
FUNCTION void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }
FUNCTION void pin(int& value) { asm volatile("" : "+r"(value)::"memory"); }
FUNCTION void pin(u32& value) { asm volatile("" : "+r"(value)::"memory"); }
template <class T, int N> FUNCTION void pin(T (&values)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) pin(values[i]);
}
