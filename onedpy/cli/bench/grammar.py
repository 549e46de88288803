"""The values of benchdnn's flags. Each parser raises ValueError with what it expected."""

import re
import sys
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import TypeVar

from onedpy.cli.reference import pipeline
from onedpy.cli.reference.formats import F32, FORMATS, Format
from onedpy.cli.reference.functions import BINARY, ELTWISE

T = TypeVar("T")
Dims = tuple[int, ...]

_FOREIGN_TYPES = ("f4_e3m0", "s2", "u2", "u3", "s64", "boolean")
_TENSORS = {"src": "src", "src0": "src", "src1": "src_1", "wei": "weights", "dst": "dst"}
_DEPTHWISE_POST_OP = "the fused depthwise post-op"
_SCALAR_POLICIES = ("common", "host_scalar", "0")
_POLICY = re.compile(r"\d+|per_dim_\d+|per_(oc|ocic|tensor)|common|host_scalar|mx|dynamic_fp")


class NotRun(Exception):
    """Input that can be read, but whose cases are not run. It holds the reason."""


class Skip(NotRun):
    """A case that does not apply, or cannot run on this host."""


class Unsupported(NotRun):
    """Good benchdnn input that asks for something onedpy does not have."""


class LeftOut(Unsupported):
    """A feature that the library leaves out on purpose. It is counted, but does not fail a run."""


@dataclass(frozen=True)
class Quantization:
    """One tensor's entry in --attr-scales or --attr-zero-points."""

    policy: str
    value: float | None
    format: Format
    groups: Dims | None


@dataclass(frozen=True)
class Operand:
    """A tensor that a post-op reads."""

    format: Format
    policy: str = "common"
    tag: str = "abx"
    strides: Dims | None = None


@dataclass(frozen=True)
class PostOp(pipeline.PostOp):
    format: Format | None = None
    """The type as which a sum reads dst."""
    operands: tuple[Operand, ...] = ()


def fields(text: str, most: int, separator: str = ":") -> list[str]:
    """Exactly `most` fields, of which the omitted ones are empty."""
    given = text.split(separator)
    if len(given) > most:
        raise ValueError(f"'{text}' has more than {most} fields")
    return given + [""] * (most - len(given))


def one_of(*choices: str) -> Callable[[str], str]:
    return lambda text: _choice(text, choices)


def _choice(text: str, choices: Collection[str]) -> str:
    if text not in choices:
        raise ValueError(f"'{text}' is not one of {', '.join(choices)}")
    return text


def count(text: str) -> int:
    if not re.fullmatch(r"[0-9]+", text):
        raise ValueError(f"'{text}' is not a whole number")
    if int(text) > sys.maxsize:
        raise ValueError(f"'{text}' is more than {sys.maxsize}")
    return int(text)


def number(text: str) -> float:
    """A float attribute, which oneDNN holds in f32."""
    try:
        return float(F32.convert(float(text)))
    except ValueError:
        raise ValueError(f"'{text}' is not a number") from None


def boolean(text: str) -> bool:
    return _choice(text.lower(), ("true", "false", "1", "0")) in ("true", "1")


def names(text: str) -> list[str]:
    return [name for name in text.strip("\"'").split(",") if name]


