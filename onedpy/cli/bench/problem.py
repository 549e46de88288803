"""A case worked out into tensors and attributes. Each driver is a subclass of `Problem`."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import onedpy as od
from onedpy.cli.bench.fill import DST_SCALES, INPUT_SCALES, OPERANDS, ZERO_POINTS, Filler, Values
from onedpy.cli.bench.flags import Case, Flag
from onedpy.cli.bench.grammar import Operand, PostOp, Quantization, Skip
from onedpy.cli.bench.tensor import Tensor, mask_of, masked
from onedpy.cli.reference import pipeline
from onedpy.cli.reference.interval import Interval
from onedpy.cli.reference.pipeline import Pipeline, operand_names


@dataclass(frozen=True, kw_only=True)
class Parameter(pipeline.Parameter):
    owner: str
    """The tensor that these are the scales or zero points of."""
    value: float | None
    """The one value that the flag gives, if it gives any."""
    on_host: bool


class Problem(ABC):
    """One case of a primitive. `tensors` and `parameters` are keyed as `execute`'s arguments are.

    This class adds the tensors and the data of the attributes, so a driver deals only with its own.
    Making a problem raises Skip, Unsupported or InvalidArgument if its case is not to be run.
    """

    name: ClassVar[str]
    """The driver's flag, without the dashes."""
    flags: ClassVar[Mapping[str, Flag]]
    """The driver's own flags. Every driver also has `flags.COMMON` and `flags.SHARED`."""
    trusted_share: ClassVar[float] = 0.1
    """A case is mistrusted unless this share of its results is defined and not zero."""
    scales_result: ClassVar[bool] = False
    """Whether oneDNN's src scale multiplies the result, so that it becomes the first post-op."""

    @staticmethod
    @abstractmethod
    def parse_shape(text: str) -> tuple[Any, ...]:
        """A problem's dims or its `Descriptor`, or a ValueError that says what was expected."""

    @abstractmethod
    def lay_out(self, *shapes: Any) -> dict[str, Tensor]:
        """The primitive's own tensors, from the flags and what `parse_shape` returned."""

    @abstractmethod
    def describe(
        self, engine: od.Engine, descs: Mapping[str, od.MemoryDesc], attr: od.Attr
    ) -> od.PrimitiveDesc:
        """Call the primitive's `*_pd` function."""

    @abstractmethod
    def fill(self, filler: Filler) -> None:
        """Fill the primitive's own inputs. Sums must be exact, unless `reference` bounds them."""

    @abstractmethod
    def reference(self, pipeline: Pipeline) -> Interval:
        """The result before the post-ops, with dst's dims."""

    @property
    def operations(self) -> int:
        """The arithmetic operations that a rate in TOP/s counts."""
        return 0

    def parameter_mask(self, owner: str, policy: str) -> int:
        """The dims of a tensor along which its scales or zero points vary."""
        return mask_of(policy, len(self.tensors[owner].dims))

    def operand_mask(self, op: PostOp, policy: str) -> int:
        """The dims of dst along which a post-op's operand varies."""
        return mask_of(policy, len(self.tensors["dst"].dims))

    def __init__(self, case: Case) -> None:
        self.case = case
        self.post_ops: list[PostOp] = case["attr-post-ops"]
        self.parameters: dict[str, Parameter] = {}
        self.tensors = self.lay_out(*self.parse_shape(case.shape))
        self.main_tensors = tuple(self.tensors)  # those that are not an attribute's
        self.is_in_place = "inplace" in self.flags and case["inplace"]
        if self.is_in_place:
            self._put_dst_on_src()
        if self.tensors["dst"].is_any and any(op.kind == "inplace" for op in self.post_ops):
            self.tensors["dst"] = replace(self.tensors["dst"], tag="abx")
        for kind in ("scales", "zero-points"):
            for owner, quantization in case[f"attr-{kind}"].items():
                if self.scales_result and (owner, kind) == ("src", "scales"):
                    self.post_ops.insert(0, _multiplication(quantization))
                else:
                    self._add_parameter(owner, kind.replace("-", "_"), quantization)
        for index, op in enumerate(self.post_ops):
            self._add_operands(index, op)

    @property
    def elements(self) -> int:
        return sum(tensor.elements for tensor in self.tensors.values())

    @property
    def outputs(self) -> list[str]:
        return ["dst", *(name for name, parameter in self.parameters.items() if parameter.dynamic)]

    @property
    def reads_dst(self) -> bool:
        """Whether a post-op reads what dst held beforehand."""
        return any(op.kind in ("sum", "inplace") for op in self.post_ops)

    @property
    def only_copies(self) -> bool:
        """Whether there is one type and no attribute, so that moving a value may not round it."""
        formats = {tensor.format for tensor in self.tensors.values()}
        return len(formats) == 1 and not (self.parameters or self.post_ops)

    @property
    def dst_aliases(self) -> list[str]:
        """The inputs that are given dst's own memory."""
        ops = enumerate(self.post_ops)
        operands = [operand_names(index)[0] for index, op in ops if op.kind == "inplace"]
        return ["src", *operands] if self.is_in_place else operands

    def inputs(self, *, dense: bool = False) -> dict[str, Values]:
        """Every input, the same on every run and engine. `dense` data is for timing only."""
        filler = Filler(self.tensors, dense=dense)
        for name, parameter in self.parameters.items():
            if parameter.value is not None:
                filler.put(name, [parameter.value])
            elif name.endswith("zero_points"):
                filler.draw(name, ZERO_POINTS)
            elif not parameter.dynamic:
                filler.draw(name, DST_SCALES if name == "dst_scales" else INPUT_SCALES)
        for index, op in enumerate(self.post_ops):
            operand, condition = operand_names(index)
            if op.operands:
                filler.draw(operand, OPERANDS)
            if op.kind == "select":
                filler.draw(condition, (0, 1))
        if self.reads_dst:
            views = (op.format for op in self.post_ops if op.kind == "sum" and op.format)
            filler.draw("dst", OPERANDS, read_as=next(views, None))
        self.fill(filler)
        if self.is_in_place:
            filler.values["dst"] = filler.values["src"]
        return filler.values

    def _put_dst_on_src(self) -> None:
        src, dst = self.tensors["src"], self.tensors["dst"]
        if self.reads_dst:
            raise Skip("invalid case: --inplace leaves no old dst for a post-op to read")
        is_alike = (src.dims, src.format) == (dst.dims, dst.format)
        if not is_alike or not (dst.is_any or src.desc() == dst.desc()):
            raise Skip("invalid case: --inplace needs a dst with src's dims, type and layout")
        self.tensors["dst"] = src

    def _add_parameter(self, owner: str, kind: str, given: Quantization) -> None:
        if owner not in self.tensors:
            raise od.InvalidArgument(f"--{self.name} has no {owner} to take {kind}")
        name, dims = f"{owner}_{kind}", self.tensors[owner].dims
        mask = self.parameter_mask(owner, given.policy)
        groups = masked(((1,) * len(dims) + (given.groups or ()))[-len(dims) :], mask)
        self.parameters[name] = Parameter(
            mask,
            groups,
            dynamic=name == "dst_scales" and given.policy in ("mx", "dynamic_fp"),
            owner=owner,
            value=given.value,
            on_host=given.policy == "host_scalar",
        )
        extents = tuple(-(-n // group) for n, group in zip(dims, groups, strict=True))
        self.tensors[name] = Tensor(masked(extents, mask), given.format)

    def _add_operands(self, index: int, op: PostOp) -> None:
        dst = self.tensors["dst"]
        for name, operand in zip(operand_names(index), op.operands, strict=False):
            mask = self.operand_mask(op, operand.policy)
            dims, runtime = masked(dst.dims, mask), dst.runtime & mask
            self.tensors[name] = Tensor(dims, operand.format, operand.tag, operand.strides, runtime)


def _multiplication(scales: Quantization) -> PostOp:
    if scales.value is None:
        return PostOp("binary", "mul", operands=(Operand(scales.format, scales.policy),))
    return PostOp("eltwise", "linear", scales.value)
