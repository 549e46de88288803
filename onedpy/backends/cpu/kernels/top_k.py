"""Top-k as a tournament between the chunks of a row. Its time does not depend on the values.

An element's *rank* is one 64-bit integer: a key that orders the values, and then its column,
inverted. Ranks are distinct, so those not yet picked are just those below the last pick.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from onedpy.backends.cpu.kernels.formats import MAGNITUDE, SIGN, storage
from onedpy.backends.cpu.kernels.output import element_of, finish
from onedpy.backends.cpu.kernels.tensor import LANES, moved
from onedpy.backends.cpu.kernels.vector_math import VectorMath
from onedpy.backends.cpu.kernels.walk import Block, Line, Monoid, Place
from onedpy.jit.code import F32, I32, I64, Index, Value, vector
from onedpy.primitives import epilogue
from onedpy.primitives.indexing import TopK

MAX_CHUNKS = 512
LOWEST = -(1 << 63)
COLUMN = (1 << 32) - 1


def top_k(block: Block, problem: TopK) -> None:
    for line in block.lines():
        row = _Row(line, problem)
        row.pick_columns()
        row.write_values()


def _key(x: Value) -> Value:
    """An integer that rises with x, is the same for both zeros, and is largest for NaN."""
    if not x.is_float:
        return x
    bits = (x + 0.0).view(I32)
    return x.code.where(x == x, bits ^ (bits >> 31).shift_in_zeros(1), MAGNITUDE)


def _rank(key: Value, column: Value) -> Value:
    return key.to(I64) << 32 | (column ^ COLUMN)


class _Row:
    def __init__(self, line: Line, problem: TopK) -> None:
        self.line, self.problem, self.code = line, problem, line.code
        self.element = F32 if element_of(problem) == F32 else I32
        self.top = line.part(0, self.code.field("k"))
        self.indices: Any = problem.indices

    def pick_columns(self) -> None:
        code, line = self.code, self.line
        size, best = code.field("chunk"), Monoid(code.max, code.constant(LOWEST, I64))
        leaders, chunks = code.stack((MAX_CHUNKS + LANES) * 8), (line.length + size - 1) // size
        # A chunk's first column stands in for its leader's, since it orders the chunks alike.
        for chunk in code.loop(0, chunks):
            largest = Monoid(code.max, code.constant(SIGN, I32))
            key = line.part(chunk * size, size).total(self._keys, largest)
            leaders.at(chunk * 8).store(_rank(key, chunk * size))

        def best_up_to(limit: Value, part: Line) -> Value:
            def ranks(at: Place) -> Value:
                rank = _rank(
                    self._keys(at), code.constants(range(LANES), I64) + at.index[line.walk.along]
                )
                return code.where(rank <= limit, rank, LOWEST)

            return part.total(ranks, best)

        def leading(at: Place) -> Value:
            return leaders.at(at.step * 8).load(vector(I64, LANES))

        limit = [code.index(~LOWEST)]
        for i in code.loop(0, self.top.length, carry=limit):
            winner = line.part(0, chunks).total(leading, best)
            chunk = (~winner & COLUMN) // size
            part = line.part(chunk * size, size)
            pick = best_up_to(limit[0], part)
            limit[0] = pick - 1
            column = (~pick & COLUMN).to(storage(self.indices.dtype))
            self.indices.store_one(code, self._index(i), column)
            with code.when((chunks > 1) & (i + 1 < self.top.length)):
                leaders.at(chunk * 8).store(best_up_to(limit[0], part))

    def write_values(self) -> None:
        problem = self.problem
        finished = self._softmax() if problem.softmax else lambda x: x.to(element_of(problem))
        for at in self.top.places():
            finish(problem, finished(self._picked(at)), at)

    def _softmax(self) -> Callable[[Value], Value]:
        """The function that turns values into probabilities."""
        m, largest, adding = VectorMath(self.code), self._value(0), Monoid.sum(self.code)
        among, values = self.line, self._all
        if self.problem.softmax == "top":
            among, values = self.top, self._picked
        totals = among.added_to(
            adding.identity.splat(LANES), lambda at: m.exp(values(at) - largest), adding
        )
        total = totals.reduce(adding.combine)
        return lambda x: m.exp(x - largest) / total

    def _index(self, column: Index) -> list[Index]:
        return moved(self.line.first, self.line.walk.along, column)

    def _all(self, at: Place) -> Value:
        return at.dequantize(self.problem.src, self.element)

    def _keys(self, at: Place) -> Value:
        return _key(self._all(at))

    def _value(self, place: Index) -> Value:
        """The value that has a place in the top k, counted from 0."""
        code, src = self.code, self.problem.src
        index = self._index(self.indices.load_one(code, self._index(place), I64))

        def load(tensor: Any) -> Value:
            loaded: Value = tensor.load_one(code, index, self.element)
            return loaded

        x: Value = epilogue.apply(
            epilogue.dequantization(src), VectorMath(code), load(src.data), load
        )
        return x

    def _picked(self, at: Place) -> Value:
        code = self.code
        values = [code.constant(0, self.element, LANES)]
        for lane in code.loop(0, code.min(at.count, LANES), carry=values):
            is_own = code.constants(range(LANES), I32) == lane.to(I32)
            values[0] = code.where(
                is_own, self._value(at.index[self.line.walk.along] + lane), values[0]
            )
        return values[0]
