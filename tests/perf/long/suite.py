"""loop8's suite with long results. Given a folder to `park` in, the last tool waits until that has a file `go`."""

from pathlib import Path

from tests.perf.long import text
from tests.perf.loop8.suite import SOLVED, suite_with
from tests.perf.scale.suite import Lot


def suite(park: Path | None = None):
    def amend(db, order_id: str, quantity: int, note: str) -> str:
        return text.amend(db["orders"], order_id, quantity, note)

    async def amend_and_park(db, order_id: str, quantity: int, note: str) -> str:
        result = amend(db, order_id, quantity, note)
        if text.is_last(quantity) and note != SOLVED:
            await Lot.park(park)
        return result

    return suite_with(amend_and_park if park else amend)
