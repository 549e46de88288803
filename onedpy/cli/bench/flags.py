"""The flags that drivers share, and a case: a shape with one value for each flag."""

from __future__ import annotations

import functools
import shlex
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from onedpy.cli.bench import grammar, template

if TYPE_CHECKING:
    from onedpy.cli.bench.problem import Problem


@dataclass(frozen=True)
class Flag:
    parse: Callable[[str], Any]
    default: str = ""
    is_list: bool = True
    """Whether commas separate alternatives, each of which makes a case."""
    only_with: str = ""
    """Another flag. This one applies only to the cases in which that is not at its default."""


def _single(parse: Callable[[str], Any], default: str = "") -> Flag:
    return Flag(parse, default, is_list=False)


# These flags belong to the run, so they outlive --reset.
COMMON = {
    "engine": _single(grammar.engine, "cpu"),
    "mode": _single(grammar.mode, "C"),
    "global-impl": _single(grammar.names),
    "global-skip-impl": _single(grammar.names),
    "check-ref-impl": _single(grammar.one_of("true", "false", "1", "0", "cpu", "gpu"), "false"),
    "mem-check": _single(grammar.boolean, "true"),
    "execution-mode": _single(grammar.one_of("direct", "graph"), "direct"),
    "max-ms-per-prb": _single(grammar.number, "3000"),
    "fix-times-per-prb": _single(grammar.count, "0"),
    "repeats-per-prb": _single(grammar.count, "1"),
    "perf-template": _single(template.parse, "def"),
}

# Every driver has these flags.
SHARED = {
    "match": _single(grammar.regex),
    "impl": _single(grammar.names),
    "skip-impl": _single(grammar.names),
    "cold-cache": _single(grammar.cold_cache, "none"),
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

# A driver lists these among its own flags if it takes them. `Problem` acts on "inplace".
DIRECTION = Flag(grammar.direction, "FWD_D")
BATCH = Flag(grammar.count, "0")
IN_PLACE = Flag(grammar.boolean, "false")

OLD_SPELLINGS = {"bia_dt": "bia-dt"}

# These flags are not implemented, but the listed values ask for what happens anyway.
_BOOLEANS = ("true", "false", "1", "0")
HARMLESS_VALUES = {
    "allow-enum-tags-only": _BOOLEANS,
    "attr-rounding-mode": ("dst:environment",),
    "attr-same-pd-check": ("false", "0"),
    "canonical": ("false", "0"),
    "cpu-isa-hints": ("none", "no_hints"),
    "cross-engine": ("none",),
    "ctx-exe": ("auto",),
    "ctx-init": ("auto",),
    "encoding": ("::",),
    "fast-ref": _BOOLEANS,
    "fast-ref-gpu": _BOOLEANS,
    "memory-kind": ("usm", "usm_device"),
    "mode-modifier": ("P", "M", "PM", "p", "m", "pm"),
    "num-streams": ("1",),
    "stream-kind": ("def", "in_order"),
    "summary": ("failures", "impl"),
}

# The library leaves these features out on purpose. They are counted, but do not fail a run.
LEFT_OUT = ("attr-dropout", "attr-rounding-mode", "attr-precomputed-reductions", "encoding")


@functools.cache
def flags_of(driver: type[Problem]) -> Mapping[str, Flag]:
    return {**COMMON, **driver.flags, **SHARED}


@dataclass(frozen=True)
class Case:
    """One problem: a shape, and one value of every flag that is not at its default."""

    index: int
    origin: str
    driver: type[Problem]
    flags: dict[str, str]
    shape: str

    def __getitem__(self, name: str) -> Any:
        flag = flags_of(self.driver)[name]
        return flag.parse(self.flags.get(name, flag.default))

    def problem(self) -> Problem:
        """The case worked out by its driver. Raises NotRun if a flag or the driver rules it out."""
        if unknown := self.unknown_flags:
            is_left_out = all(name in LEFT_OUT for name in unknown)
            reason = ", ".join(f"--{name}" for name in unknown)
            raise grammar.LeftOut(reason) if is_left_out else grammar.Unsupported(reason)
        for name in flags_of(self.driver):
            self[name]  # a parser may raise NotRun
        return self.driver(self)

    @property
    def unknown_flags(self) -> list[str]:
        return [name for name in self.flags if name not in flags_of(self.driver)]

    def __str__(self) -> str:
        """The arguments that run this case alone."""
        flags = (
            f"--{name}={shlex.quote(value)}"
            for name, value in self.flags.items()
            if name not in ("match", "perf-template")
        )
        return " ".join([f"--{self.driver.name}", *flags, self.shape])
