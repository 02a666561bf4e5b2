"""The search for the reply that lost a trial. It does no I/O.

Forks that keep the fatal reply pass at a low rate, and the others at a higher one. Bayes' rule over the reply and both
rates says how sure the search is, and the next fork goes where it tells most for the calls that it will make.
"""

import numpy as np

CONFIDENCE = 0.95
_LEAST_BITS = 0.01
"""A fork that would tell less is not made."""
_BEFORE = {0.1: 2, 0.25: 2, 0.5: 2, 0.8: 3, 0.97: 1}
_AFTER = {0.0: 0.75, 0.25: 0.2, 0.5: 0.05}
"""Pass rates before the reply and, as a share of that, after it, with their prior weights.

Low rates weigh much, since the trial failed. Otherwise a few lucky passes and then the usual failures convict a reply.
"""
_NO_REPLY = 0.1
"""The prior chance that forks fail wherever they start."""


class Search:
    def __init__(self, replies: int, most_at_a_step: int) -> None:
        self._most = most_at_a_step
        self.forks, self.passes = np.zeros((2, replies), int)
        """By the number of replies kept. Keeping all of them is taken to fail."""
        before, share = (grid.ravel() for grid in np.meshgrid(list(_BEFORE), list(_AFTER)))
        is_kept = np.arange(replies)[:, None] >= np.arange(replies + 1)
        self._rates = np.where(is_kept[:, :, None], before * share, before)
        """By step, fatal reply and pair of rates. Reply 0 stands for none."""
        prior = np.array([_NO_REPLY, *[(1 - _NO_REPLY) / replies] * replies])
        self._belief = np.outer(prior, np.outer(list(_AFTER.values()), list(_BEFORE.values())))
        self._belief /= self._belief.sum()

    def add(self, step: int, passed: bool) -> None:
        self.forks[step] += 1
        self.passes[step] += passed
        self._belief *= self._rates[step] if passed else 1 - self._rates[step]
        self._belief /= self._belief.sum()

    @property
    def chances(self) -> list[float]:
        """That no reply is fatal, and then that each is."""
        return list(self._belief.sum(axis=1).tolist())

    @property
    def reply(self) -> int | None:
        """The fatal one, from 1, once that is sure enough."""
        best = int(np.argmax(self.chances))
        return best if self.chances[best] >= CONFIDENCE and self.passes[:best].any() else None

    def next_step(self) -> int | None:
        """How many replies the next fork should keep, or None if the search is over."""
        if self.reply:
            return None
        chances, passing = self._belief.sum(axis=1), (self._rates * self._belief).sum(axis=2)
        given_reply = np.divide(passing, chances, out=np.zeros_like(passing), where=chances > 0)
        bits = _entropy(passing.sum(axis=1)) - _entropy(given_reply) @ chances
        bits[(self.forks >= self._most) | (bits < _LEAST_BITS)] = 0
        # Without the constant, forks of the last few steps would be made one after another for next to nothing.
        calls = np.arange(len(bits), 0, -1) + len(bits) / 4
        return int(np.argmax(bits / calls)) if bits.any() else None


def _entropy(chance: np.ndarray) -> np.ndarray:
    chance = chance.clip(1e-12, 1 - 1e-12)
    bits: np.ndarray = -chance * np.log2(chance) - (1 - chance) * np.log2(1 - chance)
    return bits
