// Counters by which a block hands global memory to later blocks of its launch. This is for CUDA,
// which starts blocks in order, so one that waits for earlier ones cannot keep them from running.

// Counts the block, once all that it has stored can be seen.
FUNCTION void arrive(u8* counters, index_t i) {
  BARRIER();
  if (THREAD_ID == 0)
    asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"((u32*)counters + i) : "memory");
}

FUNCTION void await_arrivals(u8* counters, index_t i, u32 count) {
  for (u32 seen = 0; THREAD_ID == 0 && seen < count;)
    asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(seen) : "l"((u32*)counters + i) : "memory");
  BARRIER();
}

// These leave the cache to the data that is still to be read again.
FUNCTION void load_streaming(u32* words, int at, int bits, const u8* p, index_t i) {
  if (bits != 128) return load_vector(words, at, bits, p, i);
  u32* w = words + at / 32;
  asm volatile("ld.global.cs.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3]) : "l"((const u32x4*)p + i));
}

FUNCTION void store_streaming(const u32* words, int at, int bits, u8* p, index_t i) {
  if (bits != 128) return store_vector(words, at, bits, p, i);
  const u32* w = words + at / 32;
  asm volatile("st.global.cs.v4.u32 [%4], {%0, %1, %2, %3};"
               :: "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3]), "l"((u32x4*)p + i) : "memory");
}
