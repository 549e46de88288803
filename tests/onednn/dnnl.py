"""Real oneDNN, from PyPI's `onednn`, through its C API.

The wheel is a SYCL build that needs Intel's runtime loaded globally and its OpenCL driver named
before the first enumeration. So this module runs in a process of its own (see conftest.py), and
its functions take and return plain data. Tensors travel as their physical bytes.
"""

import contextlib
import ctypes
import functools
import importlib.metadata
import os
from ctypes import POINTER, byref, c_char_p, c_float, c_int, c_int64, c_size_t, c_void_p
from typing import NamedTuple

import onedpy as od

_DATA_TYPES = {
    "f16": 1,
    "bf16": 2,
    "f32": 3,
    "s32": 4,
    "s8": 5,
    "u8": 6,
    "f64": 7,
    "f8_e5m2": 9,
    "f8_e4m3": 10,
    "s4": 11,
    "u4": 12,
    "e8m0": 13,
    "f4_e2m1": 14,
}
ELTWISE = (
    *("relu", "tanh", "elu", "square", "abs", "sqrt", "linear", "soft_relu", "hardsigmoid"),
    *("logistic", "exp", "gelu_tanh", "swish", "log", "clip", "clip_v2", "pow", "gelu_erf"),
    *("round", "mish", "hardswish"),
)
BINARY = ("add", "mul", "max", "min", "div", "sub", "ge", "gt", "le", "lt", "eq", "ne")
REDUCTIONS = (
    *("max", "min", "sum", "mul", "mean"),
    *("norm_lp_max", "norm_lp_sum", "norm_lp_power_p_max", "norm_lp_power_p_sum"),
)
_FIRST_ELTWISE, _FIRST_BINARY, _SELECT = 0x20, 0x1FFF0, 0x1FFFC
_FIRST_REDUCTION, _SOFTMAX, _LOG_SOFTMAX = 0x2FFF2, 0x30000, 0x30001
_INFERENCE = 96
_NORM_FLAGS, _RMS = {"variance": 0x1, "gamma": 0x2, "beta": 0x4}, 0x20

_ARGS = {"src": 1, "dst": 17, "weights": 33, "bias": 41}
_ARGS |= {"mean": 49, "variance": 50, "gamma": 51, "beta": 52}
_ARG_SRC_1, _ARG_SRC_2, _ARG_SCALES, _ARG_ZERO_POINTS, _ARG_POST_OP = 2, 3, 4096, 8192, 32768
_QUERY_PADDED_DIMS = 260
_STATIC, _DYNAMIC_MX, _DYNAMIC_FP = 1, 2, 3
_CPU, _IN_ORDER, _ALLOCATE = 1, 1, c_void_p(-1)
_Dims = c_int64 * 12


class Refused(Exception):
    """oneDNN returned a status other than success."""


class Desc(NamedTuple):
    """A descriptor for either library. `steps` are (method, *arguments) of descriptor algebra."""

    dims: tuple
    dtype: str
    tag: str | None = None
    strides: tuple | None = None
    steps: tuple = ()

    def in_onedpy(self):
        desc = od.MemoryDesc(self.dims, self.dtype, self.tag, strides=self.strides)
        for method, *arguments in self.steps:
            desc = getattr(desc, method)(*arguments)
        return desc


class _ExecArg(ctypes.Structure):
    _fields_ = (("arg", c_int), ("memory", c_void_p))


def _installed(package, name):
    return next(str(f.locate()) for f in importlib.metadata.files(package) if f.name == name)


@functools.cache
def _library():
    os.environ["OCL_ICD_FILENAMES"] = _installed("intel-opencl-rt", "libintelocl.so")
    folder = os.path.dirname(_installed("onednn", "libdnnl.so.3"))
    for name in ("libintlc.so.5", "libimf.so", "libsvml.so", "libtbb.so.12", "libsycl.so"):
        ctypes.CDLL(os.path.join(folder, name), ctypes.RTLD_GLOBAL)
    library = ctypes.CDLL(os.path.join(folder, "libdnnl.so.3"))
    library.dnnl_memory_desc_get_size.restype = c_size_t
    return library


