"""Compile a routine only as far as linking needs.

Numba would optimise it and make machine code of it, then do both again in each caller. Only a
kernel's launcher is ever run, so leaving that to the launcher saves a third of the time to compile.
"""

from typing import Any

from numba.core import codegen, compiler


class RoutineCompiler(compiler.Compiler):
    def define_pipelines(self) -> Any:
        self.state.library = _LinkedLibrary(self.state.targetctx.codegen(), "routine")
        return super().define_pipelines()


class _LinkedLibrary(codegen.JITCodeLibrary):
    """A routine's LLVM module, which never enters the execution engine."""

    @property
    def codegen(self) -> Any:
        # All that is asked of a finished library's is to store a pointer in its machine code.
        return self if self._finalized else self._codegen

    def set_env(self, name: str, environment: Any) -> None:
        pass

    def get_pointer_to_function(self, name: str) -> int:
        self._ensure_finalized()
        return 0

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True
