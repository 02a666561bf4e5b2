"""A run's spending on disk: the total in `spend.json`, and its reported part in a second file once they differ."""

import math

from rollmill.spend import Spend
from rollmill.store.folder import Folder
from rollmill_envs.errors import InputError

TOTAL, REPORTED = "spend.json", "spend-reported.json"


def read_spend(folder: Folder) -> Spend:
    total, reported = _read(folder, TOTAL) or 0.0, _read(folder, REPORTED)
    return Spend(total, total if reported is None else min(total, reported))


def _read(folder: Folder, name: str) -> float | None:
    try:
        usd = float(folder.read(name))
    except FileNotFoundError:
        return None
    except ValueError:
        usd = math.nan
    if not 0 <= usd < math.inf:
        raise InputError(
            f"{name} in {folder.location} is damaged: write in it the USD spent so far, such as 12.5, or delete it"
        )
    return usd


class SpendWriter:
    def __init__(self, folder: Folder) -> None:
        self._folder, self._reported_usd = folder, _read(folder, REPORTED)

    def write(self, spend: Spend) -> None:
        # The reported part first, so that a crash in between passes nothing off as reported.
        if (spend.unreported_usd or self._reported_usd is not None) and spend.reported_usd != self._reported_usd:
            self._folder.publish(REPORTED, repr(spend.reported_usd).encode())
            self._reported_usd = spend.reported_usd
        self._folder.publish(TOTAL, repr(spend.total_usd).encode())
