// The portable kernels' dialect, in OpenCL C. The as_float family is built in.

#pragma OPENCL FP_CONTRACT OFF

typedef uchar u8;
typedef ushort u16;
typedef uint u32;
typedef ulong u64;
typedef long i64;
typedef uint2 u32x2;
typedef uint4 u32x4;

#define KERNEL(name) kernel __attribute__((reqd_work_group_size(THREADS, 1, 1))) void name
#define FUNCTION static inline
#define UNROLL _Pragma("unroll")
#define GLOBAL global
#define SHARED local
#define SHARED_POINTER local
#define THREAD_ID ((u32)get_local_id(0))
#define BLOCK_ID ((u32)get_group_id(0))
#define BARRIER() barrier(CLK_LOCAL_MEM_FENCE)
