"""Compiles IR kernels to machine code for this CPU, through the disk cache."""

import ctypes
import itertools
import os
import threading
from collections.abc import Callable
from functools import cache
from typing import Any

import llvmlite
import llvmlite.binding as binding

from accel_emu.backend.cache import cached
from accel_emu.ir import llvm
from accel_emu.ir.nodes import Kernel

# Takes the argument words. ctypes releases the GIL during the call.
Compiled = Callable[[bytes], None]
_SIGNATURE = ctypes.CFUNCTYPE(None, ctypes.c_char_p)
_LOCKED_SIGNATURE = ctypes.PYFUNCTYPE(None, ctypes.c_char_p)

_lock = threading.Lock()
_libraries = itertools.count()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


class _Host:
    def __init__(self) -> None:
        binding.initialize_native_target()
        binding.initialize_native_asmprinter()
        self.cpu: str = binding.get_host_cpu_name()
        features = binding.get_host_cpu_features().flatten()
        target = binding.Target.from_triple(binding.get_process_triple())
        self.identity = f"llvmlite {llvmlite.__version__} {target.triple} {self.cpu} {features}"
        self.machine = target.create_target_machine(self.cpu, features, opt=2, jit=True)
        self.linker = binding.create_lljit_compiler()

    def assemble(self, text: str) -> bytes:
        # The kernels arrive vectorised and blocked, so LLVM's optimiser would only add delay.
        module = binding.parse_assembly(text)
        module.triple, module.data_layout = self.machine.triple, str(self.machine.target_data)
        module.verify()
        if ".slot = alloca" in text:
            passes = binding.create_new_module_pass_manager()
            passes.add_sroa_pass()  # puts variables in registers
            passes.add_simplify_cfg_pass()
            passes.add_aggressive_dce_pass()
            passes.add_sinking_pass()  # moves what only a fault needs out of the way
            tuning = binding.create_pipeline_tuning_options(speed_level=1)
            passes.run(module, binding.create_pass_builder(self.machine, tuning))
        return bytes(self.machine.emit_object(module))


@cache
def host() -> _Host:
    return _Host()


def _link(code: bytes, signature: Any) -> Compiled:
    builder = binding.JITLibraryBuilder().add_object_img(code).add_current_process()
    library = builder.export_symbol(llvm.ENTRY).link(host().linker, f"k{next(_libraries)}")
    function: Any = signature(library[llvm.ENTRY])
    function.library = library  # dropping it would unload the code
    return function  # type: ignore[no-any-return]


def compile(kernel: Kernel) -> Compiled:
    text = llvm.emit(kernel)
    with _lock:
        return _link(
            cached(f"{host().identity}\n{text}", lambda: host().assemble(text)), _SIGNATURE
        )


def compile_holding_lock(
    key: str, build: Callable[[], tuple[str, bytes]]
) -> tuple[Compiled, bytes]:
    """For code that is called with the GIL, and may raise.

    `build` gives its text, and a line of notes that are kept with it.
    """

    def assemble() -> bytes:
        text, notes = build()
        return notes + b"\n" + host().assemble(text)

    with _lock:
        notes, _, code = cached(f"{host().identity}\n{key}", assemble).partition(b"\n")
        return _link(code, _LOCKED_SIGNATURE), notes
