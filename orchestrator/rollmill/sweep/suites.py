"""Loads a sweep's suites, with each arm's options, and selects their tasks."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import filter as matching
from typing import Any

from rollmill.store.identities import suite_hash
from rollmill.sweep.arms import Choice
from rollmill.sweep.code import code_digest, source_of
from rollmill.sweep.plan import Selection
from rollmill.sweep.shorthand import canonical, with_value
from rollmill.sweep.spec import SuiteEntry, Sweep
from rollmill_envs.errors import InputError
from rollmill_envs.fingerprint import fingerprint, without_folders
from rollmill_envs.hints import refuse_duplicates
from rollmill_envs.protocol import BaseSuite
from rollmill_envs.secret_filter import hide
from rollmill_envs.suite import Suite, portable_identity
from rollmill_envs.task import LazyIds
from rollmill_tasks.loader import (
    BUILT_IN,
    SuiteRef,
    defining_file,
    load_suite,
    option_defaults,
    resolve_ref,
    suite_options,
)
from rollmill_tasks.origin import Origin, suggest
from rollmill_workers.job import Expected
from rollmill_workers.settings import Faults

ENTRY_KEYS = frozenset(SuiteEntry.model_fields) - {"use"}
"""Keys of a suite entry that the planner acts on, whichever the suite."""

SUITE_OBJECT = "<a Python object>"
"""What a stored sweep has in place of a suite that was not loaded by name."""

_MOST_IDS_SEARCHED = 100_000
_SUFFIX_OPTIONS = ("domain", "split", "domains")


@dataclass(frozen=True)
class LoadedSuite:
    name: str
    source: SuiteRef
    selection: Selection
    identity: dict[str, str]
    expected: Expected | None
    faults: Faults | None = None


def options_of(sweep: Sweep, index: int) -> frozenset[str]:
    """The options of one entry's suite."""
    with sweep.origin.blame(("suites", index, "use")):
        return suite_options(_target(sweep.suites[index].use)[0], sweep.directory)


def _target(use: str | BaseSuite) -> tuple[str | BaseSuite, list[str]]:
    """What to load, and what follows it after colons, as in `tau-bench:retail:dev`."""
    if not isinstance(use, str) or use.endswith(".py"):
        return use, []
    name, *suffixes = use.split(":")
    return name, suffixes


class SuiteLoader:
    """Loads each variant of each entry once."""

    def __init__(self, sweep: Sweep) -> None:
        self._sweep = sweep
        self._options = [options_of(sweep, index) for index in range(len(sweep.suites))]
        self._loaded: dict[tuple[int, str], LoadedSuite] = {}

    def axes(self, index: int) -> frozenset[str]:
        """The `suite.*` settings that an arm may vary on this entry."""
        return self._options[index] - ENTRY_KEYS | {"faults"}

    def load(self, index: int, choices: Sequence[Choice]) -> LoadedSuite:
        entry, origin = self._sweep.suites[index], self._sweep.origin
        use, options = self._written(index)
        faults = entry.faults
        for choice in choices:
            if choice.path[0] == "faults":
                with origin.blame(choice.place):
                    faults = Origin().validate(Faults, with_value(faults, choice.path[1:], choice.value) or {})
            else:
                options = with_value(options, choice.path, choice.value)
        options = {name: value for name, value in options.items() if value is not None}
        variant = index, repr(options)
        if variant not in self._loaded:
            with origin.blame(("suites", index)):
                source = resolve_ref(use, options, self._sweep.directory)
                suite = load_suite(source)
                parts = suite.identity()
                if not isinstance(parts, Mapping):
                    raise InputError('identity() must return a dict of digests or versions, as in {"version": "1"}.')
                identity = dict(parts) | ({} if "version" in parts else _code_identity(source, suite, options))
                # A worker imports a user's suite again. An object is sent to it whole.
                imported = isinstance(use, str) and use not in BUILT_IN and self._sweep.run.workers != 0
                expected = Expected(portable_identity(suite, parts), suite_hash(identity)) if imported else None
            selection = Selection(suite, self._select(index, suite), suite_hash(identity))
            self._loaded[variant] = LoadedSuite(
                entry.name or hide(suite.info.name), source, selection, identity, expected
            )
        return replace(self._loaded[variant], faults=None if faults == Faults() else faults)

    def _written(self, index: int) -> tuple[str | BaseSuite, dict[str, Any]]:
        entry, known, origin = self._sweep.suites[index], self._options[index], self._sweep.origin
        for name in entry.options.keys() - known:
            hint = suggest(name, known | ENTRY_KEYS)
            raise origin.error(("suites", index, name), f"is not an option of this suite.{hint}")
        if "weight" in known and entry.weight is not None:
            raise origin.error(
                ("suites", index, "weight"), "is the suite's share of a feed. Rename the suite's option."
            )
        use, suffixes = _target(entry.use)
        slots = [name for name in _SUFFIX_OPTIONS if name in known]
        if len(suffixes) > len(slots):
            raise origin.error(("suites", index, "use"), "has more after a colon than the suite's domain and split.")
        options: dict[str, Any] = {
            name: text.split(",") if name == "domains" else text for name, text in zip(slots, suffixes, strict=False)
        }
        if "limit" in known and entry.limit and not entry.tasks:
            options["limit"] = entry.limit
        return use, options | entry.options

    def _select(self, index: int, suite: BaseSuite) -> Sequence[str]:
        entry, origin, ids = self._sweep.suites[index], self._sweep.origin, suite.task_ids
        if not suite.info.generated:
            refuse_duplicates(ids, f"{origin.place(('suites', index))}: the task id")
        if entry.tasks:
            with origin.blame(("suites", index, "tasks")):
                ids = _named_tasks(suite, entry.tasks)
        if not ids:
            raise origin.error(("suites", index), "has no tasks.")
        if entry.limit is None or entry.limit >= len(ids):
            return ids
        return _FirstIds(ids, entry.limit) if suite.info.generated else list(ids)[: entry.limit]


