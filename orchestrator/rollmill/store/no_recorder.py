"""In place of the recorder, for trials that leave nothing behind."""

from rollmill.spend import Ledger


class NoRecorder:
    failure = workers = None

    def __init__(self) -> None:
        self.ledger = Ledger()

    def _ignore(self, *_: object) -> None:
        pass

    async def _return(self, *_: object) -> None:
        pass

    add_packed = log = _ignore
    add = finish_with_workers = _return

    async def replies_of(self, trial_ids: object) -> dict[str, list[bytes]]:
        return {}
