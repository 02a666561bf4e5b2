"""Running the benchmark's own code from the user's checkout of it."""

import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import datetime, tzinfo
from importlib.machinery import PathFinder
from importlib.util import module_from_spec
from pathlib import Path
from types import ModuleType
from typing import Any

from rollmill_envs.errors import InputError

pinned_time: ContextVar[datetime | None] = ContextVar("pinned_time", default=None)
"""What modules given to `pin_clock` take for the present. None leaves them the real time."""


def import_package(folder: Path) -> ModuleType:
    """Import the package in this folder, without putting its neighbours on the path."""
    if loaded := sys.modules.get(folder.name):
        if not Path(loaded.__path__[0]).samefile(folder):
            raise InputError(
                f"{folder}: this process already uses the copy in {loaded.__path__[0]}, and can hold only one. "
                "Run each checkout in a sweep of its own."
            )
        return loaded
    spec = PathFinder.find_spec(folder.name, [str(folder.parent)])
    if spec is None or spec.loader is None:
        raise InputError(f"{folder}: is not a Python package. Check that the checkout is complete.")
    package = sys.modules[folder.name] = module_from_spec(spec)
    try:
        spec.loader.exec_module(package)
    except BaseException:
        del sys.modules[folder.name]
        raise
    return package


@contextmanager
def stand_ins(modules: Mapping[str, Mapping[str, object]]) -> Iterator[None]:
    """Within the block, importing these modules gives only these names. Real modules are put back afterwards."""
    real = {name: sys.modules[name] for name in modules if name in sys.modules}
    for name, attributes in modules.items():
        sys.modules[name] = ModuleType(name)
        vars(sys.modules[name]).update(attributes)
    try:
        yield
    finally:
        for name in modules:
            del sys.modules[name]
        sys.modules.update(real)


class _PinnedDatetime:
    """Acts as the class `datetime`, and makes only real datetimes."""

    def now(self, tz: tzinfo | None = None) -> datetime:
        moment = pinned_time.get()
        if moment is None:
            return datetime.now(tz)
        return moment.astimezone(tz) if tz else moment.replace(tzinfo=None)

    def __call__(self, *args: Any, **kwargs: Any) -> datetime:
        return datetime(*args, **kwargs)

    def __instancecheck__(self, value: object) -> bool:
        return isinstance(value, datetime)

    def __getattr__(self, name: str) -> Any:
        return getattr(datetime, name)


def pin_clock(module: ModuleType) -> None:
    """Make `datetime.now()` follow `pinned_time` in a module that did `from datetime import datetime`."""
    if vars(module).get("datetime") is datetime:
        vars(module)["datetime"] = _PinnedDatetime()


def version_of(checkout: Path) -> str:
    """The checkout's commit, and its tag if it has one."""
    try:
        command = ["git", f"--git-dir={checkout / '.git'}", "describe", "--tags", "--always", "--long"]
        described = subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return "an unknown commit"
    tag, exact, commit = described.rpartition("-0-g")
    return f"{tag} ({commit})" if exact else described
