"""The C call that describes each of oneDNN's primitives, from the options of onedpy's own."""

from ctypes import c_float, c_int64, c_void_p

import numpy as np

DATA_TYPES = {"f16": 1, "bf16": 2, "f32": 3, "s32": 4, "s8": 5, "u8": 6, "f64": 7}
DATA_TYPES |= {"f8_e5m2": 9, "f8_e4m3": 10, "s4": 11, "u4": 12, "e8m0": 13, "f4_e2m1": 14}
REDUCTIONS = (
    *("max", "min", "sum", "mul", "mean"),
    *("norm_lp_max", "norm_lp_sum", "norm_lp_power_p_max", "norm_lp_power_p_sum"),
)
_FIRST_REDUCTION, _SOFTMAX, _LOG_SOFTMAX = 0x2FFF2, 0x30000, 0x30001
_DIRECT = {"convolution": 0x1, "deconvolution": 0xA}
_ALGORITHMS = {"max": 0x1FF, "avg_include_padding": 0x2FF, "avg_exclude_padding": 0x3FF}
_ALGORITHMS |= {"across_channels": 0xAFF, "within_channel": 0xBFF}
_ALGORITHMS |= {"nearest": 0x2FFF0, "linear": 0x2FFF1}
_INFERENCE = 96
_NORM_FLAGS, _RMS = {"variance": 0x1, "gamma": 0x2, "beta": 0x4}, 0x20
_CREATE = "primitive_desc_create"

Dims = c_int64 * 12


def sources(names):
    """The names of a concat's or a sum's sources, in order."""
    return [name for name in names if name == "src" or name.removeprefix("src_").isdigit()]


def constructor(engine, kind, options, descs, mds):
    """The function that describes a primitive, and its arguments before the attributes."""
    src, weights, bias, dst = map(mds.get, ("src", "weights", "bias", "dst"))
    flags = sum(_NORM_FLAGS.get(name, 0) for name in mds)
    joined = [mds[name] for name in sources(mds)]
    count, joined = len(joined), (c_void_p * len(joined))(*joined)

    def forward(name, *arguments, version=""):
        return f"{name}_forward_{_CREATE}{version}", engine, _INFERENCE, *arguments

    def floats(*names):
        return (c_float(options.get(name, 0)) for name in names)

    match kind:
        case "matmul":
            return f"matmul_{_CREATE}", engine, src, weights, bias, dst
        case "reorder":
            return f"reorder_{_CREATE}", src, engine, dst, engine
        case "reduction":
            alg = _FIRST_REDUCTION + REDUCTIONS.index(options["alg"])
            return f"reduction_{_CREATE}", engine, alg, src, dst, *floats("p", "eps")
        case "concat":
            return f"concat_{_CREATE}", engine, dst, count, options["axis"], joined
        case "sum":
            scales = (c_float * count)(*options["scales"])
            return f"sum_{_CREATE}", engine, dst, count, scales, joined
        case "softmax":
            alg = _LOG_SOFTMAX if options["log"] else _SOFTMAX
            return forward(kind, alg, src, dst, options["axis"])
        case "layer_norm":
            gamma_type = DATA_TYPES[descs["gamma"].dtype if "gamma" in descs else "f32"]
            rest = mds.get("variance"), gamma_type, *floats("eps"), flags + _RMS * options["rms"]
            return forward("layer_normalization", src, dst, *rest, version="_v2")
        case "batch_norm":
            return forward("batch_normalization", src, dst, *floats("eps"), flags)
        case "group_norm":
            groups = c_int64(options["groups"])
            return forward("group_normalization", src, dst, groups, *floats("eps"), flags)
        case "convolution" | "deconvolution":
            window = _window(options, len(descs["src"].dims) - 2)
            return forward(kind, _DIRECT[kind], src, weights, bias, dst, *window)
        case "pooling":
            rank = len(descs["src"].dims) - 2
            strides, *rest = _window(options, rank)
            kernel = Dims(*np.broadcast_to(options["kernel"], rank))
            return forward(kind, _ALGORITHMS[options["alg"]], src, dst, strides, kernel, *rest)
        case "inner_product":
            return forward(kind, src, weights, bias, dst)
        case "prelu":
            return forward(kind, src, weights, dst)
        case "resampling":
            return forward(kind, _ALGORITHMS[options["alg"]], None, src, dst)
        case "lrn":
            numbers = c_int64(options["size"]), *floats("alpha", "beta", "k")
            return forward(kind, _ALGORITHMS[options["alg"]], src, dst, *numbers)
        case "shuffle":
            group_size = descs["src"].dims[options["axis"]] // options["groups"]
            return forward(kind, src, dst, options["axis"], c_int64(group_size))


def _window(options, rank):
    """The strides, the dilation from 0, and the padding before and after."""
    strides, dilation = (np.broadcast_to(options.get(n, 1), rank) for n in ("strides", "dilation"))
    padding = options.get("padding", 0)
    pairs = [np.broadcast_to(p, 2) for p in ([padding] * rank if np.isscalar(padding) else padding)]
    return [Dims(*numbers) for numbers in (strides, dilation - 1, *np.transpose(pairs))]
