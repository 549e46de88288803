"""An operation as the user declared it: a table of arguments, a shape rule, and a lowering."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, ClassVar, NamedTuple, TypeAlias, TypedDict

from onedpy.concurrency import cached_property
from onedpy.errors import InvalidArgument
from onedpy.memory.desc import MemoryDesc
from onedpy.memory.dtypes import DataType
from onedpy.memory.layout import RUNTIME
from onedpy.primitives.attr import QUANTISABLE, Attr, Parameter, Scales
from onedpy.primitives.checks import checked_desc
from onedpy.primitives.epilogue import Stage, lower_post_op
from onedpy.primitives.operand import Operand, Quantized
from onedpy.primitives.post_ops import Binary, PRelu, Select, Sum
from onedpy.primitives.problem import Problem

Dims: TypeAlias = Mapping[str, tuple[int, ...]]
Descs: TypeAlias = Mapping[str, MemoryDesc]


class Role(Enum):
    INPUT = auto()
    OUTPUT = auto()
    BROADCAST = auto()
    """An input, such as a bias, each of whose dims is 1 or that of `Operation.span`."""


class Argument(NamedTuple):
    """One row of an operation's table: a tensor for which the user gives a descriptor."""

    name: str
    role: Role = Role.INPUT
    is_quantisable: bool = True
    """Whether the attributes may give it scales and zero points."""
    may_alias: tuple[str, ...] = ()
    """The inputs that this output may alias, element for element, to run in place."""
    layout_like: str = ""
    """The tensor whose layout it takes if its own is "any". By default an implementation picks."""
    parameter: str = ""
    """The name of its descriptor in the `*_pd` function, if that is not `<name>_md`."""
    is_optional: bool = False
    is_index: bool = False
    """Whether it holds indices, which are s32 or s64 and have no scales or zero points."""
    is_float: bool = False
    """Whether its type must be a float of 16 bits or more, since it has no scales."""


class Tensors(TypedDict):
    """The fields that every problem has."""

    src: Quantized
    dst: Quantized
    stages: tuple[Stage, ...]
    dynamic: bool


def floats(name: str, role: Role = Role.INPUT, **fields: Any) -> Argument:
    return Argument(name, role, is_quantisable=False, is_float=True, **fields)


def indices(name: str, role: Role = Role.INPUT, *, is_optional: bool = False) -> Argument:
    return Argument(name, role, is_quantisable=False, is_optional=is_optional, is_index=True)


