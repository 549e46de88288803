// Wrappers for the PTX instructions that only the mma.sync kernels use.

constexpr int CHUNK_BYTES = 16;  // One cp.async copies this much.

// A block's warpgroups share every stage and so keep in step, and one barrier serves them all.
FUNCTION void sync_warpgroup(int) { __syncthreads(); }
FUNCTION void sync_consumers() { __syncthreads(); }

// Copies a chunk from global memory, or else fills it with zeros.
FUNCTION void copy_async_if(bool predicate, u32 to, const u8* from) {
  asm volatile(
      "{ .reg .pred ignored; setp.eq.u32 ignored, %0, 0;"
      "cp.async.cg.shared.global [%1], [%2], 16, ignored; }" ::"r"(u32(predicate)),
      "r"(to), "l"(from)
      : "memory");
}

// Makes one group of this thread's copies since the last call.
FUNCTION void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Returns once all but the last PENDING of this thread's groups of copies have landed.
template <int PENDING> FUNCTION void wait_for_copies_but() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

FUNCTION void ldmatrix_x2(u32* to, u32 row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];"
               : "=r"(to[0]), "=r"(to[1])
               : "r"(row));
}
