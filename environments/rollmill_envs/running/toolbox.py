"""A set of tools with the prompt that offers them."""

from collections.abc import Sequence
from typing import Any

from rollmill_envs.blocking import escaped
from rollmill_envs.errors import InfrastructureError
from rollmill_envs.hints import refuse_duplicates
from rollmill_envs.protocol import Observation, Prompt
from rollmill_envs.running.failures import error_text, is_outage
from rollmill_envs.state.snapshot import Snapshot
from rollmill_envs.tools import Tool, result_text


class Toolbox:
    __slots__ = ("prompt", "tools")

    def __init__(self, system: str, tools: Sequence[Tool]) -> None:
        refuse_duplicates((tool.name for tool in tools), "The tool name")
        self.tools = {tool.name: tool for tool in tools}
        self.prompt = Prompt((system,) if system else (), tuple(tool.schema for tool in tools))

    async def call(self, db: Snapshot, name: str, arguments: dict[str, Any], timeout: float) -> Observation:
        tool = self.tools.get(name)
        if tool is None:
            return unknown_tool(name)
        try:
            # Pacer.call, unrolled: a frame less for every call and for every waiting trial.
            result = tool.pacer.start(tool.bind(db, arguments), timeout)
            while hasattr(result, "__await__"):
                result = await result
        except SystemExit as error:
            raise escaped(name, error) from error
        except InfrastructureError:
            raise
        except Exception as error:
            if is_outage(error):
                raise InfrastructureError(f"The tool {name} failed with {type(error).__name__}: {error}") from error
            observation = Observation(error_text(error), error=True)
        else:
            observation = result if type(result) is Observation else Observation(result_text(result))
        db.settle()
        return observation


def unknown_tool(name: str) -> Observation:
    return Observation(f"Error: there is no tool named {name!r}.", error=True)
