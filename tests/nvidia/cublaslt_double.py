"""A stand-in for nvmath's cuBLASLt bindings, and a card that runs them on host memory.

Descriptors are made by the real library, which needs no GPU for that and checks every attribute's
size. The calls that need a card read those descriptors back, refuse what the documentation of
cublasLtMatmul refuses, and compute from the raw addresses. Nothing here uses onedpy's layouts.
"""

import contextlib
import ctypes
import functools
import inspect
import math
from types import SimpleNamespace
from unittest import mock

import numpy as np
from cuda.pathfinder import load_nvidia_dynamic_lib
from nvmath import CudaDataType
from nvmath.bindings import cublasLt as real
from nvmath.bindings.cublas import ComputeType

import onedpy as od
from onedpy.backends.cpu.device import CpuDevice
from onedpy.backends.cpu.reference import Reference, ReferenceMatmul, reorder
from onedpy.backends.nvidia.cublaslt.library import find_library
from onedpy.backends.nvidia.cublaslt.matmul import CublasLtMatmul, ImmaMatmul
from onedpy.backends.nvidia.cublaslt.transform import TransformReorder
from onedpy.cli.reference.formats import FORMATS
from onedpy.runtime.launch import NativeFunction

HANDLE = 0xB1A5
INVALID_VALUE, NOT_SUPPORTED = 7, 15
TYPES = {
    CudaDataType.CUDA_R_64F: "f64",
    CudaDataType.CUDA_R_32F: "f32",
    CudaDataType.CUDA_R_16F: "f16",
    CudaDataType.CUDA_R_16BF: "bf16",
    CudaDataType.CUDA_R_8F_E4M3: "f8_e4m3",
    CudaDataType.CUDA_R_8F_E5M2: "f8_e5m2",
    CudaDataType.CUDA_R_4F_E2M1: "f4_e2m1",
    CudaDataType.CUDA_R_32I: "s32",
    CudaDataType.CUDA_R_8I: "s8",
}
NARROW_OUTPUTS = {"f32": "bf16", "bf16": "bf16", "f16": "f16"}
# (compute type, scale type, A, B): {D: its bias type}
COMBINATIONS = {
    ("COMPUTE_64F", "f64", "f64", "f64"): {"f64": "f64"},
    ("COMPUTE_32F", "f32", "f32", "f32"): {"f32": "f32"},
    ("COMPUTE_32F_FAST_TF32", "f32", "f32", "f32"): {"f32": "f32"},
    ("COMPUTE_32F", "f32", "f16", "f16"): {"f32": "f32", "f16": "f16"},
    ("COMPUTE_32F", "f32", "bf16", "bf16"): {"f32": "f32", "bf16": "bf16"},
    ("COMPUTE_32I", "s32", "s8", "s8"): {"s32": None},
    ("COMPUTE_32F", "f32", "f8_e4m3", "f8_e4m3"): NARROW_OUTPUTS,
    ("COMPUTE_32F", "f32", "f8_e4m3", "f8_e5m2"): NARROW_OUTPUTS,
    ("COMPUTE_32F", "f32", "f8_e5m2", "f8_e4m3"): NARROW_OUTPUTS,
    ("COMPUTE_32F", "f32", "f4_e2m1", "f4_e2m1"): NARROW_OUTPUTS,
}
# By order: the offset of row r and column c for a leading dim, and the least one for a shape.
ORDERS = {
    "COL": (lambda r, c, ld: c * ld + r, lambda rows, cols: rows),
    "ROW": (lambda r, c, ld: r * ld + c, lambda rows, cols: cols),
    "COL32": (lambda r, c, ld: c // 32 * ld + 32 * r + c % 32, lambda rows, cols: 32 * rows),
    "COL4_4R2_8C": (
        lambda r, c, ld: (
            c // 32 * ld + r // 8 * 256 + r % 2 * 128 + c % 32 // 4 * 16 + r % 8 // 2 * 4 + c % 4
        ),
        lambda rows, cols: 256 * -(-rows // 8),
    ),
    "COL32_2R_4R4": (
        lambda r, c, ld: (
            c // 32 * ld
            + r // 32 * 1024
            + ((r % 8 // 2 * 4 + r % 32 // 8) * 2 + r % 2) * 32
            + c % 32
        ),
        lambda rows, cols: 1024 * -(-rows // 32),
    ),
}
BLOCK_SCALES = {"VEC32_UE8M0": (32, "e8m0", 8), "VEC16_UE4M3": (16, "f8_e4m3", 4)}
"""The group, the scales' type, and the bits of the data that they go with."""
HOPPER_BLOCKS = {"VEC128_32F", "BLK128x128_32F"}
SPLIT_WORKSPACE = 3000
SOUND_VERSION = 130800
TMA_KERNELS, OLDER_KERNELS = 66, 21
CONFIGURATION = {"ID": 3, "SPLITK_NUM": 4, "STAGES_ID": 5, "CLUSTER_SHAPE_ID": 6}
"""Where each attribute is among an algorithm's words, after its scheme, workspace and alignment."""
KINDS = {
    "matmul_desc": ("MatmulDesc", real.MatmulDescAttribute, "ii"),
    "matmul_preference": ("MatmulPreference", real.MatmulPreferenceAttribute, ""),
    "matrix_layout": ("MatrixLayout", real.MatrixLayoutAttribute, "iQQq"),
    "matrix_transform_desc": ("MatrixTransformDesc", real.MatrixTransformDescAttribute, "i"),
}
C_TYPES = {"i": ctypes.c_int, "Q": ctypes.c_uint64, "q": ctypes.c_int64}
library = ctypes.CDLL(load_nvidia_dynamic_lib("cublasLt").abs_path)


class Refusal(Exception):
    def __init__(self, status, reason):
        super().__init__(reason)
        self.status = status


def need(condition, reason, status=NOT_SUPPORTED):
    if not condition:
        raise Refusal(status, reason)


def _native(kind, verb, *arguments):
    status = getattr(library, f"cublasLt{KINDS[kind][0]}{verb}")(*arguments)
    need(status == 0, f"{kind} {verb}", status)


def _create(kind, *arguments):
    handle = ctypes.c_void_p()
    typed = (C_TYPES[code](value) for code, value in zip(KINDS[kind][2], arguments, strict=True))
    _native(kind, "Create", ctypes.byref(handle), *typed)
    return handle.value


def _destroy(kind, handle):
    _native(kind, "Destroy", ctypes.c_void_p(handle))


def _set_attribute(kind, handle, which, address, size):
    pointer = ctypes.c_void_p
    _native(kind, "SetAttribute", pointer(handle), which, pointer(address), ctypes.c_size_t(size))


def attribute(kind, handle, name):
    which, pointer = KINDS[kind][1][name], ctypes.c_void_p
    value = np.zeros((), getattr(real, f"get_{kind}_attribute_dtype")(which))
    size = ctypes.c_size_t(value.nbytes)
    _native(kind, "GetAttribute", pointer(handle), which, pointer(value.ctypes.data), size, None)
    return int(value)


def _cells(address, dtype, offsets):
    width = max(FORMATS[dtype].bits // 8, 1)
    size = math.ceil((int(np.max(offsets)) + 1) * FORMATS[dtype].bits / 8)
    return np.frombuffer((ctypes.c_uint8 * size).from_address(address), f"u{width}")


def load(address, dtype, offsets):
    cells = _cells(address, dtype, offsets)
    is_packed = FORMATS[dtype].bits == 4
    codes = (
        (cells[offsets // 2] >> offsets % 2 * 4 & 15).astype("u1") if is_packed else cells[offsets]
    )
    return FORMATS[dtype].decode(codes)


def store(address, dtype, offsets, values):
    format = FORMATS[dtype]
    _cells(address, dtype, offsets)[offsets] = format.encode(format.convert(values))


class Layout:
    def __init__(self, handle):
        get = functools.partial(attribute, "matrix_layout", handle)
        self.dtype, self.order = TYPES[get("TYPE")], real.Order(get("ORDER")).name
        self.rows, self.cols, self.ld = get("ROWS"), get("COLS"), get("LD")
        self.batch, self.stride = get("BATCH_COUNT"), get("STRIDED_BATCH_OFFSET")
        least = ORDERS[self.order][1](self.rows, self.cols)
        need(self.ld >= least, f"ld {self.ld} is below {least}", INVALID_VALUE)

    def offsets(self, rows=None, cols=None):
        batch, r, c = np.ogrid[: self.batch, : rows or self.rows, : cols or self.cols]
        return batch * self.stride + ORDERS[self.order][0](r, c, self.ld)

    def load(self, address, transposed=False):
        values = load(address, self.dtype, self.offsets())
        return values.swapaxes(1, 2) if transposed else values

    def is_aligned(self, size):
        bits = FORMATS[self.dtype].bits
        return not any(n * bits % (8 * size) for n in (self.rows, self.ld, self.stride))


class Operation:
    """The arguments that the heuristic and the matmul share, checked."""

    def __init__(self, capability, operation, *layouts):
        self.get = get = functools.partial(attribute, "matmul_desc", operation)
        self.a, self.b, self.c, self.d = a, b, c, d = tuple(map(Layout, layouts))
        self.compute, self.scale = ComputeType(get("COMPUTE_TYPE")).name, TYPES[get("SCALE_TYPE")]
        self.form = "NT"[get("TRANSA")] + "NT"[get("TRANSB")]
        self.epilogue = real.Epilogue(get("EPILOGUE")).name
        self.scale_modes = {s: real.MatmulMatrixScale(get(f"{s}_SCALE_MODE")).name for s in "AB"}
        self.scale_mode = self.scale_modes["A"]
        self.is_fast = bool(get("FAST_ACCUM"))
        self.m, self.k = (a.rows, a.cols)[:: 1 - 2 * get("TRANSA")]
        k, self.n = (b.rows, b.cols)[:: 1 - 2 * get("TRANSB")]
        shapes_fit = (self.m, self.n, self.k) == (d.rows, d.cols, k) == (c.rows, c.cols, k)
        need(shapes_fit and a.batch == b.batch == d.batch, "shapes disagree", INVALID_VALUE)
        outputs = COMBINATIONS.get((self.compute, self.scale, a.dtype, b.dtype), {})
        need(d.dtype in outputs and c.dtype == d.dtype, "no such combination of types")
        need(get("POINTER_MODE") == real.PointerMode.HOST, "not modelled")
        self.bias_type = outputs[d.dtype]
        need(self.epilogue == "DEFAULT" or self.bias_type, "no epilogue for these types")
        if "BIAS" in self.epilogue:
            need(TYPES.get(get("BIAS_DATA_TYPE"), d.dtype) == self.bias_type, "wrong bias type")
            need(get("BIAS_POINTER"), "no bias", INVALID_VALUE)
        self._check_layouts(capability)
        self._check_scales(capability)

    def _check_layouts(self, capability):
        a, b, d = self.a, self.b, self.d
        orders = a.order, b.order, self.c.order, d.order
        if orders != ("COL",) * 4:
            need(capability[0] == 8 and a.dtype == "s8", "tiled orders are for s8 on Ampere")
            need(orders == ("COL32", "COL32_2R_4R4", "COL32", "COL32"), "wrong orders")
            need(self.form == "NT", "tiled orders need NT")
        elif a.dtype == "s8":
            need(self.form == "TN", "s8 needs TN")
            need(not any(n % 4 for n in (a.ld, b.ld, d.ld, self.m, self.k)), "not multiples of 4")
        elif FORMATS[a.dtype].bits <= 8:
            need(capability >= ((8, 9) if a.dtype != "f4_e2m1" else (10, 0)), "the card is too old")
            need(self.form == "TN" and all(x.is_aligned(16) for x in (a, b, d)), "not aligned TN")

    def _check_scales(self, capability):
        bits = FORMATS[self.a.dtype].bits
        pointers = [self.get(f"{side}_SCALE_POINTER") for side in "AB"]
        self.is_narrow = is_narrow = bits <= 8 and self.a.dtype != "s8"
        need(is_narrow or not (any(pointers) or self.is_fast), "only for fp8", INVALID_VALUE)
        modes = set(self.scale_modes.values())
        need(len(modes) == 1 or modes == HOPPER_BLOCKS, "these scale modes do not go together")
        if self.scale_mode == "SCALAR_32F":
            need(bits != 4, "fp4 needs block scales")
            return
        need(all(pointers) and not any(p % 16 for p in pointers), "bad scales", INVALID_VALUE)
        need(self.d.batch == 1, "not modelled")
        if self.scale_mode == "OUTER_VEC_32F":
            need(capability == (9, 0), "scale vectors are for Hopper")
        elif self.scale_mode in HOPPER_BLOCKS:
            need(capability == (9, 0) and "VEC128_32F" in modes, "blocks of 128 are for Hopper")
            need(self.m % 4 == self.n % 4 == 0, "m and n must be multiples of 4")
        else:
            need(capability >= (10, 0), "block scales are for Blackwell")
            need(BLOCK_SCALES[self.scale_mode][2] == bits, "wrong scale mode for the type")

    def scales(self, side, outer):
        """Against [outer, k]."""
        address = self.get(f"{side}_SCALE_POINTER")
        r, k = np.ogrid[:outer, : self.k]
        if self.scale_modes[side] == "VEC128_32F":
            return load(address, "f32", k // 128 * outer + r)
        if self.scale_modes[side] == "BLK128x128_32F":
            return load(address, "f32", r // 128 * 4 * -(-self.k // 512) + k // 128)
        if self.scale_mode not in BLOCK_SCALES:
            return load(address, "f32", r * (self.scale_mode != "SCALAR_32F")) if address else 1.0
        group, dtype, _ = BLOCK_SCALES[self.scale_mode]
        g, tiles = k // group, -(-self.k // (4 * group))
        offsets = (r // 128 * tiles + g // 4) * 512 + r % 32 * 16 + r % 128 // 32 * 4 + g % 4
        return np.abs(load(address, dtype, offsets))

    def product(self, a, b, k, is_split_in_dst):
        a = self.a.load(a, self.form[0] == "T") * self.scales("A", self.m)
        b = self.b.load(b, self.form[1] == "T") * np.transpose(self.scales("B", self.n))
        a, b = a[..., :k], b[:, :k]
        if self.compute.endswith("TF32"):
            a, b = ((x.astype("f4").view("u4") >> 13 << 13).view("f4").astype("f8") for x in (a, b))
        if not is_split_in_dst:
            return a @ b
        halves = (a[..., half] @ b[:, half] for half in (slice(0, None, 2), slice(1, None, 2)))
        return sum(map(FORMATS[self.d.dtype].convert, halves))

    def finish(self, x, addend):
        # As on an H100, where the product is stored before C, or a misaligned bias, is added to it.
        is_aligned = all(layout.is_aligned(16) for layout in (self.a, self.b, self.d))
        if self.d.dtype != "s32" and (addend is not None or not is_aligned):
            x = FORMATS[self.d.dtype].convert(x)
        x = x if addend is None else x + addend
        if "BIAS" in self.epilogue:
            x = x + load(self.get("BIAS_POINTER"), self.bias_type, np.arange(self.m))[:, None]
        if "RELU" in self.epilogue:
            x = np.maximum(x, 0)
        if "GELU" in self.epilogue:
            tanh = np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))
            x = x / 2 * (1 + np.rint(tanh * 2**16) / 2**16)
        return (x + 2**31) % 2**32 - 2**31 if self.d.dtype == "s32" else x


class Bindings:
    """`calls` records every matmul and transform."""

    cuBLASLtError = Refusal

    def __init__(self, capability, version=SOUND_VERSION, cluster="2x1x1"):
        self.capability, self.version, self.cluster, self.calls = capability, version, cluster, []
        for kind in KINDS:
            for function in (_create, _destroy, _set_attribute):
                setattr(self, kind + function.__name__, functools.partial(function, kind))

    def __getattr__(self, name):
        """Enums, types and look-ups, which need no card."""
        assert name[0].isupper() or name.endswith("dtype"), f"{name} is not modelled"
        return getattr(real, name)

    def create(self):
        return HANDLE

    def get_version(self):
        return self.version

    def matmul_algo_config_get_attribute(self, algo, attr, buf, size_in_bytes, size_written):
        attr = real.MatmulAlgoConfigAttribute(attr)
        word = (ctypes.c_uint64 * 8).from_address(algo)[CONFIGURATION[attr.name]]
        value = np.array(word, real.get_matmul_algo_config_attribute_dtype(attr))
        need(size_in_bytes == value.nbytes, "wrong size", INVALID_VALUE)
        ctypes.memmove(buf, value.ctypes.data, value.nbytes)

    def matmul_algo_get_heuristic(
        self,
        light_handle,
        operation_desc,
        adesc,
        bdesc,
        cdesc,
        ddesc,
        preference,
        requested_algo_count,
        heuristic_results_array,
        return_algo_count,
    ):
        need(light_handle == HANDLE, "bad handle", INVALID_VALUE)
        operation = Operation(self.capability, operation_desc, adesc, bdesc, cdesc, ddesc)
        get = functools.partial(attribute, "matmul_preference", preference)
        schemes = real.ReductionScheme
        # As on a card, few columns make a split along K the best guess.
        splits = [(schemes.OUTPUT_TYPE, SPLIT_WORKSPACE), (schemes.COMPUTE_TYPE, SPLIT_WORKSPACE)]
        every = [*splits, (0, 0)] if operation.n <= 16 else [(0, 0), *splits]
        alignment = max(get(f"MIN_ALIGNMENT_{side}_BYTES") for side in "ABCD")
        has_tma = self.capability >= (9, 0) and alignment >= 16
        need(alignment >= 16 or not operation.is_narrow, "fp8 and fp4 need 16 bytes")
        family = TMA_KERNELS if has_tma else OLDER_KERNELS
        stages, cluster = (
            real.MatmulStages.STAGES_64xAUTO,
            real.ClusterShape[f"SHAPE_{self.cluster}"],
        )
        found = [
            ([scheme, size, alignment, family, 3 if scheme else 1, stages, cluster, 0], size)
            for scheme, size in every
            if size <= get("MAX_WORKSPACE_BYTES") and not scheme & ~get("REDUCTION_SCHEME_MASK")
        ][:requested_algo_count]
        results = np.zeros(len(found), real.matmul_heuristic_result_dtype)
        results["algo"]["data_"], results["workspace_size"] = zip(*found, strict=True)
        ctypes.memmove(heuristic_results_array, results.ctypes.data, results.nbytes)
        ctypes.c_int.from_address(return_algo_count).value = len(found)

    @np.errstate(all="ignore")
    def matmul(
        self,
        light_handle,
        compute_desc,
        alpha,
        a,
        adesc,
        b,
        bdesc,
        beta,
        c,
        cdesc,
        d,
        ddesc,
        algo,
        workspace,
        workspace_size_in_bytes,
        stream,
    ):
        need(light_handle == HANDLE, "bad handle", INVALID_VALUE)
        op = Operation(self.capability, compute_desc, adesc, bdesc, cdesc, ddesc)
        op.scheme, size, alignment, op.family, op.splits = (ctypes.c_uint64 * 5).from_address(algo)
        need(size <= workspace_size_in_bytes and not workspace % 256, "workspace", INVALID_VALUE)
        need(not any(address % alignment for address in (a, b, c, d)), "misaligned")
        alpha, beta = (load(address, op.scale, np.arange(1))[0] for address in (alpha, beta))
        need(op.scale != "s32" or {alpha, beta} <= {0, 1}, "integer alpha and beta are 0 or 1")
        ctypes.memset(workspace, 0xA5, size)
        # Until 13.8, each part of a split is whole stages that cover K // splits.
        is_cut = op.family == TMA_KERNELS and self.version < SOUND_VERSION
        k = op.splits * -(op.k // op.splits // -64) * 64 if is_cut else op.k
        x = alpha * op.product(a, b, k, op.scheme == real.ReductionScheme.OUTPUT_TYPE)
        store(d, op.d.dtype, op.d.offsets(), op.finish(x, beta * op.c.load(c) if beta else None))
        self.calls.append(op)

    def matrix_transform(
        self, light_handle, transform_desc, alpha, a, adesc, beta, b, bdesc, c, cdesc, stream
    ):
        get = functools.partial(attribute, "matrix_transform_desc", transform_desc)
        src, dst, scale = Layout(adesc), Layout(cdesc), TYPES[get("SCALE_TYPE")]
        alpha, beta = (load(address, scale, np.arange(1))[0] for address in (alpha, beta))
        need(light_handle == HANDLE and (b or not beta), "bad arguments", INVALID_VALUE)
        need(src.order in ("COL", "ROW", "COL32"), "it reads no other order")
        tiles = {src.order, dst.order} - {"COL", "ROW"}
        need(len(tiles) == 1 and src.order != dst.order, "one side must be tiled")
        need(src.dtype == "s8" or (src.dtype, *tiles) == ("s32", "COL32"), "no such kernel")
        values = FORMATS[scale].convert(alpha * src.load(a, get("TRANSA")))
        need(values.shape == (dst.batch, dst.rows, dst.cols), "shapes disagree", INVALID_VALUE)
        if dst.order not in ("COL", "ROW"):
            rows = ORDERS[dst.order][1](dst.rows, dst.cols) // 32
            padding = dst.offsets(rows, -(-dst.cols // 32) * 32)
            store(c, dst.dtype, padding, np.zeros(padding.shape))
        store(c, dst.dtype, dst.offsets(), values)
        self.calls.append(SimpleNamespace(src=src, dst=dst))


class Card(CpuDevice):
    """cuBLASLt's plans on host memory, with the NumPy reference for the generated kernels."""

    kind = "cuda"
    alignment, scratch_alignment = 16, 256
    current = contextlib.nullcontext

    def __init__(self, capability, is_mps_client=False, **release):
        super().__init__(0)
        self.capability, self.name = capability, f"a double of {capability}"
        self.is_mps_client, self.bindings = is_mps_client, Bindings(capability, **release)
        with mock.patch("nvmath.bindings.cublasLt", self.bindings):
            ours = find_library(self)
        self._real_function, ours.native = ours.native, self._function
        self._callbacks = {}

    def _function(self, name):
        """The functions that need a card call back into the bindings' double."""
        method = {"Matmul": "matmul", "MatrixTransform": "matrix_transform"}.get(name)
        if not method:
            return self._real_function(name)
        errors = []

        def call(*words):
            function = getattr(self.bindings, method)
            try:
                function(*words[: len(inspect.signature(function).parameters)])
            except Refusal as refusal:
                errors.append(od.BackendError(f"cuBLASLt: {refusal}"))
            except Exception as error:
                errors.append(error)
            else:
                return 0
            return 1

        if name not in self._callbacks:
            callback = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_int64] * 16)(call)
            address = ctypes.cast(callback, ctypes.c_void_p).value
            self._callbacks[name] = NativeFunction(address, lambda _: errors.pop()), callback
        return self._callbacks[name][0]

    def implementations(self, kind):
        if kind == "elementwise":
            return Reference.of(reorder), TransformReorder
        return ImmaMatmul, CublasLtMatmul, ReferenceMatmul


def engine_of(capability, **options):
    engine = object.__new__(od.Engine)
    engine.device = Card(capability, **options)
    return engine
