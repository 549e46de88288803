"""What the drivers share whose results are sums of products of src and weights."""

import math
from abc import abstractmethod
from collections.abc import Callable

import numpy as np

from onedpy.cli.bench import grammar
from onedpy.cli.bench.fill import INPUT_SCALES, OPERANDS, Filler, Values
from onedpy.cli.bench.flags import BATCH, Flag
from onedpy.cli.bench.grammar import Dims
from onedpy.cli.bench.problem import Problem
from onedpy.cli.bench.tensor import Tensor
from onedpy.cli.reference.formats import F32, Array
from onedpy.cli.reference.interval import Interval
from onedpy.cli.reference.matmul import RELAXED_ACCUMULATION, exact_sum
from onedpy.cli.reference.pipeline import Pipeline, expand

PRODUCT_FLAGS = {
    "dt": Flag(grammar.one_or_each("SRC:WEI:DST", grammar.data_type), "f32"),
    "stag": Flag(grammar.tag, "any"),
    "wtag": Flag(grammar.tag, "any"),
    "dtag": Flag(grammar.tag, "any"),
    "strides": Flag(grammar.per_tensor(3, grammar.dims)),
    "bia-dt": Flag(grammar.optional_type, "undef"),
}
LAYER_FLAGS = {"dir": Flag(grammar.direction, "FWD_B"), **PRODUCT_FLAGS, "mb": BATCH}

_FACTORS = ("src", "weights")
_F32_INTEGERS = 2**24  # f32 holds every integer up to this
_ACTIVATION_RANGE = 8  # beyond this most activations are flat or straight
_FEWEST_TERMS = 2
_FEWEST_WITH_ZEROS = 8  # a zero in a smaller factor would wipe out much of the result
_RELAXED_TERMS = 64  # the error bound of a narrow accumulator grows with the terms


