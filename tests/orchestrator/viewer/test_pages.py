import html
import json
import re
from functools import cache
from urllib.parse import urlencode

import msgspec
import pytest

from rollmill.progress import ArmProgress, Progress
from rollmill.store.manifest import CellRecord, Manifest
from rollmill.store.shards import publish_shard, row_groups
from rollmill.store.writer import claim, write_run
from rollmill.viewer.data import search, snapshot
from rollmill_envs.grade import Change, Grade
from tests.support.counter import wait_until
from tests.support.site import Site
from tests.support.synthetic_runs import error, relabelled, row, rows_of, stored_run
from tests.support.viewed_runs import calling, refund_trial, two_arms

LISTS = ["/", "/tasks", "/trials", "/progress"]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    return Site(two_arms(tmp_path_factory.mktemp("run")).location)


def test_the_overview_has_the_reducers_numbers_and_every_chart(site):
    report, text, page = site.snapshots.current().report, site.text("/"), site.get("/")
    for arm in report.arms:
        assert f"{arm.pass_rate:.3f} {arm.ci95[0]:.3f}-{arm.ci95[1]:.3f}" in text
    assert f"{report.comparisons[0].delta:+.3f}" in text and "▼ worse" in text
    assert re.findall(r'role="img" aria-label="(\S+)', page) == ["Pass", "pass@k", "pass^k"]
    assert " style=" not in page


def test_no_link_is_dead(site):
    @cache
    def links(address):
        return {html.unescape(found) for found in re.findall(r'<a [^>]*href="\.(/[^"]*)"', site.get(address))}

    found = set().union(*map(links, [*LISTS, "/task?task=3", "/trial?task=7&arm=weak"]))
    assert len(found) > 100
    for address in sorted(found)[::3]:
        links(address)


def test_the_grid_sorts_and_filters(site):
    assert site.tasks("sort=task") == [str(task) for task in range(12)]
    assert site.tasks("sort=disagreement")[0] == site.tasks("sort=lost")[0] == site.tasks("sort=hardest")[0] == "7"
    assert site.tasks("sort=gained&arm=weak&arm=strong")[0] == "7"
    assert (site.tasks("sort=flakiness")[0], site.tasks("sort=flakiness")[-1]) == ("11", "7")
    assert (site.tasks("sort=arm-1")[0], site.tasks("sort=arm-2")[0]) == ("11", "7")
    assert site.tasks("show=failing&arm=strong") == ["11"]
    assert site.tasks("show=unsolved&arm=weak") == ["7"]
    assert site.tasks("show=errors") == ["3"]
    assert site.tasks("name=1&sort=task") == ["1", "10", "11"]
    assert site.tasks("q=CANCELLED&arm=strong") == ["11"]
    assert "No task matches" in site.text("/tasks?q=zebra")


@pytest.mark.parametrize(
    ("query", "count"),
    [
        ("", 96),
        ("outcome=error", 1),
        ("outcome=failed&arm=strong", 1),
        ("field=orders.status", 27),
        ("failure=wrong_update&task=7", 4),
        ("failure=unheard_of", 0),
        ("q=%22caf%C3%A9%22+order,+number+5.", 8),
        ("q=%22status%22:+%22cancelled%22", 27),
        ("q=.*", 0),
        ("q=help+desk", 95),
        ("q=help+desk&prompts=no", 0),
        ("q=cancelled+1&outcome=error", 1),
        ("q=%22order%22:%22o1%22,%22status%22:%22cancelled%22", 27),
        ("q=shop/weak/7/", 4),
        ("path=2&page=1&self=1", 96),
    ],
)
def test_trials_are_filtered_and_searched(site, query, count):
    assert site.count(query) == count


