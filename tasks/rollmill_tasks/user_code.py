"""Importing a user's Python file together with the modules beside it, on the suite thread."""

import importlib
import sys
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from importlib.machinery import SourceFileLoader
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from weakref import WeakKeyDictionary

from rollmill_envs.blocking.scope import Scope
from rollmill_envs.blocking.suite_thread import suite_thread
from rollmill_envs.blocking.wrong_thread import thread_advice
from rollmill_envs.digest import digest
from rollmill_envs.errors import InfrastructureError, InputError
from rollmill_envs.hints import did_you_mean
from rollmill_envs.secret_filter import hide_in_error
from rollmill_envs.signatures import is_library_file
from rollmill_tasks.options import absolute

_WATCHED = frozenset({".py", ".json", ".jsonl", ".yaml", ".yml", ".toml", ".csv", ".txt", ".md"})


@dataclass
class _Folder:
    entries: dict[str, ModuleType] = field(default_factory=dict)
    """The modules asked for, by file or dotted name."""
    modules: dict[str, ModuleType] = field(default_factory=dict)
    """Those and all that they imported from the folder, by name in `sys.modules`."""
    inherited: set[str] = field(default_factory=set)
    """Modules from the folder that the program itself had imported. We never reload those."""
    stamps: dict[Path, tuple[int, int]] = field(default_factory=dict)
    scope: Scope = field(default_factory=Scope)
    """What its imports have set so far. The next starts from it, since a module that they share runs only once."""


_installed = _Folder()
_scopes: WeakKeyDictionary[ModuleType, Scope] = WeakKeyDictionary()
_folders: dict[Path, _Folder] = {}
_appended: list[Path] = []
"""The folders that we added to `sys.path`, latest first."""


def split_name(reference: str, default: str) -> tuple[str, str]:
    """A file or a module, and the name in it, from `PLACE` or `PLACE:NAME`."""
    place, colon, name = reference.rpartition(":")
    return (place, name) if colon and name.isidentifier() else (reference, default)


def locate(use: str, base_dir: Path) -> tuple[str, str | None]:
    """A file's absolute path; or a module's name, and the folder that holds it unless it is installed."""
    if use.endswith(".py") or "/" in use or "\\" in use:
        path = absolute(Path(use.replace("\\", "/")), base_dir)
        forget_if_edited(path.parent)
        return str(path), None
    root, top = base_dir.absolute(), use.partition(".")[0]
    if top and ((root / top).is_dir() or (root / f"{top}.py").is_file()):
        forget_if_edited(root)
        return use, str(root)
    return use, None


def import_located(use: str, root: str | None) -> ModuleType | None:
    """Import what `locate` gave. None if there is no such module."""
    return import_file(Path(use)) if "/" in use else import_dotted(use, Path(root) if root else None)


def import_file(path: Path) -> ModuleType:
    """Run a file once, under a name that cannot clash with any other module."""
    path = path.absolute()
    if (known := _folders.get(path.parent)) and path.name in known.entries:
        return known.entries[path.name]
    if not path.is_file():
        beside = [file.name for file in path.parent.glob("*.py")]
        raise InputError(
            f"There is no Python file {path}.{did_you_mean(path.name, beside)} Paths are relative to the sweep file."
        )
    return suite_thread.run(partial(_import_file, path))


def _import_file(path: Path) -> ModuleType:
    # The folder stands in as a package, so that `from . import helpers` works as well as `import helpers`.
    package = _package_for(path.parent)
    name = f"{package}.{path.stem}"
    with _importing_from(path.parent) as folder, blamed_on(str(path)):
        if path.name in folder.entries:  # Another thread asked for it first.
            return folder.entries[path.name]
        sys.modules.setdefault(package, ModuleType(package)).__path__ = [str(path.parent)]
        spec = spec_from_file_location(name, path, loader=SourceFileLoader(name, str(path)))
        assert spec is not None
        module = sys.modules[name] = folder.modules[name] = module_from_spec(spec)
        code = compile(path.read_bytes(), path, "exec", dont_inherit=True)
        scope = folder.scope.copy()
        scope.load(partial(exec, code, vars(module)))
        folder.scope = _scopes[module] = scope
        folder.entries[path.name] = module
    return module


def import_dotted(name: str, root: Path | None) -> ModuleType | None:
    """Import a module that is installed or lies under `root`. None if there is none."""
    if root is None:
        return sys.modules.get(name) or suite_thread.run(partial(_import_if_present, name, _installed))
    if (known := _folders.get(root)) and name in known.entries:
        return known.entries[name]
    return suite_thread.run(partial(_import_under, root, name))


def scope_of(module: ModuleType) -> Scope:
    """The decimal context and context variables that importing it left."""
    return _scopes.get(module) or Scope()


def _import_under(root: Path, name: str) -> ModuleType | None:
    with _importing_from(root) as folder:
        if module := _import_if_present(name, folder):
            folder.entries[name] = module
    return module


