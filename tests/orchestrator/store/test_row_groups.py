import json

from msgspec.structs import replace

from rollmill.store import shards
from tests.support.synthetic_runs import row


def test_a_large_grade_ends_a_row_group(monkeypatch):
    monkeypatch.setattr(shards, "_ROW_GROUP_BYTES", 100_000)
    large = replace(row("a", 0, 0, False), grade=json.dumps({"got": "x" * 100_000}).encode())
    assert [len(group) for group in shards.row_groups([large] * 3, "trials")] == [1, 1, 1]
