"""Finds a rate limit that nobody declared, for one model over all workers. No I/O, and the caller gives the time.

1. When more calls are refused than usual, the rate is cut to just under what was accepted.
2. When the same share is refused after a cut as before it, the cut is undone, and that share is usual until the next.
3. Otherwise the rate rises each second, by a step that keeps growing.
"""

import math
from dataclasses import dataclass

from rollmill_workers.quota.messages import Traffic

_ROUND_S = 1.0
"""Providers enforce limits by the second."""
_HOLD_S = 0.9
"""The calls that first met the limit have used up that second's quota, so nothing is granted for this long."""
_TOGETHER_S = 0.05
"""Workers that meet a limit together report within this time."""
_SETTLE_S = 0.6
"""The old rate still causes refusals for this long after a cut."""
_LONGEST_MEAN_S = 20.0
_MANY_CALLS = 10
"""With fewer in a second, one second's count is mostly chance."""
_ALARM = 3
"""So many refusals beyond those that are tolerated are too many."""
_TOLERATED, _TOLERATED_AT_FIRST = 0.015, 0.13
"""Shares of calls, on top of the usual one. Before there is a rate, more: the first cut is the dearest."""
_MOST = 0.6
"""A larger share of refusals is never taken for chance."""
_CUT, _DEEP_CUT = 0.93, 0.75
"""Of the last second's calls. The deep one follows a burst, which may have had two seconds' quota."""
_STEP, _STEP_AFTER_BURST, _STEP_GROWTH = 0.01, 0.03, 1.3
_LOWEST_RATE = 0.1
_IDLE_ROUNDS = 30
"""A rate is dropped after this many rounds that used under half of it."""


@dataclass
class _Calls:
    """Those since some moment."""

    since: float = 0.0
    sent: float = 0
    refused: float = 0

    @property
    def share(self) -> float:
        return self.refused / max(1, self.sent, self.refused)

    def __add__(self, other: "_Calls | Traffic") -> "_Calls":
        return _Calls(self.since, self.sent + other.sent, self.refused + other.refused)

    def like(self, other: "_Calls") -> bool:
        """Their shares of refusals differ by no more than chance allows (a two-proportion z-test)."""
        share = (self + other).share
        variance = share * (1 - share) * (1 / max(1, self.sent) + 1 / max(1, other.sent))
        return share < _MOST and abs(self.share - other.share) <= 2.5 * math.sqrt(variance)