class Product(Problem):
    """It chooses data for which every sum is exact."""

    @property
    @abstractmethod
    def terms(self) -> int:
        """The most products in one sum."""

    @property
    @abstractmethod
    def rows_and_columns(self) -> Dims:
        """dst's size as a matrix, whose rows come from src and whose columns from the weights."""

    @property
    def operations(self) -> int:
        return 2 * self.tensors["dst"].elements * self.terms

    def factors_and_dst(self, *dims: Dims, runtime: Dims = (0, 0, 0)) -> dict[str, Tensor]:
        """src, weights and dst, as `PRODUCT_FLAGS` describe them."""
        case = self.case
        tags = case["stag"], case["wtag"], case["dtag"]
        rows = zip(dims, case["dt"], tags, case["strides"], runtime, strict=True)
        tensors = (Tensor.from_flags(*row) for row in rows)
        return dict(zip((*_FACTORS, "dst"), tensors, strict=True))

    def fill(self, filler: Filler) -> None:
        """The factors are small integers, and one is made sparse until every sum is exact."""
        if "bias" in self.tensors:
            filler.draw("bias", OPERANDS)
        ranges = {name: self._range(name) for name in _FACTORS}
        k = max(self.terms, 1)
        density = 1.0 if filler.dense else self._most_terms(filler, **ranges) / k
        # Zeros in the factor with more rows or columns leave fewer positions along K unchecked.
        rows, columns = self.rows_and_columns
        sparse = "src" if rows > columns else "weights"
        for name, choices in ranges.items():
            size = filler.period(name)
            values = filler.rng.integers(choices[0], choices[-1] + 1, size, np.int16)
            if size < _FEWEST_WITH_ZEROS:
                values[values == 0] = choices[-1]
            if name == sparse and density < 1:
                values *= filler.rng.random(size, np.float32) < density
            if f"{name}_zero_points" in self.tensors and self.tensors[name].format.is_integer:
                self._put_around_zero_points(filler, name, values)
            else:
                filler.put(name, values)

    def _put_around_zero_points(self, filler: Filler, name: str, values: Array) -> None:
        tensor, groups = self.tensors[name], self.parameters[f"{name}_zero_points"].groups
        zero_points = filler.values[f"{name}_zero_points"].numbers.clip(-256, 256).astype(np.int16)
        numbers = np.resize(values, tensor.dims)
        numbers += expand(zero_points, groups, tensor.dims)
        numbers.clip(max(tensor.format.lowest, -512), min(tensor.format.largest, 512), out=numbers)
        filler.values[name] = Values(numbers, numbers.astype(tensor.format.numpy))

    def _range(self, name: str) -> Array:
        """benchdnn's range for a factor. f32 gets its wide one only if dst can show the digits."""
        format_, dst = self.tensors[name].format, self.tensors["dst"].format
        if format_.is_integer:
            return np.arange(-4, 5) if format_.lowest else np.arange(9)
        limit = 4 if name == "src" else 2
        if format_.bits >= 32 and dst.largest >= F32.largest and not self._has_activation:
            limit = 64 if name == "src" else 128
        return np.arange(-limit, limit + 1)

    @property
    def _has_activation(self) -> bool:
        return any(op.kind == "eltwise" and op.alg != "linear" for op in self.post_ops)

    def _most_terms(self, filler: Filler, src: Array, weights: Array) -> float:
        """How many terms of a sum may be non-zero, for it to be exact and seldom to saturate."""
        given = (filler.values.get(f"{name}_scales") for name in _FACTORS)
        scales = [np.abs(s.numbers.flat[:64]) for s in given if s and s.numbers.any()]
        # Terms with different scales are multiples of the least, which takes up some of the bits.
        varied = sum(scale.size > 1 for scale in scales)
        spread = (max(INPUT_SCALES) / min(INPUT_SCALES)) ** varied
        limits = [_F32_INTEGERS / (src[-1] * weights[-1] * spread)]

        # A sum of n terms has a deviation that grows as √n, and a mean that grows as n.
        reach = _ACTIVATION_RANGE if self._has_activation else math.inf
        if "dst_scales" not in self.outputs:
            reach = min(reach, self.tensors["dst"].format.largest, F32.largest)
        typical = reach / 2 / math.prod(float(scale.mean()) for scale in scales)
        limits.append(typical**2 / (np.mean(src**2) * np.mean(weights**2)))
        if mean := src.mean() * weights.mean():
            limits.append(typical / mean)
        if self.case["attr-acc-mode"] in RELAXED_ACCUMULATION:
            limits.append(_RELAXED_TERMS)
        return float(max(min(limits), _FEWEST_TERMS))


class Layer(Product):
    """A product with `LAYER_FLAGS`, whose weights are [OC, ...] and whose dst is [N, OC, ...]."""

    @property
    def terms(self) -> int:
        return math.prod(self.tensors["weights"].dims[1:])

    @property
    def rows_and_columns(self) -> Dims:
        batch, channels, *size = self.tensors["dst"].dims
        return batch * math.prod(size), channels

    def parameter_mask(self, owner: str, policy: str) -> int:
        if (owner, policy) == ("weights", "per_oc"):
            return 1
        return super().parameter_mask(owner, policy)

    def with_bias(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """FWD_B has a bias even without --bia-dt, of the weights' type if that is a wide float."""
        format_, weights = self.case["bia-dt"], tensors["weights"]
        if not format_ and self.case["dir"] == "FWD_B":
            format_ = weights.format if weights.format.bits >= 16 else F32
        return tensors | ({"bias": Tensor(weights.dims[:1], format_)} if format_ else {})

    def biased_sums(
        self, pipeline: Pipeline, multiply: Callable[[Array, Array], Array]
    ) -> Interval:
        x = exact_sum(pipeline, multiply, self.case["attr-fpmath"], self.case["attr-acc-mode"])
        if "bias" not in pipeline.data:
            return x
        bias = pipeline.values("bias").reshape(-1, *[1] * (x.low.ndim - 2))
        return pipeline.tolerance.add(x, bias)
