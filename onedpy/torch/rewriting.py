"""Finds, in a module's `forward`, the layers that provably read the same input.

The proof is on the source. Calls are siblings if they always run together, take the same variable,
and nothing between them could rebind or write it. Then `q = self.q(x)` and `k = self.k(x)` become

    q = both.pop(0) if (both := shared([self.q, self.k], x)) else self.q(x)
    k = both.pop(0) if both else self.k(x)

and `act(self.gate(x)) * self.up(x)` becomes `gated(act, self.gate, self.up, x)`.

The new function has the old one's file, lines, globals and closure, so tracebacks and tracers see
the model's own code.
"""

from __future__ import annotations

import ast
import inspect
import warnings
from collections.abc import Iterator, Mapping
from types import CellType, CodeType, FunctionType
from typing import NamedTuple

from onedpy.torch import siblings

SHARED, GATED = "_onedpy_shared", "_onedpy_gated"
HELPERS = {SHARED: siblings.shared, GATED: siblings.gated}
"""A rewritten function has these as keyword arguments, since its globals are the model's own."""
READ_ONLY_METHODS = {
    *("view", "reshape", "unflatten", "flatten", "transpose", "permute", "contiguous", "size"),
    *("squeeze", "unsqueeze", "split", "chunk", "unbind", "float", "to"),
}
"""A tensor's methods that write neither to it nor to their arguments."""
PLAIN_EXPRESSIONS = (ast.Attribute, ast.Subscript, ast.Slice, ast.Tuple, ast.List, ast.Starred)
"""These evaluate all their parts in order, and call nothing."""
DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda)


class Children(NamedTuple):
    """The names of a module's quantised layers, and of all its children and PyTorch's functions."""

    layers: frozenset[str]
    modules: frozenset[str]


def rewritten(function: object, children: Children) -> FunctionType | None:
    """A method with these children's calls joined, or None if none can be or it has no source."""
    if not isinstance(function, FunctionType):
        return None
    if inner := getattr(function, "__wrapped__", None):
        return _rewrapped(function, inner, rewritten(inner, children))
    code = function.__code__
    if len(children.layers & set(code.co_names)) < 2 or not code.co_argcount:
        return None
    try:
        tree = _parse(function)
    except (OSError, SyntaxError):
        return None
    if _compile(tree, code) != code:  # The file has changed since it was imported.
        return None
    functions = (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef))
    place = code.co_name, code.co_firstlineno
    definition = next((f for f in functions if (f.name, _first_line(f)) == place), None)
    if not (definition and _Rewriter(code, children).rewrite(definition)):
        return None
    new = _compile(ast.fix_missing_locations(tree), code)
    assert new
    return _copy(function, new, function.__closure__, HELPERS)


def _rewrapped(wrapper: FunctionType, old: object, new: object) -> FunctionType | None:
    """A decorator's wrapper around another function, if its closure holds the one that it wraps."""
    cells = wrapper.__closure__ or ()
    holds = [cell != CellType() and cell.cell_contents is old for cell in cells]
    if new is None or not any(holds):
        return None
    closure = (CellType(new) if is_old else cell for cell, is_old in zip(cells, holds, strict=True))
    return _copy(wrapper, wrapper.__code__, tuple(closure), {})


def _copy(
    function: FunctionType,
    code: CodeType,
    closure: tuple[CellType, ...] | None,
    keywords: Mapping[str, object],
) -> FunctionType:
    copy = FunctionType(code, function.__globals__, None, function.__defaults__, closure)
    copy.__kwdefaults__ = {**(function.__kwdefaults__ or {}), **keywords}
    copy.__name__, copy.__annotations__ = function.__name__, function.__annotations__
    return copy


def _parse(function: FunctionType) -> ast.Module:
    """The function's file, without the definitions that cannot affect how it is compiled."""
    line = function.__code__.co_firstlineno
    with warnings.catch_warnings(action="ignore"):
        tree = ast.parse("".join(inspect.findsource(function)[0]))
    tree.body = [
        node
        for node in tree.body
        if not isinstance(node, DEFINITIONS) or _first_line(node) <= line <= (node.end_lineno or 0)
    ]
    return tree


def _compile(tree: ast.Module, like: CodeType) -> CodeType | None:
    def walk(code: CodeType) -> Iterator[CodeType]:
        yield code
        for constant in code.co_consts:
            yield from walk(constant) if isinstance(constant, CodeType) else ()

    with warnings.catch_warnings(action="ignore"):
        every = walk(compile(tree, like.co_filename, "exec", dont_inherit=True))
    place = like.co_qualname, like.co_firstlineno
    return next((code for code in every if (code.co_qualname, code.co_firstlineno) == place), None)


def _first_line(node: ast.stmt) -> int:
    return min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))


