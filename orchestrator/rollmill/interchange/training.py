"""Training data from a run: passing conversations, and pairs of a pass and a failure. One JSON object a line."""

import asyncio
import zlib
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import Any

import msgspec

from rollmill.feed.permission import require_trainable
from rollmill.interchange.common import Trial, json_lines, messages_of
from rollmill.store.manifest import CellRecord, Manifest
from rollmill.sweep.load import load_sweep, stored_sweep
from rollmill.sweep.planner import UNSERVED_URL, make_plan
from rollmill.sweep.suites import SUITE_OBJECT
from rollmill_envs.digest import digest
from rollmill_envs.errors import InputError
from rollmill_envs.protocol import BaseSuite, Message
from rollmill_envs.references import map_texts
from rollmill_envs.secret_filter import hide
from rollmill_tasks.loader import BUILT_IN
from rollmill_workers.models.wire.codec import encode
from rollmill_workers.trial.offline import offered_tools

TRAINING_FORMATS = ("sft", "preference")
_ALLOW = "--allow-test-split"
_CACHED_TASKS = 1024
_BESIDE_THE_TOOLS = ("grader", "code", "options", "agent", "tools", "generator")
"""Parts of a suite's identity that may change while the schemas stay. The last two are format 1's digests of code."""


class TrainingData:
    """Rows do not hold tool schemas, so those come from the suites, which must not have changed since the run."""

    def __init__(self, manifest: Manifest, cells: Sequence[CellRecord], allow_test_split: bool) -> None:
        for cell in cells:
            require_trainable(cell.suite, cell.training, allow_test_split, _ALLOW)
        self._suites = _planned_suites(manifest, cells) if manifest.sweep else _named_suites(cells)
        for (name, _), suite in self._suites.items():
            require_trainable(name, suite.info.training, allow_test_split, _ALLOW)
        self._tools_in_text = {
            (cell.suite, cell.arm) for cell in cells if cell.settings.get("agent.strategy") in ("act", "react")
        }
        self._tools = lru_cache(_CACHED_TASKS)(self._read_tools)
        self.written = 0

    def sft(self, trials: Iterable[Trial]) -> Iterator[str]:
        """A conversation that a task has had word for word is written once."""
        seen = set()
        for trial in trials:
            if trial["passed"] and (messages := _conversation(trial)):
                key = digest([trial["suite"], trial["task_id"], _without_ids(messages)])
                if key not in seen:
                    seen.add(key)
                    yield from self._line({"messages": messages}, trial, trial_id=trial["trial_id"])

    def preference(self, trials: Iterable[Trial]) -> Iterator[str]:
        """Each trial is in one pair at most, with another of its task and arm."""
        unpaired: dict[tuple[str, str, str, bool], deque[tuple[str, bytes]]] = defaultdict(deque)
        for trial in trials:
            if not (messages := _conversation(trial)):
                continue
            task = trial["suite"], trial["arm"], trial["task_id"]
            if not (others := unpaired.get((*task, not trial["passed"]))):
                unpaired[*task, trial["passed"]].append((trial["trial_id"], _packed(messages)))
                continue
            other_id, packed = others.popleft()
            pair = [(trial["trial_id"], messages), (other_id, _unpacked(packed))]
            (chosen_id, chosen), (rejected_id, rejected) = pair if trial["passed"] else reversed(pair)
            if shared := _prompt_length(chosen, rejected):
                record = {"prompt": chosen[:shared], "chosen": chosen[shared:], "rejected": rejected[shared:]}
                yield from self._line(record, trial, chosen_trial_id=chosen_id, rejected_trial_id=rejected_id)

    def _line(self, record: dict[str, Any], trial: Trial, **ids: str) -> Iterator[str]:
        self.written += 1
        tools = self._tools(trial["suite"], trial["arm"], trial["task_id"])
        origin = {name: trial[name] for name in ("suite", "task_id", "arm", "simulated")}
        return json_lines([record | {"tools": tools} | origin | ids])

    def _read_tools(self, suite: str, arm: str, task_id: str) -> list[dict[str, Any]]:
        if (suite, arm) in self._tools_in_text:
            return []
        tools = asyncio.run(offered_tools(self._suites[suite, arm], task_id))
        return [map_texts(tool, hide) for tool in msgspec.json.decode(encode(tools))]


def _planned_suites(manifest: Manifest, cells: Sequence[CellRecord]) -> dict[tuple[str, str], BaseSuite]:
    if any(entry["use"] == SUITE_OBJECT for entry in manifest.sweep["suites"]):
        raise InputError("this run's suite was a Python object, so its tools cannot be found. Run it from a file.")
    plan = make_plan(stored_sweep(manifest), UNSERVED_URL, with_keys=False)
    suites = {}
    for cell in cells:
        alike = [
            selection.suite
            for now, selection in zip(plan.manifest.cells, plan.selections, strict=True)
            if now.suite == cell.suite and _posing(now) == _posing(cell)
        ]
        if not alike:
            raise InputError(f"{cell.suite} has changed since this run, so its tools may not be those that were used.")
        suites[cell.suite, cell.arm] = alike[0]
    return suites


def _named_suites(cells: Sequence[CellRecord]) -> dict[tuple[str, str], BaseSuite]:
    """An imported run has only its suites' names."""
    suites = {}
    for cell in cells:
        name = cell.suite.partition(":")[0]
        if name == "thinkingbox":  # known without a checkout
            require_trainable(cell.suite, "evaluation_only", False, _ALLOW)
        if name not in BUILT_IN:
            raise InputError(f"{cell.suite} is not a built-in suite, so the tools of its imported trials are unknown.")
        sweep = load_sweep({"suites": [{"use": cell.suite}], "agent": {"model": "any"}})
        suites[cell.suite, cell.arm] = make_plan(sweep, UNSERVED_URL, with_keys=False).selections[0].suite
    return suites


def _posing(cell: CellRecord) -> dict[str, str]:
    return {part: value for part, value in cell.suite_identity.items() if part not in _BESIDE_THE_TOOLS}


def _conversation(trial: Trial) -> list[Message]:
    """Up to the agent's last turn: there is nothing to learn after it."""
    messages = messages_of(trial)
    while messages and messages[-1].get("role") != "assistant":
        messages.pop()
    return [{**message, "content": message.get("content") or ""} for message in messages]


def _prompt_length(chosen: list[Message], rejected: list[Message]) -> int:
    """How many messages come before the first in which the two differ; 0 if that makes no pair."""
    pairs = enumerate(zip(_without_ids(chosen), _without_ids(rejected), strict=False))
    shared = next((position for position, (one, other) in pairs if one != other), 0)
    # Call ids differ between trials, so the prompt must not end between a call and its results.
    while shared and "tool" in (chosen[shared]["role"], rejected[shared]["role"]):
        shared -= 1
    return shared


def _without_ids(messages: list[Message]) -> list[str]:
    return [
        digest([one["role"], one["content"], [call.get("function") for call in one.get("tool_calls") or ()]])
        for one in messages
    ]


def _packed(messages: list[Message]) -> bytes:
    return zlib.compress(msgspec.json.encode(messages), 1)


def _unpacked(packed: bytes) -> list[Message]:
    return msgspec.json.decode(zlib.decompress(packed), type=list[Message])
