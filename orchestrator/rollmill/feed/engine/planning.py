"""A sweep as a plan for training, and the check that its server can supply one."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import msgspec
import structlog

from rollmill.feed.engine.records import Position
from rollmill.feed.token_policy import offers_tools
from rollmill.runtime.runner import MAX_TRIALS
from rollmill.sweep.keys import check_endpoint
from rollmill.sweep.load import load_sweep
from rollmill.sweep.plan import Plan
from rollmill.sweep.planner import make_plan
from rollmill.sweep.shorthand import suite_entries
from rollmill.sweep.spec import ModelEntry, Sweep
from rollmill_envs.errors import InputError
from rollmill_envs.protocol import Prompt
from rollmill_tasks.origin import Origin
from rollmill_workers.job import Job, ModelSpec
from rollmill_workers.models.chat import ChatModel
from rollmill_workers.models.renewal import client_type
from rollmill_workers.models.turn import Caller, CallError, Remedy
from rollmill_workers.models.wire.connections import Connections
from rollmill_workers.policy.steering import LocalAgentJob
from rollmill_workers.policy.tokens import problem_with
from rollmill_workers.settings import Endpoint, Price

LOCAL_AGENT = "in-process"
_NOWHERE = Endpoint(base_url="http://127.0.0.1:1/never-called")
_PROBE_TOKENS = 16
_PROBE_S = 60
_SERVERS = (
    "Training needs vLLM, SGLang or llama.cpp, named in the endpoint as `server: vllm`, `sglang` or `llama.cpp`; "
    "or a `policy=` in this process. Hosted APIs give no ids: use `rollmill run` and `export --to sft` with those."
)


def training_sweep(sweep: Sweep) -> Sweep:
    """A suite's own default temperature is meant for evaluation."""
    if sweep.agent.temperature is not None:
        return sweep
    agent = sweep.agent.model_copy(update={"temperature": 1.0})
    return sweep.model_copy(update={"agent": agent})


def training_plan(sweep: Sweep, simulated_url: str | None = None) -> Plan:
    plan = make_plan(sweep, simulated_url)
    _require_roles(sweep, plan)
    for cell in plan.job.cells:
        if not _temperature(cell.agent):
            message = "must be above 0 for training, or a group's trials would all be the same. Unset, it is 1."
            raise sweep.origin.error(("agent", "temperature"), message)
    if len(models := sorted({cell.agent.alias for cell in plan.job.cells})) > 1:
        message = f"a feed samples one policy, and the arms have {', '.join(models)}. Choose one."
        raise sweep.origin.error(("agent", "model"), message)
    # An interrupted trial begins again: replaying it would only bring back an old policy's turns.
    manifest = msgspec.structs.replace(plan.manifest, kind="feed")
    return replace(plan, job=replace(plan.job, capture_tokens=True, journaled=False), manifest=manifest)


def evaluation_sweep(sweep: Sweep, plan: Plan, suites: Any, repeats: int, temperature: float | None) -> Sweep:
    """The feed's arms on other suites. A name of one of its own stands for that entry."""
    data = sweep.as_data()
    own = {cell.suite: data["suites"][at] for cell, at in zip(plan.job.cells, plan.entries, strict=True)}
    named = suite_entries(suites)
    entries = [
        own.get(one["use"], one) if one.keys() == {"use"} and isinstance(one["use"], str) else one for one in named
    ]
    data |= {"suites": entries, "repeats": repeats, "stop_early": False}
    return load_sweep(data, {} if temperature is None else {"agent.temperature": temperature})


def evaluation_plan(sweep: Sweep, temperature: float | None, simulated_url: str | None = None) -> Plan:
    """Its calls are made as a feed's are, so they follow the policy's name and URLs, and rows have its version."""
    plan = make_plan(sweep, simulated_url)
    _require_roles(sweep, plan)
    if plan.size > MAX_TRIALS:
        raise InputError(f"the evaluation has {plan.size:,} trials. Set `limit` on its suites.")
    for cell in plan.job.cells:
        if temperature is not None and _temperature(cell.agent) != temperature:
            raise InputError(
                f"arm {cell.arm} has a temperature of its own. To evaluate at that, pass temperature=None."
            )
    manifest = msgspec.structs.replace(plan.manifest, kind="evaluation")
    return replace(plan, job=replace(plan.job, capture_tokens=True), manifest=manifest)


def _temperature(spec: ModelSpec) -> Any:
    return spec.sampling.extra_body.get("temperature", spec.sampling.temperature)


def _require_roles(sweep: Sweep, plan: Plan) -> None:
    for cell in plan.job.cells:
        for role, model in (("user", cell.user), ("judge", cell.judge)):
            if model and "model" not in model.chosen and not sweep.simulate:
                message = (
                    f"is required: {cell.suite} needs a {role}, and the model in training would learn to go easy on "
                    f"itself. Name one that stays the same, as in `{role}: {{model: gpt-5.4}}`."
                )
                raise sweep.origin.error((role, "model"), message)


