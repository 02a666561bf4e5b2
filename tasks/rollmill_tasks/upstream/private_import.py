"""Imports a copy of a package that sees stand-ins for some modules, without changing them for anyone else.

Patching after the import would be too late: upstream binds `datetime.now` into its pydantic models as it defines them,
and imports `random` and `openai` inside functions.
"""

import builtins
import importlib
import sys
from collections.abc import Mapping, Sequence
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import spec_from_file_location
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

from rollmill_envs.digest import digest


def module_like(real: ModuleType, **replaced: object) -> SimpleNamespace:
    return SimpleNamespace(**vars(real) | replaced)


class _Loader(SourceFileLoader):
    namespace: dict[str, Any]

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__builtins__"] = self.namespace
        super().exec_module(module)


class PrivatePackage(MetaPathFinder):
    """Its modules have a name of their own in `sys.modules`, so several copies can live in one process."""

    def __init__(
        self,
        folder: Path,
        stand_ins: Mapping[str, object],
        *,
        built_ins: Mapping[str, object] | None = None,
        run_init: bool = True,
    ) -> None:
        """`stand_ins` replaces modules and `built_ins` functions. `run_init` is about the top `__init__.py`."""
        self._folder, self._run_init = folder, run_init
        self._stand_ins = {"importlib": module_like(importlib, import_module=self._import_module), **stand_ins}
        self.alias = f"_{folder.name}_{digest(str(folder))[:8]}"
        self._builtins = {**vars(builtins), **(built_ins or {}), "__import__": self._import}
        sys.meta_path.insert(0, self)

    def module(self, name: str) -> Any:
        """One of its modules, by the dotted name within the package."""
        return importlib.import_module(f"{self.alias}.{name}")

    def unaliased(self, text: str) -> str:
        """Python names a function's module in some error messages."""
        return text.replace(self.alias, self._folder.name)

    def find_spec(self, fullname: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        if fullname.partition(".")[0] != self.alias:
            return None
        if fullname != self.alias:
            spec = PathFinder.find_spec(fullname, path)
        elif self._run_init:
            spec = spec_from_file_location(fullname, self._folder / "__init__.py")
        else:
            spec = ModuleSpec(fullname, None)
            spec.submodule_search_locations = [str(self._folder)]
        if spec and spec.origin:
            loader = spec.loader = _Loader(fullname, spec.origin)
            loader.namespace = self._builtins
        return spec

    def _aliased(self, name: str) -> str:
        top, dot, rest = name.partition(".")
        return self.alias + dot + rest if top == self._folder.name else name

    def _import_module(self, name: str, package: str | None = None) -> ModuleType:
        return importlib.import_module(self._aliased(name), package)

    def _import(self, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
        if not level:
            bound = name if fromlist else name.partition(".")[0]  # `import os.path` binds `os`.
            if bound in self._stand_ins:
                return self._stand_ins[bound]
            name = self._aliased(name)
        return __import__(name, globals, locals, fromlist, level)