@dataclass(frozen=True, init=False)
class Operation(ABC):
    """What every primitive shares. Post-ops and dynamic scales apply to the output "dst".

    A subclass has a `name` and a `table`, and defines `check` and `lower`.
    """

    name: ClassVar[str]
    table: ClassVar[tuple[Argument, ...]]
    has_images: ClassVar[bool] = False
    """Whether dst is [N, C, *spatial], in which only the samples are independent."""

    given: tuple[tuple[str, MemoryDesc], ...]
    attr: Attr
    options: Any
    """The primitive's own parameters, such as an algorithm, as one hashable value."""

    def __init__(self, attr: Attr | None, options: Any = None, **descs: MemoryDesc | None) -> None:
        """Declare the operation. None leaves out an optional argument."""
        if not isinstance(attr, Attr | None):
            raise InvalidArgument(f"attr must be an Attr or None, not {attr!r}")
        given = tuple(
            (row.name, checked_desc(row.parameter or f"{row.name}_md", descs.get(row.name)))
            for row in self.table
            if not row.is_optional or descs.get(row.name) is not None
        )
        vars(self).update(given=given, attr=attr or Attr(), options=options)

    def __init_subclass__(cls) -> None:
        QUANTISABLE.update(dict.fromkeys(row.name for row in cls.table if row.is_quantisable))

    @abstractmethod
    def check(self, dims: Dims) -> None:
        """The shape rule: raise InvalidArgument unless the tensors' dims, RUNTIME or not, fit."""

    @abstractmethod
    def lower(self, descs: Descs) -> Problem:
        """The problem that implementations are given, for these descriptors of the arguments."""

    def tied_dims(self) -> Iterator[list[tuple[str, int]]]:
        """The sets of (tensor, axis) that must have one extent, unless they broadcast.

        By default, each set is the same axis of every tensor.
        """
        return ([(name, d) for name in self.tensors] for d in range(self.tensors["dst"].rank))

    def derived_dims(self, dims: Dims, default: int) -> Dims:
        """Fill in the runtime dims that no tie decides, such as the size of a pooled image.

        One that nothing decides becomes `default`, or a size near it that the shape rule allows.
        """
        return dims

    def span(self, name: str, dims: Dims) -> tuple[int, ...]:
        """The dims that an argument broadcasts against."""
        return dims["dst"]

    @cached_property
    def tensors(self) -> Descs:
        """The main inputs and outputs, whose dims decide those of all the other arguments."""
        broadcast = {row.name for row in self.table if row.role is Role.BROADCAST}
        return {name: desc for name, desc in self.given if name not in broadcast}

    @cached_property
    def parameters(self) -> Mapping[str, tuple[str, Parameter]]:
        """Scales and zero points by argument name, each with the name of its tensor."""
        quantisable = [row.name for row in self.table if row.is_quantisable]
        found: dict[str, tuple[str, Parameter]] = {}
        for suffix in ("scales", "zero_points"):
            for tensor, parameter in getattr(self.attr, suffix).items():
                if tensor not in quantisable:
                    raise InvalidArgument(f"attr has {suffix} for {tensor}: a {self.name} has none")
                found[f"{tensor}_{suffix}"] = tensor, parameter
        return found

    @cached_property
    def outputs(self) -> tuple[str, ...]:
        tensors = (
            row.name for row in self.table if row.role is Role.OUTPUT and row.name in self.tensors
        )
        return (*tensors, *(name for name, (_, p) in self.parameters.items() if p.dynamic))

    def may_alias(self, output: str, other: str) -> bool:
        """Whether an output may alias another argument, each of whose elements is read first."""
        if output == "dst" and other.startswith("post_op"):
            return True
        return any(row.name == output and other in row.may_alias for row in self.table)

    @cached_property
    def arguments(self) -> Descs:
        """Every argument's descriptor as it was declared. Reading this validates the operation."""
        dims = self._declared_dims
        self.check(dims)
        descs = {**self.tensors, **self.auxiliary_descs(dims)}
        self._check_types(descs)
        self.attr.check_dst(self.tensors["dst"], is_image=self.has_images)
        self.check_outputs(descs)
        return descs

    def check_outputs(self, descs: Descs) -> None:
        for name in self.outputs:
            if descs[name].is_concrete and descs[name].overlaps_itself:
                raise InvalidArgument(f"{name} is {descs[name]}: its elements must not overlap")

    def auxiliary_descs(self, dims: Dims) -> dict[str, MemoryDesc]:
        """The descriptors of the arguments other than `tensors`, when those have these dims."""
        descs = {name: p.desc(name, dims[tensor]) for name, (tensor, p) in self.parameters.items()}
        for i, op in enumerate(self.attr.post_ops):
            name, dst = f"post_op_{i}", self.tensors["dst"]
            if isinstance(op, Binary | Select):
                descs[name] = self._broadcast(name, op.desc, dims)
            if isinstance(op, Select):
                name += "_condition"
                descs[name] = self._broadcast(name, op.condition_desc, dims)
            if isinstance(op, PRelu):
                descs[name] = Scales(op.mask).desc(name, self.span(name, dims))
            if isinstance(op, Sum) and op.dtype is DataType.s64:
                raise InvalidArgument(f"{name}: Sum's dtype is int64, which only indices may be")
            if isinstance(op, Sum) and op.dtype and op.dtype.bits != dst.dtype.bits:
                raise InvalidArgument(
                    f"{name}: Sum's dtype {op.dtype} must be as wide as dst's {dst.dtype}"
                )
        for name, desc in self.given:
            if name not in self.tensors:
                descs[name] = self._broadcast(
                    name, desc.with_rank(len(self.span(name, dims))), dims
                )
        return descs

    def with_layouts(self, choose: Callable[[Operand], MemoryDesc]) -> Descs:
        """The declared descriptors, with each "any" replaced by an implementation's choice."""
        descs = dict(self.arguments)
        models = {row.name: row.layout_like for row in self.table}
        for name, desc in self.arguments.items():
            if not desc.is_any:
                continue
            model = descs.get(models.get(name, ""))
            if model and not model.is_any:
                descs[name] = MemoryDesc(desc.dims, desc.dtype, model.dense_tag)
            elif operand := self.operand(name, self.arguments):
                descs[name] = self.user_desc(name, choose(operand))
        return descs

    def actual_descs(
        self, declared: Descs, given: Descs, default: int = RUNTIME
    ) -> dict[str, MemoryDesc]:
        """Fill in the runtime dims and strides of `declared`, and check `given` against them.

        A runtime dim that nothing given decides becomes `default`.
        """
        descs = dict(declared)
        if any(desc.is_runtime for desc in declared.values()):
            dims = dict(self._actual_dims(given, default))
            dims |= {name: desc.dims for name, desc in self.auxiliary_descs(dims).items()}
            for name, desc in declared.items():
                descs[name] = desc.with_extents(dims[name], _strides(given.get(name), dims[name]))
        for name, actual in given.items():
            expected = descs[name]
            if actual is expected:
                continue
            if not (expected.is_concrete and actual.placement == expected.placement):
                raise InvalidArgument(f"{name} is {actual}, expected {expected}")
        return descs

    def operand(self, name: str, descs: Descs) -> Operand | None:
        """An argument as implementations see it, if the operation has it."""
        if name not in descs:
            return None
        desc = descs[name].rebased()[1]
        groups = self.parameters[name][1].group_sizes(desc.rank) if name in self.parameters else ()
        return Operand(name, desc, groups)

    def user_desc(self, name: str, desc: MemoryDesc) -> MemoryDesc:
        """Undo any change of rank that `operand` makes, giving the descriptor that users see."""
        return desc

    def quantized(self, tensor: str, descs: Descs) -> Quantized:
        """A tensor with its scales and zero points, as implementations see it."""
        data, scales, zeros = (
            self.operand(tensor + suffix, descs) for suffix in ("", "_scales", "_zero_points")
        )
        assert data
        # A dynamic scale may be rounded down, and then the largest value overflows the type.
        is_dynamic = tensor == "dst" and self.attr.is_dynamic
        overflows = not data.dtype.is_integer and data.dtype.bits > 8
        return Quantized(data, scales, zeros, saturates=is_dynamic and overflows)

    def src_to_dst(self, descs: Descs, *stages: Stage, src: str = "src") -> Tensors:
        """The fields of a problem whose epilogue is these stages, and then the post-ops."""
        return Tensors(
            src=self.quantized(src, descs),
            dst=self.quantized("dst", descs),
            stages=(*stages, *self.post_op_stages(descs)),
            dynamic=self.attr.is_dynamic,
        )

    def post_op_stages(self, descs: Descs) -> tuple[Stage, ...]:
        """The post-ops as stages of the epilogue."""

        def operand(name: str) -> Operand:
            found = self.operand(name, descs)
            assert found
            return found

        chain = enumerate(self.attr.post_ops)
        return tuple(lower_post_op(op, f"post_op_{i}", operand) for i, op in chain)

    @cached_property
    def _declared_dims(self) -> Dims:
        return {name: desc.dims for name, desc in self.tensors.items()}

    def _check_types(self, descs: Descs) -> None:
        are_indices = {row.name for row in self.table if row.is_index}
        are_floats = {row.name for row in self.table if row.is_float}
        for name, desc in descs.items():
            if name in are_floats and (desc.dtype.is_integer or desc.dtype.bits < 16):
                raise InvalidArgument(f"{name} is {desc.dtype}: it must be f16, bf16, f32 or f64")
            if name in are_indices and desc.dtype not in (DataType.s32, DataType.s64):
                raise InvalidArgument(f"{name} is {desc.dtype}: indices are s32 or s64")
            if name not in are_indices and desc.dtype is DataType.s64:
                raise InvalidArgument(f"{name} is int64, which only indices may be: convert it")

    def _broadcast(self, name: str, desc: MemoryDesc, dims: Dims) -> MemoryDesc:
        """Check an operand against the declared dims that it spans, and give it the actual ones."""
        declared = self.span(name, self._declared_dims)
        pairs = zip(desc.dims, declared, strict=False)
        if desc.rank != len(declared) or any(dim not in (full, 1) for dim, full in pairs):
            raise InvalidArgument(
                f"{name} has dims {desc.dims}: each must be 1 or as in {declared}"
            )
        return desc.with_extents(self.span(name, dims), desc.strides)

    def _actual_dims(self, given: Descs, default: int) -> Dims:
        dims = {name: list(desc.dims) for name, desc in self.tensors.items()}
        for name, declared in self.tensors.items():
            if name in given and RUNTIME in declared.dims:
                actual = given[name].dims
                if len(actual) != declared.rank:
                    raise InvalidArgument(f"{name} has dims {actual}, expected {declared.dims}")
                pairs = zip(declared.dims, actual, strict=True)
                dims[name] = [new if old == RUNTIME else old for old, new in pairs]
        for tie in self.tied_dims():
            free = [(name, d) for name, d in tie if self.tensors[name].dims[d] == RUNTIME]
            known = [dims[name][d] for name, d in free if dims[name][d] != RUNTIME]
            extent = max(known, key=lambda n: n != 1, default=default)
            for name, d in free:
                if dims[name][d] == RUNTIME:
                    dims[name][d] = extent
        result = self.derived_dims({name: tuple(each) for name, each in dims.items()}, default)
        self.check(result)
        return result


def _strides(given: MemoryDesc | None, dims: tuple[int, ...]) -> list[int] | None:
    """The strides of `given` for a tensor of `dims`, which may differ from its own in dims of 1."""
    if given is None or given.strides is None:
        return None
    strides = (s for s, n in zip(given.strides, given.dims, strict=True) if n != 1)
    return [1 if n == 1 else next(strides, 1) for n in dims]
