"""rollmill runs tool-using agents against stateful environments and grades the state they leave.

Names load on first use: suite files import this package on every worker, and must not pay for the orchestrator.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rollmill.api import IncompleteRunWarning as IncompleteRunWarning
    from rollmill.api import open as open
    from rollmill.api import run as run
    from rollmill.api import run_async as run_async
    from rollmill.feed.api import Feed as Feed
    from rollmill.feed.errors import FeedError as FeedError
    from rollmill.feed.errors import NoSignalError as NoSignalError
    from rollmill.feed.groups import Group as Group
    from rollmill.feed.groups import read_sequences as read_sequences
    from rollmill.feed.samplers import SignalSampler as SignalSampler
    from rollmill.feed.token_policy import Sample as Sample
    from rollmill.feed.token_policy import TokenPolicy as TokenPolicy
    from rollmill.feed.token_policy import TokenRequest as TokenRequest
    from rollmill.results import Run as Run
    from rollmill.sweep.spec import Sweep as Sweep
    from rollmill_envs.checks import check as check
    from rollmill_envs.disk.folder import Folder as Folder
    from rollmill_envs.disk.sqlite import Sqlite as Sqlite
    from rollmill_envs.errors import ImageError as ImageError
    from rollmill_envs.errors import InfrastructureError as InfrastructureError
    from rollmill_envs.errors import InputError as InputError
    from rollmill_envs.errors import ToolError as ToolError
    from rollmill_envs.errors import UnusableReply as UnusableReply
    from rollmill_envs.grade import CheckResult as CheckResult
    from rollmill_envs.grade import Grade as Grade
    from rollmill_envs.images import Image as Image
    from rollmill_envs.protocol import BaseSuite as BaseSuite
    from rollmill_envs.protocol import Ending as Ending
    from rollmill_envs.protocol import Environment as Environment
    from rollmill_envs.protocol import Observation as Observation
    from rollmill_envs.protocol import Prompt as Prompt
    from rollmill_envs.protocol import Rules as Rules
    from rollmill_envs.protocol import SuiteInfo as SuiteInfo
    from rollmill_envs.protocol import TaskInfo as TaskInfo
    from rollmill_envs.protocol import TrialContext as TrialContext
    from rollmill_envs.protocol import call as call
    from rollmill_envs.sandbox.bash import bash as bash
    from rollmill_envs.sandbox.settings import Sandbox as Sandbox
    from rollmill_envs.suite import Suite as Suite
    from rollmill_envs.task import GeneratedTasks as GeneratedTasks
    from rollmill_envs.task import Task as Task
    from rollmill_envs.tools import Tool as Tool
    from rollmill_workers.trial.api import Trial as Trial
    from rollmill_workers.trial.crashes import ContextOverflow as ContextOverflow

_EXPORTS = {
    "rollmill.api": ["IncompleteRunWarning", "open", "run", "run_async"],
    "rollmill.feed.api": ["Feed"],
    "rollmill.feed.errors": ["FeedError", "NoSignalError"],
    "rollmill.feed.groups": ["Group", "read_sequences"],
    "rollmill.feed.samplers": ["SignalSampler"],
    "rollmill.feed.token_policy": ["Sample", "TokenPolicy", "TokenRequest"],
    "rollmill.results": ["Run"],
    "rollmill.sweep.spec": ["Sweep"],
    "rollmill_envs.checks": ["check"],
    "rollmill_envs.disk.folder": ["Folder"],
    "rollmill_envs.disk.sqlite": ["Sqlite"],
    "rollmill_envs.errors": ["ImageError", "InfrastructureError", "InputError", "ToolError", "UnusableReply"],
    "rollmill_envs.grade": ["CheckResult", "Grade"],
    "rollmill_envs.images": ["Image"],
    "rollmill_envs.protocol": [
        "BaseSuite",
        "Ending",
        "Environment",
        "Observation",
        "Prompt",
        "Rules",
        "SuiteInfo",
        "TaskInfo",
        "TrialContext",
        "call",
    ],
    "rollmill_envs.sandbox.bash": ["bash"],
    "rollmill_envs.sandbox.settings": ["Sandbox"],
    "rollmill_envs.suite": ["Suite"],
    "rollmill_envs.task": ["GeneratedTasks", "Task"],
    "rollmill_envs.tools": ["Tool"],
    "rollmill_workers.trial.api": ["Trial"],
    "rollmill_workers.trial.crashes": ["ContextOverflow"],
}
_MODULE_OF = {name: module for module, names in _EXPORTS.items() for name in names}

if not TYPE_CHECKING:  # Hidden from type checkers, so that they still catch a mistyped name.
    __all__ = sorted(_MODULE_OF.keys() - {"open"})  # A star import must not hide the built-in `open`.

    def __getattr__(name: str) -> Any:
        if name not in _MODULE_OF:
            raise AttributeError(f"module 'rollmill' has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(_MODULE_OF[name]), name)
        return value

    def __dir__() -> list[str]:
        return sorted({*globals(), *_MODULE_OF})
