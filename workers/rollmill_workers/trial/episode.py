"""The agent loop: one conversation between a model and an environment."""

import time
from typing import Any

from rollmill_envs.protocol import Environment, Message, Observation
from rollmill_workers.models.turn import ToolCall, Turn
from rollmill_workers.rows import Step
from rollmill_workers.trial.faults import FAULTS, draw_fault
from rollmill_workers.trial.journal import checksum
from rollmill_workers.trial.speaker import Speaker
from rollmill_workers.trial.stage import Stage
from rollmill_workers.trial.strategies import RESPOND, RESULT_PREFIX, parse_action, parse_arguments

_ENDINGS = {"overflow": "context_overflow", "length": "output_limit", "refusal": "refusal"}


def assistant_message(turn: Turn) -> Message:
    message: Message = {"role": "assistant", "content": turn.text}
    if turn.calls:
        message["content"] = turn.text or None
        message["tool_calls"] = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in turn.calls
        ]
    if turn.reasoning:
        message["reasoning"] = turn.reasoning
    return message


class Episode:
    __slots__ = (
        "_agent",
        "_chat",
        "_env",
        "_revised",
        "_seen",
        "_stage",
        "_trial_id",
        "error_tools",
        "last_text",
        "messages",
        "model",
        "system",
        "timeline",
        "tool_calls",
        "tool_errors",
        "tool_faults",
    )

    def __init__(self, stage: Stage, trial_id: str, env: Environment, agent: Speaker) -> None:
        self._stage, self._trial_id, self._env, self._agent = stage, trial_id, env, agent
        self._seen = 0
        self._revised: list[Message] | None = None
        self.system: tuple[str, ...] = ()
        self.messages: list[Message] = []
        self.timeline: list[Step] = []
        self.error_tools: tuple[str, ...] = ()
        self.tool_calls = self.tool_errors = self.tool_faults = 0
        self.last_text = ""
        self.model: str | None = None

    async def play(self) -> str:
        """Run to the end, and return the reason for it."""
        stage, markers = self._stage, self._stage.house.markers
        slot = markers.enter(self._trial_id, waits_for_model=True)
        prompt, opening = await self._env.reset()
        markers.leave(slot)
        prompt = stage.prompter.adapt(prompt)
        self.system, self._chat = prompt.system, self._agent.model.chat(prompt)
        for message in opening:
            self._show(message)

        behaviour = stage.cell.behaviour
        for steps_left in range(behaviour.max_steps - 1, -1, -1):
            turn = await self._agent.ask(self._chat, self._seen)
            if turn.finish == "overflow":
                return _ENDINGS[turn.finish]
            self._record(turn)
            if turn.calls:
                if not (steps_left or stage.rules.run_last_calls):
                    break
                if turn.text:
                    self._env.overhear(turn.text)
                stop = await self._run_calls(turn.calls)
            elif turn.finish != "stop" and not stage.rules.answer_cut_replies:
                stop = _ENDINGS[turn.finish]
            elif behaviour.strategy == "tool-calling":
                stop = await self._respond(turn.text)
            else:
                stop = await self._run_action(turn.text)
            if stop:
                return stop
            self._revise()
        return "max_steps"

    def _record(self, turn: Turn) -> None:
        if self._stage.rules.first_call_only:
            del turn.calls[1:]
        self.timeline.append(Step(len(self.messages), round(turn.latency_s, 3), turn.usage.input, turn.usage.output))
        self.messages.append(assistant_message(turn))
        self._chat.add_turn(turn)
        self._seen, self.last_text, self.model = 0, turn.text, turn.model or self.model

    def _show(self, message: Message) -> None:
        self.messages.append(message)
        self._chat.add(message)
        self._seen = checksum(message, self._seen)

    async def _respond(self, text: str) -> str | None:
        markers = self._stage.house.markers
        slot = markers.enter(self._trial_id, waits_for_model=True)
        answer = await self._env.respond(text)
        markers.leave(slot)
        if answer.text is not None:
            self._show({"role": "user", "content": answer.text})
        return answer.stop

    async def _run_calls(self, calls: list[ToolCall]) -> str | None:
        rules = self._stage.rules
        if rules.preempting_tools:
            calls = [call for call in calls if call.name in rules.preempting_tools][:1] or calls
        for call in calls:
            arguments = parse_arguments(call.arguments)
            if arguments is not None:
                result = await self._call(call.name, arguments)
            elif rules.bad_arguments_end_trial:
                return "bad_arguments"
            else:
                result = self._count(call.name, self._env.reject(call.name, call.arguments))
            message = {"role": "tool", "tool_call_id": call.id, "content": result.text or ""}
            if rules.name_tool_messages:
                message["name"] = call.name
            self._show(message)
            if result.stop:
                return result.stop
        return None

    async def _run_action(self, reply: str) -> str | None:
        action = parse_action(reply)
        if action and action[0] == RESPOND:
            self.last_text = action[1]["content"]
            return await self._respond(self.last_text)
        if action:
            result = await self._call(*action)
        elif self._stage.rules.bad_arguments_end_trial:
            return "bad_arguments"
        else:
            result = self._count("action", self._env.reject("the action", reply))
        self._show({"role": "user", "content": f"{RESULT_PREFIX}{result.text or ''}"})
        return result.stop

    async def _call(self, name: str, arguments: dict[str, Any]) -> Observation:
        faults, house = self._stage.cell.faults, self._stage.house
        fault = draw_fault(faults, self._agent.caller.seed, self.tool_calls) if faults else None
        if fault and fault != "timeout":
            return self._count(name, FAULTS[fault], fault)
        await house.admission.enter(self._trial_id)
        started = house.in_tools[self._trial_id] = time.monotonic()
        slot = house.markers.enter(self._trial_id)
        try:
            result = await self._env.call(name, arguments)
        finally:
            house.markers.leave(slot)
            del house.in_tools[self._trial_id]
        if fault and not result.stop:
            return self._count(name, FAULTS[fault], fault)
        return self._count(name, result, seconds=round(time.monotonic() - started, 3) or None)

    def _count(
        self, name: str, result: Observation, fault: str | None = None, seconds: float | None = None
    ) -> Observation:
        """Note a tool's result, which is about to become the next message."""
        self.tool_calls += 1
        self.tool_faults += fault is not None
        if result.error or seconds:
            self.timeline.append(Step(len(self.messages), seconds, error=result.error, fault=fault))
        if result.error or self.error_tools:
            self.tool_errors += result.error
            self.error_tools = tuple(tool for tool in self.error_tools if tool != name) + (name,) * result.error
        return result

    def _revise(self) -> None:
        """The model sees the environment's rewriting of the history; the transcript keeps what was first shown."""
        shown = self.messages if self._revised is None else self._revised + self.messages[len(self._revised) :]
        revised = self._env.revise(shown)
        if revised is not None:
            for index, (old, new) in enumerate(zip(shown, revised, strict=True)):
                if new is not old:
                    self._chat.replace(index, new)
            self._revised = list(revised)
