"""`Trial`: all that an agent function is handed."""

from base64 import b32encode
from collections.abc import Coroutine, Mapping
from copy import deepcopy
from random import Random
from typing import Any

from rollmill_envs.content import with_urls
from rollmill_envs.errors import InfrastructureError
from rollmill_envs.protocol import Message
from rollmill_workers.models.turn import ToolCall
from rollmill_workers.models.wire.codec import encode
from rollmill_workers.trial.agent_model import AgentModel, ReplyCall
from rollmill_workers.trial.episode import Episode
from rollmill_workers.trial.events import AGENT, NONE, Action, ModelCall, digest_of
from rollmill_workers.trial.setup import TrialGateway


class Trial:
    """One attempt at one task. Once the episode is over, a further call cancels the agent.

    Attributes:
        messages: The system and opening messages, in OpenAI chat form. They are this trial's own.
        tools: The tools' schemas, in OpenAI form. The list is this trial's own; deep-copy a schema to change it.
        model: The arm's model. `max_steps` counts its calls.
    """

    __slots__ = ("_episode", "_models", "_rng", "messages", "model", "tools")

    def __init__(self, episode: Episode) -> None:
        self._episode = episode
        self._rng: Random | None = None
        self._models: _Models | None = None
        self.messages: list[Message] = [{"role": "system", "content": text} for text in episode.system]
        self.messages += [
            dict(m) if len(m) == 2 and type(m["content"]) is str else deepcopy(with_urls(m)) for m in episode.opening
        ]
        self.tools: list[Mapping[str, Any]] = list(episode.tools.schemas)
        self.model = AgentModel(episode, AGENT)

    @property
    def models(self) -> Mapping[str, AgentModel]:
        """The further models that the arm names under `agent.models`."""
        if self._models is None:
            self._models = _Models(self._episode)
        return self._models

    @property
    def gateway(self) -> TrialGateway:
        """`model` and the tools behind HTTP, for a framework: it has `base_url`, `api_key`, `mcp_url` and `model`."""
        episode = self._episode
        if episode.gateway is None:
            if episode.end or episode.error or not episode.setup.open_gateway:
                raise InfrastructureError("The gateway is open only while a worker plays the episode.")
            episode.gateway = episode.setup.open_gateway(self, episode)
        return episode.gateway

    @property
    def rng(self) -> Random:
        """Random numbers that are the same whenever this trial is replayed, and not those that its tools draw."""
        if self._rng is None:
            self._rng = Random(f"agent {self._episode.lease.seed}")
        return self._rng

    @property
    def formats(self) -> Mapping[str, str]:
        """The benchmark's own instructions for writing actions as text, under `act` and `react`, if it has any."""
        return dict(self._episode.setup.suite.info.strategies)

    def call(self, call: Mapping[str, Any], *, reply: Message | None = None) -> Coroutine[Any, Any, Message]:
        """Await this to run a tool. It gives the message that holds its result.

        Args:
            call: One of a reply's `tool_calls`, or `{"name": ..., "arguments": {...}}`.
            reply: The reply in which the model wrote this call as text. The result is then a user message.
        """
        action = self._action(call, reply)
        if action.call_id and (first := self._preempting(action)):
            return _not_run(action.call_id, first)
        return self._episode.act(action)  # type: ignore[return-value]  # only words can go unanswered

    def _action(self, call: Mapping[str, Any], reply: Message | None) -> Action:
        if not isinstance(call, Mapping) or not isinstance((function := call.get("function", call)).get("name"), str):
            raise TypeError('call takes one of a reply\'s tool_calls, or {"name": ..., "arguments": {...}}.')
        name, arguments = function["name"], function.get("arguments", "{}")
        text = arguments if isinstance(arguments, str) else encode(arguments).decode()
        if reply is not None:
            return Action(name, text, None, self._position_of(reply))
        if self._episode.gateway and (found := self._episode.gateway.call_behind(name, text)):
            return Action(name, found[1].arguments, found[1].id, found[0])
        if not call.get("id"):
            return Action(name, text, self._new_id(name, text), NONE)
        made = ToolCall(str(call["id"]), name, text)
        return Action(name, text, made.id, self._reply_making(made, call.position if type(call) is ReplyCall else NONE))

    def _new_id(self, name: str, arguments: str) -> str:
        """From the call and how often it has been made, which do not depend on how far other branches have come."""
        call = digest_of([name, arguments])
        before = self._episode.record.count_request(call)
        return "a" + b32encode(digest_of(before, call).to_bytes(8)[:5]).decode().lower()

    async def respond(self, text: str | None, *, reply: Message | None = None) -> Message | None:
        """Say something to the user. Return their answer, or None if the episode is over.

        Args:
            reply: The reply in which the model wrote these words as an action.
        """
        if not isinstance(text, str | None):
            raise TypeError(f"respond takes the words to say, such as reply['content'], not {type(text)}.")
        episode, words = self._episode, text or ""
        position = episode.record.reply_saying(words) if reply is None else self._position_of(reply)
        return await episode.act(Action(None, words, None, position))

    def _position_of(self, reply: Message) -> int:
        position = self._episode.record.known.get(digest_of(reply), NONE)
        if position == NONE:
            raise ValueError("`reply` must be what a model gave in this trial, unchanged.")
        return position

    def _reply_making(self, call: ToolCall, claimed: int) -> int:
        """A copy of a call has lost its reply. If that could be any of several with other words, none was said."""
        events = self._episode.record.events
        turn = self._episode.turn_at(claimed) if claimed < len(events) else None
        if turn and call in turn.calls:
            return claimed
        texts = {
            position: event.turn.text
            for position, event in enumerate(events)
            if type(event) is ModelCall and event.request and event.turn and call in event.turn.calls
        }
        return max(texts) if len(set(texts.values())) == 1 else NONE

    def _preempting(self, action: Action) -> str | None:
        """The tool that the benchmark runs instead of the other calls in the same reply."""
        names = self._episode.setup.suite.info.rules.preempting_tools
        turn = self._episode.turn_at(action.reply) if names else None
        first = next((call for call in turn.calls if call.name in names), None) if turn else None
        return first.name if first and first.id != action.call_id else None


async def _not_run(call_id: str, instead: str) -> Message:
    return {"role": "tool", "tool_call_id": call_id, "content": f"Not run, since {instead} was called too."}


class _Models(dict[str, AgentModel]):
    def __init__(self, episode: Episode) -> None:
        roles = (role for role in episode.setup.samplers if role.startswith(f"{AGENT}."))
        super().__init__({role.partition(".")[2]: AgentModel(episode, role) for role in roles})

    def __missing__(self, name: str) -> AgentModel:
        raise InfrastructureError(
            f"The arm has no model {name!r}. Add it, as in `agent: {{models: {{{name}: MODEL}}}}`."
        )
