"""A Numba pipeline for the functions that only kernels call.

Left alone, Numba optimises every function and makes machine code of it, and then does both again
inside each caller. Only the kernel's copy ever runs, so this pipeline stops at LLVM's intermediate
form. That saves about a third of the time of compiling.

It rests on Numba's private API. If the methods that it replaces are gone, importing this module
raises, and `jit.py` takes Numba's usual pipeline.
"""

from typing import Any

from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler

for _hook in "_optimize_final_module", "_get_module_for_linking":
    getattr(JITCodeLibrary, _hook)


class _LibraryToLink(JITCodeLibrary):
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


class LinkingCompiler(Compiler):
    def compile_extra(self, function: Any) -> Any:
        codegen = self.state.targetctx.codegen()
        self.state.library = _LibraryToLink(codegen, function.__qualname__)
        return super().compile_extra(function)