def test_a_long_search_goes_on_over_several_pages(tmp_path, monkeypatch):
    monkeypatch.setattr(search, "SECONDS_A_PAGE", -1)
    monkeypatch.setattr(search, "_EXCERPTS_KEPT", 20)
    monkeypatch.setattr("rollmill.store.shards._ROW_GROUP_BYTES", 50_000)
    site = Site(two_arms(tmp_path).location)
    assert "data-refresh" in site.get("/trials?q=cancelled")
    assert site.get("/trials?q=cancelled").count("<mark>") < site.count("q=cancelled") == 28
    assert site.get("/trials?q=cancelled").count("<mark>") == 28
    assert json.loads(site.get("/trial.json?id=shop/weak/11/3"))["trial_id"] == "shop/weak/11/3"


def test_a_failed_trial_has_its_difference_and_a_passing_repeat(site):
    text = site.text("/trial?task=2&arm=weak")
    assert '✗ wrong value status "paid" "refunded" "cancelled"' in text
    assert "✗ failed repeat 2 2 weak ✓ passed repeat 0 2 weak" in text
    assert text.index("find_order") < text.index("First divergence") < text.index("set_status")
    assert "1,200 in · 34 out · 1.25 s" in text and text.count("≠ status") == 2
    assert "beside a passing repeat of another arm" in site.text("/trial?task=7&arm=weak")


def test_without_an_expected_state_a_passing_repeat_stands_in(tmp_path):
    rows = [refund_trial("a", 0, repeat, repeat) for repeat in (0, 1)]
    for trial in rows:
        trial.grade = json.dumps({"changes": json.loads(trial.grade)["changes"]}).encode()
    text = Site(stored_run(tmp_path, rows).location).text("/trial?task=0")
    assert 'before passing actual orders › o1 ○ differs status "paid" "refunded" "cancelled"' in text


def test_failed_attempts_are_shown_with_or_without_a_score(site):
    text = site.text("/trial?id=shop/weak/3/0")
    assert "2 attempts ended in an error This trial has no score" in text and "cancelled 2" in text
    assert re.search("✓ passed .* 1 attempt ended in an error", site.text("/trial?id=shop/strong/0/0"))


@pytest.mark.parametrize(
    ("address", "message"),
    [
        ("/tasks?arm=waek", "'weak'"),
        ("/tasks?page=x", "whole number"),
        ("/trials?q=" + "x" * 201, "at most 200"),
        ("/trial?id=nope", "no trial with the id"),
        ("/task?task=99", "No trial of the task"),
        ("/trial?id=shop/weak/7", "Several ids start with"),
        ("/trials?sort=rewrad", "'reward'"),
        ("/?baseline=waek", "'weak'"),
        ("/compare", "name both"),
        ("/?suite=other", "Choose from: shop"),
    ],
)
def test_a_bad_address_says_what_is_wrong(site, address, message):
    assert message in site.text(address, 404)


def test_runs_that_share_trial_ids_stay_apart(tmp_path):
    site = Site(*(two_arms(tmp_path / name, word=f"said-{name}").location for name in "ab"))
    assert site.count("outcome=error") == 2
    text = site.text("/trial?task=7&arm=b/weak")
    assert "said-b" in text and "said-a" not in text
    assert "conversation of3" in site.get("/task?task=7&arm=a/weak&arm=b/weak&arm=b/strong")


def test_domains_set_aside_are_a_suite_of_their_own(tmp_path):
    rows = [row("a", task, 0, task < 2, domain="easy" if task < 2 else "hard") for task in range(5)]
    site = Site(stored_run(tmp_path, rows, aside_domains=["easy"]).location)
    assert (site.count("suite=shop"), site.count("suite=shop+(easy)")) == (3, 2)


def test_long_lists_come_in_pages(tmp_path):
    site = Site(stored_run(tmp_path, rows_of("a", [1] * 230, 1)).location)
    assert site.tasks("sort=task&page=3") == site.tasks("sort=task&page=99") == [str(n) for n in range(200, 230)]


