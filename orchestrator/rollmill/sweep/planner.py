"""Resolves a sweep into a plan. The work grows with the number of arms, never with the number of trials."""

import platform
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from importlib.metadata import version
from typing import Any

from pydantic_core import to_jsonable_python

from rollmill.quota.budget import require_prices
from rollmill.store.manifest import CellRecord, Manifest
from rollmill.sweep.agents import AgentLoader, Strategy
from rollmill.sweep.arms import Combination, Pattern, arm_name, baselines, check_key, combinations
from rollmill.sweep.code import with_imports
from rollmill.sweep.keys import read_keys
from rollmill.sweep.plan import Plan
from rollmill.sweep.roles import ModelFinder, role_settings, written_settings
from rollmill.sweep.secrets import secret_variables
from rollmill.sweep.shorthand import canonical
from rollmill.sweep.spec import AgentEntry, RoleEntry, Sweep
from rollmill.sweep.suites import SUITE_OBJECT, LoadedSuite, SuiteLoader
from rollmill_envs.digest import digest
from rollmill_envs.fingerprint import fingerprint
from rollmill_envs.secret_filter import add_variables, hide
from rollmill_tasks.origin import KeyPath
from rollmill_workers.job import AgentRef, Cell, Job, ModelSpec
from rollmill_workers.key_command import KeyCommand
from rollmill_workers.settings import AgentSettings

UNSERVED_URL = "http://127.0.0.1:1/rollmill-simulated/v1"
"""Stands for the simulated model in a plan made before it has started."""

REVISION_ADVICE = "If their models differ under one name, give each a `revision` in `models`"

_VERSIONED = ("rollmill", "ray", "aiohttp", "pyarrow")


@dataclass(frozen=True)
class _Arm:
    """A combination on the suite that it applies to, before its models are resolved."""

    entry: int
    suite: LoadedSuite
    combination: Combination
    agent: AgentEntry
    strategy: Strategy
    agent_ref: AgentRef
    agent_meaning: dict[str, Any]

    @property
    def identity(self) -> dict[str, str]:
        return self.suite.identity | self.strategy.identity


def make_plan(sweep: Sweep, simulated_url: str | None = None, *, with_keys: bool = True) -> Plan:
    """Check everything that can be checked without a model call. `simulated_url` replaces every endpoint."""
    simulated_url = simulated_url or (UNSERVED_URL if sweep.simulate else None)
    add_variables(secrets := secret_variables(sweep.as_data()))
    arms = list(arms_of(sweep))
    if not arms:
        raise sweep.origin.error(("exclude",), "leaves no arm to run.")
    builder = _CellBuilder(sweep, simulated_url, arms)
    cells, settings = builder.cells()
    chosen = baselines(sweep, [(cell.suite, cell.arm, cell.factors) for cell in cells])
    records = [
        _record(cell, arm, meaning, sweep.repeats, position in chosen)
        for position, (cell, arm, meaning) in enumerate(zip(cells, arms, settings, strict=True))
    ]
    if sweep.stop_early and (sweep.repeats == 1 or len(chosen) == len(cells)):
        notice = "stop_early saves nothing here: it needs several repeats, and an arm beside the baseline."
        builder.notices[notice] = None
    keys = keys_for(sweep, cells) if with_keys else {}
    job = Job(tuple(cells), sweep.run, keys, secret_variables=secrets)
    require_prices(job)
    name = sweep.name or re.sub(r"[^\w.]+", "-", f"{cells[0].suite}-{cells[0].agent.alias}").strip("-.")
    manifest = Manifest(
        name=name,
        cells=records,
        sweep=_stored(sweep) | {"name": name, "seed": sweep.seed, "simulate": simulated_url is not None},
        versions={"python": platform.python_version()} | {package: version(package) for package in _VERSIONED},
    )
    selections = tuple(arm.suite.selection for arm in arms)
    sources = with_imports(file for arm in arms for file in arm.strategy.sources)
    notices, entries = tuple(builder.notices), tuple(arm.entry for arm in arms)
    return Plan(job, selections, sweep.repeats, sweep.seed, manifest, notices, tuple(sorted(sources)), entries=entries)


