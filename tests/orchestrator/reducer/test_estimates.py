from fractions import Fraction
from itertools import combinations

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from rollmill.reducer.distributions import beta_quantile, t_quantile, t_tails
from rollmill.reducer.estimates import curves, holm, paired_test, rate_interval, spread
from tests.support.known_truth import comparisons, intervals


def test_distributions_agree_with_scipy():
    random = np.random.default_rng(0)
    for a, b in 10 ** random.uniform(-2, 7, (150, 2)):
        for q, shape in ((0.025, (a, b + 1)), (0.975, (a + 1, b + 1))):
            assert beta_quantile(q, *shape) == pytest.approx(stats.beta.ppf(q, *shape), abs=1e-7)
    for freedom in (1, 2, 19, 506, 10**6):
        assert t_quantile(0.975, freedom) == pytest.approx(stats.t.ppf(0.975, freedom), rel=1e-6)
        for t in (0, 0.3, -2, 9):
            assert t_tails(t, freedom) == pytest.approx(2 * stats.t.sf(abs(t), freedom), rel=1e-6)


@settings(max_examples=40)
@given(st.lists(st.lists(st.booleans(), min_size=1, max_size=6), min_size=1, max_size=5))
def test_curves_equal_a_count_over_every_draw(tasks):
    found = curves(np.array([len(task) for task in tasks]), np.array([sum(task) for task in tasks]), 6)
    for k in range(1, 7):
        draws = [list(combinations(task, k)) for task in tasks if len(task) >= k]
        assert found.tasks_at_k[k] == len(draws)
        for curve, rule in ((found.pass_at_k, any), (found.pass_hat_k, all)):
            shares = [Fraction(sum(map(rule, task)), len(task)) for task in draws]
            assert curve[k] == (pytest.approx(float(sum(shares) / len(shares))) if draws else None)


def test_the_three_curves_differ_on_two_passes_in_four():
    found = curves(np.array([4]), np.array([2]), 4)
    assert [curve[2] for curve in found[:3]] == pytest.approx([5 / 6, 1 / 6, 1 / 4])


@pytest.mark.parametrize(
    "case",
    [
        ("varied", 0.5, 50, 4),
        ("alike", 0.3, 50, 20),
        ("split", 0.02, 20, 20),
        ("rare", 0.9, 20, 20),
        ("alike", 0.5, 500, 1),
    ],
)
def test_intervals_cover_without_being_wide(case):
    coverage, width = intervals(*case, sweeps=1000)
    assert coverage >= 0.93
    assert width <= 1.25 or case[2] < 50


@pytest.mark.parametrize("case", [("varied", 0.5, 20, 1), ("split", 0.3, 50, 4), ("alike", 0.02, 20, 20)])
def test_equal_arms_are_rarely_called_different_and_power_is_a_t_tests(case):
    assert comparisons(*case, sweeps=2000, gain=0)[0] <= 0.06
    power, t_power, coverage, _ = comparisons(*case, sweeps=1000, gain=0.1)
    assert power >= t_power - 0.05
    assert coverage >= 0.93


def test_no_passes_leave_room_for_some_however_many_repeats():
    exact = stats.binomtest(0, 50).proportion_ci()
    assert rate_interval(spread(np.zeros(50), None), 1000) == pytest.approx((0, exact.high))
    assert rate_interval(spread(np.ones(50), None), 1000) == pytest.approx((1 - exact.high, 1))


def test_copies_of_a_task_in_one_family_add_no_evidence():
    arm, baseline = np.random.default_rng(1).integers(0, 2, (2, 30)).astype(float)
    family = np.repeat(np.arange(30), 10)
    assert paired_test(arm[family], baseline[family], family)[:2] == paired_test(arm, baseline, None)[:2]
    assert paired_test(arm[family], baseline[family], family).p_value == pytest.approx(
        stats.ttest_rel(arm, baseline).pvalue
    )


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 3)), min_size=1, max_size=12))
def test_the_interval_of_a_difference_agrees_with_its_test(pairs):
    found = paired_test(*(np.array(pairs).T / 3), None)
    low, high = found.ci95
    assert -1 <= low <= found.delta <= high <= 1
    assert low < high
    assert (low <= 0 <= high) == (found.p_value >= 0.05)


def test_holm():
    assert holm([0.04, 0.01, 0.03, 0.9]) == pytest.approx([0.09, 0.04, 0.09, 0.9])


@pytest.mark.parametrize(("tasks", "step"), [(20, 1), (50, 0.25), (500, 0.05)])
def test_a_stronger_result_ends_further_from_zero(tasks, step):
    results = [paired_test(step * (np.arange(tasks) < won), np.zeros(tasks), None) for won in range(1, 20)]
    lows = [found.ci95[0] for found in results if found.p_value < 0.05]
    assert len(lows) > 10 and lows == sorted(lows) and lows[0] > 0


def test_equal_differences_leave_room_for_tasks_that_were_missed():
    missed = stats.binomtest(0, 50).proportion_ci().high
    assert paired_test(np.zeros(50), np.zeros(50), None).ci95 == pytest.approx((-missed, missed))
    assert paired_test(np.zeros(50), np.ones(50), None).ci95 == pytest.approx((-1, 2 * missed - 1))