class RateFinder:
    def __init__(self) -> None:
        self.rate: float | None = None
        """Requests a second. None until a limit has been met."""
        self.held_until = -math.inf
        """No worker's share grows before this time."""
        self._usual = 0.0
        """The share of calls that is refused at any rate."""
        self._excess = self._burst = 0.0
        """Running counts (CUSUM) of the refusals beyond the tolerated share, and beyond most calls."""
        self._round = self._since_cut = self._before_cut = _Calls()
        self._safe_rate = 0.0
        """Up to here, a real limit would refuse far fewer calls than it did before the last cut."""
        self._cuts = 0
        """In a row, with the rate never above the safe one between them."""
        self._limit: float | None = None
        """What was accepted before those cuts, if a limit seemed to have been met."""
        self._step = _STEP
        self._idle_rounds = 0

    def observe(self, traffic: Traffic, last_second: float, limit_known: bool, now: float) -> None:
        """`last_second` is how many calls the endpoint accepted in it."""
        if now < self._round.since:
            # Other workers' counts are still coming in. Those that come late may well span two seconds' quota.
            rate = last_second * (_DEEP_CUT if now < self.held_until - _HOLD_S + _TOGETHER_S else 0.5)
            if now < self.held_until and rate > (self.rate or 0):
                self._set(rate, self._step)
            return
        self._count(traffic, now)
        calls, usual = self._since_cut, self._usual
        tolerated = usual + min(usual / 2, 0.12) + (_TOLERATED if self.rate else _TOLERATED_AT_FIRST)
        credit = usual * last_second  # a refusal may be reported later than its call
        self._excess = max(-credit, self._excess + traffic.refused - tolerated * traffic.sent)
        self._burst = max(-credit, self._burst + traffic.refused - max(_MOST, tolerated) * traffic.sent)

        # The commoner refusals are, the longer the runs of them that chance gives.
        common = max(usual, min(0.1, calls.share) if not self.rate and now - calls.since > _ROUND_S else 0)
        measured = calls.sent >= _MANY_CALLS and (not self.rate or now - calls.since >= _ROUND_S - _SETTLE_S)
        burst = self._burst >= _ALARM + 10 * usual
        doubted = self._cuts > 1 or (limit_known and not self.rate)
        if burst or (measured and self._excess >= _ALARM * (2 if doubted else 1) + 50 * common):
            if not burst and self._cuts_were_futile():
                self._undo()
            else:
                self._cut(last_second, burst, limit_known, now)
            self._excess = self._burst = 0.0
            self._round = self._since_cut = _Calls(max(now, self.held_until) + _SETTLE_S)
        elif self.rate and now - self._round.since >= _ROUND_S and self._round.sent >= min(4, 1 / self._step):
            if self._step == 1 and not self._round.refused:  # the outage is over
                self._excess = self._burst = 0.0
                self._since_cut = _Calls(now)
            if self._round.share <= tolerated or self._excess < _ALARM / 2:
                self._raise(self.rate, now)
            self._round = _Calls(now)

    def _count(self, traffic: Traffic, now: float) -> None:
        calls = self._since_cut if self.rate or self._since_cut.sent else _Calls(now)
        if now - calls.since > _LONGEST_MEAN_S:
            calls = _Calls((calls.since + now) / 2, calls.sent / 2, calls.refused / 2)
        self._round, self._since_cut = self._round + traffic, calls + traffic

    def _cuts_were_futile(self) -> bool:
        """A cut may just have been too small, so the fewer calls are refused, the more cuts it takes to tell."""
        before, after = self._before_cut, self._since_cut
        clear = self.rate and before.sent + after.sent >= 3 * self.rate and (before + after).share >= 0.1
        hasty = self._limit is None and 0 < before.sent < 2 * _MANY_CALLS  # the first cut rested on a few calls
        return self._cuts >= (1 if clear or hasty else 2 if after.share >= 0.07 else 3) and after.like(before)

    def _undo(self) -> None:
        calls = self._before_cut + self._since_cut
        # Rounded up by a standard error: the calls are few, and too low a share would start the cuts again.
        self._usual = min(_MOST, calls.share * (1 + 1 / math.sqrt(max(1, calls.refused))))
        self.rate = self._limit and self._limit / (1 - self._usual)
        self._cuts, self._safe_rate, self._step = 0, 0.0, _STEP_AFTER_BURST + 1.5 * self._usual

    def _cut(self, last_second: float, burst: bool, limit_known: bool, now: float) -> None:
        calls, rate = self._since_cut, self.rate
        seconds = max(now - calls.since, _SETTLE_S if last_second >= _MANY_CALLS else _ROUND_S)
        mean = max(0, calls.sent - calls.refused) / seconds
        sudden = burst or (not rate and now - calls.since < 2 * _ROUND_S)
        if last_second < _MANY_CALLS and not burst:
            accepted = _CUT * mean
        elif sudden:
            accepted = _DEEP_CUT * last_second
        else:
            # A token bucket that filled at a lower rate accepts too much for a while, which the mean evens out.
            # But the mean says little about a limit that has risen since the last cut.
            least = 0.85 if mean > 1.3 * self._safe_rate else _DEEP_CUT
            accepted = min(_CUT * last_second, max(0.97 * mean, least * last_second))
            accepted *= _CUT if self._cuts else 1  # the last cut was too small
        if burst or not self._cuts:
            met = (burst or rate) and last_second >= _MANY_CALLS
            self._cuts, self._before_cut, self._limit = 0, _Calls(), last_second if met else None
        self._usual, self._cuts = 0.0, self._cuts + 1
        if not burst:
            self._before_cut = calls + self._before_cut if calls.like(self._before_cut) else calls
        if sudden and not (rate or limit_known):
            self.held_until = now + _HOLD_S
        if burst and accepted <= 1:  # an outage, which says nothing of the limit
            self._set(min(1.0, rate or 1.0), 1.0)
            self._cuts = 0
        elif rate:
            self._set(min(accepted, rate), _STEP_AFTER_BURST if burst else _STEP)
        else:
            self._set(max(1.0, accepted), _STEP_AFTER_BURST)

    def _set(self, rate: float, step: float) -> None:
        self.rate, self._step = max(_LOWEST_RATE, rate), step
        self._safe_rate = self.rate * 1.05 / (1 - min(0.2, 0.8 * self._before_cut.share))

    def _raise(self, rate: float, now: float) -> None:
        if self._round.sent / (now - self._round.since) >= rate / 2:  # a rate that is hardly used has not been tested
            self.rate, self._idle_rounds = rate * (1 + self._step), 0
            self._step = min(1.0, self._step * _STEP_GROWTH)
            if self.rate > self._safe_rate:
                self._cuts = 0
        elif self._idle_rounds < _IDLE_ROUNDS:
            self._idle_rounds += 1
        else:
            self.rate, self._idle_rounds, self._cuts = None, 0, 0
