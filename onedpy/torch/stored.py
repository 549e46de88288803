"""The stored format: a layer's weights as plain tensors, the same on every device.

Every release reads every earlier VERSION, as the files in tests/pytorch/fixtures/ check.
"""

from __future__ import annotations

import json
import math
import numbers
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch
from torch import Tensor

import onedpy as od
from onedpy.functional.frameworks import torch_dtype
from onedpy.torch.schemes import Scheme, scheme_named

VERSION = 2
LARGEST_NIBBLE = 15
E8M0_NAN = 255
FLOATS = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
INPUT_TENSORS = ("input_order", "input_scale", "input_zero_point")
TENSORS = ("qweight", "scales", "zero_points", "global_scale", *INPUT_TENSORS)


@dataclass(frozen=True)
class Format:
    """A layer's scheme and sizes, which say how to read its tensors."""

    scheme: str
    in_features: int
    out_features: int
    group_size: int | None
    scale_dtype: str
    experts: int | None = None
    """The number of matrices in a stack of them. Each tensor then has this as its first dim."""

    def __post_init__(self) -> None:
        if self.scale_dtype not in self.recipe.scales:
            raise od.InvalidArgument(f"{self.scheme} has no scales of {self.scale_dtype!r}")
        size, usual = self.group_size, self.recipe.group_size
        if size is None and usual is None:
            return
        if not self.recipe.is_group_size_free and size != usual:
            has = f"a group_size of {usual}" if usual else "no group_size"
            raise od.InvalidArgument(f"{self.scheme} has {has}, not {size!r}")
        if type(size) is not int or size <= 0:
            raise od.InvalidArgument(
                f"group_size must be a positive integer, not {size!r}. For one group to each "
                "output, give a size of at least the number of inputs"
            )

    @classmethod
    def of(
        cls, scheme: str, k: int, n: int, group_size: int | None = None, dtype: object = "f32"
    ) -> Format:
        """The format for a layer of `k` inputs and `n` outputs, whose float type is `dtype`.

        The scales of groups take a 16-bit `dtype` if the scheme allows it, since kernels are
        fastest with those in the activations' type.
        """
        recipe, wanted = scheme_named(scheme), od.DataType.of(dtype).value
        if isinstance(group_size, numbers.Integral) and not isinstance(group_size, bool):
            group_size = int(group_size)  # The JSON header needs a plain int.
        group_size = recipe.group_size if group_size is None else group_size
        is_wanted = group_size and wanted in recipe.scales and wanted != "f32"
        return cls(scheme, k, n, group_size, wanted if is_wanted else recipe.scales[0])

    def fields(self) -> dict[str, Any]:
        """The format as JSON holds it."""
        return {name: value for name, value in asdict(self).items() if name != "experts" or value}

    @property
    def stack(self) -> tuple[int, ...]:
        """The dims that come before a matrix's own."""
        return () if self.experts is None else (self.experts,)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the float weight."""
        return *self.stack, self.out_features, self.in_features

    @property
    def recipe(self) -> Scheme:
        return scheme_named(self.scheme)

    @property
    def per_byte(self) -> int:
        return 8 // od.DataType.of(self.recipe.weights).bits

    @property
    def qweight_desc(self) -> od.MemoryDesc:
        """`qweight` as a matmul's weights, [K, N]. Each row of `qweight` starts on a byte."""
        k, n = self.in_features, self.out_features
        row = k + -k % self.per_byte
        strides = *(n * row for _ in self.stack), 1, row
        return od.MemoryDesc((*self.stack, k, n), self.recipe.weights, strides=strides)

    def tensors(self) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
        """The shape and type of each tensor that the scheme allows."""
        k, n, recipe = self.in_features, self.out_features, self.recipe
        grid = math.ceil(n / recipe.group_rows), math.ceil(k / (self.group_size or max(k, 1)))
        found = {
            "qweight": ((n, math.ceil(k / self.per_byte)), _storage_type(recipe.weights)),
            "scales": (grid, _storage_type(self.scale_dtype)),
            "input_order": ((k,), torch.int32),
        }
        if recipe.zero_points != "never" and self.group_size:
            found["zero_points"] = grid, _storage_type(recipe.weights)
        if recipe.has_global_scale:
            found["global_scale"] = (1,), torch.float32
        if recipe.activations and not self.group_size and not self.stack:
            found["input_scale"] = (1,), torch.float32
            if recipe.activations == "s8":
                found["input_zero_point"] = (1,), torch.int32
        return {name: ((*self.stack, *shape), dtype) for name, (shape, dtype) in found.items()}

    def required(self) -> list[str]:
        """The tensors that every layer of this format has."""
        optional = INPUT_TENSORS + ("zero_points",) * (self.recipe.zero_points == "optional")
        return [name for name in self.tensors() if name not in optional]

    def check_shape(self, shape: tuple[int, ...]) -> None:
        """Raise unless this is the format of a float weight with that shape."""
        if self.shape != shape:
            raise od.InvalidArgument(f"the weight has shape {self.shape}, expected {shape}")

    def check_values(self, name: str, tensor: Tensor) -> None:
        """Raise if a stored tensor has invalid values, as one from a damaged file may."""
        if tensor.is_meta:
            return
        if name == "qweight" and tensor.is_floating_point() and tensor.isnan().any():
            raise od.InvalidArgument("qweight must not hold NaN")
        if name == "zero_points" and self.per_byte > 1 and (tensor > LARGEST_NIBBLE).any():
            raise od.InvalidArgument(f"zero_points must be at most {LARGEST_NIBBLE}")
        if name == "input_order":
            features = torch.arange(self.in_features, device=tensor.device)
            if (tensor.sort().values != features).any():
                raise od.InvalidArgument("input_order must hold each input feature once")
        if name == "scales":
            is_e8m0 = self.scale_dtype == "e8m0"
            if not (tensor != E8M0_NAN if is_e8m0 else tensor.float().isfinite()).all():
                raise od.InvalidArgument(f"scales must be finite in {self.scale_dtype}")
        if name.endswith("_scale") and not ((tensor > 0) & tensor.isfinite()).all():
            raise od.InvalidArgument(f"{name} must be positive and finite")


