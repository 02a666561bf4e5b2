"""Whole sweeps over real HTTP against endpoints that refuse, fail and charge."""

import random
import time
import warnings
from types import SimpleNamespace

import pytest
from aiohttp import web

import rollmill
from rollmill.query.status import read_status
from tests.support.billing_endpoint import BillingModel, billed_sweep
from tests.support.command import cli_here
from tests.support.counter import STEPS, Model, cli, outcomes, serving, start, wait_until, write_sweep
from tests.support.limited_endpoint import LimitedModel
from tests.support.paced_suite import call_times, paced_sweep
from tests.support.rate_limiters import SlidingWindow


def run(folder, model, write=write_sweep, **sweep):
    """Give the run, and the reason why it is incomplete."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = rollmill.run(write(folder, model, **sweep), out=folder / "run", quiet=True)
    return result, " ".join(str(warning.message) for warning in caught)


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr("rollmill_workers.models.retries._FIRST_BACKOFF_S", 0.002)
    monkeypatch.setattr("rollmill.spend.WRITE_EVERY_S", 0)


def test_declared_limits_hold(tmp_path):
    # The endpoint allows more than is declared, since a busy machine bunches requests up.
    with serving(LimitedModel(SlidingWindow(60), latency=0.1)) as model:
        result, _ = run(tmp_path, model, tasks=20, endpoint={"limits": {"rpm": 2400, "max_in_flight": 5}})
    assert result.complete and not model.refused and model.peak <= 5
    assert sum(result.trials.to_table()["queued_s"].to_pylist()) > 10


def test_a_rate_limit_that_speaks_of_quota_is_waited_out_on_nobodys_clock(tmp_path):
    verdicts, began = iter([True, True, False]), time.monotonic()
    with serving(LimitedModel(SimpleNamespace(admit=lambda *_: next(verdicts, True)), retry_after=2)) as model:
        result, _ = run(tmp_path, model, tasks=1, endpoint={"timeouts": {"attempt": 1.5}})
    (row,) = result.trials.to_table().to_pylist()
    assert row["queued_s"] >= 2 and row["queued_s"] + row["duration_s"] < time.monotonic() - began


@pytest.mark.parametrize(
    ("status", "code", "advice"), [(429, "insufficient_quota", "add credit"), (401, "invalid_api_key", "check the key")]
)
def test_an_empty_account_or_a_wrong_key_stops_the_run_resumably(tmp_path, status, code, advice):
    class Shut(Model):
        shut, turned_away = True, 0

        async def complete(self, request):
            self.turned_away += self.shut
            if self.shut:
                return web.json_response({"error": {"message": "no", "code": code}}, status=status)
            return await super().complete(request)

    with serving(Shut()) as model:
        settings = {"tasks": 50, "run": {"concurrency": 4}, "endpoint": {"max_attempts": 8}}
        assert advice in run(tmp_path, model, **settings)[1]
        assert model.turned_away <= 8
        model.shut = False
        assert run(tmp_path, model, **settings)[0].trials.count_rows() == 50


def test_a_dead_endpoint_is_named_and_stops_the_run(tmp_path, monkeypatch, dead_url):
    monkeypatch.setattr("rollmill.quota.outage._NEVER_REACHED_S", 0.4)
    result, reason = run(tmp_path, SimpleNamespace(url=dead_url), tasks=50)
    assert "could not be reached" in reason and dead_url in reason and not result.trials.count_rows()


def test_an_endpoint_that_always_fails_gives_errors_and_no_scores(tmp_path):
    with serving(Model()) as model:
        model.status = lambda task, turn: 503
        result, reason = run(tmp_path, model, tasks=500, run={"concurrency": 4}, endpoint={"max_attempts": 3})
    errors = result.errors.to_table().to_pylist()
    assert "503" in reason and not result.trials.count_rows()
    assert 0 < len(errors) < 50 and {error["kind"] for error in errors} == {"agent_endpoint"}


def test_one_trial_that_always_fails_is_one_error(tmp_path):
    with serving(Model()) as model:
        model.status = lambda task, turn: 504 if task == "t3" else 200
        result, _ = run(tmp_path, model, tasks=10, endpoint={"max_attempts": 4})
    assert (result.trials.count_rows(), result.errors.to_table()["task_id"].to_pylist()) == (9, ["t3"])
    assert model.total == 9 * STEPS + 4


def test_failing_calls_and_a_dead_replica_change_no_result(tmp_path, dead_url):
    with serving(Model()) as model:
        run(tmp_path / "clean", model, tasks=15)
        draw = random.Random(0)
        model.status = lambda task, turn: draw.choice([429, 500, 502, 503]) if draw.random() < 0.2 else 200
        run(tmp_path / "faulty", model, tasks=15, endpoint={"base_url": [dead_url, model.url], "max_attempts": 8})
    assert model.total > 2 * 15 * STEPS
    assert outcomes(tmp_path / "faulty/run") == outcomes(tmp_path / "clean/run")


def test_a_budget_buys_finished_trials_and_covers_resumes(tmp_path):
    call_usd, models = 110e-6, {"m": {"endpoint": "local", "price": {"input": 1, "output": 1}, "name": "m"}}
    with serving(Model()) as model:
        for trials in (50, 50, 100):
            budget = trials * STEPS * call_usd
            result, reason = run(tmp_path, model, tasks=150, models=models, run={"budget_usd": budget})
            assert "budget" in reason and model.total * call_usd <= budget
            assert result.trials.count_rows() >= 0.9 * trials


def test_long_replies_in_flight_at_a_kill_stay_charged_and_are_shown_as_an_estimate(tmp_path):
    with serving(BillingModel()) as model:
        model.length, model.hold = lambda: 16_000, lambda task, turn: True
        sweep = billed_sweep(tmp_path, model, tasks=50, run={"budget_usd": 2})
        process = start("run", sweep, "--out", out := tmp_path / "run")
        try:
            wait_until(lambda: model.held >= 2)
        finally:
            process.kill()
            process.communicate()
        assert 0.128 < model.billed_usd <= float((out / "spend.json").read_text()) <= 0.2
        assert "$0.0000 reported, $0.2000 estimated" in cli_here("status", out).stdout
        model.hold = lambda task, turn: False
        _, reason = run(tmp_path, model, write=billed_sweep, tasks=50, run={"budget_usd": 0.4})
    assert 0.2 < model.billed_usd <= 0.4 and "$0.2000 for calls that a crash" in reason


def test_bad_usage_stops_the_run_at_its_budget_with_the_cause(tmp_path):
    with serving(BillingModel(bad_usage=1)) as model:
        model.length = lambda: 16_000
        result, reason = run(tmp_path, model, write=billed_sweep, tasks=50, run={"budget_usd": 0.3})
    assert 0.25 < model.billed_usd <= 0.3 and "usage" in reason
    status = read_status(result)
    assert status.estimated_usd == status.spent_usd >= model.billed_usd


def test_a_paced_tool_keeps_its_rate_and_waiting_counts_against_no_timeout(tmp_path):
    with serving(Model()) as model:
        sweep = paced_sweep(tmp_path, model, run={"tool_timeout": 0.5})
        assert rollmill.run(sweep, out=tmp_path / "run", quiet=True).trials.count_rows() == 8
    times = call_times(tmp_path)
    assert len(times) == 24 and times[-1] - times[0] > 1.5


def test_a_thousand_trials_fit_in_256_descriptors(tmp_path):
    prelude = "import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))"
    with serving(LimitedModel(latency=0.2)) as model:
        sweep = write_sweep(
            tmp_path, model, tasks=10, repeats=100, run={"concurrency": 1000}, agent={"model": "m", "max_steps": 1}
        )
        assert cli("run", sweep, "--out", tmp_path / "run", prelude=prelude).returncode == 0
    assert model.total == 1000 and model.peak < 256
