"""A run's progress as Ray metrics, which Ray serves to Prometheus as `ray_rollmill_*`."""

from ray.util.metrics import Counter, Gauge

from rollmill.progress import Progress

GAUGES = {
    "live_trials": "Trials under way",
    "waiting_for_quota": "Model calls queued for quota",
    "workers": "Workers that are up",
    "planned_trials": "Trials in the plan",
    "scored_trials": "Trials with a result",
    "loop_lag_seconds": "The longest turn of any worker's event loop",
    "spend_usd": "Spent by all roles, earlier resumes included",
}
COUNTERS = {
    "calls": "Model calls",
    "tokens": "Input and output tokens",
    "refusals": "Calls refused for their rate",
    "errors": "Trials that ended in an error",
}


class Metrics:
    def __init__(self, run: str) -> None:
        self._tags = {"run": run}
        self._gauges = {name: Gauge(f"rollmill_{name}", text, ("run",)) for name, text in GAUGES.items()}
        self._counters = {name: Counter(f"rollmill_{name}", text, ("run",)) for name, text in COUNTERS.items()}
        self._counted = dict.fromkeys(COUNTERS, 0)

    def publish(self, progress: Progress) -> None:
        levels = {
            "live_trials": progress.live,
            "waiting_for_quota": progress.waiting_for_quota,
            "workers": progress.workers,
            "planned_trials": sum(arm.planned for arm in progress.arms),
            "scored_trials": sum(arm.scored for arm in progress.arms),
            "loop_lag_seconds": progress.loop_lag_s,
            "spend_usd": progress.spent_usd or 0.0,
        }
        for name, level in levels.items():
            self._gauges[name].set(level, self._tags)
        errors = sum(arm.errors for arm in progress.arms)
        totals = {"calls": progress.calls, "tokens": progress.tokens, "refusals": progress.refusals, "errors": errors}
        for name, total in totals.items():
            if total > self._counted[name]:
                self._counters[name].inc(total - self._counted[name], self._tags)
                self._counted[name] = total
