"""Importing a user's Python file together with the modules beside it."""

import importlib
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib.machinery import SourceFileLoader
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType

from rollmill_envs.digest import digest
from rollmill_envs.errors import InputError
from rollmill_envs.hints import did_you_mean
from rollmill_envs.signatures import is_library_file

_WATCHED = frozenset({".py", ".json", ".jsonl", ".yaml", ".yml", ".toml", ".csv", ".txt", ".md"})


@dataclass
class _Folder:
    entries: dict[str, ModuleType] = field(default_factory=dict)
    """The modules asked for, by file or dotted name."""
    modules: dict[str, ModuleType] = field(default_factory=dict)
    """Those and all that they imported from the folder, by name in `sys.modules`."""
    stamps: dict[Path, tuple[int, int]] = field(default_factory=dict)


_folders: dict[Path, _Folder] = {}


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
    # The folder stands in as a package, so that `from . import helpers` works as well as `import helpers`.
    package = f"rollmill_user_{digest(bytes(path.parent))[:12]}"
    name = f"{package}.{path.stem}"
    with _importing_from(path.parent) as folder, blamed_on(str(path)):
        sys.modules.setdefault(package, ModuleType(package)).__path__ = [str(path.parent)]
        spec = spec_from_file_location(name, path, loader=SourceFileLoader(name, str(path)))
        assert spec is not None
        module = sys.modules[name] = folder.modules[name] = module_from_spec(spec)
        exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
        folder.entries[path.name] = module
    return module


def import_dotted(name: str, root: Path | None) -> ModuleType | None:
    """Import a module that is installed or lies under `root`. None if there is none."""
    if root is None:
        return _import_if_present(name)
    if (known := _folders.get(root)) and name in known.entries:
        return known.entries[name]
    with _importing_from(root) as folder:
        if module := _import_if_present(name):
            folder.entries[name] = module
    return module


def files_imported_from(folder: Path) -> list[Path]:
    modules = _folders.get(folder, _Folder()).modules.values()
    return sorted({Path(file) for module in modules if (file := getattr(module, "__file__", None))})


def forget_if_edited(folder: Path) -> None:
    """Let a long-lived process, such as a notebook, plan with the same code that fresh workers will run."""
    known = _folders.get(folder)
    if known and known.stamps != _stamps(folder):
        _unregister(_folders.pop(folder).modules)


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
        cause = str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}"
        fix = ". Install it, or put it beside the suite's file." if isinstance(error, ModuleNotFoundError) else ""
        raise InputError(f"{place}: {cause}{fix}") from error


def _import_if_present(name: str) -> ModuleType | None:
    if not all(part.isidentifier() for part in name.split(".")):
        return None
    with blamed_on(name):
        try:
            return importlib.import_module(name)
        except ModuleNotFoundError as error:
            if not f"{name}.".startswith(f"{error.name}."):
                raise
    return None


@contextmanager
def _importing_from(path: Path) -> Iterator[_Folder]:
    folder = _folders.setdefault(path, _Folder())
    for other in _folders.values():
        # Two suites may each have a helpers.py.
        if other is not folder:
            _unregister({name: module for name, module in other.modules.items() if _provides(path, name)})
    sys.modules.update(folder.modules)
    before = set(sys.modules)
    wrote_bytecode, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    sys.path.insert(0, str(path))
    importlib.invalidate_caches()
    try:
        yield folder
    finally:
        sys.dont_write_bytecode = wrote_bytecode
        sys.path.remove(str(path))
        # Last, so that imports inside functions work but the user's calendar.py never hides Python's from us.
        if str(path) not in sys.path:
            sys.path.append(str(path))
        for name in sys.modules.keys() - before:
            if _is_from(sys.modules[name], name, path):
                folder.modules[name] = sys.modules[name]
        folder.stamps = _stamps(path)


def _provides(folder: Path, module: str) -> bool:
    top = module.partition(".")[0]
    return (folder / f"{top}.py").is_file() or (folder / top).is_dir()


def _is_from(module: ModuleType, name: str, folder: Path) -> bool:
    if not name.startswith("rollmill_user_") and not _provides(folder, name):
        return False
    places = [getattr(module, "__file__", None), *getattr(module, "__path__", ())]
    return any(place and Path(place).is_relative_to(folder) and not is_library_file(place) for place in places)


def _unregister(modules: dict[str, ModuleType]) -> None:
    for name, module in modules.items():
        if sys.modules.get(name) is module:
            del sys.modules[name]


def _stamps(folder: Path) -> dict[Path, tuple[int, int]]:
    files = {*files_imported_from(folder), *(file for file in folder.glob("*") if file.suffix in _WATCHED)}
    return {file: (file.stat().st_mtime_ns, file.stat().st_size) for file in files if file.is_file()}
