"""Numba pipelines that leave out work which these kernels don't need, so they compile sooner.

Four things are left out, which together are over a third of the time of compiling:

- Numba optimises every function and makes machine code of it, and then does both again inside each
  caller. Only the kernel's copy ever runs, so a helper stops at LLVM's intermediate form.
- Numba optimises each function alone before it optimises the whole module, which repeats the work.
- LLVM unrolls loops, which multiplies the machine code that it must make. Most kernels wait for
  memory, and so run no slower without that. Where unrolling pays, it is written out by hand.
- After it has inferred the types, Numba rewrites expressions of whole arrays. A kernel has none,
  since it cannot allocate.

This rests on Numba's private API. If anything fails, at import or while compiling, `jit.py` turns
`KernelCompiler.is_enabled` off, and Numba's usual pipeline is taken from then on.
"""

from typing import Any

from llvmlite import binding as llvm
from numba import config
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler
from numba.core.registry import cpu_target
from numba.core.typed_passes import NopythonRewrites


def _passes_without_unrolling() -> tuple[Any, Any]:
    """Return LLVM's optimisations of a module, and the builder that they run with."""
    tuning = llvm.create_pipeline_tuning_options(speed_level=int(config.OPT))
    tuning.loop_vectorization, tuning.loop_unrolling = True, False
    builder = llvm.create_pass_builder(cpu_target.target_context.codegen()._tm, tuning)
    return builder.getModulePassManager(), builder


# An override that Numba no longer calls would fail in silence.
for _hook in "_optimize_functions", "_optimize_final_module", "_get_module_for_linking":
    getattr(JITCodeLibrary, _hook)


class _Library(JITCodeLibrary):
    """Code whose functions are not optimised one by one."""

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._final_module.data_layout  # Linking needs the two to agree.


class _KernelLibrary(_Library):
    """The code of a kernel, with its helpers and its wrapper for Python."""

    def _optimize_final_module(self) -> None:
        passes, builder = _passes_without_unrolling()
        passes.run(self._final_module, builder)


class _HelperLibrary(_Library):
    """The code of a function that is linked into its callers, and never runs by itself."""

    def _optimize_final_module(self) -> None:
        """Keep a copy for the callers, and tell LLVM to make no machine code of the original."""
        functions = list(self.get_defined_functions())
        self._copy = self._final_module.clone()
        for function in functions:
            self._copy.get_function(function.name).linkage = "linkonce_odr"
            function.linkage = "available_externally"

    def _get_module_for_linking(self) -> Any:
        return self._copy


class KernelCompiler(Compiler):
    """The pipeline of a function that Python calls."""

    is_enabled = True

    def define_pipelines(self) -> Any:
        pipelines = super().define_pipelines()
        for pipeline in pipelines if self.is_enabled else ():
            pipeline.passes = [step for step in pipeline.passes if step[0] is not NopythonRewrites]
        return pipelines

    def new_library(self, name: str) -> Any:
        library = _KernelLibrary(self.state.targetctx.codegen(), name)
        library.enable_object_caching()
        return library

    def compile_extra(self, function: Any) -> Any:
        if self.is_enabled:
            self.state.library = self.new_library(function.__qualname__)
        return super().compile_extra(function)


class HelperCompiler(KernelCompiler):
    """The pipeline of a function that only kernels call."""

    def new_library(self, name: str) -> Any:
        return _HelperLibrary(self.state.targetctx.codegen(), name)
