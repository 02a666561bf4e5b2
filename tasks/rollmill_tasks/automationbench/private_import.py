"""Imports a copy of a package that sees stand-ins for some modules, without changing them for anyone else.

Patching after the import would be too late: upstream binds `datetime.now` into its pydantic models as it defines them,
and imports `random` and `openai` inside functions.
"""

import builtins
import sys
from collections.abc import Mapping, Sequence
from importlib import import_module
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

from rollmill_envs.digest import digest


class _Loader(SourceFileLoader):
    namespace: dict[str, Any]

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__builtins__"] = self.namespace
        super().exec_module(module)


class PrivatePackage(MetaPathFinder):
    """Its modules have a name of their own in `sys.modules`, so several copies can live in one process."""

    def __init__(self, folder: Path, stand_ins: Mapping[str, object]) -> None:
        self._folder = folder
        self._stand_ins = stand_ins
        self._alias = f"_{folder.name}_{digest(str(folder))[:8]}"
        self._builtins = vars(builtins) | {"__import__": self._import}
        sys.meta_path.insert(0, self)

    def module(self, name: str) -> Any:
        """One of its modules, by the dotted name within the package."""
        return import_module(f"{self._alias}.{name}")

    def unaliased(self, text: str) -> str:
        """Python names a function's module in some error messages."""
        return text.replace(self._alias, self._folder.name)

    def find_spec(self, fullname: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        if fullname.partition(".")[0] != self._alias:
            return None
        if fullname == self._alias:
            spec = spec_from_file_location(fullname, self._folder / "__init__.py")
        else:
            spec = PathFinder.find_spec(fullname, path)
        if spec and spec.origin:
            loader = spec.loader = _Loader(fullname, spec.origin)
            loader.namespace = self._builtins
        return spec

    def _import(self, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
        if not level:
            top, dot, rest = name.partition(".")
            bound = name if fromlist else top  # `import os.path` binds `os`.
            if bound in self._stand_ins:
                return self._stand_ins[bound]
            if top == self._folder.name:
                name = self._alias + dot + rest
        return __import__(name, globals, locals, fromlist, level)
