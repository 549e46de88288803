"""What the operations on any number of sources share: a table that is made to measure."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

from onedpy.errors import InvalidArgument
from onedpy.memory.desc import MemoryDesc
from onedpy.primitives.attr import Attr
from onedpy.primitives.operation import Argument, Operation, Role


def source_names(count: int) -> list[str]:
    return [f"src_{i}" if i else "src" for i in range(count)]


def checked_sources(src_mds: object) -> Sequence[Any]:
    descs = tuple(src_mds) if isinstance(src_mds, Iterable) else ()
    if not descs:
        raise InvalidArgument(f"src_mds must be a list of one MemoryDesc or more, not {src_mds!r}")
    return descs


class ManySources(Operation):
    """An operation on "src", "src_1", "src_2" and so on. Every "any" follows one other layout."""

    table: ClassVar[tuple[Argument, ...]] = ()
    runs_in_place: ClassVar[bool] = False

    def __init__(
        self, attr: Attr | None, options: Any, sources: Sequence[MemoryDesc], dst: MemoryDesc
    ) -> None:
        descs = dict(zip(source_names(len(sources)), sources, strict=True))
        known = (name for name, desc in descs.items() if not getattr(desc, "is_any", True))
        model = next(known, "dst")
        rows = (
            Argument(name, layout_like=model, parameter=f"src_mds[{i}]")
            for i, name in enumerate(descs)
        )
        aliases = tuple(descs) if self.runs_in_place else ()
        output = Argument("dst", Role.OUTPUT, may_alias=aliases, layout_like=model)
        vars(self).update(table=(*rows, output))
        super().__init__(attr, options, **descs, dst=dst)

    @property
    def sources(self) -> list[str]:
        return [row.name for row in self.table if row.role is Role.INPUT]
