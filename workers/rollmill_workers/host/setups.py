"""Making a cell ready to run on this worker: its suite, its agent and its models."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import msgspec

from rollmill_envs.digest import digest
from rollmill_envs.errors import InputError
from rollmill_envs.hints import did_you_mean
from rollmill_envs.images import Image
from rollmill_envs.protocol import BaseSuite, changed_parts
from rollmill_envs.references import escape
from rollmill_envs.sandbox.trial import check_machine
from rollmill_envs.suite import Suite, portable_identity
from rollmill_tasks.loader import load_suite
from rollmill_workers.agents.loading import agent_function, load_agent
from rollmill_workers.crash_markers import CrashMarkers
from rollmill_workers.job import Cell, Job, ModelSpec
from rollmill_workers.messages import Lease
from rollmill_workers.models.chat import ChatModel
from rollmill_workers.models.wire.codec import encode
from rollmill_workers.policy.steering import LocalAgentJob, SteeredModel, Steering
from rollmill_workers.pool import ModelPool
from rollmill_workers.redaction import restored
from rollmill_workers.settings import Sampling
from rollmill_workers.trial.api import Trial
from rollmill_workers.trial.episode import Episode
from rollmill_workers.trial.events import AGENT, digest_of
from rollmill_workers.trial.journal import Journal
from rollmill_workers.trial.offline import scripted_setup
from rollmill_workers.trial.setup import Admission, OpenGateway, Sampler, Setup
from rollmill_workers.trial.stalls import Stalls
from rollmill_workers.trial.watch import ToolTurn

if TYPE_CHECKING:
    from rollmill_workers.gateway.server import Gateway

_RELIED_ON = {"tool_choice", "response_format", "text", "output_config", "stop", "stop_sequences"}
"""An agent's code counts on the form that these give a reply, so they are never dropped to please an endpoint."""
_SAME_EVERYWHERE = (
    "A suite must build the same tasks in every process: sort what comes from a set or a folder, seed random numbers, "
    "and write dates out. Or run it in one process, with --set run.workers=0."
)


