"""What the drivers share that take any number of sources."""

from collections.abc import Sequence
from typing import Any

import onedpy as od
from onedpy.cli.bench import grammar
from onedpy.cli.bench.flags import Flag
from onedpy.cli.bench.grammar import Dims
from onedpy.cli.bench.problem import Problem
from onedpy.cli.bench.tensor import Tensor

SOURCE_FLAGS = {
    "sdt": Flag(grammar.several(grammar.data_type), "f32"),
    "ddt": Flag(grammar.data_type, "f32"),
    "stag": Flag(grammar.several(grammar.tag), "abx"),
    "dtag": Flag(grammar.tag, "undef"),
}


class Sources(Problem):
    """A problem with `SOURCE_FLAGS`."""

    def sources_and_dst(self, shapes: Sequence[Dims], dst: Dims) -> dict[str, Tensor]:
        """The tensors. The sources' names are kept in `sources`."""
        self.sources = [grammar.source_name(index) for index in range(len(shapes))]
        inputs = map(Tensor, shapes, self.for_each_source("sdt"), self.for_each_source("stag"))
        output = Tensor(dst, self.case["ddt"], self.case["dtag"].replace("undef", "any"))
        return dict(zip(self.sources, inputs, strict=True), dst=output)

    def for_each_source(self, flag: str) -> list[Any]:
        values, count = list(self.case[flag]), len(self.sources)
        if len(values) not in (1, count):
            raise od.InvalidArgument(f"--{flag} has {len(values)} values for {count} sources")
        return (values * count)[:count]
