"""The peer of the CPU's benchmarks: an OpenMP build of oneDNN, through its C API."""

import ctypes
from ctypes import byref, c_char_p, c_float, c_int, c_int64, c_size_t, c_void_p

import onedpy as od

DATA_TYPES = {"f16": 1, "bf16": 2, "f32": 3, "s32": 4, "s8": 5, "u8": 6, "s4": 11, "u4": 12}
TENSORS = {"src": 1, "dst": 17, "weights": 33, "bias": 41, "gamma": 51, "beta": 52}
PARAMETERS = {"": 0, "scales": 4096, "zero_points": 8192}
ELTWISE = {"relu": 0x20, "gelu_tanh": 0x2B}
DIRECT, QUERY_IMPL, QUERY_WEIGHTS, TAG_ANY = 1, 8, 131, 1
INFERENCE, SOFTMAX, USE_SCALE, USE_SHIFT, RMS_NORM = 96, 0x30000, 0x2, 0x4, 0x20
REDUCTIONS = {"max": 0x2FFF2, "sum": 0x2FFF4, "mean": 0x2FFF6}
Dims = c_int64 * 12


class Refused(Exception):
    """oneDNN returned a status other than success."""


class ExecArg(ctypes.Structure):
    _fields_ = (("arg", c_int), ("memory", c_void_p))


class OneDnn:
    """Works on onedpy's `Memory`, so that both libraries get pages of the same kind."""

    def __init__(self):
        self.library = ctypes.CDLL("libdnnl.so.3")
        self.library.dnnl_memory_desc_get_size.restype = c_size_t
        self.library.dnnl_primitive_desc_query_md.restype = c_void_p
        self.library.dnnl_version.restype = ctypes.POINTER(c_int * 3)
        self.version = ".".join(map(str, self.library.dnnl_version()[0]))
        self.engine = self.new("engine_create", 1, c_size_t(0))
        self.stream = self.new("stream_create", self.engine, 1)

    def call(self, name, *arguments):
        if status := getattr(self.library, f"dnnl_{name}")(*arguments):
            raise Refused(f"dnnl_{name} returned status {status}")

    def new(self, name, *arguments):
        handle = c_void_p()
        self.call(name, byref(handle), *arguments)
        return handle

    def desc(self, desc, tag=None):
        head = desc.rank, Dims(*desc.dims), DATA_TYPES[desc.dtype]
        if tag == "any":
            return self.new("memory_desc_create_with_tag", *head, TAG_ANY)
        return self.new(
            "memory_desc_create_with_string_tag", *head, (tag or str(desc.tag)).encode()
        )

    def attr(self, attr):
        handle, post_ops = self.new("primitive_attr_create"), self.new("post_ops_create")
        for kind in ("scales", "zero_points"):
            for tensor, given in getattr(attr, kind).items():
                groups = given.groups or ()
                shape = given.mask, len(groups), Dims(*groups), DATA_TYPES[given.dtype]
                self.call(f"primitive_attr_set_{kind}", handle, TENSORS[tensor], *shape)
        for op in attr.post_ops:
            self.call("post_ops_append_eltwise", post_ops, ELTWISE[op.alg], c_float(0), c_float(0))
        self.call("primitive_attr_set_post_ops", handle, post_ops)
        return handle

    def bind(self, pd, descs, args):
        """The implementation's name, and a function that runs it."""
        primitive, name, pairs = self.new("primitive_create", pd), c_char_p(), []
        self.call("primitive_desc_query", pd, QUERY_IMPL, 0, byref(name))
        for key, memory in args.items():
            tensor, _, kind = key.partition("_")
            address = c_void_p(memory.buffer.address)
            handle = self.new("memory_create", descs[key], self.engine, address)
            pairs.append(ExecArg(TENSORS[tensor] | PARAMETERS[kind], handle))
        table = (ExecArg * len(pairs))(*pairs)

        def run():
            self.call("primitive_execute", primitive, self.stream, len(args), table)

        return name.value.decode(), run

    def reorder(self, args, attr, dst_desc=None):
        descs = {key: self.desc(memory.desc) for key, memory in args.items()}
        descs["dst"] = dst_desc or descs["dst"]
        ends = descs["src"], self.engine, descs["dst"], self.engine
        return self.bind(
            self.new("reorder_primitive_desc_create", *ends, self.attr(attr)), descs, args
        )

    def matmul(self, args, attr, plain, layout):
        """With weights that oneDNN itself has put into `layout`, from their `plain` f32 values."""
        descs = {key: self.desc(args[key].desc) for key in args if key != "weights"}
        weights, attributes = args["weights"], self.attr(attr)
        if weights.desc.dtype.is_integer and not args["src"].desc.dtype.is_integer:
            self.call("primitive_attr_set_fpmath_mode_v2", attributes, 0, 1)  # apply_to_int
        operands = descs["src"], self.desc(weights.desc, layout), descs.get("bias"), descs["dst"]
        pd = self.new("matmul_primitive_desc_create", self.engine, *operands, attributes)
        return self.bind_packed(pd, descs, args, plain)

    def convolution(self, args, attr, plain, stride, padding):
        """Likewise, in the layout of weights that oneDNN chooses. The window is square."""
        descs = {key: self.desc(args[key].desc) for key in args if key != "weights"}
        weights = self.desc(args["weights"].desc, "any")
        operands = descs["src"], weights, descs["bias"], descs["dst"]
        window = (Dims(n, n) for n in (stride, 0, padding, padding))
        arguments = self.engine, INFERENCE, DIRECT, *operands, *window, self.attr(attr)
        pd = self.new("convolution_forward_primitive_desc_create", *arguments)
        return self.bind_packed(pd, descs, args, plain)

    def bind_packed(self, pd, descs, args, plain):
        descs["weights"] = c_void_p(self.library.dnnl_primitive_desc_query_md(pd, QUERY_WEIGHTS, 0))
        size = self.library.dnnl_memory_desc_get_size(descs["weights"])
        packed = od.Memory(od.MemoryDesc([size], "u8"), plain.engine)
        self.reorder({"src": plain, "dst": packed}, od.Attr(), descs["weights"])[1]()
        return self.bind(pd, descs, args | {"weights": packed})

    def row_primitive(self, kind, args, attr, before, after):
        """`before` and `after` are the constructor's arguments around src and dst."""
        descs = {key: self.desc(memory.desc) for key, memory in args.items()}
        arguments = *before, descs["src"], descs["dst"], *after, self.attr(attr)
        return self.bind(self.new(kind, self.engine, *arguments), descs, args)

    def softmax(self, args, attr, axis, log):
        kind = "softmax_forward_primitive_desc_create"
        return self.row_primitive(kind, args, attr, (INFERENCE, SOFTMAX + log), (axis,))

    def layer_norm(self, args, attr, eps, rms):
        kind = "layer_normalization_forward_primitive_desc_create_v2"
        flags = USE_SCALE | (RMS_NORM if rms else USE_SHIFT)
        after = None, DATA_TYPES["f32"], c_float(eps), flags
        return self.row_primitive(kind, args, attr, (INFERENCE,), after)

    def reduction(self, args, attr, alg):
        kind, after = "reduction_primitive_desc_create", (c_float(0), c_float(0))
        return self.row_primitive(kind, args, attr, (REDUCTIONS[alg],), after)
