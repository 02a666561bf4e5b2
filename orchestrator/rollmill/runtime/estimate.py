"""A rough cost and duration, from playing a few tasks' solutions without any model."""

from collections import defaultdict
from dataclasses import dataclass, field
from statistics import fmean

from rollmill.quota.budget import calls_at_once
from rollmill.sweep.plan import Plan, Selection
from rollmill_envs.content import as_text, images_in, with_names
from rollmill_envs.protocol import BaseSuite, Message
from rollmill_tasks.user_code import blamed_on
from rollmill_workers.job import Cell, ModelSpec
from rollmill_workers.models.apis.dialect import DEFAULT_OUTPUT_TOKENS
from rollmill_workers.models.prices import cost_of, price_of
from rollmill_workers.models.turn import Usage
from rollmill_workers.models.wire.codec import encode
from rollmill_workers.settings import Limits
from rollmill_workers.trial.api import Trial
from rollmill_workers.trial.offline import FixedReply, make_call, offline_setup, play_offline

SECONDS_A_CALL = 3
OUTPUT_TOKENS_A_CALL = 100

_SAMPLED_TASKS = 5
_BYTES_A_TOKEN = 4
_DETOURS = 1.5
"""Calls that an agent makes for each one in a solution."""
_USER_TURNS = 5
_HELPER_PROMPT_TOKENS = 600


@dataclass(frozen=True)
class _TaskSize:
    """Typical values stand where a suite cannot be tried."""

    prompt_tokens: float = 3000
    solution_calls: float = 5
    result_tokens: float = 250


@dataclass
class _Demand:
    calls: float = 0
    input_tokens: float = 0

    @property
    def output_tokens(self) -> float:
        return self.calls * OUTPUT_TOKENS_A_CALL


@dataclass
class Estimate:
    costs: list[float | None] = field(default_factory=list)
    """Of each cell, with no prompt cached. None where a model has no price."""
    calls: float = 0
    tokens: float = 0
    seconds: float = 0
    bottleneck: str = ""


async def estimate(plan: Plan) -> Estimate:
    episodes = {selection: await _typical_episode(selection) for selection in set(plan.selections)}
    result = Estimate()
    limited: defaultdict[tuple[str, Limits], _Demand] = defaultdict(_Demand)
    longest = reserving_s = 0.0
    for cell, selection in zip(plan.job.cells, plan.selections, strict=True):
        trials = len(selection.task_ids) * plan.repeats
        demands = _trial_demands(cell, episodes[selection])
        longest = max(longest, sum(demand.calls for _, demand in demands))
        costs = [_cost(model, demand) for model, demand in demands]
        result.costs.append(None if None in costs else trials * sum(filter(None, costs)))
        for model, demand in demands:
            result.calls += trials * demand.calls
            result.tokens += trials * (demand.input_tokens + demand.output_tokens)
            if (budget := plan.job.run.budget_usd) and (usd := _reservation(model, demand)):
                reserving_s += trials * demand.calls * SECONDS_A_CALL / calls_at_once(budget, usd)
            for scope in ((model.endpoint_name, model.endpoint.limits), (model.alias, model.limits)):
                limited[scope].calls += trials * demand.calls
                limited[scope].input_tokens += trials * demand.input_tokens
    waits = {
        "the length of one trial": longest * SECONDS_A_CALL,
        "run.concurrency": result.calls * SECONDS_A_CALL / plan.job.run.concurrency,
        "run.budget_usd, under which a lower max_tokens lets more calls run at once": reserving_s,
    }
    for (name, limits), demand in limited.items():
        waits |= {f"the {limit} of {name}": seconds for limit, seconds in _waits(limits, demand).items()}
    result.bottleneck, result.seconds = max(waits.items(), key=lambda wait: wait[1])
    return result


def _waits(limits: Limits, demand: _Demand) -> dict[str, float]:
    needs = {
        "rpm": demand.calls * 60,
        "tpm": (demand.input_tokens + demand.output_tokens) * 60,
        "input_tpm": demand.input_tokens * 60,
        "output_tpm": demand.output_tokens * 60,
        "max_in_flight": demand.calls * SECONDS_A_CALL,
    }
    return {name: need / limit for name, need in needs.items() if (limit := getattr(limits, name))}


def _reservation(model: ModelSpec, demand: _Demand) -> float | None:
    """Of a typical call: a token for each byte of its prompt, and the longest reply."""
    prompt = round(demand.input_tokens / demand.calls * _BYTES_A_TOKEN)
    price, usage = price_of(model), Usage(prompt, model.sampling.max_tokens or DEFAULT_OUTPUT_TOKENS)
    return None if price is None else cost_of(price, usage)


def _cost(model: ModelSpec, demand: _Demand) -> float | None:
    price = price_of(model)
    return None if price is None else cost_of(price, Usage(round(demand.input_tokens), round(demand.output_tokens)))


def _trial_demands(cell: Cell, episode: _TaskSize) -> list[tuple[ModelSpec, _Demand]]:
    def conversation(calls: float, start: float, growth: float) -> _Demand:
        return _Demand(calls, calls * (start + growth * (calls - 1) / 2))

    steps = min(episode.solution_calls * _DETOURS + (_USER_TURNS if cell.user else 1), cell.behaviour.max_steps)
    growth = OUTPUT_TOKENS_A_CALL + episode.result_tokens
    demands = [(cell.agent, conversation(steps, episode.prompt_tokens, growth))]
    if cell.user:
        demands.append((cell.user, conversation(_USER_TURNS + 1, _HELPER_PROMPT_TOKENS, 2 * OUTPUT_TOKENS_A_CALL)))
    if cell.judge:
        demands.append((cell.judge, _Demand(1, _HELPER_PROMPT_TOKENS + steps * growth)))
    return demands


async def _typical_episode(selection: Selection) -> _TaskSize:
    if not selection.suite.info.replayable:  # Its tools reach outside the trial, so a dry run must not call them.
        return _TaskSize()
    played = []
    for task_id in selection.sample(_SAMPLED_TASKS):
        with blamed_on(f"{selection.suite.info.name}, task {task_id}"):
            played.append(await _play(selection.suite, task_id))
    return _TaskSize(
        fmean(episode.prompt_tokens for episode in played),
        fmean(episode.solution_calls for episode in played),
        fmean(episode.result_tokens for episode in played),
    )


async def _play(suite: BaseSuite, task_id: str) -> _TaskSize:
    prompts: list[float] = []
    results: list[float] = []
    user = FixedReply(suite.info.simulated_user[0])

    async def agent(trial: Trial) -> None:
        messages = with_names(trial.messages)
        images = sum(_image_tokens(message) for message in messages)
        prompts.append(len(encode([messages, trial.tools])) / _BYTES_A_TOKEN + images)
        for call in suite.describe(task_id).solution or ():
            results.append(0)  # a call that ends the episode does not return
            if answer := await make_call(trial, call, user):
                [named] = with_names([answer])
                results[-1] = len(as_text(named["content"])) / _BYTES_A_TOKEN + _image_tokens(named)

    setup = offline_setup(suite, agent, user)
    await play_offline(setup, task_id, 0, graded=False)
    return _TaskSize(prompts[0], len(results), fmean(results)) if results else _TaskSize(prompts[0])


def _image_tokens(message: Message) -> int:
    return sum(part.image.tokens for part in images_in(message.get("content")))