def _code_identity(source: SuiteRef, suite: BaseSuite, options: Mapping[str, Any]) -> dict[str, str]:
    """Digests of the user's source, and of the options that it was run with. Benchmarks carry versions instead."""
    if source.use == "mcp":
        return {"code": code_digest(str(file) for file in suite.info.sources if file.suffix == ".py")}
    if isinstance(source.use, str) and source.use in BUILT_IN and not isinstance(suite, Suite):
        return {}
    functions = suite.functions() if isinstance(suite, Suite) else ()
    sources = {defining_file(source), *map(source_of, [type(suite).open, *functions])}
    defaults = option_defaults(source)
    given = {
        name: canonical(without_folders(options[name]))
        for name in sorted(options)
        if name != "limit" and source.options[name] != defaults[name]
    }
    return {"code": code_digest(filter(None, sources))} | ({"options": fingerprint(given)} if given else {})


def _named_tasks(suite: BaseSuite, patterns: Sequence[str]) -> list[str]:
    """The tasks that any pattern names, in the suite's order."""
    for pattern, count in Counter(patterns).items():
        if count > 1:
            raise InputError(f"{pattern!r} is listed twice. Remove one; `repeats` runs a task more than once.")
    ids = suite.task_ids
    listable = not suite.info.generated or len(ids) <= _MOST_IDS_SEARCHED
    listed = {task_id: position for position, task_id in enumerate(ids)} if listable else {}
    positions: dict[str, int] = {}
    for pattern in patterns:
        if not listable:
            try:
                positions[pattern] = ids.index(pattern)
            except ValueError:
                raise InputError(f"no task has the id {pattern!r}, and there are too many for a glob.") from None
        elif found := [pattern] if pattern in listed else matching(listed, pattern) or _with_brackets(listed, pattern):
            positions |= {task_id: listed[task_id] for task_id in found}
        else:
            raise InputError(f"no task matches {pattern!r}.{suggest(pattern, list(listed)[:5000])}")
    return sorted(positions, key=positions.__getitem__)


def _with_brackets(ids: Iterable[str], pattern: str) -> list[str]:
    """Some benchmarks' ids hold brackets, which a glob would read as a set of characters."""
    return matching(ids, pattern.replace("[", "[[]"))


class _FirstIds(LazyIds):
    """The start of a lazy sequence."""

    def __init__(self, ids: Sequence[str], count: int) -> None:
        super().__init__(count)
        self._ids = ids

    def _at(self, position: int) -> str:
        return self._ids[position]

    def _find(self, task_id: Any) -> int:
        return self._ids.index(task_id)