def test_an_empty_run_says_how_to_go_on_and_then_shows_new_results(tmp_path, monkeypatch):
    monkeypatch.setattr(snapshot, "_WAIT_S", 60)
    write_run(
        tmp_path, Manifest(name="n", cells=[CellRecord(suite="shop", arm="a", factors={}, tasks=3, repeats=2)]), []
    )
    site = Site(tmp_path)
    assert all(map(site.get, LISTS))
    assert re.search(f"No trial has ended yet 6 trials planned.*rollmill resume {tmp_path}", site.text("/"))
    (run,) = site.snapshots.current().runs.values()
    publish_shard(run.folder, "trials", 1, row_groups([row("a", 0, 0, True)], "trials"))
    assert "Provisional: 1 of 6 planned trials" in site.text("/")


def test_a_run_of_errors_leads_to_their_cause(tmp_path):
    site = Site(stored_run(tmp_path, [], [error("a", task, 0, error="401 bad key") for task in range(3)]).location)
    assert all(map(site.get, [*LISTS, "/task?task=1"]))
    assert re.search("Every trial so far ended in an error.*agent endpoint 3 401 bad key", site.text("/"))
    assert "401 bad key" in site.text("/trial?task=1")


def test_an_imported_trial_says_what_it_lacks(tmp_path):
    site = Site(stored_run(tmp_path, rows_of("a", [1, 0], 1), kind="import").location)
    assert all(map(site.get, LISTS))
    assert re.search("No state change was recorded.*No conversation was recorded", site.text("/trial?task=1"))


def test_progress_is_live_only_while_a_process_holds_the_run(tmp_path):
    run = stored_run(tmp_path, rows_of("a", [1, 0], 1), tasks=9)
    progress = Progress(
        arms=[ArmProgress("shop", "a", 9, scored=4, errors=1)],
        state="running",
        trials_per_s=2,
        seconds_left=75,
        quota_use={"local rpm": 0.93},
        spent_usd=2,
        estimated_usd=0.5,
        reserved_usd=1,
        budget_usd=20,
    )
    run.folder.publish("progress.json", msgspec.json.encode(progress))
    site = Site(tmp_path)
    with claim(run.folder):
        text = site.text("/progress")
    assert "scored 4 of 9 errors 1 trials a minute 120 time left 0:01:15" in text
    assert "spent $1.50 of $20.00 estimated $0.500 reserved $1.00" in text and "local rpm 93%" in text
    assert re.search("stopped.*rollmill resume.*scored 2 of 9", site.text("/progress"))


def test_a_feed_shows_reward_by_policy_version(tmp_path):
    rows = [
        refund_trial("a", task, version, task < version, policy_version=version, dropped=None if task else "stale")
        for version in (1, 2, 10)
        for task in range(4)
    ]
    site = Site(stored_run(tmp_path, rows, kind="feed").location)
    assert re.search(
        r"Reward by policy version.* 10 4 1\.000 .* 2 4 0\.500 .* 1 4 0\.250 .*stale: 3", site.text("/progress")
    )
    assert (site.count("version=2"), site.count("dropped=stale")) == (4, 3)


def test_the_html_report_can_be_cut_by_a_column_or_a_factor(tmp_path):
    rows = [row(a, t, r, t > r, domain=f"d{t % 2}", cost_usd=0) for a in "ab" for t in range(6) for r in range(2)]
    run = stored_run(tmp_path, rows, factors={arm: {"agent.model": arm} for arm in "ab"})
    assert "d1" in run.report(by="domain").render("html")
    assert "agent.model=b" in run.report(by="agent.model").render("html")


@pytest.mark.parametrize(
    "text", ["[" * 990 + "]" * 990, "[" * 10**5, '"\\ud800"', "\ud800 \u202e", "9" * 5000, "x" * 10**6], ids=range(6)
)
def test_whatever_a_model_or_tool_wrote_can_be_shown(tmp_path, text):
    call, result = calling("tool", {}, text)
    call["content"] = call["tool_calls"][0]["function"]["arguments"] = text
    rows = [row("a", 0, repeat, repeat, messages=json.dumps([call, result]).encode()) for repeat in (0, 1)]
    page = Site(stored_run(tmp_path, rows).location).get("/trial?task=0&q=%ff%ed%a0%80")
    assert "The conversations are the same" in page and len(page) < 200_000 and "\u202e" not in page


