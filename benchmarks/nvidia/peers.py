"""What onedpy is compared with. Times are in microseconds."""

import ctypes
from functools import cache, partial

import numpy as np
import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from cuda.bindings import driver
from nvmath import CudaDataType
from nvmath.bindings import cublas, cublasLt

from benchmarks.nvidia.layers import random
from benchmarks.nvidia.timing import GRAPH_US, device_us, rotated

WORKSPACE_BYTES = 32 << 20
ALGORITHMS = 8


@cache
def cublaslt_s8(m, n, k):
    """Bare s8 to s32, by the fastest of the algorithms that the heuristic offers."""
    algorithms, check = cublaslt_s8_calls(m, n, k)
    algorithms.sort(key=lambda calls: device_us(calls, GRAPH_US / 4, 3))
    time = min(map(device_us, algorithms[:2]))
    check()
    return time


def cublaslt_s8_calls(m, n, k):
    """For each algorithm a call for each copy of the weights, and a check of the last result."""
    (src, src_values), (weights, weights_values) = random((m, k), "s8"), random((n, k), "s8")
    dst, workspace = (
        torch.empty(m, n, dtype=torch.int32, device="cuda"),
        torch.empty(WORKSPACE_BYTES // 4, device="cuda"),
    )
    one, zero, transpose = ctypes.c_int32(1), ctypes.c_int32(0), ctypes.c_int32(cublas.Operation.T)
    limit, at = ctypes.c_size_t(WORKSPACE_BYTES), ctypes.addressof
    s8, s32, handle = CudaDataType.CUDA_R_8I, CudaDataType.CUDA_R_32I, _handle()
    desc = cublasLt.matmul_desc_create(cublas.ComputeType.COMPUTE_32I, s32)
    cublasLt.matmul_desc_set_attribute(desc, cublasLt.MatmulDescAttribute.TRANSA, at(transpose), 4)
    a, b, c = (
        cublasLt.matrix_layout_create(*x) for x in [(s8, k, n, k), (s8, k, m, k), (s32, n, m, n)]
    )
    preference, most = (
        cublasLt.matmul_preference_create(),
        cublasLt.MatmulPreferenceAttribute.MAX_WORKSPACE_BYTES,
    )
    cublasLt.matmul_preference_set_attribute(preference, most, at(limit), 8)
    found, count = np.zeros(ALGORITHMS, cublasLt.matmul_heuristic_result_dtype), ctypes.c_int32()
    cublasLt.matmul_algo_get_heuristic(
        handle, desc, a, b, c, c, preference, ALGORITHMS, found.ctypes.data, at(count)
    )

    copies, stream = rotated(weights), torch.cuda.current_stream().cuda_stream

    def call(algorithm, weights):
        inputs = at(one), weights.data_ptr(), a, src.data_ptr(), b, at(zero)
        outputs = dst.data_ptr(), c, dst.data_ptr(), c
        rest = found[algorithm:].ctypes.data, workspace.data_ptr(), WORKSPACE_BYTES, stream
        bound = partial(cublasLt.matmul, handle, desc, *inputs, *outputs, *rest)
        bound.owners = call, weights  # of the addresses
        return bound

    def check():
        torch.testing.assert_close(dst.float(), src_values @ weights_values.T, rtol=1e-4, atol=64)

    return [[call(i, w) for w in copies] for i in range(count.value)], check


def empty_launch(stream):
    """cuLaunchKernel of a kernel with no parameters and nothing to do."""
    kernel = stream.engine.device.function('extern "C" __global__ void empty() {}', "empty")
    return partial(driver.cuLaunchKernel, kernel, 1, 1, 1, 32, 1, 1, 0, stream.queue.native, 0, 0)


@cache
def _handle():
    return cublasLt.create()


def _scaled_mm(m, n, k, src_scales, weights_scales):
    src, weights = (random(dims, "f8_e4m3")[0] for dims in [(m, k), (n, k)])
    call = partial(
        torch._scaled_mm, src, scale_a=src_scales, scale_b=weights_scales, out_dtype=torch.bfloat16
    )
    return device_us([partial(call, w.T) for w in rotated(weights)])


@cache
def cublaslt_fp8(m, n, k):
    """Bare, with one scale for each tensor and accurate accumulation."""
    return _scaled_mm(m, n, k, torch.ones((), device="cuda"), torch.ones((), device="cuda"))


@cache
def cublaslt_fp8_blocks(m, n, k):
    return _scaled_mm(
        m,
        n,
        k,
        torch.rand(k // 128, m, device="cuda").T,
        torch.rand(n // 128, k // 128, device="cuda").T,
    )


@cache
def linear(m, n, k, with_bias=False):
    src, weights, bias = (random(dims, "bf16")[0] for dims in [(m, k), (n, k), (n,)])
    return device_us(
        [partial(F.linear, src, w, bias if with_bias else None) for w in rotated(weights)]
    )


@cache
def copy(size):
    """A device-to-device copy of so many bytes, between buffers that miss L2."""
    sources = rotated(random((size,), "u8")[0])
    return device_us([partial(torch.empty_like(source).copy_, source) for source in sources])


@cache
def read(size):
    """A kernel that only reads so many bytes."""

    @triton.jit
    def kernel(words, out, count, BLOCK: tl.constexpr):
        index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(out + tl.program_id(0), tl.max(tl.load(words + index, index < count, 0)))

    count, block = size // 4, 4096
    out = torch.empty(triton.cdiv(count, block), dtype=torch.int32, device="cuda")
    copies = rotated(random((size,), "u8")[0].view(torch.int32))
    return device_us([partial(kernel[out.shape], words, out, count, block) for words in copies])