def keys_for(sweep: Sweep, cells: Iterable[Cell]) -> dict[str, str]:
    return read_keys((model for cell in cells for model in cell.models), sweep.endpoints, sweep.origin)


def arms_of(sweep: Sweep) -> Iterator[_Arm]:
    loader, agents = SuiteLoader(sweep), AgentLoader(sweep)
    entries = range(len(sweep.suites))
    every = list(combinations(sweep))
    written = {choice.place: choice for combination in every for choice in combination.choices}
    for choice in written.values():
        check_key(sweep, choice, frozenset().union(*map(loader.axes, entries)))
    rules = [Pattern(sweep, rule, ("exclude", index)) for index, rule in enumerate(sweep.exclude)]
    idle_roles = {"user", "judge"}
    for entry in entries:
        # Arms that differ only in what this suite has no use for are one arm here.
        passed_over: dict[str, str] = {}
        for whole in every:
            own = whole.only([c.section != "suite" or c.path[0] in loader.axes(entry) for c in whole.choices])
            if any(rule.matches(own.factors) for rule in rules):
                continue
            suite = loader.load(entry, own.within("suite"))
            info = suite.selection.suite.info
            idle_roles -= info.needs
            own = own.only([choice.section in ("agent", "suite", *info.needs) for choice in own.choices])
            defaults = info.defaults.get("agent", {})
            agent = role_settings(sweep, "agent", AgentEntry, own.within("agent"), defaults)
            strategy = agents.load(agent, own.choices)
            own = own.only(list(map(strategy.takes, own.choices)))
            used = repr([(c.key, c.value, c.label if c.factor == c.key else "") for c in own.choices])
            unused = repr([(c.key, c.label) for c in whole.choices if c not in own.choices])
            if passed_over.setdefault(used, unused) == unused:
                yield _Arm(entry, suite, own, agent, strategy, *agents.configure(strategy, agent, own.choices))
        if not passed_over and len(entries) > 1:
            raise sweep.origin.error(("exclude",), f"leaves no arm to run on suites[{entry}].")
    agents.refuse_unused()
    for choice in written.values():
        if choice.section in idle_roles and passed_over:
            raise sweep.origin.error(choice.place, f"would change nothing: no suite here has a {choice.section}.")