@dataclass(frozen=True)
class Stored:
    """A format and its tensors, whose shapes and types are checked."""

    format: Format
    tensors: Mapping[str, Tensor]

    def __post_init__(self) -> None:
        allowed = self.format.tensors()
        if missing := set(self.format.required()) - self.tensors.keys():
            raise od.InvalidArgument(f"{self.format.scheme} needs {' and '.join(sorted(missing))}")
        for name, tensor in self.tensors.items():
            if name not in allowed:
                raise od.InvalidArgument(f"{self.format.scheme} takes no {name}")
            shape, dtype = allowed[name]
            expect(name, tensor, shape, dtype)
        if "input_zero_point" in self.tensors and "input_scale" not in self.tensors:
            raise od.InvalidArgument("input_zero_point needs an input_scale")

    @staticmethod
    def read(tensors: Mapping[str, Tensor]) -> Stored:
        """The layer that a file's header and tensors describe, with their values checked."""
        if missing := lacking(tensors):
            raise od.InvalidArgument(f"the layer needs {' and '.join(missing)}")
        format, _ = read_header(tensors["format"])
        return Stored(format, {n: tensors[n] for n in TENSORS if n in tensors}).validated()

    def header(self) -> Tensor:
        optional = sorted(self.tensors.keys() - self.format.required(), key=TENSORS.index)
        text = json.dumps({"version": VERSION, **self.format.fields(), "optional": optional})
        return torch.tensor(list(text.encode()), dtype=torch.uint8, device="cpu")

    @property
    def device(self) -> torch.device:
        return self.tensors["qweight"].device

    def validated(self) -> Stored:
        """Check the tensors' values too, as is needed for those from a file, and return self."""
        for name, tensor in self.tensors.items():
            self.format.check_values(name, tensor)
        return self

    def replaced(self, name: str, tensor: Tensor) -> Stored:
        """The same layer with other values in one tensor, which are checked."""
        self.format.check_values(name, tensor)
        return replace(self, tensors={**self.tensors, name: tensor})

    def map(self, fn: Callable[[Tensor], Tensor]) -> Stored:
        return replace(self, tensors={name: fn(tensor) for name, tensor in self.tensors.items()})


def read_header(header: Tensor) -> tuple[Format, list[str]]:
    """A layer's format, and the optional tensors that it is known to have."""
    try:
        fields = json.loads(bytes(header.tolist()))
        version = fields.pop("version")
        if version in range(1, VERSION + 1):
            optional = fields.pop("optional") if version > 1 else []
            return Format(**fields), sorted(optional, key=TENSORS.index)
    except (ValueError, TypeError, KeyError, AttributeError, RuntimeError) as error:
        raise od.InvalidArgument(f"format is not a layer's header: {error!r}") from error
    raise od.InvalidArgument(f"format has version {version}, and this onedpy reads 1 to {VERSION}")


def lacking(tensors: Mapping[str, Tensor]) -> list[str]:
    """The tensors that a layer still lacks. Without its header, only some are known."""
    needed = ["format", "qweight", "scales"]
    if "format" in tensors:
        format, optional = read_header(tensors["format"])
        needed = format.required() + optional
    return [name for name in needed if name not in tensors]


def expect(name: str, tensor: object, shape: tuple[int | None, ...], *dtypes: torch.dtype) -> None:
    """Raise unless `tensor` has this shape and one of these types. None matches any extent."""
    if not isinstance(tensor, Tensor):
        raise od.InvalidArgument(f"{name} must be a tensor, not {type(tensor).__name__}")
    fits = all(wanted in (None, got) for wanted, got in zip(shape, tensor.shape, strict=False))
    if not (fits and tensor.ndim == len(shape) and tensor.dtype in dtypes):
        raise od.InvalidArgument(
            f"{name} is {tensor.dtype} of shape {tuple(tensor.shape)}, expected "
            f"{' or '.join(map(str, dtypes))} of shape {str(shape).replace('None', 'any')}"
        )


def _storage_type(name: str) -> torch.dtype:
    """The type in the file. 4-bit values and e8m0 are stored as uint8, which all readers know."""
    dtype = od.DataType.of(name)
    return torch.uint8 if dtype.bits == 4 or dtype == "e8m0" else torch_dtype(dtype)
