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
from ctypes import POINTER, byref, c_char_p, c_float, c_int, c_size_t, c_void_p
from typing import NamedTuple

import onedpy as od
from tests.onednn.constructors import DATA_TYPES, Dims, constructor, sources

ELTWISE = (
    *("relu", "tanh", "elu", "square", "abs", "sqrt", "linear", "soft_relu", "hardsigmoid"),
    *("logistic", "exp", "gelu_tanh", "swish", "log", "clip", "clip_v2", "pow", "gelu_erf"),
    *("round", "mish", "hardswish"),
)
BINARY = ("add", "mul", "max", "min", "div", "sub", "ge", "gt", "le", "lt", "eq", "ne")
_FIRST_ELTWISE, _FIRST_BINARY, _SELECT = 0x20, 0x1FFF0, 0x1FFFC

_ARGS = {"src": 1, "dst": 17, "weights": 33, "bias": 41}
_ARGS |= {"mean": 49, "variance": 50, "gamma": 51, "beta": 52}
_ARG_SRC_1, _ARG_SRC_2, _ARG_SCALES, _ARG_ZERO_POINTS, _ARG_POST_OP = 2, 3, 4096, 8192, 32768
_FIRST_OF_MANY_SOURCES, _TAG_ANY = 1024, 1
_QUERY_IMPL, _QUERY_ARG_DESC, _QUERY_PADDED_DIMS = 8, 255, 260
_STATIC, _DYNAMIC_MX, _DYNAMIC_FP = 1, 2, 3
_CPU, _IN_ORDER, _ALLOCATE = 1, 1, c_void_p(-1)


class Refused(Exception):
    """oneDNN returned a status other than success."""


class Desc(NamedTuple):
    """A descriptor for either library. `steps` are (method, *arguments) of descriptor algebra."""

    dims: tuple
    dtype: str
    tag: str | None = None
    strides: tuple | None = None
    steps: tuple = ()

    def without_any(self):
        return self._replace(tag=None) if self.tag == "any" else self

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
    library.dnnl_primitive_desc_query_md.restype = c_void_p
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

        head = len(desc.dims), Dims(*desc.dims), DATA_TYPES[desc.dtype]
        if desc.tag == "any":
            md = new("create_with_tag", *head, _TAG_ANY)
        elif desc.tag:
            md = new("create_with_string_tag", *head, c_char_p(desc.tag.encode()))
        else:
            md = new("create_with_strides", *head, desc.strides and Dims(*desc.strides))
        for method, first, *rest in desc.steps:
            if method == "submemory":
                md = new("create_submemory", md, Dims(*first), Dims(*rest[0]))
            elif method == "reshape":
                md = new("reshape", md, len(first), Dims(*first))
            else:
                md = new("permute_axes", md, (c_int * len(first))(*first))
        return md

    def post_ops(self, ops, mds):
        handle = self.new("post_ops", "post_ops_create")
        for index, op in enumerate(ops):
            operand, condition = (mds.get(f"post_op_{index}{end}") for end in ("", "_condition"))
            match op:
                case od.Sum():
                    dtype = DATA_TYPES[str(op.dtype)] if op.dtype else 0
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

    def attr(self, attr, mds, slots, is_grouped):
        def common(tensor, given):
            groups, mask = given.groups or (), given.mask
            if is_grouped and tensor == "weights":
                mask = mask << 1 | mask & 1
            dtype = DATA_TYPES[str(given.dtype)]
            return handle, slots[tensor], mask, len(groups), Dims(*groups), dtype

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


def _arg(name, attr, slots):
    if name.startswith("post_op_"):
        index = int(name.split("_")[2])
        slot = _ARGS["weights"] if isinstance(attr.post_ops[index], od.PRelu) else _ARG_SRC_1
        return _ARG_POST_OP * (index + 1) | (_ARG_SRC_2 if name.endswith("condition") else slot)
    for suffix, bit in (("_scales", _ARG_SCALES), ("_zero_points", _ARG_ZERO_POINTS)):
        if name.endswith(suffix):
            return slots[name.removesuffix(suffix)] | bit
    return slots[name]


def _with_groups(weights, groups):
    """A convolution's weights, with oneDNN's extra leading dim."""
    dims = groups, weights.dims[0] // groups, *weights.dims[1:]
    if weights.tag == "any":
        return weights._replace(dims=dims)
    return weights._replace(steps=(*weights.steps, ("reshape", dims)))


