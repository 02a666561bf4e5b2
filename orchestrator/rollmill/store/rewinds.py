"""`feed/rewinds.json`: where a feed went back to an earlier version, which its immutable rows cannot say."""

import msgspec

from rollmill.store.folder import Folder, read_json

_NAME = "feed/rewinds.json"


class Rewind(msgspec.Struct):
    """Rows with a later `policy_version` and an earlier `repeat` are of weights that were discarded."""

    version: int
    repeat: int


def read_rewinds(folder: Folder) -> list[Rewind]:
    return read_json(folder, _NAME, list[Rewind], ". Remove it to count all rows.") or []


def add_rewinds(folder: Folder, new: list[Rewind]) -> None:
    rewinds = read_rewinds(folder)
    for rewind in new:  # It covers all earlier ones to its version or above.
        rewinds = [*(earlier for earlier in rewinds if earlier.version < rewind.version), rewind]
    folder.publish(_NAME, msgspec.json.encode(rewinds))
