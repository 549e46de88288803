"""From an emitter to a loaded routine, by way of the disk cache."""

from __future__ import annotations

import ctypes
from array import array
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from llvmlite import binding as llvm

from onedpy.backends.cpu.isa import Isa
from onedpy.backends.cpu.jit.code import Code
from onedpy.runtime.cache import cached

LOADED_ROUTINES = 1024  # kept for reuse; a primitive holds on to its own

llvm.initialize_native_target()
llvm.initialize_native_asmprinter()


@dataclass(frozen=True)
class Routine:
    address: int
    fields: tuple[str, ...]  # what its frame holds, after the address
    owner: object  # the machine code lives as long as this does

    def function(self, argument_count: int) -> Callable[..., None]:
        """The routine as a Python callable that releases the GIL."""
        return ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * argument_count)(self.address)


@lru_cache(maxsize=LOADED_ROUTINES)
def build(emit: Callable[..., Code], *structure: Hashable) -> Routine:
    """Compile `emit(*structure)`. The structure holds no sizes, so it serves many shapes."""
    code = emit(*structure)
    source = code.finish()
    key = source, code.isa, llvm.get_process_triple(), llvm.llvm_version_info
    binary = cached("o", key, lambda: _compile(source, code.isa))
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine(code.isa), use_lmm=True)
    engine.add_object_file(llvm.ObjectFileRef.from_data(binary))
    engine.finalize_object()
    return Routine(engine.get_function_address("routine"), tuple(code.fields), engine)


def _machine(isa: Isa) -> Any:
    return llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
        cpu=isa.cpu,
        features=",".join(f"+{feature}" for feature in isa.features),
        reloc="pic",
        codemodel="small",
        jit=True,
    )


def _compile(source: str, isa: Isa) -> bytes:
    # A context of its own, since LLVM frees constants and types only with their context.
    with llvm.create_context() as context, llvm.parse_assembly(source, context) as module:
        module.triple = llvm.get_process_triple()
        module.verify()
        return bytes(_machine(isa).emit_object(module))


class Frames:
    """The frames of a routine and of those it calls, laid end to end.

    A field's value is a number or another routine. Fields in neither mapping hold addresses, which
    are looked up by name at each execution.
    """

    def __init__(self, main: Routine, values: Mapping[str, int | Routine]) -> None:
        self._words = array("q")
        self._addresses: list[tuple[int, str]] = []
        self._routines: list[Routine] = []
        self._append(main, values)

    def _append(self, routine: Routine, values: Mapping[str, int | Routine]) -> int:
        start = len(self._words)
        self._routines.append(routine)
        self._words.extend([routine.address, *[0] * len(routine.fields)])
        for index, name in enumerate(routine.fields, start + 1):
            value = values.get(name)
            if value is None:
                self._addresses.append((index, name))
            elif isinstance(value, Routine):
                self._words[index] = (self._append(value, values) - start) * self._words.itemsize
            else:
                self._words[index] = value
        return start

    def fill(self, addresses: Mapping[str, int]) -> array[int]:
        """A private copy for one execution."""
        words = self._words[:]
        for index, name in self._addresses:
            words[index] = addresses[name]
        return words
