"""tau2-bench's results file: one document of `info`, `tasks` and `simulations`, for one model on one domain."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct, field

from rollmill.interchange.common import (
    Amount,
    Count,
    Origin,
    Result,
    Reward,
    Trial,
    checked,
    encoded,
    json_array,
    json_text,
    messages_of,
)
from rollmill.store.manifest import CellRecord, Manifest
from rollmill_envs.digest import digest
from rollmill_envs.errors import InputError
from rollmill_envs.protocol import Message
from rollmill_workers.models.turn import call_as_dict
from rollmill_workers.models.wire.codec import parse_arguments
from rollmill_workers.rows import Step, UserCall, user_calls_by_message

_SUITE = "tau2-bench"
_SAMPLING = ("temperature", "top_p", "max_tokens", "reasoning_effort")
_LITELLM_SAMPLING = (*_SAMPLING, "max_completion_tokens", "thinking", "parallel_tool_calls")
"""The rest of `llm_args` may hold a key."""
_NOT_THE_AGENTS = frozenset({"infrastructure_error", "unexpected_error", "user_error"})
_OUR_ENDINGS = {"agent_stop": "finished", "context_window_exceeded": "context_overflow"}
_THEIR_ENDINGS = {
    **{ours: theirs for theirs, ours in _OUR_ENDINGS.items()},
    **{name: name for name in ("user_stop", "max_steps", "too_many_errors", "timeout")},
    **dict.fromkeys(("agent_error", "bad_arguments", "empty_reply", "output_limit", "refusal"), "agent_error"),
}


class _Player(Struct):
    implementation: str | None = None
    llm: str | None = None
    llm_args: dict[str, Any] | None = None


class _Environment(Struct):
    domain_name: str


class _Info(Struct):
    environment_info: _Environment
    agent_info: _Player = field(default_factory=_Player)
    user_info: _Player = field(default_factory=_Player)
    git_commit: str = "unknown"
    retrieval_config: str | None = None
    max_steps: int | None = None
    max_errors: int | None = None


class _Call(Struct):
    name: str
    arguments: dict[str, Any]
    id: str = ""


class _Usage(Struct):
    prompt_tokens: Count | None = None
    completion_tokens: Count | None = None


class _Message(Struct):
    role: str
    content: str | None = None
    tool_calls: list[_Call] | None = None
    id: str = ""
    requestor: str = "assistant"
    error: bool = False
    usage: _Usage | None = None


class _Verdict(Struct):
    reward: Reward


class _Remarks(Struct):
    error: str | None = None
    error_traceback: str | None = None
    rollmill: Origin | None = None


class _Simulation(Struct):
    task_id: str
    termination_reason: str
    trial: Count | None = None
    reward_info: _Verdict | None = None
    messages: list[_Message] | None = None
    duration: Amount | None = None
    agent_cost: Amount | None = None
    user_cost: Amount | None = None
    info: _Remarks | None = None
    mode: str = "half_duplex"


class _Document(Struct):
    info: _Info
    tasks: list[dict[str, Any]]
    simulations: list[Any] = []


def read(document: dict[str, Any], path: Path) -> Iterator[Result]:
    results = checked(document, _Document, str(path))
    if "simulations" not in document:
        raise InputError(f"{path}: has no simulations. Voice runs keep theirs in a folder, and are not read.")
    info, domain = results.info, results.info.environment_info.domain_name
    hashes = {str(task.get("id")): f"{_SUITE}:{digest(json_text(task))}" for task in results.tasks}
    settings = {
        "agent.model": info.agent_info.llm,
        "agent.strategy": info.agent_info.implementation,
        "user.model": info.user_info.llm,
        "suite.retrieval": info.retrieval_config,
        "suite.max_steps": info.max_steps,
        "suite.max_errors": info.max_errors,
    }
    for role, player in (("agent", info.agent_info), ("user", info.user_info)):
        settings |= {f"{role}.{name}": (player.llm_args or {}).get(name) for name in _LITELLM_SAMPLING}
    retrieval = f", with {info.retrieval_config} retrieval" if info.retrieval_config else ""
    for number, entry in enumerate(results.simulations, 1):
        place = f"{path}, simulation {number}"
        simulation = checked(entry, _Simulation, place)
        if simulation.mode != "half_duplex":
            raise InputError(f"{place}: is a voice run ({simulation.mode}). Only text runs are read.")
        origin = simulation.info.rollmill if simulation.info else None
        yield Result(
            suite=f"{_SUITE}:{domain}",
            task_id=simulation.task_id,
            repeat=simulation.trial,
            settings={name: str(value) for name, value in settings.items() if value is not None},
            source=f"{_SUITE} (commit {info.git_commit[:7]}{retrieval})",
            columns={"domain": domain, "task_hash": hashes.get(simulation.task_id), **_columns(simulation)},
            origin=origin,
        )


def _columns(simulation: _Simulation) -> dict[str, Any]:
    said, ending = simulation.messages or [], simulation.termination_reason
    columns = _conversation(said) | {"cost_usd": simulation.agent_cost, "user_cost_usd": simulation.user_cost}
    for prefix, role in (("", "assistant"), ("user_", "user")):
        if used := [message.usage for message in said if message.role == role and message.usage]:
            counts = {"input": [u.prompt_tokens for u in used], "output": [u.completion_tokens for u in used]}
            columns |= {f"{prefix}{k}_tokens": sum(filter(None, v)) for k, v in counts.items() if None not in v}
    if simulation.reward_info is None or ending in _NOT_THE_AGENTS:
        remarks = simulation.info or _Remarks()
        error = remarks.error or f"It has no score of the agent's: it ended with {ending}."
        return columns | {"kind": "crash", "error": error, "traceback": remarks.error_traceback}
    reward = simulation.reward_info.reward
    columns |= {"reward": reward, "passed": reward >= 1 - 1e-6, "stop_reason": _OUR_ENDINGS.get(ending, ending)}
    if said:
        results = [message for message in said if message.role == "tool" and message.requestor == "assistant"]
        columns["steps"] = sum(message.role == "assistant" for message in said[1:])  # the greeting costs no call
        columns |= {"tool_calls": len(results), "tool_errors": sum(message.error for message in results)}
    return columns | {"duration_s": simulation.duration}


def _conversation(said: Sequence[_Message]) -> dict[str, Any]:
    """The agent's side as `messages`, and apart from it the user's own calls."""
    messages: list[Message] = []
    user_calls: list[UserCall] = []
    waiting: list[_Call] = []
    for message in said:
        if message.role == "user" and message.tool_calls:
            waiting = list(message.tool_calls)
        elif message.role == "tool" and message.requestor == "user":
            call = waiting.pop(0) if waiting else _Call("", {})
            arguments = json.dumps(call.arguments)
            user_calls.append(UserCall(len(messages), call.name, arguments, message.content or "", message.error))
        else:
            messages.append({"role": message.role, "content": message.content})
            if message.role == "tool":
                messages[-1]["tool_call_id"] = message.id
            elif calls := message.tool_calls:
                messages[-1]["tool_calls"] = [call_as_dict(c.id, c.name, json.dumps(c.arguments)) for c in calls]
    made = json_text(msgspec.to_builtins(user_calls)) if user_calls else None
    return {"messages": json_text(messages), "user_calls": made}


def write(trials: Iterable[Trial], manifest: Manifest, cell: CellRecord) -> Iterator[str]:
    from rollmill_tasks.tau2_bench.conversation import MAX_ERRORS, MAX_STEPS

    counts: Counter[str] = Counter()
    environment = {"domain_name": cell.suite, "policy": ""}

    def simulations() -> Iterator[dict[str, Any]]:
        for trial in trials:
            messages = messages_of(trial)
            if not environment["policy"]:
                system = str(messages[0].get("content")) if messages and messages[0].get("role") == "system" else ""
                environment["policy"] = system.partition("\n<policy>\n")[2].removesuffix("\n</policy>") or system
            if trial["domain"] and (cell.suite.startswith(_SUITE) or "upstream" in cell.suite_identity):
                environment["domain_name"] = trial["domain"]
            counts[trial["task_id"]] += 1
            yield _simulation(trial, messages)

    yield '{"simulations": '
    yield from json_array(simulations())
    records = _task_records(manifest, environment["domain_name"])
    yield ', "tasks": '
    yield from json_array(records.get(task_id) or _placeholder(task_id) for task_id in counts)
    settings = cell.factors | cell.settings
    strategy = settings.get("agent.strategy", "tool-calling")
    info = {
        "git_commit": cell.suite_identity.get("upstream", "unknown"),
        "num_trials": max(counts.values(), default=cell.repeats),
        "max_steps": MAX_STEPS,
        "max_errors": MAX_ERRORS,
        "agent_info": _player("llm_agent" if strategy == "tool-calling" else str(strategy), "agent", settings),
        "user_info": _player("user_simulator", "user", settings),
        "environment_info": environment,
        "retrieval_config": cell.suite_identity.get("search") or settings.get("suite.retrieval"),
    }
    yield f', "info": {encoded(info)}}}\n'


def _player(implementation: str, role: str, settings: Mapping[str, Any]) -> _Player:
    sampling = {name: settings[f"{role}.{name}"] for name in _SAMPLING if f"{role}.{name}" in settings}
    return _Player(implementation, settings.get(f"{role}.model"), sampling)


def _task_records(manifest: Manifest, domain: str) -> Mapping[str, msgspec.Raw]:
    """From any pinned copy that this machine has: the run's own, or the data folder."""
    from rollmill_tasks.tau2_bench.domains import DOMAIN_NAMES, load_domain
    from rollmill_tasks.tau2_bench.files import data_folder

    given = [entry.get("path") for entry in manifest.sweep.get("suites", ()) if entry.get("use") == _SUITE]
    for checkout in (*map(Path, filter(None, given)), data_folder()) if domain in DOMAIN_NAMES else ():
        with suppress(InputError):
            return load_domain(checkout.absolute(), domain, "no_knowledge").records
    return {}