def _call(name, *arguments):
    if status := getattr(_library(), f"dnnl_{name}")(*arguments):
        raise Refused(f"dnnl_{name} returned status {status}")


def _new(name, *arguments):
    handle = c_void_p()
    _call(name, byref(handle), *arguments)
    return handle


@functools.cache
def _engine():
    return _new("engine_create", _CPU, c_size_t(0))


@functools.cache
def _stream():
    return _new("stream_create", _engine(), _IN_ORDER)


class _Handles(contextlib.ExitStack):
    """Makes oneDNN's objects, and destroys them on exit."""

    def new(self, kind, constructor, *arguments):
        handle = _new(constructor, *arguments)
        self.callback(_call, f"{kind}_destroy", handle)
        return handle

    def desc(self, desc):
        def new(constructor, *arguments):
            return self.new("memory_desc", f"memory_desc_{constructor}", *arguments)

        head = len(desc.dims), _Dims(*desc.dims), _DATA_TYPES[desc.dtype]
        if desc.tag:
            md = new("create_with_string_tag", *head, c_char_p(desc.tag.encode()))
        else:
            md = new("create_with_strides", *head, desc.strides and _Dims(*desc.strides))
        for method, first, *rest in desc.steps:
            if method == "submemory":
                md = new("create_submemory", md, _Dims(*first), _Dims(*rest[0]))
            elif method == "reshape":
                md = new("reshape", md, len(first), _Dims(*first))
            else:
                md = new("permute_axes", md, (c_int * len(first))(*first))
        return md

    def post_ops(self, ops, mds):
        handle = self.new("post_ops", "post_ops_create")
        for index, op in enumerate(ops):
            operand, condition = (mds.get(f"post_op_{index}{end}") for end in ("", "_condition"))
            match op:
                case od.Sum():
                    dtype = _DATA_TYPES[str(op.dtype)] if op.dtype else 0
                    kind, arguments = "sum", (c_float(op.scale), op.zero_point, dtype)
                case od.Eltwise():
                    alg = _FIRST_ELTWISE + ELTWISE.index(op.alg)
                    kind, arguments = "eltwise", (alg, c_float(op.alpha), c_float(op.beta))
                case od.Binary():
                    kind, arguments = "binary", (_FIRST_BINARY + BINARY.index(op.alg), operand)
                case od.Select():
                    kind, arguments = "binary_v2", (_SELECT, operand, condition)
                case od.PRelu():
                    kind, arguments = "prelu", (op.mask,)
            _call(f"post_ops_append_{kind}", handle, *arguments)
        return handle

    def attr(self, attr, mds):
        def common(tensor, given):
            groups = given.groups or ()
            dtype = _DATA_TYPES[str(given.dtype)]
            return handle, _ARGS[tensor], given.mask, len(groups), _Dims(*groups), dtype

        handle = self.new("primitive_attr", "primitive_attr_create")
        for tensor, scales in attr.scales.items():
            dynamic = _DYNAMIC_MX if scales.dtype == "e8m0" else _DYNAMIC_FP
            mode = dynamic if scales.dynamic else _STATIC
            _call("primitive_attr_set_scales_v3", *common(tensor, scales), 0, mode)
        for tensor, zero_points in attr.zero_points.items():
            _call("primitive_attr_set_zero_points", *common(tensor, zero_points))
        _call("primitive_attr_set_post_ops", handle, self.post_ops(attr.post_ops, mds))
        return handle


@contextlib.contextmanager
def _mapped(memory):
    address = c_void_p()
    _call("memory_map_data", memory, byref(address))
    yield address
    _call("memory_unmap_data", memory, address)


