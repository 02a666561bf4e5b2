"""Recorded conversations, by task and repeat."""

import gzip
import zlib
from collections import defaultdict
from pathlib import Path

import msgspec

from rollmill.simulator.request import BadRequest, ChatMessage, Reply, Trial
from rollmill_envs.errors import InputError


class _Conversation(msgspec.Struct):
    messages: list[ChatMessage]
    task_id: str | int | None = None
    task_index: int | None = None
    trial: int = 0


class Recordings:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._by_task: dict[str, list[_Conversation]] = defaultdict(list)
        for conversation in sorted(_read(path), key=lambda conversation: conversation.trial):
            task_id = conversation.task_index if conversation.task_id is None else conversation.task_id
            self._by_task[str(task_id)].append(conversation)

    def replies(self, trial: Trial) -> list[Reply]:
        """What the trial's role said. Repeats past the last recording start again from the first."""
        recorded = self._by_task.get(trial.task_id)
        if not recorded:
            raise BadRequest(f"{self._path.name} has no conversation for task {trial.task_id!r}.")
        speaker = "assistant" if trial.role == "agent" else "user"
        return [message.reply for message in recorded[trial.repeat % len(recorded)].messages if message.role == speaker]


def _read(path: Path) -> list[_Conversation]:
    try:
        with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8-sig") as file:
            lines = list(file)
    except (OSError, EOFError, zlib.error, UnicodeError) as error:
        raise InputError(f"{path}: cannot read these recordings as UTF-8 JSON lines: {error}") from None
    conversations = []
    for number, line in enumerate(lines, 1):
        if line.isspace():
            continue
        try:
            conversation = msgspec.json.decode(line, type=_Conversation)
            if conversation.task_id is None and conversation.task_index is None:
                raise msgspec.ValidationError("no task is named")
        except (msgspec.DecodeError, RecursionError) as error:
            raise InputError(
                f"{path}, line {number}: {error}. Each line is an object with `task_id` (or `task_index`), "
                "`trial` and `messages` in OpenAI chat form."
            ) from None
        conversations.append(conversation)
    if not conversations:
        raise InputError(f"{path}: there is no conversation in it.")
    return conversations
