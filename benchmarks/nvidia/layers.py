"""The layers that onedpy runs, on random data, each checked against PyTorch in f32."""

from dataclasses import dataclass, field
from functools import partial

import torch
import torch.nn.functional as F

import onedpy as od
from benchmarks.nvidia.timing import rotated

TORCH_TYPES = {
    "f32": torch.float32,
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "f8_e4m3": torch.float8_e4m3fn,
    "s32": torch.int32,
    "s8": torch.int8,
    "u8": torch.uint8,
}
NIBBLES = {
    "u4": range(16),
    "s4": [*range(8), *range(-8, 0)],
    "f4_e2m1": [s * v for s in (1, -1) for v in (0, 0.5, 1, 1.5, 2, 3, 4, 6)],
}
ACTIVATIONS = {"gelu_tanh": partial(F.gelu, approximate="tanh"), "swish": F.silu}
EXPERT_ENDS = (100, 900, 900, 1500, 2600, 2616, 3500, 4096)  # of 4096 rows
TOLERANCE = 2**-7  # of the result's norm: bf16 rounds by 2**-9, and so do weights widened to it
FP8_TOLERANCE = 2**-4  # half of e4m3's last place


@dataclass(frozen=True)
class Layer:
    types: str
    scales: dict = field(default_factory=dict)
    zero_points: dict = field(default_factory=dict)
    bias: str | None = None
    activation: str | None = None
    gated: bool = False
    experts: int = 0
    runtime_m: bool = False
    accumulation: str = "strict"
    layouts: str = "ab:any:ab"  # A blocked src or dst must need no padding.

    def pd(self, engine, m, n, k, impl=None):
        src, weights, dst = self.types.split(":")
        m = od.RUNTIME if self.runtime_m else m
        layouts = self.layouts.split(":")
        dst_md = od.MemoryDesc((m, n), dst, layouts[2])
        post_ops = [od.Eltwise(self.activation)] if self.activation else []
        post_ops += [od.Binary("mul", dst_md)] * self.gated
        batch = (self.experts,) if self.experts else ()
        return (od.grouped_matmul_pd if self.experts else od.matmul_pd)(
            engine,
            od.MemoryDesc((m, k), src, layouts[0]),
            od.MemoryDesc((*batch, k, n), weights, layouts[1]),
            dst_md,
            od.Attr(self.scales, self.zero_points, post_ops, accumulation=self.accumulation),
            bias_md=self.bias and od.MemoryDesc((1, n), self.bias),
            impl=impl,
        )

    def activate(self, sums):
        return ACTIVATIONS[self.activation](sums) if self.activation else sums