class _CellBuilder:
    def __init__(self, sweep: Sweep, simulated_url: str | None, arms: list[_Arm]) -> None:
        self._sweep = sweep
        self._arms = arms
        self._finder = ModelFinder(sweep, simulated_url)
        self._agent_models = list(dict.fromkeys(map(self._agent_model, arms)))
        self.notices = self._finder.notices

    def cells(self) -> tuple[list[Cell], list[dict[str, Any]]]:
        cells = [self._cell(arm) for arm in self._arms]
        settings = [self._meaning(cell, arm) for cell, arm in zip(cells, self._arms, strict=True)]
        self._tell_apart_by_labels(cells, settings)
        self._tell_apart_by_options(cells, settings)
        cells = [
            replace(cell, id=_cell_id(cell.suite, meaning, arm.identity))
            for cell, arm, meaning in zip(cells, self._arms, settings, strict=True)
        ]
        self._refuse_twins(cells)
        return cells, settings

    def _agent_model(self, arm: _Arm) -> str:
        if arm.agent.model is None:
            fix = "Set it, as in `agent: {model: gpt-5.4}`, or pass --model."
            raise self._sweep.origin.error(("agent", "model"), f"is required. {fix}")
        return arm.agent.model

    def _cell(self, arm: _Arm) -> Cell:
        alias, factors, needs = self._agent_model(arm), arm.combination.factors, arm.suite.selection.suite.info.needs
        return Cell(
            id="",
            suite=arm.suite.name,
            arm=arm_name(factors, alias),
            factors=factors,
            source=arm.suite.source,
            behaviour=AgentSettings(**{field: getattr(arm.agent, field) for field in AgentSettings.model_fields}),
            agent=self._role_spec(arm, "agent", alias, arm.agent),
            user=self._helper(arm, "user") if "user" in needs else None,
            judge=self._helper(arm, "judge") if "judge" in needs else None,
            faults=arm.suite.faults,
            strategy=arm.agent_ref,
            others={} if arm.strategy.built_in else self._other_models(arm),
            expected=arm.suite.expected,
        )

    def _role_spec(self, arm: _Arm, role: str, alias: str, settings: RoleEntry) -> ModelSpec:
        place = next((one.place for one in arm.combination.choices if one.key == f"{role}.model"), (role, "model"))
        return self._spec(alias, settings, written_settings(self._sweep, role, arm.combination), place)

    def _spec(self, alias: str, settings: RoleEntry, written: RoleEntry, place: KeyPath) -> ModelSpec:
        spec = self._finder.spec(alias, settings, written, place)
        words = spec.endpoint.api_key_command
        return replace(spec, key_command=KeyCommand(words, str(self._sweep.directory))) if words else spec

    def _other_models(self, arm: _Arm) -> dict[str, ModelSpec]:
        specs = {}
        for name, entry in arm.agent.models.items():
            if entry.model is None:
                raise self._sweep.origin.error(("agent", "models", name), "needs a model, as in `{critic: small}`.")
            specs[name] = self._spec(entry.model, entry, entry, ("agent", "models", name))
        return specs

    def _helper(self, arm: _Arm, role: str) -> ModelSpec:
        defaults = arm.suite.selection.suite.info.defaults.get(role, {})
        settings = role_settings(self._sweep, role, RoleEntry, arm.combination.within(role), defaults)
        alias = settings.model
        if alias is None:
            if len(self._agent_models) > 1:
                message = (
                    f"is required: {arm.suite.name} needs a {role}, and one that changed with the agent's model would "
                    f"spoil the comparison. Set it, as in `{role}: {{model: {self._agent_models[0]}}}`."
                )
                raise self._sweep.origin.error((role, "model"), message)
            alias = self._agent_models[0]
            self.notices[f"{role}.model is not set, so the agent's model, {alias}, also plays the {role}."] = None
        return self._role_spec(arm, role, alias, settings)

    def _meaning(self, cell: Cell, arm: _Arm) -> dict[str, Any]:
        """All that can change a trial's result, but for the suite's own content."""
        meaning: dict[str, Any] = {"simulated": cell.simulated} | _flat("agent", cell.behaviour.model_dump())
        meaning |= {f"agent.{name}": _plain(value) for name, value in arm.agent_meaning.items()}  # None is a value
        for role, model in cell.roles.items():
            section = _section(role)
            meaning |= _flat(section, {"model": model.name, "revision": model.revision})
            meaning |= _flat(section, model.sampling.model_dump(exclude_defaults=True))
        return meaning | _flat("suite.faults", cell.faults.model_dump(exclude_defaults=True) if cell.faults else {})

    def _tell_apart_by_labels(self, cells: list[Cell], settings: list[dict[str, Any]]) -> None:
        """Closures of one function, or instances of one class, have the same name and code."""
        for group in self._alike(cells, settings):
            arms = {position: self._arms[position] for position in group}
            if len({id(arm.agent_ref.use) for arm in arms.values() if callable(arm.agent_ref.use)}) > 1:
                for position, arm in arms.items():
                    for choice in arm.combination.choices:
                        if choice.key == "agent.strategy":
                            settings[position][choice.key] += f" ({choice.label})"

    def _alike(self, cells: list[Cell], settings: list[dict[str, Any]]) -> Iterable[list[int]]:
        """The cells' positions, grouped by the id that they would have."""
        groups: dict[tuple[int, str], list[int]] = {}
        for position, (cell, arm) in enumerate(zip(cells, self._arms, strict=True)):
            key = arm.entry, _cell_id(cell.suite, settings[position], arm.identity)
            groups.setdefault(key, []).append(position)
        return groups.values()

    def _tell_apart_by_options(self, cells: list[Cell], settings: list[dict[str, Any]]) -> None:
        """An axis that only selects tasks leaves the suite's identity alone, so its arms need the option to differ."""
        for first, *others in self._alike(cells, settings):
            for position in others:
                arm = self._arms[position]
                if _differ(self._arms[first].suite, arm.suite):
                    varied = {".".join(choice.path): choice.value for choice in arm.combination.within("suite")}
                    settings[position] |= _flat("suite", varied) or {"suite.options": "default"}

    def _refuse_twins(self, cells: list[Cell]) -> None:
        seen: dict[object, int] = {}
        for position, (cell, arm) in enumerate(zip(cells, self._arms, strict=True)):
            first = min(seen.setdefault(cell.id, position), seen.setdefault((cell.suite, cell.arm), position))
            if first == position:
                continue
            if (other := self._arms[first].entry) != arm.entry:
                message = f"is {cell.suite}, as suites[{other}] is. Remove one, or give one a `name` of its own."
                raise self._sweep.origin.error(("suites", arm.entry), message)
            same = "mean the same" if cells[first].id == cell.id else "have one name"
            message = f"the arms {cells[first].arm!r} and {cell.arm!r} {same} on {cell.suite}. Remove or change one."
            if cells[first].agent.alias != cell.agent.alias:
                message += f" {REVISION_ADVICE}."
            raise self._sweep.origin.error(("arms",) if self._sweep.arms else ("matrix",), message)


