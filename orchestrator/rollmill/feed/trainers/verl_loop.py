"""The class that verl's `agent_loop_config_path` names."""

import asyncio
from typing import Any

from verl.experimental.agent_loop.agent_loop import AgentLoopBase, AgentLoopOutput
from verl.experimental.agent_loop.tool_parser import ToolParser
from verl.tools.schemas import OpenAIFunctionToolSchema

from rollmill.feed.template import end_text
from rollmill.feed.trainers.common import setting
from rollmill.feed.trainers.verl import Trajectories
from rollmill_envs.protocol import Message

_opened: dict[tuple[str, str], "asyncio.Future[Trajectories]"] = {}


class AgentLoop(AgentLoopBase):  # type: ignore[misc]
    """Its entry in that file has `sweep`, `out` and, under `options`, keywords for `Trajectories` and `Feed`."""

    def __init__(self, *args: Any, sweep: str, out: str, options: Any = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._sweep, self._out, self._options = sweep, out, options or {}

    async def run(self, sampling_params: dict[str, Any], **row: Any) -> Any:
        key = self._sweep, self._out
        if key not in _opened:
            _opened[key] = asyncio.ensure_future(asyncio.to_thread(self._open))
        trajectories = await asyncio.shield(_opened[key])
        # Only the workers of verl's v1 trainer take a list, and they number a prompt's trajectories.
        found = await trajectories.outputs(sampling_params, row, several="session_id" in row)
        outputs = [AgentLoopOutput(**fields) for fields in found]
        return outputs if len(outputs) > 1 else outputs[0]

    def _open(self) -> Trajectories:
        config = self.rollout_config
        options: dict[str, Any] = {"template_options": dict(self.apply_chat_template_kwargs)}
        # verl's default says nothing about the model. Ours reads that format too, and finds the others.
        if (name := setting(config, "multi_turn.format", "hermes")) != "hermes":
            self._parser = ToolParser.get_tool_parser(name, self.tokenizer)
            options |= {"parse": self._parse, "stop_token_ids": self._parser.stop_token_ids}
        return Trajectories(
            self._sweep,
            self.server_manager,
            self.tokenizer,
            out=self._out,
            prompt_length=config.prompt_length,
            response_length=config.response_length,
            engine=config.name,
            rollout_config=config,
            **{**options, **self._options},
        )

    async def _parse(self, ids: list[int], tools: list[dict[str, Any]]) -> Message:
        schemas = [_schema(tool["function"]) for tool in tools]
        content, calls = await self._parser.extract_tool_calls(ids, schemas)
        return {
            "content": content.removesuffix(end_text(self.tokenizer, ids)),
            "tool_calls": [{"function": {"name": call.name, "arguments": call.arguments}} for call in calls],
        }


def _schema(function: dict[str, Any]) -> Any:
    """verl wants one plain type for each parameter, and reads no more than that."""
    properties = {}
    for name, schema in function.get("parameters", {}).get("properties", {}).items():
        kinds = (one.get("type", "object") for one in schema.get("anyOf", [schema]))
        properties[name] = {"type": next((kind for kind in kinds if kind != "null"), "string")}
    own = {"name": function["name"], "description": "", "parameters": {"type": "object", "properties": properties}}
    return OpenAIFunctionToolSchema.model_validate({"type": "function", "function": own})
