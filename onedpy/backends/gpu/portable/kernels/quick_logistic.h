// For a dst of 16 bits or fewer, CUDA's approximate instructions are well within the last place.
// They take a fifth of the time, which decides whether a norm with SiLU keeps up with memory.

#ifdef __CUDA_ARCH__
#undef logistic
FUNCTION float logistic(float x) {
  float power, result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x * -1.44269504f));
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(1 + power));
  return result;
}
#endif
