// The portable kernels' dialect, in HIP C++. WAVE, the lanes of a wavefront, comes from the device.

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef long long i64;
typedef uint2 u32x2;
typedef uint4 u32x4;

#define as_float(bits) __builtin_bit_cast(float, (u32)(bits))
#define as_uint(x) __builtin_bit_cast(u32, (float)(x))
#define as_double(bits) __builtin_bit_cast(double, (u64)(bits))
#define as_ulong(x) __builtin_bit_cast(u64, (double)(x))

#define KERNEL(name) extern "C" __global__ void __launch_bounds__(THREADS) name
#define FUNCTION static __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define GLOBAL
#define SHARED __shared__
#define SHARED_POINTER
#define THREAD_ID threadIdx.x
#define BLOCK_ID blockIdx.x
#define BARRIER() __syncthreads()
#define SHUFFLE_XOR(value, lanes) __shfl_xor(value, lanes, WAVE)

#if defined(__gfx908__) || defined(__gfx90a__) || defined(__gfx942__) || defined(__gfx950__)
#define NATIVE_DOT
FUNCTION int dot_s8x4(int a, int b, int sum) { return __builtin_amdgcn_sdot4(a, b, sum, false); }
#endif

// Only f16 converts the same way on every card: the fp8 instructions are fnuz on some, OCP on
// others, and absent from the rest.
#define NATIVE_F16
FUNCTION float decode_f16(u32 code) { return (float)__builtin_bit_cast(_Float16, (u16)code); }
FUNCTION u32 encode_f16(float x) { return __builtin_bit_cast(u16, (_Float16)x); }