def _arg(name, attr):
    if name.startswith("post_op_"):
        index = int(name.split("_")[2])
        slot = _ARGS["weights"] if isinstance(attr.post_ops[index], od.PRelu) else _ARG_SRC_1
        return _ARG_POST_OP * (index + 1) | (_ARG_SRC_2 if name.endswith("condition") else slot)
    tensor, _, kind = name.partition("_")
    return _ARGS[tensor] | {"": 0, "scales": _ARG_SCALES, "zero_points": _ARG_ZERO_POINTS}[kind]


def _constructor(kind, options, descs, mds):
    """The function that describes a primitive, and its arguments before the attributes."""
    engine, src, dst = _engine(), mds["src"], mds["dst"]
    name = "primitive_desc_create"
    match kind:
        case "matmul":
            return f"matmul_{name}", engine, src, mds["weights"], mds.get("bias"), dst
        case "reorder":
            return f"reorder_{name}", src, engine, dst, engine
        case "softmax":
            alg = _LOG_SOFTMAX if options["log"] else _SOFTMAX
            return f"softmax_forward_{name}", engine, _INFERENCE, alg, src, dst, options["axis"]
        case "layer_norm":
            flags = sum(_NORM_FLAGS.get(arg, 0) for arg in mds) + _RMS * options["rms"]
            gamma_type = _DATA_TYPES[descs["gamma"].dtype if "gamma" in descs else "f32"]
            rest = src, dst, mds.get("variance"), gamma_type, c_float(options["eps"]), flags
            return f"layer_normalization_forward_{name}_v2", engine, _INFERENCE, *rest
        case "reduction":
            alg = _FIRST_REDUCTION + REDUCTIONS.index(options["alg"])
            p, eps = (c_float(options.get(number, 0)) for number in ("p", "eps"))
            return f"reduction_{name}", engine, alg, src, dst, p, eps


def run(kind, options, descs, data, attr):
    """Run a primitive, which is named as in onedpy. Returns every argument's bytes after it."""
    with _Handles() as handles:
        mds = {name: handles.desc(desc) for name, desc in descs.items()}
        attributes = handles.attr(attr, mds)
        if kind == "matmul" and descs["src"].dtype == "f32":
            _call("primitive_attr_set_fpmath_mode_v2", attributes, 0, 1)  # strict, apply_to_int
        pd = handles.new("primitive_desc", *_constructor(kind, options, descs, mds), attributes)
        primitive = handles.new("primitive", "primitive_create", pd)

        memories = {}
        for name, raw in data.items():
            # A view's memory is its parent's, which is what `data` holds.
            parent = handles.desc(descs[name]._replace(steps=()))
            assert len(raw) <= _library().dnnl_memory_desc_get_size(parent), name
            owner = handles.new("memory", "memory_create", parent, _engine(), _ALLOCATE)
            with _mapped(owner) as address:
                ctypes.memmove(address, raw, len(raw))
            buffer = c_void_p()
            _call("memory_get_data_handle", owner, byref(buffer))
            memories[name] = handles.new("memory", "memory_create", mds[name], _engine(), buffer)

        args = [_ExecArg(_arg(name, attr), memory) for name, memory in memories.items()]
        _call("primitive_execute", primitive, _stream(), len(args), (_ExecArg * len(args))(*args))
        _call("stream_wait", _stream())
        results = {}
        for name, memory in memories.items():
            with _mapped(memory) as address:
                results[name] = ctypes.string_at(address, len(data[name]))
        return results


def measure(desc):
    """A descriptor's size in bytes, and its padded dims."""
    with _Handles() as handles:
        md = handles.desc(desc)
        padded = POINTER(_Dims)()
        _call("memory_desc_query", md, _QUERY_PADDED_DIMS, byref(padded))
        return _library().dnnl_memory_desc_get_size(md), tuple(padded[0][: len(desc.dims)])