class Primitive(_Handles):
    """A primitive of oneDNN's, with its arguments. It is named, and takes options, as in onedpy.

    `descs` has a `Desc` for each argument, and `data` has its bytes. Those of a tensor whose tag is
    "any" are row-major, and oneDNN reorders them to and from its choice. `impl` names its kernel.
    """

    def __init__(self, kind, options, descs, data, attr):
        super().__init__()
        slots = dict(_ARGS)
        if kind in ("concat", "sum"):
            slots |= {name: _FIRST_OF_MANY_SOURCES + n for n, name in enumerate(sources(descs))}
        if is_grouped := kind.endswith("convolution") and options.get("groups", 1) > 1:
            descs = descs | {"weights": _with_groups(descs["weights"], options["groups"])}
        mds = {name: self.desc(desc) for name, desc in descs.items()}
        attributes = self.attr(attr, mds, slots, is_grouped)
        if kind == "matmul" and descs["src"].dtype == "f32":
            _call("primitive_attr_set_fpmath_mode_v2", attributes, 0, 1)  # strict, apply_to_int
        pd = self._describe(kind, options, descs, mds, attributes)
        impl = c_char_p()
        _call("primitive_desc_query", pd, _QUERY_IMPL, 0, byref(impl))
        self.impl = impl.value.decode()

        self._given, self._reorders_back, args = {}, {}, {}
        for name, raw in data.items():
            slot, desc = _arg(name, attr, slots), descs[name].without_any()
            md = self.desc(desc)
            given = args[slot] = self._holding(raw, desc, md)
            self._given[name] = given, len(raw)
            if descs[name].tag == "any":
                chosen = c_void_p(
                    _library().dnnl_primitive_desc_query_md(pd, _QUERY_ARG_DESC, slot)
                )
                args[slot] = self.new("memory", "memory_create", chosen, _engine(), _ALLOCATE)
                self._reorder(md, given, chosen, args[slot])()
                if name == "dst":
                    self._reorders_back[name] = self._reorder(chosen, args[slot], md, given)
        self.execute = self._bound(pd, args)
        """Runs the primitive, and waits for it."""

    def read(self, name):
        """An argument's bytes."""
        if name in self._reorders_back:
            self._reorders_back[name]()
        memory, size = self._given[name]
        with _mapped(memory) as address:
            return ctypes.string_at(address, size)

    def _describe(self, kind, options, descs, mds, attributes=None):
        call = constructor(_engine(), kind, options, descs, mds)
        return self.new("primitive_desc", *call, attributes)

    def _holding(self, raw, desc, md):
        """A view's memory is its parent's, which is what `raw` holds."""
        parent = self.desc(desc._replace(steps=()))
        assert len(raw) <= _library().dnnl_memory_desc_get_size(parent), desc
        owner = self.new("memory", "memory_create", parent, _engine(), _ALLOCATE)
        with _mapped(owner) as address:
            ctypes.memmove(address, raw, len(raw))
        buffer = c_void_p()
        _call("memory_get_data_handle", owner, byref(buffer))
        return self.new("memory", "memory_create", md, _engine(), buffer)

    def _bound(self, pd, args):
        primitive = self.new("primitive", "primitive_create", pd)
        table = (_ExecArg * len(args))(*args.items())

        def execute():
            _call("primitive_execute", primitive, _stream(), len(table), table)
            _call("stream_wait", _stream())

        return execute

    def _reorder(self, src_md, src, dst_md, dst):
        pd = self._describe("reorder", {}, {}, {"src": src_md, "dst": dst_md})
        return self._bound(pd, {_ARGS["src"]: src, _ARGS["dst"]: dst})


def run(kind, options, descs, data, attr):
    """Run a `Primitive` once. Returns every argument's bytes after it."""
    with Primitive(kind, options, descs, data, attr) as primitive:
        primitive.execute()
        return {name: primitive.read(name) for name in data}


def measure(desc):
    """A descriptor's size in bytes, and its padded dims."""
    with _Handles() as handles:
        md = handles.desc(desc)
        padded = POINTER(Dims)()
        _call("memory_desc_query", md, _QUERY_PADDED_DIMS, byref(padded))
        return _library().dnnl_memory_desc_get_size(md), tuple(padded[0][: len(desc.dims)])
