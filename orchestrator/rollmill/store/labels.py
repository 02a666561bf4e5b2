"""`labels.json`: where the current sweep says something else of a task than its immutable rows do."""

import msgspec

from rollmill.store.folder import Folder, read_json

NAME = "labels.json"


class TaskLabels(msgspec.Struct):
    """Replaces these columns in every row of one task in one arm."""

    suite: str
    stored_arm: str
    task_id: str
    domain: str | None = None
    group: str | None = None
    task_hash: str | None = None
    dropped: bool = False
    """The sweep no longer selects the task, so its rows count nowhere."""
    metadata: dict[str, str] | None = None


def read_labels(folder: Folder) -> list[TaskLabels]:
    return read_json(folder, NAME, list[TaskLabels], ": `rollmill resume` writes it again") or []


def write_labels(folder: Folder, labels: list[TaskLabels]) -> None:
    if labels:
        folder.publish(NAME, msgspec.json.encode(labels))
    else:
        folder.remove(NAME)
