"""What batch norm and group norm share: statistics, γ and β that belong to channels."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

from onedpy.errors import InvalidArgument
from onedpy.memory.desc import MemoryDesc
from onedpy.memory.layout import RUNTIME
from onedpy.primitives.checks import checked_desc, equal_dims, flag
from onedpy.primitives.composite import ChannelNorm
from onedpy.primitives.epilogue import NormalizeStage, affine
from onedpy.primitives.formulas import Scalar
from onedpy.primitives.geometry import channels_last
from onedpy.primitives.operand import Operand
from onedpy.primitives.operation import Argument, Descs, Dims, Operation, Role, floats
from onedpy.primitives.problem import Elementwise, Problem
from onedpy.primitives.views import with_flat_images

IMAGES, AFFINE, STATISTICS = ("src", "dst"), ("gamma", "beta"), ("mean", "variance")


class ChannelNormOptions(NamedTuple):
    eps: float
    groups: int | None = None
    """None makes it a batch norm, in which each channel is a group across all the samples."""


class ChannelNormOperation(Operation):
    has_images = True
    table = (
        Argument("src", layout_like="dst"),
        Argument("dst", Role.OUTPUT, may_alias=("src",), layout_like="src"),
        *(floats(name, is_optional=True) for name in AFFINE),
        *(floats(name, is_optional=True, parameter="stats_md") for name in STATISTICS),
    )
    options: ChannelNormOptions

    def check(self, dims: Dims) -> None:
        equal_dims(dims, *IMAGES)
        src, groups = dims["src"], self.options.groups
        statistics = statistics_dims(src, groups)
        if groups and (src[1] == RUNTIME or src[1] % groups):
            raise InvalidArgument(f"groups is {groups}: it must divide a fixed C in src {src}")
        expected = dict.fromkeys(AFFINE, src[1:2]) | dict.fromkeys(STATISTICS, statistics)
        for name in expected.keys() & dims.keys():
            if dims[name] != expected[name]:
                raise InvalidArgument(
                    f"{name} has dims {dims[name]}, and src {src} needs {expected[name]}"
                )
        if self.attr.batch_invariant and not groups and "mean" not in dims:
            raise InvalidArgument("batch_invariant needs global_stats: others depend on the batch")

    def tied_dims(self) -> Iterator[list[tuple[str, int]]]:
        for d in range(self.tensors["src"].rank):
            sides = (name for name in (*AFFINE, *STATISTICS) if name in self.tensors)
            tied = (name for name in sides if d == int(not self._is_per_group(name)))
            yield [*((name, d) for name in IMAGES), *((name, 0) for name in tied)]

    def with_layouts(self, choose: Callable[[Operand], MemoryDesc]) -> Descs:
        def layout(operand: Operand) -> MemoryDesc:
            declared = self.arguments[operand.name]
            is_image = operand.name in IMAGES
            return (channels_last if is_image else MemoryDesc)(declared.dims, declared.dtype)

        return super().with_layouts(layout)

    def operand(self, name: str, descs: Descs) -> Operand | None:
        found, src = super().operand(name, descs), descs["src"].dims
        if not found or name not in (*AFFINE, *STATISTICS):
            return found
        pixels = [None] * (len(src) - 2)
        if not (self.options.groups and self._is_per_group(name)):
            return found.take([None, 0, *pixels])
        size = src[1] // self.options.groups or 1
        return replace(found, groups=(1, size)).take([0, 1, *pixels])

    def lower(self, descs: Descs) -> Problem:
        gamma, beta, mean, variance = (self.operand(n, descs) for n in (*AFFINE, *STATISTICS))
        eps, groups = Scalar(self.options.eps), self.options.groups
        if variance:
            stages = NormalizeStage(mean, variance, eps, is_per_channel=True), *affine(gamma, beta)
            return with_flat_images(Elementwise(**self.src_to_dst(descs, *stages)))
        return ChannelNorm(
            **self.src_to_dst(descs, *affine(gamma, beta)),
            groups=groups or descs["src"].dims[1],
            spans_batch=not groups,
            eps=eps,
            batch_invariant=self.attr.batch_invariant,
        )

    def _is_per_group(self, name: str) -> bool:
        return name in STATISTICS and self.options.groups is not None


def statistics_dims(src: tuple[int, ...], groups: int | None) -> tuple[int, ...]:
    if len(src) < 2:
        raise InvalidArgument(f"src has dims {src}, expected [N, C, *spatial]")
    return (src[0], groups) if groups else src[1:2]


def statistics_descs(
    src_md: MemoryDesc, groups: int | None, global_stats: bool, stats_md: MemoryDesc | None
) -> dict[str, MemoryDesc]:
    """The descriptors of "mean" and "variance", from the keywords of a `*_pd` function."""
    if flag("global_stats", global_stats):
        dims = statistics_dims(checked_desc("src_md", src_md).dims, groups)
        return dict.fromkeys(STATISTICS, stats_md or MemoryDesc(dims, "f32"))
    if stats_md is not None:
        raise InvalidArgument("stats_md describes the inputs of global_stats=True")
    return {}
