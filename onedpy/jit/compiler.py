"""From an emitter to a loaded routine, by way of the disk cache."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from llvmlite import binding as llvm

from onedpy.concurrency import SETUP
from onedpy.jit.code import Code
from onedpy.jit.isa import Isa
from onedpy.runtime.cache import cached

LOADED_ROUTINES = 1024  # kept for reuse; a launch holds on to its own

llvm.initialize_native_target()
llvm.initialize_native_asmprinter()


@dataclass(frozen=True)
class Routine:
    """Machine code, which stays loaded for as long as this object lives."""

    address: int
    fields: tuple[str, ...]
    """The names of the words of its frame, after the first, which holds its address."""


@lru_cache(maxsize=LOADED_ROUTINES)
def build(emit: Callable[..., Code], *structure: Hashable) -> Routine:
    """Compile `emit(*structure)`. The structure holds no sizes, so it serves many shapes."""
    with SETUP:
        code = emit(*structure)
        source = code.finish()
        isa = replace(code.isa, features=(*code.isa.features, *sorted(code.extensions)))
        key = source, isa, llvm.get_process_triple(), llvm.llvm_version_info
        binary = cached("o", key, lambda: _compile(source, isa))
        module, machine = llvm.parse_assembly(""), _machine(isa)
        engine = llvm.create_mcjit_compiler(module, machine, use_lmm=True)
        engine.add_object_file(llvm.ObjectFileRef.from_data(binary))
        engine.finalize_object()
        routine = Routine(engine.get_function_address("routine"), tuple(code.fields))
    weakref.finalize(routine, _unload, engine).atexit = False
    return routine


def _unload(engine: Any) -> None:
    with SETUP:
        engine.close()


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
