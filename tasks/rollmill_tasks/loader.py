"""From a sweep's `use:` and options to a loaded suite."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

from rollmill_envs.blocking.scope import Scope
from rollmill_envs.blocking.suite_thread import suite_thread
from rollmill_envs.errors import InputError
from rollmill_envs.hints import did_you_mean, refuse_duplicates
from rollmill_envs.protocol import BaseSuite
from rollmill_envs.references import expand
from rollmill_envs.signatures import named_parameters
from rollmill_tasks import user_code
from rollmill_tasks.options import anchored, validated

BUILT_IN = {
    "tau-bench": "rollmill_tasks.tau_bench",
    "tau2-bench": "rollmill_tasks.tau2_bench",
    "office": "rollmill_tasks.office",
    "thinkingbox": "rollmill_tasks.thinkingbox",
    "automationbench": "rollmill_tasks.automationbench",
    "mcp": "rollmill_tasks.mcp_suite",
    "starter": "rollmill_tasks.starter.suite",
}
_HAVE_EXTRAS = frozenset({"thinkingbox", "automationbench", "mcp"})

Factory = Callable[..., BaseSuite]


@dataclass(frozen=True)
class SuiteRef:
    """All that another process needs in order to load a suite."""

    use: str | BaseSuite
    options: dict[str, Any] = field(default_factory=dict)
    root: str | None = None
    """The folder that holds a dotted module which is not installed."""

    def __hash__(self) -> int:
        return hash(self.use)


_loaded: dict[tuple[int, str], tuple[BaseSuite | Factory, BaseSuite]] = {}


def suite_options(use: str | BaseSuite, base_dir: Path | str = ".") -> frozenset[str]:
    """The names of a suite's own options."""
    return frozenset(_parameters(_definition(_locate(use, Path(base_dir)))))


def resolve_ref(use: str | BaseSuite, options: Mapping[str, Any], base_dir: Path | str = ".") -> SuiteRef:
    """Validate a suite's options and make its paths absolute. Defaults are not filled in."""
    ref = _locate(use, Path(base_dir))
    values = _validate(_label(ref), _definition(ref), options)
    return replace(ref, options=anchored(values, options, Path(base_dir)))


def load_suite(ref: SuiteRef) -> BaseSuite:
    """The suite that `ref` names, made once per process."""
    definition = _definition(ref)
    key = (id(definition), repr(sorted(expand(ref.options).items())))
    if key not in _loaded:
        _loaded[key] = definition, _with_sources(_build(ref, definition), ref)
    return _loaded[key][1]


def option_defaults(ref: SuiteRef) -> dict[str, Any]:
    return {name: parameter.default for name, parameter in _parameters(_definition(ref)).items()}


def defining_file(ref: SuiteRef) -> str | None:
    """The file of the module that `ref` names."""
    return _module(ref.use, ref.root).__file__ if isinstance(ref.use, str) else None


def _label(ref: SuiteRef) -> str:
    return ref.use if isinstance(ref.use, str) else ref.use.info.name


def _locate(use: str | BaseSuite, base_dir: Path) -> SuiteRef:
    if isinstance(use, BaseSuite) or use in BUILT_IN:
        return SuiteRef(use)
    place, root = user_code.locate(use, base_dir)
    return SuiteRef(place, root=root)


def _definition(ref: SuiteRef) -> BaseSuite | Factory:
    use = ref.use
    if isinstance(use, BaseSuite):
        return use
    definition = getattr(_module(use, ref.root), "suite", None)
    if not isinstance(definition, BaseSuite) and not callable(definition):
        raise InputError(f"{use} must define `suite`: either `suite = Suite(...)` or a function that returns one.")
    return definition


def _module(use: str, root: str | None) -> ModuleType:
    if use in BUILT_IN:
        with _needing_extra(use):
            return Scope().load(partial(import_module, BUILT_IN[use]))
    if (module := user_code.import_located(use, root)) is None:
        raise InputError(
            f"There is no suite or module named {use!r}.{did_you_mean(use, BUILT_IN)} "
            f"Use one of {', '.join(BUILT_IN)}, a file such as ./suite.py, or an importable module."
        )
    return module


@contextmanager
def _needing_extra(use: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        if use not in _HAVE_EXTRAS:
            raise
        message = f"The {use} suite needs {error.name}. In rollmill's checkout, run: pip install '.[{use}]'"
        raise InputError(message) from error


def _build(ref: SuiteRef, definition: BaseSuite | Factory) -> BaseSuite:
    label = _label(ref)
    options = _validate(label, definition, ref.options)
    if isinstance(definition, BaseSuite):
        suite = definition
    elif label in BUILT_IN:  # Not on the suite thread: the benchmarks use what they load from the event loop.
        with _needing_extra(label):
            suite = Scope().load(partial(definition, **options))
    else:
        scope = user_code.scope_of(_module(label, ref.root)).copy()
        with user_code.blamed_on(label):
            suite = suite_thread.run(partial(scope.load, partial(definition, **options)))
    if not isinstance(suite, BaseSuite):
        raise InputError(f"{label}: suite() returned {type(suite).__name__}. It must return a Suite.")
    if not hasattr(suite, "info"):
        raise InputError(f'{label}: the suite has no `info`. Give its class one: info = SuiteInfo("name").')
    if not suite.info.generated:
        if not all(isinstance(task_id, str) for task_id in suite.task_ids):
            raise InputError(f"{label}: task_ids must be strings. Wrap each in str().")
        refuse_duplicates(suite.task_ids, f"{label}: the task id")
    return suite


def _with_sources(suite: BaseSuite, ref: SuiteRef) -> BaseSuite:
    if isinstance(ref.use, str) and (ref.root or ref.use.endswith(".py")):
        files = user_code.files_imported_from(Path(ref.root) if ref.root else Path(ref.use).absolute().parent)
        if added := [file for file in files if file not in suite.info.sources]:
            suite.info = replace(suite.info, sources=(*suite.info.sources, *added))
    return suite


def _parameters(definition: BaseSuite | Factory) -> dict[str, inspect.Parameter]:
    return {} if isinstance(definition, BaseSuite) else named_parameters(definition)


def _validate(label: str, definition: BaseSuite | Factory, options: Mapping[str, Any]) -> dict[str, Any]:
    return validated(f"The suite {label}", _parameters(definition), options, "beside `use:`")