def _placeholder(task_id: str) -> dict[str, Any]:
    """Upstream needs every task listed. It would grade one without criteria as passed, but raises on this."""
    assertion = {"env_type": "assistant", "func_name": "this_export_lacks_the_task", "arguments": {}}
    return {
        "id": task_id,
        "user_scenario": {"instructions": "Exported without tau2-bench's data. Run `rollmill data get tau2-bench`."},
        "evaluation_criteria": {"env_assertions": [assertion], "reward_basis": ["ENV_ASSERTION"]},
    }


def _simulation(trial: Trial, messages: list[Message]) -> dict[str, Any]:
    started, seconds = trial["started_at"] or datetime.fromtimestamp(0, UTC), trial.get("duration_s") or 0.0
    simulation = {
        "id": trial["trial_id"],
        "task_id": trial["task_id"],
        "trial": trial["repeat"],
        "timestamp": started,
        "start_time": started,
        "end_time": started + timedelta(seconds=seconds),
        "duration": seconds,
        "agent_cost": trial["cost_usd"],
        "user_cost": trial["user_cost_usd"],
        "messages": [said | {"turn_idx": at} for at, said in enumerate(_both_sides(trial, messages))],
    }
    if "error" in trial:
        remarks = _Remarks(trial["error"], trial["traceback"], Origin.of(trial))
        return simulation | {"termination_reason": "infrastructure_error", "info": remarks}
    return simulation | {
        "termination_reason": _THEIR_ENDINGS.get(trial["stop_reason"], "agent_stop"),
        "reward_info": {"reward": trial["reward"], "reward_basis": None},
        "info": {"rollmill": Origin.of(trial)},
    }


