"""Arithmetic and control flow over llvmlite's builder, so a kernel reads like the code it emits.

Everything is emitted in SSA form and goes straight to LLVM's code generator. No optimiser runs, so
compilation is quick and a loop is exactly as it was written.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeAlias, TypeVar

import numpy as np
from llvmlite import ir

from onedpy.jit.isa import Isa, host_has

Type: TypeAlias = Any
Bookmark: TypeAlias = Any
I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F16, F32, F64 = ir.HalfType(), ir.FloatType(), ir.DoubleType()
POINTER, VOID = I8.as_pointer(), ir.VoidType()
CACHE_LINE = 64
TASK_PARAMETERS = (I64, I64, I64)  # A routine that the pool runs takes (task, thread, previous).

T = TypeVar("T", "Value", None)

_FLOAT_BITS = {"half": 16, "float": 32, "double": 64}


def vector(element: Type, lanes: int) -> Type:
    return ir.VectorType(element, lanes)


def integer(bits: int) -> Type:
    return ir.IntType(bits)


def _operator(ints: str, floats: str = "", *, swap: bool = False) -> Callable[[Value, Like], Value]:
    def apply(self: Value, other: Like) -> Value:
        a, b = self.code.unify(other, self) if swap else self.code.unify(self, other)
        emit = getattr(self.code.builder, floats if a.is_float else ints)
        return Value(self.code, emit(a.raw, b.raw))

    return apply


class Value:
    """A scalar, a vector or a byte pointer. Scalars and Python numbers broadcast against vectors.

    Integers are signed, except to `//` and `%`, which are meant for indices.
    """

    def __init__(self, code: Code, raw: Any) -> None:
        self.code, self.raw, self.type = code, raw, raw.type
        self.lanes: int = raw.type.count if isinstance(raw.type, ir.VectorType) else 0
        self.element: Type = raw.type.element if self.lanes else raw.type
        self.is_float = str(self.element) in _FLOAT_BITS

    __add__, __radd__ = _operator("add", "fadd"), _operator("add", "fadd", swap=True)
    __sub__, __rsub__ = _operator("sub", "fsub"), _operator("sub", "fsub", swap=True)
    __mul__, __rmul__ = _operator("mul", "fmul"), _operator("mul", "fmul", swap=True)
    __truediv__, __rtruediv__ = _operator("", "fdiv"), _operator("", "fdiv", swap=True)
    __floordiv__, __mod__ = _operator("udiv"), _operator("urem")
    __and__, __or__, __xor__ = _operator("and_"), _operator("or_"), _operator("xor")
    __lshift__, __rshift__, shift_in_zeros = _operator("shl"), _operator("ashr"), _operator("lshr")

    def __neg__(self) -> Value:
        builder = self.code.builder
        return Value(self.code, builder.fneg(self.raw)) if self.is_float else 0 - self

    def __invert__(self) -> Value:
        return self ^ -1

    def __bool__(self) -> bool:
        raise TypeError("a value is known only at run time: branch with Code.when")

    def compare(self, relation: str, other: Like) -> Value:
        a, b = self.code.unify(self, other)
        builder = self.code.builder
        floats = builder.fcmp_unordered if relation == "!=" else builder.fcmp_ordered
        emit = floats if a.is_float else builder.icmp_signed
        return Value(self.code, emit(relation, a.raw, b.raw))

    def __lt__(self, other: Like) -> Value:
        return self.compare("<", other)

    def __le__(self, other: Like) -> Value:
        return self.compare("<=", other)

    def __gt__(self, other: Like) -> Value:
        return self.compare(">", other)

    def __ge__(self, other: Like) -> Value:
        return self.compare(">=", other)

    def __eq__(self, other: Like) -> Value:  # type: ignore[override]
        return self.compare("==", other)

    def __ne__(self, other: Like) -> Value:  # type: ignore[override]
        return self.compare("!=", other)

    @property
    def bits(self) -> int:
        """The width of one lane."""
        return _FLOAT_BITS[str(self.element)] if self.is_float else int(self.element.width)

    def to(self, element: Type, *, signed: bool = True) -> Value:
        """Convert each lane as C would."""
        if element == self.element:
            return self
        if str(element) in _FLOAT_BITS:
            wider = _FLOAT_BITS[str(element)] > self.bits
            name = ("fpext" if wider else "fptrunc") if self.is_float else "sitofp"
        elif self.is_float:
            name = "fptosi"
        else:
            name = "trunc" if element.width < self.bits else "sext" if signed else "zext"
        target = vector(element, self.lanes) if self.lanes else element
        return Value(self.code, getattr(self.code.builder, name)(self.raw, target))

    def view(self, element: Type) -> Value:
        """The same bits, as lanes of another type."""
        width = _FLOAT_BITS.get(str(element)) or element.width
        target = vector(element, self.lanes * self.bits // width) if self.lanes else element
        return Value(self.code, self.code.builder.bitcast(self.raw, target))

    def splat(self, lanes: int) -> Value:
        if self.lanes or not lanes:
            return self
        if isinstance(self.raw, ir.Constant):
            return Value(self.code, vector(self.type, lanes)([self.raw] * lanes))
        single = self.code.builder.insert_element(vector(self.type, 1)(None), self.raw, I32(0))
        return Value(self.code, single).shuffle([0] * lanes)

    def shuffle(self, lanes: Sequence[int], second: Value | None = None) -> Value:
        """Pick lanes from this vector followed by `second`."""
        mask = vector(I32, len(lanes))(list(lanes))
        other = self if second is None else second
        return Value(self.code, self.code.builder.shuffle_vector(self.raw, other.raw, mask))

    def reduce(self, combine: Callable[[Value, Value], Value]) -> Value:
        value = self
        while (half := value.lanes // 2) > 0:
            value = combine(value.shuffle(range(half)), value.shuffle(range(half, 2 * half)))
        return Value(self.code, self.code.builder.extract_element(value.raw, I32(0)))

    def opaque(self) -> Value:
        """The same x86 vector behind an optimisation barrier.

        Without the barrier, LLVM would reassociate a chain of sums and spill registers.
        """
        signature = ir.FunctionType(self.type, [self.type])
        return Value(self.code, self.code.builder.asm(signature, "", "=x,0", [self.raw], True))

    def at(self, offset: Index) -> Value:
        """This pointer, moved by a number of bytes."""
        return Value(self.code, self.code.builder.gep(self.raw, [self.code.index(offset).raw]))

    @property
    def number(self) -> Value:
        """This pointer as an integer."""
        return Value(self.code, self.code.builder.ptrtoint(self.raw, I64))

    def typed(self, pointee: Type) -> Any:
        return self.code.builder.bitcast(self.raw, pointee.as_pointer())

    def load(self, pointee: Type) -> Value:
        """Read through this pointer, whatever its alignment."""
        return Value(self.code, self.code.builder.load(self.typed(pointee), align=1))

    def store(self, value: Value) -> None:
        self.code.builder.store(value.raw, self.typed(value.type), align=1)

    def load_where(self, mask: Value, element: Type) -> Value:
        """Read the integer lanes that a mask picks. The others touch no memory, and are 0."""
        zeros = self.code.constant(0, element, mask.lanes)
        suffix, arguments = self._masked(mask, element)
        return self.code.intrinsic(f"llvm.masked.load.{suffix}", zeros.type, *arguments, zeros)

    def store_where(self, mask: Value, value: Value) -> None:
        suffix, arguments = self._masked(mask, value.element)
        self.code.intrinsic(f"llvm.masked.store.{suffix}", VOID, value, *arguments)

    def _masked(self, mask: Value, element: Type) -> tuple[str, tuple[Value, ...]]:
        """The end of a masked intrinsic's name, and its pointer, alignment and mask."""
        code, name = self.code, f"v{mask.lanes}{element}"
        pointer = Value(code, self.typed(vector(element, mask.lanes)))
        return f"{name}.p0{name}", (pointer, code.constant(1, I32), mask)

    def store_nontemporal(self, value: Value) -> None:
        """Write an aligned cache line without reading it first. A fence must follow."""
        store = self.code.builder.store(value.raw, self.typed(value.type), align=CACHE_LINE)
        store.set_metadata("nontemporal", self.code.module.add_metadata([I32(1)]))

    def prefetch(self, level: int) -> None:
        """Prefetch this address into the cache of the given level. It need not be valid."""
        read, locality, data = (self.code.constant(n, I32) for n in (0, 4 - level, 1))
        self.code.intrinsic("llvm.prefetch.p0i8", VOID, self, read, locality, data)

    def prefetch_to_write(self) -> None:
        """Take this address's line from any other core's cache, with x86's `prefetchw`."""
        self.code.extensions.add("prfchw")
        write, locality, data = (self.code.constant(n, I32) for n in (1, 3, 1))
        self.code.intrinsic("llvm.prefetch.p0i8", VOID, self, write, locality, data)