def test_pages_follow_the_current_sweep(tmp_path, monkeypatch):
    monkeypatch.setattr(snapshot, "_WAIT_S", 60)
    said = [json.dumps([{"role": "user", "content": f"word{task}"}]).encode() for task in range(4)]
    rows = [row(arm, task, 0, False, messages=said[task]) for task in range(3) for arm in "ba"]
    attempts = [error("a", 3, 0, started_at=5.0), error("a", 3, 0, kind="crash", messages=said[3])]
    run = stored_run(tmp_path, rows, attempts)
    site = Site(tmp_path)
    assert site.count("") == 7
    relabelled(run, {"a": {"arm": "big"}}, {"0": {"dropped": True}, "2": {"domain": "new"}})
    assert site.count("") == site.count("arm=big") == 3 and "Left out: 4 trials" in site.text("/")
    assert [site.tasks(f"q=word{task}") for task in range(4)] == [[], ["1"], ["2"], ["3"]]
    assert site.tasks("domain=new") == ["2"] and site.count("failure=crash") == 1
    shown = json.loads(site.get("/trial.json?id=shop/a/2/0"))
    assert (shown["arm"], shown["domain"], shown["messages"][0]["content"]) == ("big", "new", "word2")


def test_a_scored_trial_shows_its_traceback(tmp_path):
    stored_run(tmp_path, [row("a", 0, 0, False, stop_reason="agent_error", traceback="<KeyError>")])
    site = Site(tmp_path)
    assert "&lt;KeyError&gt;" in site.get("/trial?id=shop/a/0/0") and site.count("q=<keyerror>") == 1
    assert "record" not in json.loads(site.get("/trial.json?id=shop/a/0/0"))


def test_every_attempt_is_shown_and_found(tmp_path):
    attempts = [error("a", 0, 0, error=f"outage number {n}.") for n in range(8)]
    site = Site(stored_run(tmp_path, [row("a", task, 0, True) for task in (0, 1)], attempts).location)
    assert re.findall(r"outage number (\d)", site.text("/trial?task=0")) == list("01234567")
    assert site.trials("q=number+1.") == ["/trial?q=number+1.&id=shop%2Fa%2F0%2F0"]
    assert "outage number 1 ." not in site.text("/trials?q=number+1.&task=1")


def test_a_match_far_into_a_long_message_is_shown(tmp_path):
    said = json.dumps([{"role": "user", "content": "x " * 60_000 + "needle" + " y" * 60_000}]).encode()
    site = Site(stored_run(tmp_path, [row("a", 0, 0, True, messages=said)]).location)
    assert "needle" not in site.get("/trial?task=0")
    assert "<mark>needle</mark>" in site.get(*site.trials("q=needle"))


def test_metrics_and_metadata_are_columns_that_filter_and_sort(tmp_path):
    rows = [
        row(
            "a", task, 0, True, metrics={"b": 1, "helpful": task / 10} if task else None, metadata={"n": f"v{task * 4}"}
        )
        for task in range(5)
    ]
    site = Site(stored_run(tmp_path, rows, [error("a", 5, 0)]).location)

    def listed(query):
        return "".join(re.findall(r"a%2F(\d)", " ".join(site.trials(query))))

    assert "seconds b helpful n" in site.text("/trials") and "- 1 0.3 v12" in site.text("/trials")
    assert [listed(f"metrics.helpful={text}") for text in ("0.2", ">0.2", ">=0.2+<0.4", "<1")] == [
        "2",
        "34",
        "23",
        "1234",
    ]
    assert [listed(f"sort={name}") for name in ("-metrics.helpful", "metadata.n", "-task")] == [
        "432105",
        "012345",
        "543210",
    ]
    assert listed("metadata.n=v8") == "2" and site.tasks("metadata.n=v8") == ["2"] == site.tasks("metrics.helpful=0.2")
    assert "flakiness n 0 1/1 - v0" in site.text("/tasks") and "helpful 0.3 n v12" in site.text("/trial?task=3")