def _both_sides(trial: Trial, messages: list[Message]) -> Iterator[dict[str, Any]]:
    user_calls = user_calls_by_message(trial["user_calls"])
    failed = {
        step.message for step in msgspec.json.decode(trial.get("timeline") or "[]", type=list[Step]) if step.error
    }
    for position, message in enumerate([*messages, {"role": "system"}]):  # calls may follow the last message
        for number, made in enumerate(user_calls.get(position, ())):
            call_id = f"user-{position}-{number}"
            yield {"role": "user", "tool_calls": [_call(call_id, made.name, made.arguments, "user")]}
            yield {"role": "tool", "id": call_id, "content": made.result, "requestor": "user", "error": made.error}
        role, content = message.get("role"), message.get("content")
        said = {"role": role, "content": content if isinstance(content, str | None) else json.dumps(content)}
        if role == "tool":
            yield said | {"id": message.get("tool_call_id", ""), "requestor": "assistant", "error": position in failed}
        elif role in ("assistant", "user"):
            calls = [(call.get("id", ""), call["function"]) for call in message.get("tool_calls") or ()]
            yield said | {"tool_calls": [_call(at, f["name"], f["arguments"], role) for at, f in calls] or None}


def _call(call_id: str, name: str, arguments: str, side: str) -> dict[str, Any]:
    parsed = parse_arguments(arguments)
    given = {"unreadable": arguments} if parsed is None else parsed
    return {"id": call_id, "name": name, "arguments": given, "requestor": side}
