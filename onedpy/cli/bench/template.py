"""--perf-template: the line printed for a timed problem."""

import re
from collections.abc import Mapping

from onedpy.cli.bench.grammar import Unsupported

_NAMED = {
    "def": "perf,%engine%,%impl%,%prb%,%-time% ms,%-Tflops% TOP/s,%-Gbw% GB/s",
    "csv": "perf,%engine%,%impl%,%prb%,%Gops%,%ctime%,%-time%,%-Gflops%,%0time%,%0Gflops%,%-Gbw%",
}
_FIELD = re.compile(r"%([-0+]?)([KMGT]?)(\w+)%")
_UNITS = {"": 1, "K": 1e3, "M": 1e6, "G": 1e9, "T": 1e12}
_KNOWN = (
    *("idx", "driver", "engine", "impl", "name", "desc", "prb"),
    *("time", "ctime", "ops", "flops", "iobytes", "bw"),
)

Fields = Mapping[str, str | float]


def parse(text: str) -> str:
    for field in _FIELD.finditer(text):
        if field[3] not in _KNOWN:
            raise Unsupported(f"{field[0]} in --perf-template")
    return _NAMED.get(text, text)


def render(template: str, fields: Mapping[str, Fields]) -> str:
    """`fields` holds the values at the least ("-"), mean ("0") and greatest ("+") time."""

    def value(field: re.Match[str]) -> str:
        found = fields[field[1] or "-"][field[3]]
        return found if isinstance(found, str) else f"{found / _UNITS[field[2]]:g}"

    return _FIELD.sub(value, template)