def files_imported_from(folder: Path) -> list[Path]:
    known = _folders.get(folder, _Folder())
    modules = [*known.modules.values(), *map(sys.modules.get, known.inherited)]
    return sorted({Path(file) for module in modules if (file := getattr(module, "__file__", None))})


def forget_if_edited(folder: Path) -> None:
    """Let a long-lived process, such as a notebook, plan with the same code that fresh workers will run."""
    known = _folders.get(folder)
    if known and known.stamps != _stamps(folder):
        _unregister(_registered_from(folder))
        del _folders[folder]


@contextmanager
def blamed_on(label: str) -> Iterator[None]:
    """Turn a failure of the user's code into a message that names their file and line."""
    try:
        yield
    except SyntaxError as error:
        raise InputError(f"{error.filename or label}, line {error.lineno}: {error.msg}. Fix the syntax.") from error
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        theirs = [frame for frame in frames if any(Path(frame.filename).is_relative_to(path) for path in _folders)]
        theirs = [frame for frame in theirs if not is_library_file(frame.filename)]
        place = f"{theirs[-1].filename}, line {theirs[-1].lineno}" if theirs else label
        cause = (
            str(error) if isinstance(error, InputError | InfrastructureError) else f"{type(error).__name__}: {error}"
        )
        fix = ". Install it, or put it beside the suite's file." if isinstance(error, ModuleNotFoundError) else ""
        if advice := thread_advice(error):
            cause, fix = cause.rstrip("."), f". {advice}"
        raise InputError(f"{place}: {hide_in_error(cause)}{fix}") from error


def _import_if_present(name: str, folder: _Folder) -> ModuleType | None:
    if not all(part.isidentifier() for part in name.split(".")):
        return None
    with blamed_on(name):
        scope = folder.scope.copy()
        try:
            module = scope.load(partial(importlib.import_module, name))
        except ModuleNotFoundError as error:
            if not f"{name}.".startswith(f"{error.name}."):
                raise
            return None
    folder.scope = _scopes[module] = scope
    return module


@contextmanager
def _importing_from(path: Path) -> Iterator[_Folder]:
    if path not in _folders:
        _folders[path] = _Folder()
        _folders[path].inherited.update(_registered_from(path))
    folder = _folders[path]
    # Two suites may each have a helpers.py.
    if clashing := [name for name in _named_after_files_in(path) if _provides(path, name)]:
        for other in _folders.keys() - {path}:
            _unregister(_imported_from(other, clashing))
    sys.modules.update(folder.modules)
    wrote_bytecode, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    sys.path.insert(0, str(path))
    importlib.invalidate_caches()
    try:
        yield folder
    finally:
        sys.dont_write_bytecode = wrote_bytecode
        sys.path.remove(str(path))
        if str(path) not in sys.path or path in _appended:
            # After Python's own, so that imports inside functions work but a calendar.py here hides nothing from us.
            _appended[:] = [path, *(other for other in _appended if other != path)]
            ours = list(map(str, _appended))
            sys.path[:] = [*(entry for entry in sys.path if entry not in ours), *ours]
        folder.modules |= {name: sys.modules[name] for name in _registered_from(path)}
        folder.stamps = _stamps(path)
        suite_thread.keep_locals([value for module in folder.modules.values() for value in vars(module).values()])


def _provides(folder: Path, module: str) -> bool:
    top = module.partition(".")[0]
    return (folder / f"{top}.py").is_file() or (folder / top).is_dir()


def _registered_from(folder: Path) -> list[str]:
    return _imported_from(folder, _named_after_files_in(folder))


def _named_after_files_in(folder: Path) -> list[str]:
    """The names in `sys.modules` that could be this folder's."""
    tops = {entry.name.removesuffix(".py") for entry in folder.glob("*")} | {_package_for(folder)}
    return [name for name in sys.modules.copy() if name.partition(".")[0] in tops]


def _imported_from(folder: Path, names: Iterable[str]) -> list[str]:
    """Those of these modules that are the folder's, apart from what the program had imported before we came."""
    inherited = _folders[folder].inherited
    return [
        name
        for name in names
        if name not in inherited and (module := sys.modules.get(name)) and _lies_in(module, folder)
    ]


def _lies_in(module: ModuleType, folder: Path) -> bool:
    places = [getattr(module, "__file__", None), *getattr(module, "__path__", ())]
    return any(place and Path(place).is_relative_to(folder) and not is_library_file(place) for place in places)


def _package_for(folder: Path) -> str:
    return f"rollmill_user_{digest(bytes(folder))[:12]}"


def _unregister(names: Iterable[str]) -> None:
    for name in names:
        del sys.modules[name]


def _stamps(folder: Path) -> dict[Path, tuple[int, int]]:
    files = {*files_imported_from(folder), *(file for file in folder.glob("*") if file.suffix in _WATCHED)}
    return {file: (file.stat().st_mtime_ns, file.stat().st_size) for file in files if file.is_file()}