def regex(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except (re.error, RecursionError, OverflowError) as error:
        raise ValueError(f"not a regular expression: {error}") from None


def engine(text: str) -> tuple[str, int]:
    kind, index = fields(text, 2)
    return _choice(kind, ("cpu", "gpu", "cuda", "hip", "sycl")), count(index or "0")


def mode(text: str) -> str:
    if text.upper() in ("B", "S"):
        raise Unsupported(f"--mode={text}")
    return _choice(text.upper(), ("C", "P", "CP", "PC", "F", "R", "I", "L"))


def cold_cache(text: str) -> str:
    if text == "custom" or "+" in text:
        raise Unsupported(f"--cold-cache={text}")
    return _choice(text, ("none", "wei", "all"))


def tag(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z]\w*", text):
        raise ValueError(f"'{text}' is not a format tag")
    return text


def data_type(text: str) -> Format:
    if text in _FOREIGN_TYPES:
        raise Unsupported(f"data type {text}")
    return FORMATS[_choice(text, FORMATS)]


def optional_type(text: str) -> Format | None:
    return None if text in ("", "undef") else data_type(text)


def direction(text: str) -> str:
    forward, backward = ("FWD_D", "FWD_I", "FWD_B"), ("BWD_D", "BWD_W", "BWD_WB", "BWD_DW")
    if _choice(text.upper(), forward + backward) in backward:
        raise LeftOut("the backward pass")
    return text.upper()


def _algorithm_name(text: str) -> str:
    """The `_dst` variant of a function differs from it only in the backward pass."""
    kinds = "eltwise|binary|reduction|convolution|deconvolution|pooling|resampling"
    return re.sub(rf"^({kinds})_|_(dst|use_dst_for_bwd)$", "", text.lower())


def algorithm(choices: Collection[str]) -> Callable[[str], str]:
    return lambda text: _choice(_algorithm_name(text), choices)


def dims(text: str) -> Dims:
    return tuple(count(field) for field in text.split("x"))


def per_tensor(tensors: int, parse: Callable[[str], T]) -> Callable[[str], list[T | None]]:
    """A parser of colon-separated fields, one for each tensor, any of which may be empty."""
    return lambda text: [parse(field) if field else None for field in fields(text, tensors)]


def one_or_each(tensors: str, parse: Callable[[str], T]) -> Callable[[str], list[T]]:
    """A parser of a value for each of `tensors`, such as "SRC:DST", or of one value for all."""
    wanted = len(tensors.split(":"))

    def parse_all(text: str) -> list[T]:
        given = text.split(":")
        if len(given) not in (1, wanted):
            raise ValueError(f"expected one value, or {tensors}")
        return [parse(field) for field in (given * wanted)[:wanted]]

    return parse_all


def several(parse: Callable[[str], T]) -> Callable[[str], list[T]]:
    """A parser of any number of colon-separated values."""
    return lambda text: [parse(field) for field in text.split(":")]


def letters(meanings: dict[str, str]) -> Callable[[str], str]:
    """A parser of a norm's --flags."""

    def parse(text: str) -> str:
        if set(text) - set(meanings):
            known = ", ".join(f"{letter} ({meaning})" for letter, meaning in meanings.items())
            raise ValueError(f"'{text}' is not made of {known}")
        return text

    return parse


def fpmath(text: str) -> str:
    # Integer weights under a float src need no permission here, so apply_to_int adds nothing.
    math_mode, apply_to_int = fields(text, 2)
    boolean(apply_to_int or "false")
    return _choice(math_mode, ("strict", "tf32", "bf16", "f16", "any"))


def _policy(text: str) -> str:
    if not _POLICY.fullmatch(text):
        raise ValueError(
            f"'{text}' is not a mask or a policy (common, per_oc, per_ocic, per_dim_0, per_tensor)"
        )
    return text


def source_name(index: int) -> str:
    """onedpy's name for one of several sources."""
    return f"src_{index}" if index else "src"


def _quantized_tensor(text: str) -> str:
    if text.startswith("attr_post_op_dw"):
        raise LeftOut(_DEPTHWISE_POST_OP)
    if text.startswith("msrc"):
        return source_name(count(text.removeprefix("msrc")))
    return _TENSORS[_choice(text, _TENSORS)]


def _quantizations(
    text: str, default_type: str, parse_value: Callable[[str], float]
) -> dict[str, Quantization]:
    entries = {}
    for entry in text.split("+") if text else ():
        tensor, _, details = entry.partition(":")
        policy, *rest = details.split(":")
        value = None
        if _policy(policy) in _SCALAR_POLICIES and rest and rest[0] not in FORMATS:
            value = parse_value(rest.pop(0).removesuffix("*"))  # a star marks a runtime value
        dtype, groups = fields(":".join(rest), 2)
        if not re.fullmatch(r"([1-9][0-9]*x[1-9][0-9]*)?", groups):
            raise ValueError(f"groups are two positive sizes, such as 32x1, not '{groups}'")
        entries[_quantized_tensor(tensor)] = Quantization(
            policy, value, data_type(dtype or default_type), dims(groups) if groups else None
        )
    return entries


def _integer(text: str) -> int:
    return -count(text[1:]) if text.startswith("-") else count(text)


def scales(text: str) -> dict[str, Quantization]:
    return _quantizations(text, "f32", number)


def zero_points(text: str) -> dict[str, Quantization]:
    return _quantizations(text, "s32", _integer)


def _operand(dtype: str, policy: str, layout: str, strides: str = "") -> Operand:
    # A grouped operand has the rows of dst, stored one group after another: row-major.
    layout = "abx" if layout in ("", "any", "grouped") else tag(layout)
    return Operand(
        data_type(dtype), _policy(policy or "common"), layout, dims(strides) if strides else None
    )


def _post_op(text: str) -> list[PostOp]:
    name, _, rest = text.partition(":")
    name = _algorithm_name(name)
    if name.partition("_")[0] == "dw":
        raise LeftOut(_DEPTHWISE_POST_OP)
    if name == "sum":
        scale, zero_point, dtype = fields(rest, 3)
        shift = _integer(zero_point or "0")
        return [PostOp("sum", "", number(scale or "1"), shift, optional_type(dtype))]
    if name in ELTWISE:
        alpha, beta, scale = fields(rest, 3)
        ops = [PostOp("eltwise", name, number(alpha or "0"), number(beta or "0"))]
        if scale and number(scale) != 1:
            ops.append(PostOp("eltwise", "linear", number(scale)))
        return ops
    if name in BINARY:
        return [PostOp("binary", name, operands=(_operand(*fields(rest, 4)),))]
    if name.removesuffix("_inplace") in BINARY:
        return [PostOp("inplace", name.removesuffix("_inplace"), format=optional_type(rest))]
    if name == "prelu":
        return [PostOp("prelu", operands=(Operand(F32, _policy(rest or "common")),))]
    if name == "select":
        other, condition = fields(rest, 2)
        policy, layout = fields(condition, 2, ".")
        operands = _operand(*fields(other, 3, ".")), _operand("s8", policy or "per_tensor", layout)
        return [PostOp("select", operands=operands)]
    known = ", ".join(["sum", "prelu", "select", *BINARY, *ELTWISE])
    raise ValueError(f"'{name}' is not a post-op: {known}")


def post_ops(text: str) -> list[PostOp]:
    # A plus sign joins post-ops, except in an exponent.
    entries = re.split(r"(?<!\de)\+", text) if text else []
    return [op for entry in entries for op in _post_op(entry)]


def shapes(
    text: str, expected: str, *, tensors: Collection[int] = (1,), least_rank: int = 1
) -> tuple[Dims, ...]:
    """The dims in a problem such as 2x3:3x4_n"name". `tensors` says how many it may have."""
    given = re.sub(r"_?n.*", "", text).split(":")
    pattern = re.compile(rf"[0-9]+(x[0-9]+){{{least_rank - 1},}}")
    if len(given) not in tensors or not all(map(pattern.fullmatch, given)):
        raise ValueError(f"expected a flag, or {expected}")
    return tuple(map(dims, given))