class _Rewriter(ast.NodeTransformer):
    def __init__(self, code: CodeType, children: Children) -> None:
        self._module, self._children = code.co_varnames[0], children
        self._variables = {*code.co_varnames, *code.co_cellvars}
        self._replacements: dict[ast.AST, ast.expr] = {}
        # These are the calls on each variable that more siblings may still join.
        self._open: dict[str, list[ast.Call]] = {}
        # These variables hold tensors that were made since, and so are no alias of an input.
        self._fresh: set[str] = set()

    def rewrite(self, definition: ast.FunctionDef) -> bool:
        """Rewrite a function in place, and say whether anything changed."""
        names = (node for node in ast.walk(definition) if isinstance(node, ast.Name))
        rebinds_self = any(n.id == self._module and type(n.ctx) is not ast.Load for n in names)
        if rebinds_self:
            return False
        self._scan_block(definition.body)
        self.generic_visit(definition)
        definition.args.kwonlyargs += map(ast.arg, HELPERS)
        definition.args.kw_defaults += [None] * len(HELPERS)
        return bool(self._replacements)

    def visit(self, node: ast.AST) -> ast.AST:
        if node in self._replacements:
            return ast.copy_location(self._replacements[node], node)
        return self.generic_visit(node)

    def _scan_block(self, statements: list[ast.stmt]) -> None:
        for statement in statements:
            match statement:
                case ast.Assign(targets, value):
                    is_fresh = self._scan(value)
                    for target in targets:
                        self._assign(target, is_fresh)
                case ast.Return(ast.expr() as value):
                    self._scan(value)
                    self._close_all()
                case _:
                    self._close_all()
                    for block in () if isinstance(statement, DEFINITIONS) else ("body", "orelse"):
                        self._scan_block(getattr(statement, block, []))
        self._close_all()

    def _assign(self, target: ast.expr, is_fresh: bool) -> None:
        match target:
            case ast.Name(name):
                self._close(name)
                (self._fresh.add if is_fresh else self._fresh.discard)(name)
            case ast.Tuple(parts):
                for part in parts:
                    self._assign(part, is_fresh)
            case _:
                self._close_all()

    def _scan(self, node: ast.expr) -> bool:
        """Follow an expression in the order of its evaluation, and say whether it is fresh."""
        if x := self._input_of(node):
            assert isinstance(node, ast.Call)
            if any(ast.dump(call) == ast.dump(node) for call in self._open.get(x, ())):
                self._close(x)
            if x not in self._open:  # What was made before may share its memory.
                self._fresh.clear()
            self._open.setdefault(x, []).append(node)
            return True
        match node:
            case ast.Name(name):
                return name in self._fresh
            case ast.Constant():
                return False
            case ast.BinOp(left, operator, right):
                if isinstance(operator, ast.Mult) and self._gate(node, left, right):
                    self._close_all()
                else:
                    self._scan(left), self._scan(right)
                return True
            case ast.UnaryOp(_, operand):
                return self._scan(operand)
            case ast.Call():
                return self._scan_call(node)
        if not isinstance(node, PLAIN_EXPRESSIONS):
            self._close_all()
            return False
        parts = [self._scan(p) for p in ast.iter_child_nodes(node) if isinstance(p, ast.expr)]
        return bool(parts) and (parts[0] if isinstance(node, ast.Subscript) else all(parts))

    def _scan_call(self, call: ast.Call) -> bool:
        """A call cannot write an input if it only reads, or if it is given only fresh tensors."""
        is_fresh_method = self._scan(call.func)
        arguments = *call.args, *(keyword.value for keyword in call.keywords)
        are_fresh = [self._scan(a) for a in arguments if not isinstance(a, ast.Constant)]
        match call.func:
            case ast.Attribute(_, method) if is_fresh_method and method in READ_ONLY_METHODS:
                return True
            case ast.Attribute(ast.Name(x), "size") if x in self._open:
                return False
        is_childs = are_fresh and self._child(call.func) in self._children.modules
        if (is_fresh_method or is_childs) and all(are_fresh):
            return True
        self._close_all()
        return False

    def _gate(self, product: ast.expr, *factors: ast.expr) -> bool:
        """Replace the product if it is a gate's."""
        for first, up in (factors, factors[::-1]):
            match first:
                case ast.Call(activation, [ast.Call() as gate], []) if self._is_function(
                    activation
                ):
                    if (x := self._input_of(gate)) and x == self._input_of(up):
                        assert isinstance(up, ast.Call)
                        arguments = activation, gate.func, up.func, gate.args[0]
                        self._replacements[product] = _call(_load(GATED), *arguments)
                        return True
        return False

    def _is_function(self, node: ast.expr) -> bool:
        """Whether this names a child, or a global such as `F.silu`, and so no tensor's method."""
        if name := self._child(node):
            return name in self._children.modules
        while isinstance(node, ast.Attribute):
            node = node.value
        return isinstance(node, ast.Name) and node.id not in self._variables

    def _child(self, node: ast.expr) -> str | None:
        """The name of the attribute, if this is one of the module's."""
        match node:
            case ast.Attribute(ast.Name(self._module), name):
                return name
        return None

    def _input_of(self, node: ast.expr) -> str | None:
        """The variable, if this is a call of one of the layers on nothing else."""
        match node:
            case ast.Call(layer, [ast.Name(x)], []) if self._child(layer) in self._children.layers:
                return x
        return None

    def _close(self, x: str) -> None:
        if len(calls := self._open.pop(x, [])) < 2:
            return
        first, *rest = calls
        name = f"_siblings_{len(self._replacements)}"
        layers = ast.List([call.func for call in calls], ast.Load())
        results = _call(_load(SHARED), layers, first.args[0])
        tests = ast.NamedExpr(ast.Name(name, ast.Store()), results), *(_load(name) for _ in rest)
        for call, test in zip(calls, tests, strict=True):
            popped = _call(ast.Attribute(_load(name), "pop", ast.Load()), ast.Constant(0))
            self._replacements[call] = ast.IfExp(test, popped, call)

    def _close_all(self) -> None:
        for x in list(self._open):
            self._close(x)
        self._fresh.clear()


def _load(name: str) -> ast.Name:
    return ast.Name(name, ast.Load())


def _call(function: ast.expr, *arguments: ast.expr) -> ast.Call:
    return ast.Call(function, list(arguments), [])
