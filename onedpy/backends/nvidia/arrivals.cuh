// How a block hands global memory to later blocks of its launch. The cards start blocks in order,
// as CUB's scans also assume, so one that waits for earlier ones cannot keep them from running.

// A kernel that waits needs other blocks on its SM, which bounds its registers.
#define RESIDENT_KERNEL(name, blocks_per_sm) \
  extern "C" __global__ void __launch_bounds__(THREADS, blocks_per_sm) name

// Counts the block, once all that it has stored can be seen.
FUNCTION void arrive(u8* counters, index_t i) {
  u32* counter = (u32*)counters + i;
  BARRIER();
  if (THREAD_ID == 0)
    asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(counter) : "memory");
}

FUNCTION void await_arrivals(const u8* counters, index_t i, u32 count) {
  const u32* counter = (const u32*)counters + i;
  for (u32 seen = 0; THREAD_ID == 0 && seen < count;)
    asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(seen) : "l"(counter) : "memory");
  BARRIER();
}

// A last load and a store, which leave the L2 cache to what later blocks will read again.

FUNCTION void load_streaming(u32* words, int at, int bits, const u8* p, index_t i) {
  if (bits != 128) return load_vector(words, at, bits, p, i);
  u32* w = words + at / 32;
  asm volatile("ld.global.cs.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3])
               : "l"((const u32x4*)p + i));
}

FUNCTION void store_streaming(const u32* words, int at, int bits, u8* p, index_t i) {
  if (bits != 128) return store_vector(words, at, bits, p, i);
  const u32* w = words + at / 32;
  asm volatile("st.global.cs.v4.u32 [%4], {%0, %1, %2, %3};"
               :
               : "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3]), "l"((u32x4*)p + i)
               : "memory");
}
