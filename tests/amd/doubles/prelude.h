// What hipRTC declares for every program, as far as the generated kernels use it, in host C++.

#include "thread.h"

const DoubleThread* double_thread;  // the loader sets it

#define __global__ __attribute__((visibility("default")))
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(threads)
#define __shared__ static  // blocks run one after another
#define threadIdx double_thread->thread
#define blockIdx double_thread->block
#define __syncthreads double_thread->barrier

template <class T>
static T __shfl_xor(T value, int lanes, int width) {
  double bits = 0;  // A conversion would round an integer of 64 bits.
  __builtin_memcpy(&bits, &value, sizeof value);
  bits = double_thread->shuffle_xor(bits, lanes, width);
  __builtin_memcpy(&value, &bits, sizeof value);
  return value;
}

struct alignas(8) uint2 {
  unsigned x, y;
};
struct alignas(16) uint4 {
  unsigned x, y, z, w;
};

#define FOR_TYPE(T, name, builtin, parameters, arguments) \
  namespace {                                             \
  inline T name parameters { return builtin arguments; }  \
  }
#define UNARY(name)                                         \
  FOR_TYPE(float, name, __builtin_##name##f, (float x), (x)) \
  FOR_TYPE(double, name, __builtin_##name, (double x), (x))
#define BINARY(name)                                                    \
  FOR_TYPE(float, name, __builtin_##name##f, (float x, float y), (x, y)) \
  FOR_TYPE(double, name, __builtin_##name, (double x, double y), (x, y))

UNARY(erf) UNARY(exp) UNARY(expm1) UNARY(fabs) UNARY(log) UNARY(log1p)
UNARY(rint) UNARY(sqrt) UNARY(tanh) BINARY(fmax) BINARY(fmin) BINARY(pow)
FOR_TYPE(float, fma, __builtin_fmaf, (float x, float y, float z), (x, y, z))
FOR_TYPE(double, fma, __builtin_fma, (double x, double y, double z), (x, y, z))