def replicas_of(plan: Plan, base_url: str | Sequence[str]) -> tuple[str, ...]:
    """The policy's new URLs, checked as a sweep's are."""
    origin = Origin("set_policy")
    endpoint = origin.validate(Endpoint, {"base_url": base_url})
    check_endpoint(endpoint, (), origin)
    if endpoint.simulated != plan.job.cells[0].agent.endpoint.simulated:
        raise InputError("base_url: a run cannot mix the simulated model with a real one. Open another feed.")
    return endpoint.replicas


def for_local_agent(sweep: Sweep) -> Sweep:
    """Run in this process, and let the planner do without an agent's model or endpoint."""
    if sweep.run.workers or sweep.run.isolation != "shared":
        message = "an agent in this process needs its trials here too. Remove `workers` and `isolation`."
        raise sweep.origin.error(("run",), message)
    sweep = load_sweep(sweep, {"run.workers": 0})
    if sweep.agent.model is not None or any("agent.model" in arm for arm in (sweep.matrix, *sweep.arms.values())):
        return sweep
    # The entry is never called. A second endpoint would stop a single one from being every model's default.
    endpoints = sweep.endpoints or {LOCAL_AGENT: _NOWHERE}
    entry = ModelEntry(endpoint=next(iter(endpoints)), price=Price(input=0, output=0))
    agent = sweep.agent.model_copy(update={"model": LOCAL_AGENT})
    return sweep.model_copy(
        update={"endpoints": endpoints, "models": {**sweep.models, LOCAL_AGENT: entry}, "agent": agent}
    )


def with_local_agent(sweep: Sweep, job: Job, agent: ChatModel) -> LocalAgentJob:
    for cell in job.cells:
        for role, model in (("user", cell.user), ("judge", cell.judge)):
            if model and model.alias == LOCAL_AGENT and not sweep.simulate:
                raise sweep.origin.error((role, "model"), f"is required: {cell.suite} needs a {role}.")
    return LocalAgentJob(**vars(job), agent=agent)


async def check_policy(plan: Plan, saved: Position | None) -> None:
    """Check the name and the server that trials will use. Saved ones may be mended once the feed is open."""
    if not (saved and (saved.model or saved.base_url)):
        await require_token_ids(plan)
        return
    cell = plan.job.cells[0]
    urls = replicas_of(plan, saved.base_url) if saved.base_url else cell.agent.endpoint.replicas
    endpoint = cell.agent.endpoint.model_copy(update={"base_url": urls})
    agent = replace(cell.agent, name=saved.model or cell.agent.name, endpoint=endpoint)
    try:
        await require_token_ids(replace(plan, job=replace(plan.job, cells=(replace(cell, agent=agent),))))
    except InputError as error:
        structlog.get_logger().warning(
            "the saved policy cannot be sampled: load it, or name another with set_policy",
            cause=str(error).removesuffix(f" {_SERVERS}"),
        )


async def require_token_ids(plan: Plan) -> None:
    """Make one short call, and try the tool parser. A server that is merely down is left to the run."""
    cell = plan.job.cells[0]
    spec = cell.agent
    if spec.endpoint.api != "openai-chat":
        raise _no_ids(spec, f"the {spec.endpoint.api} API has no token ids")
    connections = Connections()
    client = client_type(spec)(spec, plan.job.keys.get(spec.endpoint_name), connections, capture_tokens=True)
    chat = client.chat(Prompt(()))
    chat.add({"role": "user", "content": "Hello."})
    caller = Caller(cell.suite, plan.selections[0].task_ids[0], cell.arm, 0, "agent", plan.seed)
    url, with_tools = spec.endpoint.replicas[0], await offers_tools(plan)
    try:
        async with asyncio.timeout(_PROBE_S):
            turn = await client.send(chat, caller, url, max_output=_PROBE_TOKENS)
            if with_tools and turn.tokens and (fault := await client.fault_with_calls(caller, url)):
                raise InputError(fault)
    except (CallError, TimeoutError) as error:
        if isinstance(error, CallError) and error.remedy in (Remedy.FAIL_ATTEMPT, Remedy.STOP_RUN):
            raise _no_ids(spec, f"a request for token ids was refused ({error})") from None
        structlog.get_logger().warning("the server was not checked for token ids", cause=str(error) or "no reply")
        return
    finally:
        await connections.close()
    tokens = turn.tokens
    # One odd turn is masked when it comes; a server that has no ids or no logprobs at all is of no use.
    # A reply that our limit cut off inside a call may have been held back whole.
    held_back = turn.finish == "length" and not turn.text
    if not (tokens and tokens.prompt_ids and (held_back or (tokens.output_ids and tokens.logprobs))):
        raise _no_ids(spec, str(problem_with(tokens, None)))


def _no_ids(spec: ModelSpec, cause: str) -> InputError:
    return InputError(f"cannot train {spec.alias} at endpoint {spec.endpoint_name}: {cause}. {_SERVERS}")