class Setups:
    def __init__(
        self,
        job: Job,
        models: ModelPool,
        markers: CrashMarkers,
        journal: Journal | None,
        admission: Admission,
        secrets: Mapping[str, str],
        tool_turn: ToolTurn,
        keep_image: Callable[[Image], None],
    ) -> None:
        self._tool_turn, self._keep_image = tool_turn, keep_image
        self._job, self._models, self._secrets = job, models, secrets
        self._markers, self._journal, self._admission = markers, journal, admission
        self.steering = Steering()
        self._setups: dict[int, Setup] = {}
        self._gateway: Gateway | None = None
        self._stalls = Stalls()
        self._verified: set[object] = set()
        for cell in job.cells:  # in the driver's order, and before any tool can be in the way
            load_suite(cell.source)
            agent_function(cell.strategy)

    def for_lease(self, lease: Lease) -> Setup:
        cell = self._job.cells[lease.cell]
        setup = self._setups.get(lease.cell) or self._setups.setdefault(lease.cell, self._make(cell))
        if cell.expected and not setup.suite.info.generated and lease.task_hash not in self._verified:
            if digest([cell.expected.suite_hash, lease.task_id, _task_identity(setup.suite, lease)]) != lease.task_hash:
                raise InputError(f"task {lease.task_id!r} of {cell.suite} differs on a worker. {_SAME_EVERYWHERE}")
            self._verified.add(lease.task_hash)
        if lease.script:
            scripted = scripted_setup(setup.suite, lease.task_id, lease.script)
            return replace(
                scripted, run=setup.run, markers=setup.markers, admission=setup.admission, tool_turn=setup.tool_turn
            )
        return setup

    def _make(self, cell: Cell) -> Setup:
        job, suite = self._job, load_suite(cell.source)
        if cell.expected and suite not in self._verified:
            if changed := changed_parts(cell.expected.identity, portable_identity(suite, suite.identity())):
                raise InputError(f"the {', '.join(changed)} of {cell.suite} differ on a worker. {_SAME_EVERYWHERE}")
            self._verified.add(suite)
        for backend in {sandbox.backend for sandbox in suite.sandboxes} if isinstance(suite, Suite) else ():
            check_machine(backend)
        return Setup(
            suite=suite,
            agent=load_agent(cell.strategy),
            samplers={role: self._sampler(cell, suite, role, spec) for role, spec in cell.roles.items()},
            suite_name=cell.suite,
            arm=cell.arm,
            settings=cell.behaviour,
            run=job.run,
            faults=cell.faults,
            fork=cell.fork and replace(cell.fork, record=restored(cell.fork.record, self._secrets)),
            keeps_tokens=job.capture_tokens,
            journal=self._journal,
            markers=self._markers,
            admission=self._admission,
            open_gateway=self._open_gateway,
            tool_turn=self._tool_turn,
            keep_image=None if self._job.images_in_rows else self._keep_image,
            images_in_rows=self._job.images_in_rows,
            only_appends=cell.strategy.use == "tool-calling",
            stalls=self._stalls,
        )

    def _open_gateway(self, trial: Trial, episode: Episode) -> OpenGateway:
        from rollmill_workers.gateway.server import Gateway

        self._gateway = self._gateway or Gateway()
        return self._gateway.open(trial, episode)

    async def close(self) -> None:
        if self._gateway:
            await self._gateway.close()

    def _sampler(self, cell: Cell, suite: BaseSuite, role: str, spec: ModelSpec) -> Sampler:
        def meaning(spec: ModelSpec) -> int:
            sampling = spec.sampling.model_dump(exclude_defaults=True)
            cut = suite.info.rules.first_call_only  # such replies are recorded without their later calls
            return digest_of([role, spec.name, spec.revision, spec.endpoint.simulated, sampling, cut])

        if role == AGENT and isinstance(self._job, LocalAgentJob):
            return Sampler(self._job.agent, meaning(spec), name=spec.name)

        @lru_cache(maxsize=256)
        def varied(keywords: bytes) -> Sampler:
            other = _with_defaults(spec, msgspec.json.decode(keywords))
            return plain if other == spec else Sampler(self._model(cell, role, other), meaning(other))

        model = self._model(cell, role, spec)
        plain = Sampler(model, meaning(spec), lambda keywords: varied(encode(keywords)), spec.name, spec.endpoint.api)
        return plain

    def _model(self, cell: Cell, role: str, spec: ModelSpec) -> ChatModel:
        feeds = self._job.capture_tokens
        model = self._models.model(spec, capture_tokens=feeds and role == AGENT)
        # A weight update also interrupts a user or a judge that the policy's server plays.
        if feeds and spec.endpoint_name == cell.agent.endpoint_name:
            return SteeredModel(model, self.steering, is_policy=role == AGENT)
        return model


def _task_identity(suite: BaseSuite, lease: Lease) -> Mapping[str, str] | None:
    try:
        return suite.task_identity(lease.task_id)
    except KeyError:
        return None


def _with_defaults(spec: ModelSpec, keywords: dict[str, Any]) -> ModelSpec:
    """An agent's sampling keywords, which count for more than the suite's defaults and for less than the arm."""
    for name in keywords.keys() - Sampling.model_fields.keys():
        hint = did_you_mean(name, Sampling.model_fields) or " The API's other fields go in extra_body={...}."
        raise TypeError(f"chat has no keyword {name!r}.{hint}")
    settings = spec.sampling.model_dump()
    # Only a sweep may refer to a variable: these may hold a model's words.
    extra = dict(escape(keywords.pop("extra_body", None) or {}))
    optional = extra.keys() - settings["extra_body"] - _RELIED_ON
    added = (keywords.keys() - spec.chosen) | {f"extra_body.{key}" for key in optional}
    for name, value in settings["extra_body"].items():
        both_have_parts = isinstance(value, dict) and isinstance(extra.get(name), dict) and "type" not in value
        extra[name] = extra[name] | value if both_have_parts else value
    settings["extra_body"] = extra
    settings |= {name: value for name, value in keywords.items() if name not in spec.chosen}
    if spec.endpoint.api == "anthropic" and settings["parallel_tool_calls"] is False:  # it is part of this field there
        choice = extra.get("tool_choice")
        if isinstance(choice, dict) and choice.get("type") != "none":
            extra["tool_choice"] = choice | {"disable_parallel_tool_use": True}
    return replace(spec, sampling=Sampling(**settings), defaults=spec.defaults | added)
