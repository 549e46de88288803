"""Which flags exist, and a problem as the flags describe it."""

import shlex
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from onedpy.cli.bench import grammar, template


@dataclass(frozen=True)
class Flag:
    parse: Callable[[str], Any]
    default: str = ""
    is_list: bool = True  # commas separate alternatives, each of which is a problem


def _single(parse: Callable[[str], Any], default: str = "") -> Flag:
    return Flag(parse, default, is_list=False)


# These outlive --reset.
COMMON = {
    "engine": _single(grammar.engine, "cpu"),
    "mode": _single(grammar.mode, "C"),
    "global-impl": _single(grammar.names),
    "global-skip-impl": _single(grammar.names),
    "check-ref-impl": _single(grammar.one_of("true", "false", "1", "0", "cpu", "gpu"), "false"),
    "mem-check": _single(grammar.boolean, "true"),
    "max-ms-per-prb": _single(grammar.number, "3000"),
    "fix-times-per-prb": _single(grammar.count, "0"),
    "repeats-per-prb": _single(grammar.count, "1"),
    "perf-template": _single(template.parse, "def"),
}

_SHARED = {
    "match": _single(grammar.regex),
    "impl": _single(grammar.names),
    "skip-impl": _single(grammar.names),
    "attr-scales": Flag(grammar.scales),
    "attr-zero-points": Flag(grammar.zero_points),
    "attr-post-ops": Flag(grammar.post_ops),
    "attr-fpmath": Flag(grammar.fpmath, "strict"),
    "attr-acc-mode": Flag(
        grammar.one_of("strict", "relaxed", "any", "f32", "f16", "s32"), "strict"
    ),
    "attr-deterministic": Flag(grammar.boolean, "false"),
    "attr-scratchpad": Flag(grammar.one_of("library", "user"), "library"),
}

DRIVERS = {
    "matmul": {
        **COMMON,
        "dt": Flag(grammar.matmul_types, "f32"),
        "stag": Flag(grammar.tag, "any"),
        "wtag": Flag(grammar.tag, "any"),
        "dtag": Flag(grammar.tag, "any"),
        "strides": Flag(grammar.per_tensor(3, grammar.dims)),
        "bia-dt": Flag(grammar.optional_type, "undef"),
        "bia_mask": Flag(grammar.count, "2"),
        "runtime_dims_masks": Flag(grammar.per_tensor(2, grammar.count)),
        "grouped": Flag(grammar.grouped),
        **_SHARED,
    },
    "reorder": {
        **COMMON,
        "sdt": Flag(grammar.data_type, "f32"),
        "ddt": Flag(grammar.data_type, "f32"),
        "stag": Flag(grammar.tag, "abx"),
        "dtag": Flag(grammar.tag, "abx"),
        "strides": Flag(grammar.per_tensor(2, grammar.dims)),
        "runtime-dim-mask": Flag(grammar.count, "0"),
        **_SHARED,
    },
}
SHAPES = {"matmul": grammar.matmul_shape, "reorder": grammar.reorder_shape}
OLD_SPELLINGS = {"bia_dt": "bia-dt"}

# Flags that are not implemented, with the values that ask for nothing that is not done anyway.
_BOOLEANS = ("true", "false", "1", "0")
SATISFIED = {
    "allow-enum-tags-only": _BOOLEANS,
    "attr-rounding-mode": ("dst:environment",),
    "attr-same-pd-check": ("false", "0"),
    "canonical": ("false", "0"),
    "cold-cache": ("none",),
    "cpu-isa-hints": ("none", "no_hints"),
    "cross-engine": ("none",),
    "ctx-exe": ("auto",),
    "ctx-init": ("auto",),
    "encoding": ("::",),
    "execution-mode": ("direct",),
    "fast-ref": _BOOLEANS,
    "fast-ref-gpu": _BOOLEANS,
    "memory-kind": ("usm", "usm_device"),
    "mode-modifier": ("P", "M", "PM", "p", "m", "pm"),
    "num-streams": ("1",),
    "stream-kind": ("def", "in_order"),
    "summary": ("failures", "impl"),
}

# Features that the library leaves out on purpose. They are counted, but do not fail a run.
LEFT_OUT = ("attr-dropout", "attr-rounding-mode", "attr-precomputed-reductions", "encoding")


@dataclass(frozen=True)
class Case:
    """One problem: a shape, and one value of every flag that is not at its default."""

    index: int
    origin: str
    driver: str
    flags: dict[str, str]
    shape: str

    def __getitem__(self, name: str) -> Any:
        flag = DRIVERS[self.driver][name]
        return flag.parse(self.flags.get(name, flag.default))

    @property
    def unknown_flags(self) -> list[str]:
        return [name for name in self.flags if name not in DRIVERS[self.driver]]

    def __str__(self) -> str:
        """The arguments that run this case alone."""
        flags = (
            f"--{name}={shlex.quote(value)}"
            for name, value in self.flags.items()
            if name not in ("match", "perf-template")
        )
        return " ".join([f"--{self.driver}", *flags, self.shape])
