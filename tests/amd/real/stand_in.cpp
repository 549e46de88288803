// A HIP runtime under the real rocBLAS, MIOpen and hipBLASLt, built against the real headers.
//
// It has one card, named by STAND_IN_ARCH. Memory is the host's, and kernels are noted, not run.

#include <hip/hip_runtime_api.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string>

namespace {

constexpr size_t MEMORY = size_t(64) << 30;
constexpr int COMPUTE_UNITS = 104;

std::string launches;
size_t allocated;

template <class T>
hipError_t give(T* result, const T& value) {
  *result = value;
  return hipSuccess;
}

template <class Handle>
hipError_t create(Handle* handle) {
  return give(handle, Handle(malloc(1)));
}

// One line: the kernel's name, and its arguments in hex.
hipError_t note(hipFunction_t function, void** extra) {
  launches += reinterpret_cast<const char*>(function);
  launches += ' ';
  for (size_t i = 0; extra && i < *static_cast<size_t*>(extra[3]); i++) {
    char digits[3];
    snprintf(digits, sizeof digits, "%02x", static_cast<unsigned char*>(extra[1])[i]);
    launches += digits;
  }
  launches += '\n';
  return hipSuccess;
}

}  // namespace

extern "C" {

// What was launched since the last call.
const char* stand_in_launches() {
  static std::string taken;
  taken.swap(launches), launches.clear();
  return taken.c_str();
}

size_t stand_in_allocated() { return allocated; }

hipError_t hipGetDevicePropertiesR0600(hipDeviceProp_t* p, int) {
  const char* arch = getenv("STAND_IN_ARCH");
  const bool is_instinct = !strncmp(arch, "gfx9", 4);
  memset(p, 0, sizeof *p);
  strcpy(p->name, "Stand-in");
  snprintf(p->gcnArchName, sizeof p->gcnArchName, is_instinct ? "%s:sramecc+:xnack-" : "%s", arch);
  p->warpSize = is_instinct ? 64 : 32;
  p->multiProcessorCount = COMPUTE_UNITS, p->totalGlobalMem = MEMORY, p->clockRate = 1700000;
  p->sharedMemPerBlock = p->maxSharedMemoryPerMultiProcessor = 64 << 10, p->l2CacheSize = 8 << 20;
  p->maxThreadsPerBlock = 1024;
  return hipSuccess;
}

hipError_t hipDeviceGetAttribute(int* value, hipDeviceAttribute_t attribute, int) {
  hipDeviceProp_t p;
  (void)hipGetDevicePropertiesR0600(&p, 0);
  switch (attribute) {
    case hipDeviceAttributeMultiprocessorCount:
    case hipDeviceAttributePhysicalMultiProcessorCount: return give(value, p.multiProcessorCount);
    case hipDeviceAttributeWarpSize: return give(value, p.warpSize);
    case hipDeviceAttributeMaxSharedMemoryPerBlock: return give(value, int(p.sharedMemPerBlock));
    default: return give(value, 0);
  }
}

hipError_t hipGetDeviceCount(int* count) { return give(count, 1); }
hipError_t hipGetDevice(int* device) { return give(device, 0); }
hipError_t hipRuntimeGetVersion(int* version) { return give(version, HIP_VERSION); }
hipError_t hipDeviceTotalMem(size_t* total, hipDevice_t) { return give(total, MEMORY); }
hipError_t hipMemGetInfo(size_t* free, size_t* total) { return give(free, *total = MEMORY); }

hipError_t hipMalloc(void** address, size_t size) {
  allocated += size;
  return posix_memalign(address, 256, size) ? hipErrorOutOfMemory : hipSuccess;
}
hipError_t hipFree(void* address) { return free(address), hipSuccess; }
hipError_t hipMallocAsync(void** p, size_t size, hipStream_t) { return hipMalloc(p, size); }
hipError_t hipFreeAsync(void* address, hipStream_t) { return hipFree(address); }
hipError_t hipMemcpyAsync(void* dst, const void* src, size_t size, hipMemcpyKind, hipStream_t) {
  return memmove(dst, src, size), hipSuccess;
}

hipError_t hipStreamCreateWithFlags(hipStream_t* stream, unsigned) { return create(stream); }
hipError_t hipEventCreateWithFlags(hipEvent_t* event, unsigned) { return create(event); }
hipError_t hipStreamIsCapturing(hipStream_t, hipStreamCaptureStatus* status) {
  return give(status, hipStreamCaptureStatusNone);
}
hipError_t hipStreamGetCaptureInfo(hipStream_t, hipStreamCaptureStatus* status,
                                   unsigned long long*) {
  return give(status, hipStreamCaptureStatusNone);
}

hipError_t hipModuleLoad(hipModule_t* module, const char* path) {
  FILE* file = fopen(path, "rb");
  return file ? (fclose(file), create(module)) : hipErrorFileNotFound;
}
hipError_t hipModuleLoadData(hipModule_t* module, const void*) { return create(module); }
hipError_t hipModuleGetFunction(hipFunction_t* function, hipModule_t, const char* name) {
  return give(function, hipFunction_t(strdup(name)));
}
hipError_t hipModuleLaunchKernel(hipFunction_t function, unsigned, unsigned, unsigned, unsigned,
                                 unsigned, unsigned, unsigned, hipStream_t, void**, void** extra) {
  return note(function, extra);
}
hipError_t hipExtModuleLaunchKernel(hipFunction_t function, uint32_t, uint32_t, uint32_t, uint32_t,
                                    uint32_t, uint32_t, size_t, hipStream_t, void**, void** extra,
                                    hipEvent_t, hipEvent_t, uint32_t) {
  return note(function, extra);
}

// The rest has nothing to do. A function that is missing here is the real runtime's, and fails.
#define SUCCEEDS(name, ...) \
  hipError_t name(__VA_ARGS__) { return hipSuccess; }
SUCCEEDS(hipInit, unsigned)
SUCCEEDS(hipSetDevice, int)
SUCCEEDS(hipGetLastError)
SUCCEEDS(hipPeekAtLastError)
SUCCEEDS(hipDeviceSynchronize)
SUCCEEDS(hipMemset, void*, int, size_t)
SUCCEEDS(hipMemsetAsync, void*, int, size_t, hipStream_t)
SUCCEEDS(hipStreamQuery, hipStream_t)
SUCCEEDS(hipStreamSynchronize, hipStream_t)
SUCCEEDS(hipStreamDestroy, hipStream_t)
SUCCEEDS(hipThreadExchangeStreamCaptureMode, hipStreamCaptureMode*)
SUCCEEDS(hipEventRecord, hipEvent_t, hipStream_t)
SUCCEEDS(hipEventQuery, hipEvent_t)
SUCCEEDS(hipEventDestroy, hipEvent_t)
SUCCEEDS(hipModuleUnload, hipModule_t)
}
