"""What the simulated model says. A reply depends on the request alone, so a retry or a resume gets the same one."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from random import Random

import msgspec

from rollmill.simulator.behaviour import Behaviour
from rollmill.simulator.catalogue import Catalogue, Suites
from rollmill.simulator.mistakes import mistake_chance, with_mistake
from rollmill.simulator.recordings import Recordings
from rollmill.simulator.request import Function, Reply, Request, Trial
from rollmill_envs.protocol import Call
from rollmill_workers.agents.text_actions import RESPOND
from rollmill_workers.gateway.session import SPEAK
from rollmill_workers.trial.faults import FAULTS
from rollmill_workers.trial.transcript import RESULT_PREFIX

_GIVING_UP = "I am sorry, I cannot help with that."
_PLEASE_CALL = "Please use your tool "
_INJECTED_FAULTS = {f"{prefix}{fault.text}" for fault in FAULTS.values() for prefix in ("", RESULT_PREFIX)}


class Player:
    def __init__(self, suites: Suites, behaviour: Behaviour) -> None:
        self._behaviour = behaviour
        self._recordings = Recordings(behaviour.replay) if behaviour.replay else None
        self._catalogue = Catalogue(suites)
        self._script = lru_cache(16384)(self._write_script)

    def reply(self, request: Request) -> Reply:
        if request.trial.role == "judge":
            _, task = self._catalogue.find(request.trial.suite, request.trial.arm, request.trial.task_id)
            return Reply(task.verdicts[0])
        if request.trial.role == "user":
            return self._as_user(request)
        reply = self._as_agent(request)
        if not reply.calls and f'"{SPEAK}"'.encode() in bytes(request.body.tools):  # words would end a program
            return Reply("", (Function(SPEAK, _json({"message": reply.text})),))
        if request.has_tools:
            return reply
        instructions = "".join(message.text for message in request.body.messages if message.role == "system")
        if "Action:" in instructions:
            return _as_action(reply, think="Thought:" in instructions)
        return Reply("Yes") if reply.calls else reply  # an agent's side call, such as for a plan or a second opinion

    def _as_agent(self, request: Request) -> Reply:
        trial, body = request.trial, request.body
        if self._recordings:
            return _nth(self._recordings.replies(trial), request.turn, _GIVING_UP)
        script = self._script(trial, body.model, 1.0 if body.temperature is None else body.temperature)
        repeated = sum(
            self._random(trial, f"recovery {position}").random() < self._behaviour.recovery
            for position, message in enumerate(body.messages)
            if message.text in _INJECTED_FAULTS
        )
        return _nth(script, request.turn - repeated, script[-1].text)

    def _as_user(self, request: Request) -> Reply:
        trial, latest = request.trial, request.body.messages[-1].text
        suite, task = self._catalogue.find(trial.suite, trial.arm, trial.task_id)
        go_on, stop = suite.info.simulated_user
        if self._recordings:
            return _nth(self._recordings.replies(trial), request.turn, stop)
        if latest.startswith(_PLEASE_CALL):
            name, _, arguments = latest.removeprefix(_PLEASE_CALL).partition(" with ")
            return Reply("", (Function(name, arguments),))
        if request.body.messages[-1].role == "tool":
            return Reply(go_on)
        # Otherwise the agent speaks only when it has finished, so all that comes before is the opening line.
        return Reply(stop if request.turn or task.answer in latest or _GIVING_UP in latest else go_on)

    def _write_script(self, trial: Trial, model: str, temperature: float) -> list[Reply]:
        _, task = self._catalogue.find(trial.suite, trial.arm, trial.task_id)
        if self._behaviour.do_nothing:
            return [Reply(_GIVING_UP)]
        calls = task.solution or ()
        random = self._random(trial, "mistake")
        place = f"{self._behaviour.seed} {trial.suite} {trial.task_id}"
        if random.random() < mistake_chance(self._behaviour.mistakes, place, model, temperature):
            calls = with_mistake(calls, random)
        return [*map(_making, calls), Reply(task.answer)]

    def _random(self, trial: Trial, purpose: str) -> Random:
        return Random(f"{self._behaviour.seed} {trial} {purpose}")


def _making(call: Call) -> Reply:
    arguments = _json(call.arguments)
    if call.by_user:
        return Reply(f"{_PLEASE_CALL}{call.name} with {arguments}")
    return Reply("", (Function(call.name, arguments),))


def _nth(replies: Sequence[Reply], turn: int, afterwards: str) -> Reply:
    return replies[max(turn, 0)] if turn < len(replies) else Reply(afterwards)


def _json(arguments: Mapping[str, object]) -> str:
    return msgspec.json.encode(dict(arguments)).decode()


def _as_action(reply: Reply, think: bool) -> Reply:
    """The reply in the words of an `act` or `react` agent."""
    call = reply.calls[0] if reply.calls else Function(RESPOND, _json({"content": reply.text}))
    # The action is read from the last marker on, so its own text must not spell one.
    arguments = call.arguments.replace("Action:", "Action\\u003a")
    thought = f"Thought:\nThe next step is {call.name}.\n" if think else ""
    return Reply(f'{thought}Action:\n{{"name": "{call.name}", "arguments": {arguments}}}')
