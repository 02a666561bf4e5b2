"""`feed/rewinds.json`: where a feed went back to an earlier version, which its immutable rows cannot say."""

import msgspec

from rollmill.store.folder import Folder
from rollmill_envs.errors import InputError

_NAME = "feed/rewinds.json"


class Rewind(msgspec.Struct):
    """Rows with a later `policy_version` and an earlier `repeat` are of weights that were discarded."""

    version: int
    repeat: int


def read_rewinds(folder: Folder) -> list[Rewind]:
    try:
        return msgspec.json.decode(folder.read(_NAME), type=list[Rewind])
    except FileNotFoundError:
        return []
    except msgspec.DecodeError as error:
        raise InputError(f"{_NAME} in {folder.location} is damaged ({error}). Remove it to count all rows.") from error


def add_rewinds(folder: Folder, new: list[Rewind]) -> None:
    rewinds = read_rewinds(folder)
    for rewind in new:  # It covers all earlier ones to its version or above.
        rewinds = [*(earlier for earlier in rewinds if earlier.version < rewind.version), rewind]
    folder.publish(_NAME, msgspec.json.encode(rewinds))
