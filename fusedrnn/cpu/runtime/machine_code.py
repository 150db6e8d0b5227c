"""Turns LLVM's IR into machine code for the processor that Numba targets, and loads such code."""

import functools
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir
from numba.core import codegen, config

llvm.initialize_native_target()
llvm.initialize_native_asmprinter()

PROCESSOR = llvm.get_host_cpu_name() if config.CPU_NAME is None else config.CPU_NAME
FEATURES = codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES


def _target_machine() -> Any:
    return llvm.Target.from_default_triple().create_target_machine(PROCESSOR, FEATURES, opt=2, jit=True)


def optimized(source: ir.Module) -> Any:
    """The module after LLVM's lightest pipeline, which is all that IR written by hand needs."""
    for function in source.functions:
        function.attributes.alignstack = 64  # or a vector that LLVM spills may lie across two cache lines
        function.attributes.add("nounwind")  # llvmlite writes the alignment only beside another attribute
    module, options = llvm.parse_assembly(str(source)), llvm.PipelineTuningOptions(speed_level=1)
    options.loop_unrolling = options.loop_vectorization = False
    builder = llvm.create_pass_builder(_target_machine(), options)
    builder.getModulePassManager().run(module, builder)
    return module


def drop_unused_functions(module: Any, entry: str) -> None:
    for function in module.functions:
        if not function.is_declaration and function.name != entry:
            function.linkage = "internal"
    passes = llvm.create_new_module_pass_manager()
    passes.add_global_dead_code_eliminate_pass()
    passes.run(module, llvm.create_pass_builder(_target_machine(), llvm.PipelineTuningOptions()))


def object_file(module: Any) -> bytes:
    return bytes(_target_machine().emit_object(module))


class Library:
    """An object file that is ready to run. Its code lives as long as this does."""

    def __init__(self, object_file: bytes) -> None:
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _target_machine())
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(object_file))
        self._engine.finalize_object()
        self.address = functools.cache(self._engine.get_function_address)  # takes a function's name
