"""When a failed call is tried again, and on which replica. No I/O, and the caller gives the time."""

import random

from rollmill_workers.models.turn import CallError, Remedy

_FIRST_BACKOFF_S = 0.1
_LONGEST_BACKOFF_S = 30.0
_LONGEST_REDIAL_S = 2.0
_REFUSED_FOR_S = 1800.0
_UNREACHABLE_FOR_S = 120.0
_FIRST_REST_S = 1.0
_LONGEST_REST_S = 60.0

_random = random.Random()  # not the module's own, which a suite may have seeded for its trials


class OutageError(CallError):
    """Trying again might have helped, and did not."""


class MissingPolicy(OutageError):
    """The name or the server that a trainer gave its feed is refused. It can mend that, so the feed lives on."""


class Retries:
    """One call's failures. Refusals and failed connections say nothing about the call, so only time bounds them."""

    def __init__(self, max_attempts: int) -> None:
        self._max_attempts = max_attempts
        self._attempts = self._refusals = self._redials = 0
        self._refused_s = self._unreachable_s = 0.0

    def delay(self, error: CallError, attempt_s: float) -> float:
        """Seconds to wait before the next attempt. Raises CallError if there is to be none."""
        if error.remedy is Remedy.SLOW_DOWN:
            self._refusals += 1
            delay = _backoff(self._refusals, error.retry_after, _LONGEST_BACKOFF_S)
            self._refused_s += delay
            given_up = self._refused_s > _REFUSED_FOR_S and f"refused {self._refusals} times"
        elif error.remedy is not Remedy.RETRY:
            raise error
        elif error.unreachable:
            self._redials += 1
            delay = _backoff(self._redials, None, _LONGEST_REDIAL_S)
            self._unreachable_s += attempt_s + delay
            given_up = self._unreachable_s > _UNREACHABLE_FOR_S and f"tried for {self._unreachable_s:.0f} s"
        else:
            self._attempts += 1
            delay = _backoff(self._attempts, error.retry_after, _LONGEST_BACKOFF_S)
            given_up = self._attempts >= self._max_attempts and f"attempt {self._attempts} of {self._max_attempts}"
        if given_up:
            raise OutageError(f"{error} ({given_up})", Remedy.FAIL_ATTEMPT)
        return delay


def _backoff(failures: int, asked_s: float | None, longest_s: float) -> float:
    """Never less than the server asked for, and spread out so that calls that failed together return apart."""
    own = min(_FIRST_BACKOFF_S * 2 ** min(failures - 1, 20), longest_s) * _random.uniform(0.5, 1)
    return max(own, (asked_s or 0) * _random.uniform(1, 1.2))


class Replicas:
    """A trial stays on its replica, for the prefix cache. One that fails gets no new trials for a while."""

    def __init__(self, count: int) -> None:
        self.in_flight = [0] * count
        self._rest_s = [0.0] * count
        self._rests_until = [0.0] * count
        self._last = _random.randrange(count)

    def choose(self, now: float) -> int:
        """The least busy one that is not resting, taking equals in turn; else the one whose rest ends first."""
        count = len(self.in_flight)
        in_turn = (index % count for index in range(self._last + 1, self._last + 1 + count))
        self._last = min(in_turn, key=lambda index: (max(now, self._rests_until[index]), self.in_flight[index]))
        return self._last

    def failed(self, index: int, now: float) -> None:
        if now >= self._rests_until[index]:
            self._rest_s[index] = min(max(_FIRST_REST_S, 2 * self._rest_s[index]), _LONGEST_REST_S)
        self._rests_until[index] = now + self._rest_s[index]

    def replied(self, index: int) -> None:
        self._rest_s[index] = self._rests_until[index] = 0.0