def test_an_arm_that_stopped_early_says_so_on_every_page(tmp_path):
    run = stored_run(tmp_path, rows_of("a", [4, 3, 4], 4) + rows_of("b", [0, 0, 1], 2))
    site = Site(relabelled(run, {"a": {}, "b": {"stopped_after": 2}}).location)
    for address in ("/", "/tasks", "/task?task=0", "/trial?task=0&arm=b", "/progress"):
        assert site.get(address).count('title="After 2 of its repeats">stopped early') == 1, address
    assert "complete" in site.text("/progress")


def test_a_sort_by_an_arm_may_be_taken_to_a_suite_with_fewer_arms(tmp_path):
    site = Site(
        stored_run(tmp_path, [row("a", 0, 0, True), row("b", 0, 0, True), row("a", 1, 0, True, suite="quiz")]).location
    )
    (address,) = re.findall(r'href="\./tasks\?([^"]*)">quiz<', site.get("/tasks?suite=shop&sort=arm-2"))
    assert site.tasks(html.unescape(address)) == ["1"]


def test_the_state_of_an_edited_task_is_not_taken_from_the_other_run(tmp_path):
    def run(name, task_hash, *changes):
        grade = msgspec.json.encode(Grade(len(changes), bool(changes), [], list(changes)))
        return stored_run(tmp_path / name, [row("a", 0, 0, bool(changes), task_hash=task_hash, grade=grade)]).location

    failed, change = run("old", "one"), Change("items", "k", "price", "changed", 77, 88)
    assert "differs price 77 88 77" in Site(failed, run("same", "one", change)).text("/trial?task=0")
    text = Site(failed, run("edited", "two", change)).text("/trial?task=0")
    assert "The trial changed nothing" in text and "the task or its suite is not the same" in text


@pytest.mark.parametrize("calls", [[{"type": "custom", "custom": {"input": "ΟΔΟΣ"}}], ["οδος"], "οδος"])
def test_imported_calls_of_any_form_are_shown_and_found_in_any_case(tmp_path, calls):
    messages = json.dumps([{"role": "assistant", "tool_calls": calls}]).encode()
    site = Site(stored_run(tmp_path, [row("a", 0, 0, True, messages=messages)], kind="import").location)
    for phrase in ("ΟΔΟΣ", "οδος"):
        assert "<mark>" in site.get(*site.trials(urlencode({"q": phrase})))


def test_a_metric_is_filtered_as_it_is_shown_and_a_mistyped_filter_keeps_the_form(tmp_path):
    values = [7 * 1e-5, 7.00001e-5, 1 / 3, 1234.5]
    site = Site(stored_run(tmp_path, [row("a", n, 0, True, metrics={"m": m}) for n, m in enumerate(values)]).location)
    wanted = {"7e-05": "0", "0.00007": "0", "<=7e-05": "0", ">7e-05": "123", "!=7e-05": "123", "0.333333": "2"}
    for text, tasks in (wanted | {"1,234.5": "3", ">0,<1": "012"}).items():
        assert "".join(site.tasks(urlencode({"metrics.m": text, "sort": "task"}))) == tasks, text
    for address in ("/trials?metrics.m=abc", "/tasks?metrics.m=>>1"):
        assert 'name="metrics.m"' in site.get(address) and "m takes a number or bounds" in site.text(address)


def test_progress_does_not_call_a_run_stopped_before_its_last_results_are_read(tmp_path):
    run = stored_run(tmp_path / "resumed", rows_of("a", [1], 1), tasks=2)
    site = Site(run.location, stored_run(tmp_path / "other", rows_of("a", [1, 1], 1)).location)
    old = site.snapshots.current()
    old.fresh_until = old.searching_until = float("inf")
    publish_shard(run.folder, "trials", 99, row_groups([row("a", 1, 0, True)], "trials"))
    text = site.text("/progress")
    assert "last results are being read. other complete" in text and "To go on" not in text
    old.searching_until = 0
    wait_until(lambda: "resumed complete" in site.text("/progress"))
