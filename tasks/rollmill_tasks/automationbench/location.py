"""Finds the user's copy of the benchmark, and the version that it declares."""

import tomllib
from importlib.metadata import distributions
from importlib.util import find_spec
from pathlib import Path

from rollmill_envs.errors import InputError

SUPPORTED = ("1.0.5", "1.0.6")
_PACKAGE = "automationbench"
_DISTRIBUTION = "automation-bench"
_FIX = "Set `path:` to a checkout of AutomationBench."


def find_package(path: Path | None) -> Path:
    """The package's folder: in a checkout, in a repository that bundles it, or else the installed one."""
    if path is None:
        spec = find_spec(_PACKAGE)
        if spec is None or spec.origin is None:
            raise InputError(f"AutomationBench is not installed. {_FIX}")
        return Path(spec.origin).parent
    for depth in range(5):
        inside = "*/" * (depth - 1) + f"{_PACKAGE}/" if depth else ""
        found = [world.parents[1].resolve() for world in path.glob(f"{inside}schema/world.py")]
        found = sorted({folder for folder in found if folder.name == _PACKAGE})
        if len(found) > 1:
            raise InputError(f"{path} holds several copies: {', '.join(map(str, found))}. Set `path:` to one of them.")
        if found:
            return found[0]
    raise InputError(f"{path} holds no {_PACKAGE}/schema/world.py. {_FIX}")


def declared_version(package: Path) -> str | None:
    """None for a bundled copy, which declares none."""
    version = next((found.version for found in distributions(name=_DISTRIBUTION, path=[str(package.parent)])), None)
    pyproject = package.parent / "pyproject.toml"
    if pyproject.is_file():
        try:
            project = tomllib.loads(pyproject.read_text(encoding="utf-8-sig")).get("project", {})
        except ValueError as error:
            raise InputError(f"{pyproject}: {error}. Restore it from the checkout's history.") from error
        if project.get("name", "").endswith(_DISTRIBUTION):
            version = project.get("version")
    if version and ".".join(version.partition("+")[0].split(".")[:3]) not in SUPPORTED:
        raise InputError(f"{package} is AutomationBench {version}. Check out {' or '.join(SUPPORTED)}.")
    return version
