import time
from itertools import pairwise
from types import SimpleNamespace

import pytest

from rollmill.spend import Spend
from rollmill.store.folder import LocalFolder
from rollmill.store.recorder import Recorder
from rollmill.store.spend import read_spend


@pytest.mark.parametrize("appendable", [True, False])
async def test_spending_is_written_no_faster_than_allowed_and_money_counts_only_once_written(
    tmp_path, monkeypatch, appendable
):
    class Timed(LocalFolder):
        def publish(self, name, data, *, durable=True):
            written_at.extend([time.monotonic()] * (name == "spend.json"))
            super().publish(name, data, durable=False)

    monkeypatch.setattr("rollmill.spend.WRITE_EVERY_S", 0.1)
    written_at, folder = [], Timed(str(tmp_path))
    folder.appendable = appendable
    recorder = Recorder(folder, SimpleNamespace(confirm=lambda: None), {}, print)
    ledger = recorder.ledger
    while len(written_at) < 3:
        ledger.reported_usd, ledger.reserved_usd = ledger.reported_usd + 1, 5
        await recorder.flush()
        assert ledger.durable_usd == read_spend(folder).total_usd == read_spend(folder).reported_usd + 5
    ledger.reserved_usd = 0
    await recorder.close()
    assert read_spend(folder) == Spend(ledger.reported_usd, ledger.reported_usd)
    assert all(later - at > 0.09 for at, later in pairwise(written_at[:3] if appendable else written_at))