Like: TypeAlias = Value | float
Index: TypeAlias = Value | int


class Code:
    """One routine under construction: `routine(frame, *arguments)`.

    The frame is an array of 64-bit words holding what varies between problems: sizes, strides,
    addresses and other routines. Word 0 is the routine's own address; `fields` names the rest.
    """

    def __init__(self, isa: Isa, parameters: Sequence[Type], returns: Type = VOID) -> None:
        self.isa = isa
        self.extensions: set[str] = set()
        """The features beyond those of `isa` that the routine uses."""
        self.module = ir.Module()
        signature = ir.FunctionType(returns, [POINTER, *parameters])
        self.function = ir.Function(self.module, signature, "routine")
        self.function.attributes.add("nounwind")
        self.builder = ir.IRBuilder(self.function.append_basic_block())
        self._entry = self.bookmark()
        self.frame, *self.arguments = (Value(self, raw) for raw in self.function.args)
        self.fields: dict[str, Value] = {}
        self.result: Value | None = None
        """What the routine returns, unless that is nothing."""

    def finish(self) -> str:
        if self.result is None:
            self.builder.ret_void()
        else:
            self.builder.ret(self.result.raw)
        return str(self.module)

    def may_use(self, feature: str) -> bool:
        """Whether this processor has one more feature. If so, the routine is compiled with it."""
        if is_present := host_has(feature):
            self.extensions.add(feature)
        return is_present

    def bookmark(self) -> Bookmark:
        """The current position, to which later code can be hoisted."""
        following, before = self.builder.append_basic_block(), ir.IRBuilder(self.builder.block)
        before.position_before(self.builder.branch(following))
        self.builder.position_at_end(following)
        return before

    @contextmanager
    def hoisted(self, bookmark: Bookmark) -> Iterator[None]:
        """Emit at a bookmark, and so outside the loops that have begun since."""
        current, self.builder = self.builder, bookmark
        yield
        self.builder = current

    def on_entry(self) -> AbstractContextManager[None]:
        """Emit at the start of the routine, outside every loop."""
        return self.hoisted(self._entry)

    def field(self, name: str, kind: Type = I64) -> Value:
        if name not in self.fields:
            with self.on_entry():
                self.fields[name] = self.frame.at(8 * (1 + len(self.fields))).load(kind)
        return self.fields[name]

    def call_routine(self, name: str, *arguments: Index) -> None:
        """Call a separately compiled routine. Its field holds the byte offset of its frame."""
        frame = self.frame.at(self.field(name))
        self.call(frame.load(POINTER), VOID, frame, *arguments)

    def call(self, address: Value, result: Type, *arguments: Index) -> Value:
        values = [self.index(argument).raw for argument in arguments]
        callee = address.typed(ir.FunctionType(result, [value.type for value in values]))
        return Value(self, self.builder.call(callee, values))

    def intrinsic(self, name: str, result: Type, *arguments: Value) -> Value:
        signature = ir.FunctionType(result, [argument.type for argument in arguments])
        callee = self.module.globals.get(name) or ir.Function(self.module, signature, name)
        return Value(self, self.builder.call(callee, [argument.raw for argument in arguments]))

    def lanewise(self, name: str, *arguments: Like) -> Value:
        """An intrinsic such as `sqrt`, whose arguments and result share one type."""
        values = self.unify(*arguments)
        first = values[0]
        suffix = (f"v{first.lanes}" if first.lanes else "") + "if"[first.is_float] + str(first.bits)
        return self.intrinsic(f"llvm.{name}.{suffix}", first.type, *values)

    def multiply_add(self, a: Like, b: Like, c: Like) -> Value:
        return self.lanewise("fmuladd", a, b, c)

    def stack(self, size: int) -> Value:
        """A buffer of `size` bytes on the stack, aligned to a cache line."""
        buffer = self._entry.alloca(ir.ArrayType(I8, size))
        buffer.align = CACHE_LINE
        return Value(self, self._entry.bitcast(buffer, POINTER))

    def constant(self, number: float, element: Type, lanes: int = 0) -> Value:
        if element == F32:
            with np.errstate(over="ignore"):
                number = float(np.float32(number))
        return Value(self, element(number)).splat(lanes)

    def constants(self, numbers: Sequence[float], element: Type) -> Value:
        return Value(self, vector(element, len(numbers))([element(n) for n in numbers]))

    def index(self, value: Index) -> Value:
        return value if isinstance(value, Value) else self.constant(value, I64)

    def unify(self, *operands: Like) -> list[Value]:
        """Convert Python numbers to the other operands' type, and splat scalars to their lanes."""
        values = [operand for operand in operands if isinstance(operand, Value)]
        element = values[0].element if values else F32 if isinstance(operands[0], float) else I64
        lanes = max((value.lanes for value in values), default=0)
        return [
            (x if isinstance(x, Value) else self.constant(x, element)).splat(lanes)
            for x in operands
        ]

    def where(self, condition: Value, a: Like, b: Like) -> Value:
        a, b = (value.splat(condition.lanes) for value in self.unify(a, b))
        return Value(self, self.builder.select(condition.raw, a.raw, b.raw))

    def min(self, a: Like, b: Like) -> Value:
        """The minimum, or `b` if either is NaN, as with x86's `minps`."""
        a, b = self.unify(a, b)
        return self.where(a < b, a, b)

    def max(self, a: Like, b: Like) -> Value:
        a, b = self.unify(a, b)
        return self.where(a > b, a, b)

    def clamp(self, x: Value, low: Like, high: Like) -> Value:
        """Limit `x` to [low, high]. NaN stays NaN."""
        return self.min(high, self.max(low, x))

    @contextmanager
    def when(self, condition: Value, carry: list[Value] | None = None) -> Iterator[None]:
        """Emit an if. Its body may replace items of `carry`, as a loop's does."""
        initial, before = list(carry or ()), self.builder.block
        with self.builder.if_then(condition.raw):
            yield
            last = self.builder.block
        for i, old in enumerate(initial):
            if carry and carry[i] is not old:
                carry[i] = self._phi((old, before), (carry[i], last))

    def branch(self, condition: Value, usual: Callable[[], T], rare: Callable[[], T]) -> T:
        """Emit an if-else whose arms `usual` and `rare` emit, and merge their results, if any."""
        results = []
        with self.builder.if_else(condition.raw, likely=True) as arms:
            for arm, emit in zip(arms, (usual, rare), strict=True):
                with arm:
                    results.append((emit(), self.builder.block))
        merged: Any = None if results[0][0] is None else self._phi(*results)
        return merged  # type: ignore[no-any-return]

    def loop(
        self, start: Index, stop: Index, step: Index = 1, carry: list[Value] | None = None
    ) -> Iterator[Value]:
        """A counted loop: `for i in code.loop(...)` emits its body once.

        The body may replace items of `carry`, which pass from one iteration to the next and hold
        their final values afterwards.
        """
        carry = [] if carry is None else carry
        state = [self.index(start), *carry]
        for _ in self.repeat(state, lambda: state[0] < stop):
            carry[:] = state[1:]
            yield state[0]
            state[:] = [state[0] + step, *carry]
        carry[:] = state[1:]

    def repeat(self, carry: list[Value], condition: Callable[[], Value]) -> Iterator[None]:
        """A while loop. The condition is emitted twice: before the body and at its end."""
        builder = self.builder
        body, after = builder.append_basic_block(), builder.append_basic_block()
        builder.cbranch(condition().raw, body, after)
        initial, before = list(carry), builder.block
        builder.position_at_end(body)
        carry[:] = phis = [self._phi((value, before)) for value in initial]
        yield
        builder.cbranch(condition().raw, body, after)
        last = builder.block
        for phi, value in zip(phis, carry, strict=True):
            phi.raw.add_incoming(value.raw, last)
        builder.position_at_end(after)
        carry[:] = [self._phi((a, before), (b, last)) for a, b in zip(initial, carry, strict=True)]

    def _phi(self, *sources: tuple[Any, Any]) -> Value:
        phi = self.builder.phi(sources[0][0].type)
        for value, block in sources:
            phi.add_incoming(value.raw, block)
        return Value(self, phi)
