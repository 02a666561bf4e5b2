"""The class that verl's `agent_loop_config_path` names."""

import asyncio
from typing import Any

from verl.experimental.agent_loop.agent_loop import AgentLoopBase, AgentLoopOutput

from rollmill.feed.trainers.verl import Trajectories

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
        return AgentLoopOutput(**await trajectories.run(sampling_params, row))

    def _open(self) -> Trajectories:
        return Trajectories(
            self._sweep,
            self.server_manager,
            self.tokenizer,
            out=self._out,
            prompt_length=self.rollout_config.prompt_length,
            response_length=self.rollout_config.response_length,
            engine=self.rollout_config.name,
            template_options=dict(self.apply_chat_template_kwargs),
            **self._options,
        )