def expert_ends(rows, experts):
    """Eight experts are as uneven as EXPERT_ENDS, and any other number are chosen at random."""
    if experts == len(EXPERT_ENDS):
        return [end * rows // EXPERT_ENDS[-1] for end in EXPERT_ENDS]
    chosen = torch.randint(experts, (rows,), generator=torch.Generator().manual_seed(rows))
    return chosen.bincount(minlength=experts).cumsum(0).tolist()


def random(dims, dtype):
    """A row-major tensor's storage, and its values in f32."""
    if dtype in NIBBLES:
        pairs = torch.randint(256, (*dims[:-1], dims[-1] // 2), dtype=torch.uint8, device="cuda")
        codes = torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2)
        return pairs, torch.tensor(NIBBLES[dtype], dtype=torch.float32, device="cuda")[codes.int()]
    if dtype in ("s8", "u8"):
        stored = torch.randint(256, dims, dtype=torch.uint8, device="cuda").view(TORCH_TYPES[dtype])
    else:
        stored = torch.randn(dims, device="cuda").to(TORCH_TYPES[dtype])
    return stored, stored.float()


def random_zero_points(dims, dtype, tensor_dtype):
    """They lie within their tensor's range, as a quantiser's do, whatever their own type."""
    if dtype in NIBBLES or tensor_dtype not in NIBBLES:
        return random(dims, dtype)
    values = random(dims, tensor_dtype)[1]
    return values.to(TORCH_TYPES[dtype]), values


def e8m0_values(codes):
    return torch.exp2(codes.float() - 127)


def random_scales(dims, dtype, typical):
    if dtype == "e8m0":
        codes = torch.randint(122, 126, dims, dtype=torch.uint8, device="cuda")
        return codes, e8m0_values(codes)
    stored = ((torch.rand(dims, device="cuda") + 0.5) * typical).to(TORCH_TYPES[dtype])
    return stored, stored.float()


class Run:
    """A layer at one shape, with its arguments and the result that they should give.

    `stored` has the inputs' plain bytes, with the weights as N×K, and `values` has them in f32.
    """

    def __init__(self, layer, stream, shape, impl=None):
        self.layer, self.stream, self.pd = layer, stream, layer.pd(stream.engine, *shape, impl)
        src = od.MemoryDesc(shape[::2], self.pd.desc("src").dtype)
        self.desc = partial(self.pd.desc, src=src) if layer.runtime_m else self.pd.desc
        self.shape, self.args, self.values, self.stored = shape, {}, {}, {}
        for name in set(self.pd.args) - {"weights", "dst", "offsets"}:
            desc = self.desc(name)
            tensor, _, kind = name.partition("_")
            if kind == "scales":  # which keep the sums near 1, so that the bias does not hide them
                typical = 2**-9 if self.desc(tensor).dtype in ("s8", "u8") else 2**-3
                typical = 2**-5 if tensor == "dst" else typical
                stored, self.values[name] = random_scales(desc.dims, desc.dtype, typical)
                if layer.scales[tensor].layout == "ba":
                    stored = stored.mT.contiguous()
            elif kind == "zero_points":
                types = desc.dtype, self.desc(tensor).dtype
                stored, self.values[name] = random_zero_points(desc.dims, *types)
            else:
                stored, self.values[name] = random(desc.dims, desc.dtype)
            self.args[name], self.stored[name] = self.memory(name, stored), stored
        if self.desc("src").strides is None:
            self.args["src"] = self.memory(
                "src", self.moved(self.stored["src"], src, self.desc("src"))
            )
        if layer.experts:
            self.ends = expert_ends(shape[0], layer.experts)
            self.stored["offsets"] = torch.tensor(self.ends, dtype=torch.int32, device="cuda")
            self.args["offsets"] = self.memory("offsets", self.stored["offsets"])
        self.dst = torch.empty(shape[:2], dtype=TORCH_TYPES[self.desc("dst").dtype], device="cuda")
        self.args["dst"] = self.memory("dst", self.dst)
        parameters = {name: t for name, t in self.stored.items() if name.startswith("weights_")}
        self.weights = [
            {"weights": self.memory("weights", copy)}
            | {name: self.memory(name, tensor.clone()) for name, tensor in parameters.items()}
            for copy in rotated(self.packed_weights())
        ]
        self.expected = self.reference()

    def memory(self, name, tensor):
        return od.Memory(self.desc(name), self.stream.engine, tensor.view(-1).view(torch.uint8))

    def moved(self, tensor, source, target):
        """The bytes of a tensor in another layout."""
        engine, size = self.stream.engine, target.size
        result = torch.empty(size, dtype=torch.uint8, device="cuda")
        args = {
            "src": od.Memory(source, engine, tensor.view(-1).view(torch.uint8)),
            "dst": od.Memory(target, engine, result),
        }
        od.reorder_pd(engine, source, target).create().execute(self.stream, args)
        return result

    def packed_weights(self):
        desc = self.desc("weights")
        stored, values = random(desc.mT.dims, desc.dtype)
        self.stored["weights"], self.values["weights"] = stored, values.mT
        return self.moved(stored, od.MemoryDesc(desc.mT.dims, desc.dtype).mT, desc)

    def parameter(self, tensor, kind, default):
        """Scales or zero points, spread over their groups."""
        if f"{tensor}_{kind}" not in self.values:
            return default
        values, dims = self.values[f"{tensor}_{kind}"], self.desc(tensor).dims
        for axis, size in zip(
            (-2, -1), getattr(self.layer, kind)[tensor].groups or (), strict=False
        ):
            values = values.repeat_interleave(size, axis).narrow(axis, 0, dims[axis])
        return values

    def reference(self):
        src, weights = (
            (self.values[t] - self.parameter(t, "zero_points", 0)) * self.parameter(t, "scales", 1)
            for t in ("src", "weights")
        )
        if self.layer.experts:
            parts = src.tensor_split(self.ends[:-1])
            result = torch.cat([rows @ matrix for rows, matrix in zip(parts, weights, strict=True)])
        else:
            result = src @ weights
        result += self.values.get("bias", 0)
        result = self.layer.activate(result)
        result *= self.values.get("post_op_1", 1)
        if self.pd.attr.is_dynamic:
            return result
        result /= self.parameter("dst", "scales", 1)
        return result.round().clamp(-128, 127) if self.dst.dtype == torch.int8 else result

    def calls(self, primitive=None):
        """One for each copy of the weights, once the result has proved right."""
        execute = (primitive or self.pd.create()).execute
        calls = [partial(execute, self.stream, self.args | w) for w in self.weights]
        self.dst.view(torch.uint8).fill_(255)
        calls[-1]()
        result, tolerance, desc = self.dst.float(), TOLERANCE, self.desc("dst")
        if desc.strides is None:
            rows = self.moved(self.dst, desc, od.MemoryDesc(desc.dims, desc.dtype))
            result = rows.view(self.dst.dtype).view_as(self.dst).float()
        if self.pd.attr.is_dynamic:
            scales = self.stored["dst_scales"]
            self.values["dst_scales"] = (
                e8m0_values(scales) if scales.dtype == torch.uint8 else scales
            )
            result, tolerance = result * self.parameter("dst", "scales", 1), FP8_TOLERANCE
        self.check(result, tolerance)
        return calls

    def check(self, result, tolerance):
        error = (result - self.expected).norm() / self.expected.norm()
        if not error < tolerance:
            raise AssertionError(f"{self.layer.types} at {self.shape} is off by {error:.2g}")
