"""A circuit breaker for one cell, so that a run does not pay for trials of which nearly all end in an error."""

from collections import deque

WINDOW = 100
_FEW_SCORED = 5


class CircuitBreaker:
    """Errors tend to end sooner or later than other trials, and so come in runs. A run of them only starts a test:
    the next `WINDOW` trials to begin, which are a fair sample however they end."""

    def __init__(self) -> None:
        self.retries = 0
        """Trials that erred in an earlier process. They come first, and must not stop each resume at the same place."""
        self._recent: deque[bool] = deque(maxlen=WINDOW)
        self._tested: set[str] | None = None
        self._scored = 0

    @property
    def is_open(self) -> bool:
        """No further trial may begin, unless those under way close it again."""
        return self._tested is not None and len(self._tested) >= WINDOW

    def began(self, trial_id: str) -> None:
        if self._tested is not None:
            self._tested.add(trial_id)

    def withdrawn(self, trial_id: str) -> None:
        """It did not begin after all, so another takes its place in the test."""
        if self._tested is not None:
            self._tested.discard(trial_id)

    def ended(self, trial_id: str, scored: bool) -> None:
        if self._tested is not None:
            self._scored += scored and trial_id in self._tested
            if self._scored > _FEW_SCORED:
                self._tested = None
        elif self.retries:
            self.retries -= 1
        else:
            self._recent.append(scored)
            if not scored and len(self._recent) == WINDOW and sum(self._recent) <= _FEW_SCORED:
                self._tested, self._scored = set(), 0
                self._recent.clear()