def _differ(first: LoadedSuite, second: LoadedSuite) -> bool:
    """Whether two variants of one identity hold other tasks, as far as their ends and sizes show."""

    def outline(suite: LoadedSuite) -> tuple[int, list[str]]:
        ids = suite.selection.task_ids
        sample = (ids[0], ids[len(ids) - 1]) if suite.selection.suite.info.generated else ids
        return len(ids), [suite.selection.task_hash(task_id) for task_id in sample]

    return first.selection is not second.selection and outline(first) != outline(second)


def _cell_id(suite: str, settings: Mapping[str, Any], identity: Mapping[str, str]) -> str:
    return digest([suite, settings, {name: value for name, value in identity.items() if name != "grader"}])


def _flat(prefix: str, values: Mapping[str, Any]) -> dict[str, Any]:
    return {f"{prefix}.{name}": _plain(value) for name, value in values.items() if value is not None}


def _plain(value: Any) -> Any:
    return canonical(to_jsonable_python(value, fallback=fingerprint))


def _section(role: str) -> str:
    return role.replace("agent.", "agent.models.", 1)


def _record(cell: Cell, arm: _Arm, settings: dict[str, Any], repeats: int, baseline: bool) -> CellRecord:
    suite = arm.suite
    info = suite.selection.suite.info
    return CellRecord(
        suite=cell.suite,
        arm=cell.arm,
        factors=cell.factors,
        tasks=len(suite.selection.task_ids),
        repeats=repeats,
        baseline=baseline,
        simulated=cell.simulated,
        notes=list(map(hide, info.notes)),
        aside_domains=list(info.aside_domains),
        training=info.training,
        id=cell.id,
        settings=settings,
        # A default may come from the environment, and be a key.
        option_defaults={f"agent.options.{name}": digest([_plain(one)]) for name, one in arm.strategy.defaults.items()},
        written_options=[f"agent.options.{name}" for name in arm.agent_ref.options if name in arm.strategy.options],
        models={
            _section(role): (model.alias, digest(sorted(model.endpoint.replicas)))
            for role, model in cell.roles.items()
            if not model.endpoint.simulated
        },
        suite_identity=arm.identity,
        first_suite_hash=suite.selection.suite_hash,
    )


def _stored(sweep: Sweep) -> dict[str, Any]:
    data = sweep.as_data()
    for entry in data["suites"]:
        if not isinstance(entry["use"], str):
            entry["use"] = SUITE_OBJECT
    stored: dict[str, Any] = to_jsonable_python(data, fallback=lambda _: SUITE_OBJECT)
    return stored
