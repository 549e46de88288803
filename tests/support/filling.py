"""Random arguments that use each type's whole range and keep most results from saturating."""

import numpy as np

from tests.support.cases import Sum
from tests.support.formats import FORMATS


def _rms(values):
    values = values[np.isfinite(values)]
    return float(np.sqrt(np.mean(values**2))) if values.any() else 1.0


def _scales(rng, tensor, typical):
    format = FORMATS[tensor.dtype]
    if tensor.dtype == "e8m0":
        return format.convert(typical * rng.uniform(0.25, 4, tensor.dims))
    typical = np.clip(typical, 16 * format.smallest, format.largest / 2)
    return format.convert(typical * rng.uniform(0.5, 1.5, tensor.dims))


def _zero_points(rng, tensor, owner_type):
    own, owner = FORMATS[tensor.dtype], FORMATS[owner_type]
    lowest, largest = max(own.lowest, owner.lowest, -128), min(own.largest, owner.largest, 255)
    return rng.integers(lowest, largest, tensor.dims, endpoint=True).astype(np.float64)


def sum_type(case):
    """The type in which a sum reads dst, or None without a sum."""
    sums = [op for op in case.post_ops if isinstance(op, Sum)]
    return (sums[0].dtype or case.dtype("dst")) if sums else None


def inputs(case, tensors, given, rng, small):
    """Every input but dst's scales. With `small`, data are integers within 3: sums are exact."""
    data = {
        name: np.broadcast_to(np.asarray(values, np.float64), tensors[name].dims)
        for name, values in given.items()
    }

    def draw(dtype, dims):
        if small and dtype != "e8m0":
            return FORMATS[dtype].convert(rng.integers(-3, 4, dims))
        return FORMATS[dtype].random(rng, dims)

    for name, tensor in tensors.items():
        owner = name.split("_")[0]
        if name in data or name in ("dst_scales", "residual_dst"):
            continue
        if name == "dst":
            if sum_type(case):
                data[name] = draw(sum_type(case), tensor.dims)
        elif name == "offsets":
            rows = tensors["dst"].dims[0]
            data[name] = np.sort(rng.integers(0, rows + 1, tensor.dims)).astype(np.float64)
        elif name in ("positions", "indices"):  # They all differ, and may lie outside the rows.
            rows = tensors["cos" if name == "positions" else "dst"].dims[-2]
            choices = np.arange(-1, max(rows + 1, tensor.dims[-1]))
            choices = np.broadcast_to(choices, (*tensor.dims[:-1], len(choices)))
            data[name] = rng.permuted(choices, axis=-1)[..., : tensor.dims[-1]].astype(np.float64)
        elif name == "key_lengths":
            keys = tensors["key"].dims[2]
            data[name] = rng.integers(keys // 2, keys + 1, tensor.dims).astype(np.float64)
        elif name == "variance":
            data[name] = np.abs(draw(tensor.dtype, tensor.dims))
        elif name.endswith("_scales"):
            terms = max(tensors["src"].dims[-1], 1) if owner == "weights" else 1
            data[name] = _scales(rng, tensor, 1 / (_rms(data[owner]) * terms**0.5))
        elif name.endswith("_zero_points"):
            zero_points = _zero_points(rng, tensor, case.dtype(owner))
            data[name] = np.fmod(zero_points, 4) if small or owner == "dst" else zero_points
        elif name.endswith("_condition"):
            data[name] = rng.choice([0.0, 0.0, 0.0, 1.0, 2.0, -128.0], tensor.dims)
        elif tensor.dtype == "s32" and name != "src" and not small:
            data[name] = rng.integers(-1000, 1000, tensor.dims).astype(np.float64)
        else:
            data[name] = draw(tensor.dtype, tensor.dims)
    return data | (_spoilt_past_lengths(tensors, data) if "key_lengths" in data else {})


def _spoilt_past_lengths(tensors, data):
    """The floats that attention has for each key, with NaN past each batch's length."""
    is_past = np.arange(tensors["key"].dims[2]) >= data["key_lengths"][:, None, None, None]
    spoilt = {}
    for name in {"key", "value", "key_scales", "value_scales", "mask"} & set(data):
        format = FORMATS[tensors[name].dtype]
        where = is_past if name == "mask" else is_past.swapaxes(2, 3)
        if len(data[name]) == 1:
            where = where.all(0, keepdims=True)
        if np.broadcast_shapes(where.shape, data[name].shape) == data[name].shape:
            spoilt[name] = np.where(where, format.convert(np.nan), data[name])
    return spoilt


def dst_scales(case, tensor, result, rng):
    """Scales under which a few results saturate a narrow dst, and most do not."""
    dst = FORMATS[case.dtype("dst")]
    narrow = dst.bits <= 8 or dst.is_integer
    return _scales(rng, tensor, _rms(result) / (min(dst.largest, 1000) / 2.5 if narrow else 1))
