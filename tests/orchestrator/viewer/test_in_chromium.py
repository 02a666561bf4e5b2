import asyncio
import json
import re
import signal
import subprocess
import sys
import time
from contextlib import asynccontextmanager

import duckdb
import msgspec
import psutil
import pytest
import pytest_asyncio

from rollmill.cli.status import _lines as status_lines
from rollmill.progress import Progress
from rollmill.query.status import read_status
from rollmill.reducer.html.rendering import link
from rollmill.store.shards import publish_shard, row_groups
from rollmill.store.spend import REPORTED, TOTAL
from rollmill.viewer.data.snapshot import SnapshotCache
from rollmill.viewer.server import serve
from rollmill_envs.digest import digest
from rollmill_envs.grade import Change, CheckResult, Grade
from tests.support.browser import CHROMIUM, launch
from tests.support.counter import Model, serving, wait_until, write_sweep
from tests.support.function_model import run as run_sweep
from tests.support.synthetic_runs import row, rows_of, stored_run
from tests.support.viewed_runs import SCRIPT, calling, two_arms

playwright = pytest.importorskip("playwright.async_api", reason="needs playwright")
expect = playwright.expect
expect.set_options(timeout=60_000)
pytestmark = [
    pytest.mark.skipif(not CHROMIUM, reason="needs chromium on PATH"),
    pytest.mark.asyncio(loop_scope="module"),
]


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def browser():
    async with playwright.async_playwright() as driver:
        yield await launch(driver)


@pytest.fixture(autouse=True)
def searches_end_in_one_page(monkeypatch):
    """How far one gets would otherwise depend on how busy the machine is."""
    monkeypatch.setattr("rollmill.viewer.data.search.SECONDS_A_PAGE", 600)


@asynccontextmanager
async def watched(browser, url, **options):
    """A page that must log nothing, and ask for nothing but what is under `url`."""
    page, complaints, requests = await browser.new_page(**options), [], []
    page.set_default_timeout(60_000)
    page.on("console", lambda message: complaints.append(message.text))
    page.on("pageerror", lambda error: complaints.append(error.message))
    page.on("request", lambda request: requests.append(request.url))
    await page.goto(url)
    yield page
    await page.close()
    assert complaints == []
    assert [request for request in requests if not request.startswith(url)] == []


@asynccontextmanager
async def viewing(browser, *runs, **options):
    async with serve(SnapshotCache([run.location for run in runs]), 0) as url, watched(browser, url, **options) as page:
        yield page, url


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def on_played(browser, played):
    async with serve(SnapshotCache([played["old"]]), 0) as url, watched(browser, url) as page:
        yield page, url


async def follow(page, action):
    async with page.expect_navigation():
        await action


async def search(page, phrase):
    await page.locator("input[name=q]").fill(phrase)
    await follow(page, page.keyboard.press("Enter"))
    await expect(page.locator("#live[data-refresh]")).to_have_count(0)


async def column(page, selector):
    return [" ".join(text.split()) for text in await page.locator(selector).all_inner_texts()]


async def test_from_the_overview_to_a_state_difference_within_three_clicks(browser, tmp_path):
    async with viewing(browser, two_arms(tmp_path)) as (page, _):
        await follow(page, page.get_by_role("link", name="worse").click())
        await follow(page, page.get_by_role("link", name="0/4").click())
        wrong = page.locator("#state tr.wrong")
        await expect(wrong).to_be_in_viewport()
        assert (await wrong.inner_text()).split() == [
            "✗",
            "wrong",
            "value",
            "status",
            '"paid"',
            '"refunded"',
            '"cancelled"',
        ]
        assert page.url.endswith(link("/trial", id="shop/weak/7/0")[1:])


async def test_the_keyboard_goes_the_same_way(browser, tmp_path):
    async with viewing(browser, two_arms(tmp_path)) as (page, _):

        async def tab_to(text):
            for _ in range(40):
                await page.keyboard.press("Tab")
                if text in await page.evaluate("document.activeElement.textContent"):
                    return
            pytest.fail(f"Tab never reaches {text}")

        def enter():
            return follow(page, page.keyboard.press("Enter"))

        await tab_to("worse")
        await enter()
        await page.keyboard.press("/")
        await page.keyboard.type("cancelled")
        await enter()
        await tab_to("4/4")
        for key in ("ArrowDown", "ArrowRight", "ArrowUp"):
            await page.keyboard.press(key)
        await enter()
        await page.keyboard.press("d")
        await expect(page.locator("#divergence")).to_be_focused()
        assert await page.locator("h1").inner_text() == "Task 7 ✗ failed wrong update"
        assert await page.locator("#state mark").inner_text() == "cancelled"


async def test_markup_stays_text_and_narrow_pages_do_not_overflow(browser, tmp_path):
    run = two_arms(tmp_path, weak=SCRIPT, word=SCRIPT, suite=SCRIPT)
    trials = [link("/trial", task=7, arm=SCRIPT, q="<script>"), link("/trial", id=f"{SCRIPT}/{SCRIPT}/3/0")]
    async with viewing(browser, run, viewport={"width": 390, "height": 800}) as (page, url):
        for address in ["/", link("/tasks", q=SCRIPT), link("/trials", q=SCRIPT), "/task?task=7", "/progress", *trials]:
            await page.goto(url + address.removeprefix("."))
            assert SCRIPT in await page.locator("main").text_content(), address
            assert await page.locator("body script, img").count() == 0, address
            assert await page.evaluate("[window.ran, document.documentElement.scrollWidth]") == [None, 390], address


async def test_the_html_report_stands_alone(browser, tmp_path):
    report = tmp_path / "report.html"
    report.write_text(two_arms(tmp_path / "run", weak=SCRIPT).report().render("html"), "ascii")
    async with watched(browser, report.as_uri(), color_scheme="dark") as page:
        assert SCRIPT in await page.locator(".scores").text_content()
        assert await page.locator("figure svg").count() == 3
        assert await page.locator("a, img, body script").count() == 0
        assert await page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(19, 21, 24)"
        await page.locator(".scores tbody tr").first.hover()
        await expect(page.locator("figure .lit").first).to_be_attached()


@pytest.mark.parametrize("arm", ["react-weak", "act-weak"])
async def test_calls_written_as_text_are_calls_and_their_results_are_not_the_users(on_played, arm):
    page, url = on_played
    await page.goto(f"{url}/trial?task=refund&arm={arm}")
    await page.keyboard.press("c")
    await expect(page.locator("#call")).to_be_focused()
    assert await column(page, ".divergence:has(#call) + .line dd.odd") == ['"cancelled"', '"refunded"']
    assert await column(page, ".turn.user .text") == ["Refund o1."]


async def test_c_goes_to_the_call_where_that_is_the_first_divergence(on_played):
    page, url = on_played
    await page.goto(f"{url}/trial?task=refund&arm=weak")
    await page.keyboard.press("c")
    await expect(page.locator(".divergence:has(#divergence) #call")).to_be_focused()
    await expect(page.locator("#call")).to_be_in_viewport()


async def test_talk_does_not_outweigh_calls_however_long_it_is(browser, tmp_path):
    talk = [{"role": "assistant", "content": "And?"}, {"role": "user", "content": "More."}]
    both, last = calling("look", {}, "seen"), calling("close", {}, "closed")
    failed = [*talk * 110, *both, *calling("cancel", {}, "ok"), *last]
    passed = [*both, *talk * 110, *calling("refund", {}, "ok"), *last]
    rows = [row("a", 0, at, at, messages=json.dumps(one).encode()) for at, one in enumerate([failed, passed])]
    async with viewing(browser, stored_run(tmp_path, rows)) as (page, url):
        await page.goto(f"{url}/trial?task=0")
        await page.keyboard.press("c")
        await expect(page.locator("#call")).to_be_in_viewport()
        assert await page.locator("#call").inner_text() == "First different tool call: call 2"
        assert await column(page, ".divergence:has(#call) + .line .tool") == ["cancel", "refund"]
        assert await column(page, ".shared .tool") == ["look", "close"]


async def test_a_match_has_an_excerpt_and_opens_in_view(on_played):
    page, url = on_played
    await page.goto(f"{url}/trials?arm=strong&task=refund")
    await search(page, "the last line")
    assert "ipsum. The last line." in await page.locator(".excerpt").inner_text()
    await follow(page, page.get_by_role("link", name="passed").click())
    await expect(page.locator("mark")).to_be_in_viewport(ratio=1)


@pytest.mark.parametrize("selector", [".call:has-text('set_status')", "#state tbody", ".long > summary"])
async def test_what_is_selected_and_copied_finds_its_trial(on_played, selector):
    page, url = on_played
    await page.goto(f"{url}/trial?task=refund&arm=strong")
    await page.locator(selector).first.evaluate("part => getSelection().selectAllChildren(part)")
    await page.keyboard.press("Control+C")
    await page.goto(f"{url}/trials?arm=strong&task=refund")
    await page.keyboard.press("/")
    await page.keyboard.press("Control+V")
    await follow(page, page.keyboard.press("Enter"))
    assert len(await page.locator("input[name=q]").input_value()) > 10
    await follow(page, page.get_by_role("link", name="passed").click())
    await expect(page.locator("mark").first).to_be_in_viewport()


async def test_shown_text_is_found_whatever_its_case_and_escapes(on_played):
    page, url = on_played
    await page.goto(f"{url}/trials")
    for phrase in ['"title": "Services billing guide"', "ZOË åberg 😀"]:
        await search(page, phrase)
        assert await page.locator(".excerpt mark").count() == 12


async def test_a_search_that_takes_several_pages_fills_its_list(browser, tmp_path, monkeypatch):
    monkeypatch.setattr("rollmill.viewer.data.search.SECONDS_A_PAGE", -1)
    async with viewing(browser, two_arms(tmp_path)) as (page, url):
        await page.goto(f"{url}/trials?task=7&arm=weak&q=cancelled")
        await expect(page.locator(".excerpt mark")).to_have_count(4)


async def test_a_coding_trial_keeps_its_lines_and_the_failures_own_line_is_red(browser, tmp_path):
    script, detail = 'cat <<END\n  it\'s "so"\nEND', "FAIL: test_sum\n  5 != 125"

    def trial(passed, line):
        change = Change("repo", "a.py", "content", "changed", "x = 0\ny = 0\n", f"{line}\ny = 0\n")
        grade = Grade(passed, bool(passed), [CheckResult("tests", bool(passed), "goal", detail)], [change])
        messages = calling("bash", {"command": script}, "")
        return row("a", 0, passed, passed, grade=msgspec.json.encode(grade), messages=json.dumps(messages).encode())

    async with viewing(browser, stored_run(tmp_path, [trial(0, "x = 1"), trial(1, "x = 2")])) as (page, url):
        await page.goto(url + link("/trial", task=0, q=script)[1:])
        assert await page.inner_text(".call dd") == await page.inner_text("mark") == script
        assert detail in await page.inner_text("#checks")

        def colour(side, sign):
            return page.locator(f".from-{side} .{sign}").evaluate("line => getComputedStyle(line).backgroundColor")

        assert await colour("passing", "added") == await colour("before", "removed") != await colour("before", "added")


async def test_a_search_covers_every_suite_and_stays_when_the_suite_changes(on_played):
    page, url = on_played
    await page.goto(f"{url}/trials?suite=shop")
    await search(page, "six times seven")
    assert await page.locator(".excerpt").count() == 6
    assert await column(page, ".suites a") == ["All suites 6", "shop 0", "quiz 6", "desk 0"]
    await follow(page, page.get_by_role("link", name="shop 0").click())
    await page.get_by_text("No trial of this suite matches").wait_for()
    await page.goto(f"{url}/tasks?q=six+times")
    await follow(page, page.get_by_role("link", name="quiz").click())
    await expect(page.locator("tbody th")).to_have_text(["sum"])
    assert await page.locator("input[name=q]").input_value() == "six times"


async def test_images_files_and_rows_are_shown_and_their_text_stays_text(on_played):
    page, url = on_played
    await page.goto(f"{url}/trial?suite=desk&task=photo&arm=react-weak")
    widths = "images => images.map(image => image.naturalWidth)"
    assert await page.locator(".turn.user img, .result img").evaluate_all(widths) == [64] * 3
    assert await page.locator(".result .text").first.inner_text() == "<b>The screen</b>"
    rows = await column(page, "#state tr")
    assert rows[rows.index("shop.orders › o1") + 1] == '✗ wrong value status "paid" "refunded" "cancelled"'
    notes = rows[rows.index("repo › notes.txt") + 1]
    assert (
        "line 19 -<script>refunded()</script> +<script>cancelled()</script> line 21" in notes and "line 5" not in notes
    )
    await page.goto(f"{url}/trials?arm=react-weak&q=line+5+line+6")
    await follow(page, page.get_by_role("link", name="failed").click())
    await expect(page.locator("mark").first).to_be_in_viewport()


async def test_no_image_can_run_script_or_name_another_file(browser, tmp_path):
    svg = b'<svg xmlns="http://www.w3.org/2000/svg"><script>window.ran = 1</script></svg>'
    name = f"images/{digest(svg)}.png"
    urls = [name, "http://127.0.0.1:1/far.png", f"data:image/svg+xml,{svg.decode()}", "images/../run.json"]
    said = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}} for url in urls]}]
    run = stored_run(tmp_path, [row("a", 0, 0, True, messages=json.dumps(said).encode())])
    run.folder.publish(name, svg)
    async with viewing(browser, run) as (page, url):
        await page.goto(f"{url}/trial?task=0")
        assert await page.locator("img").count() == 1 and "far.png" in await page.inner_text("#conversation")
        for other in ("run.json", "images/../run.json", name.replace("png", "svg")):
            assert (await page.request.get(f"{url}/image?name={other}")).status == 404
        headers = (await page.request.get(f"{url}/image?name={name}")).headers
        assert (headers["content-type"], headers["x-content-type-options"]) == ("image/png", "nosniff")
        assert await page.evaluate("window.ran") is None


async def test_the_commonest_fields_and_tools_equal_sql_and_their_lists(browser, tmp_path):
    """`common` is in no arm's top ten, and is the most common of all."""

    def labels(arm, task):
        return [f"{arm}{n}" for n in range(10) if task < 3] + ["common"] * (task < 2)

    rows = [
        row(
            arm,
            task,
            0,
            False,
            failure="wrong_update",
            difference_fields=labels(arm, task),
            error_tools=labels(arm, task),
        )
        for arm in "abc"
        for task in range(4)
    ]
    async with viewing(browser, stored_run(tmp_path, rows)) as (page, url):
        for title, name in [("Fields left wrong", "difference_fields"), ("Tools left in error", "error_tools")]:
            labelled = f"SELECT unnest({name}) AS label FROM '{tmp_path}/trials/*.parquet'"
            counts = duckdb.sql(f"SELECT label, count(*) AS n FROM ({labelled}) GROUP BY ALL ORDER BY n DESC, label")
            await page.goto(url)
            card = f".card:has(h3:text('{title}'))"
            assert await column(page, f"{card} tr") == [f"{label} {n}" for label, n in counts.fetchall()[:8]]
            await follow(page, page.locator(f"{card} a").first.click())
            assert await page.locator(".pager").inner_text() == "6 trials"
            assert await page.locator("select[name=field], select[name=tool]").locator(":checked").count() == 2
            assert "common" in await column(page, "select :checked")


async def test_progress_moves_while_text_is_selected(browser, tmp_path, monkeypatch):
    monkeypatch.setattr("rollmill.viewer.data.snapshot._WAIT_S", 60)
    run, published = stored_run(tmp_path, [row("a", 0, 0, True)], tasks=3), asyncio.Event()

    async def refresh_once_published(route):
        if route.request.resource_type == "fetch":
            await published.wait()
        await route.continue_()

    async with viewing(browser, run) as (page, _):
        await page.route("**/progress*", refresh_once_published)
        await follow(page, page.get_by_role("link", name="Progress").click())
        await page.locator(".command").click()
        publish_shard(run.folder, "trials", 2, row_groups([row("a", 1, 0, True)], "trials"))
        published.set()
        await page.get_by_text("2 of 3").wait_for()
        assert await page.evaluate("getSelection().toString()") == f"rollmill resume {tmp_path}"


@pytest.fixture
def out_of_money(tmp_path):
    with serving(Model()) as model:
        price = {"m": {"price": {"input": 10, "output": 10}}}
        limits = {"budget_usd": 0.02, "concurrency": 1}
        sweep = write_sweep(tmp_path, model, run=limits, models=price, agent={"model": "m", "max_tokens": 20})
        return run_sweep(sweep, tmp_path / "run")


async def test_progress_and_status_give_the_reason_and_the_cap_after_a_budget_stop(browser, out_of_money):
    async with viewing(browser, out_of_money) as (page, url):
        await page.goto(f"{url}/progress")
        assert re.search(r"stopped.*budget.*spent\s+\$0\.01\d+ of \$0\.0200", await page.inner_text("main"), re.DOTALL)
        assert (await page.inner_text(".command")).endswith("run --set run.budget_usd=AMOUNT")
    said = "\n".join(status_lines(read_status(out_of_money), False))
    assert re.search(r"of a budget of \$0\.0200.*stopped: .*budget.*--set run.budget_usd=AMOUNT", said, re.DOTALL)


HOLDER = """
import sys
from rollmill.store.folder import open_folder
from rollmill.store.lock import lock_for

(lock := lock_for(open_folder(sys.argv[1]))).acquire()
print(flush=True)
sys.stdin.read()
"""


async def test_progress_tells_a_paused_a_silent_and_a_killed_process_from_a_running_one(browser, tmp_path):
    run = stored_run(tmp_path, rows_of("a", [1, 0], 1), tasks=9)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    async with viewing(browser, run) as (page, url):

        async def shown(at, pid):
            said = Progress(
                arms=[], state="running", pid=pid, updated_at=at, trials_per_s=2, spent_usd=1, reserved_usd=2
            )
            run.folder.publish("progress.json", msgspec.json.encode(said))
            await page.goto(f"{url}/progress")
            return " ".join((await page.inner_text("main")).split())

        with psutil.Popen([sys.executable, "-c", HOLDER, tmp_path], **pipes) as holder:
            try:
                holder.stdout.readline()
                later = time.time() + 3600
                assert re.search(
                    "● running.*a minute 120 .*spent \\$1.00 reserved \\$2.00", await shown(later, holder.pid)
                )
                assert re.search("● starting(?!.*a minute 120)", await shown(1, holder.pid + 1))
                assert re.search("not responding.*said nothing for(?!.*time left)", await shown(1, holder.pid))
                holder.send_signal(signal.SIGSTOP)
                wait_until(lambda: holder.status() == psutil.STATUS_STOPPED)
                assert re.search(
                    f"paused(?!.*running)(?!.*time left).*-CONT {holder.pid}", await shown(later, holder.pid)
                )
            finally:
                holder.kill()
        run.folder.publish(TOTAL, b"3.0")
        run.folder.publish(REPORTED, b"1.0")
        assert re.search(r"stopped.*was killed.*spent \$1.00 estimated \$2.00", await shown(later, holder.pid))


async def test_after_back_the_controls_match_the_rows(browser, tmp_path):
    async with viewing(browser, two_arms(tmp_path)) as (page, url):
        await page.goto(f"{url}/tasks")
        before = await column(page, "tbody th")
        await page.select_option("select[name=sort]", "task")
        await page.fill("input[name=name]", "1")
        await follow(page, page.get_by_role("button", name="Apply").click())
        assert await column(page, "tbody th") == ["1", "10", "11"]
        await page.go_back()
        await expect(page.locator("tbody th")).to_have_text(before)
        await expect(page.locator("select[name=sort]")).to_have_value("disagreement")
        await expect(page.locator("input[name=name]")).to_have_value("")


async def test_edited_and_unrun_tasks_have_a_dash(browser, tmp_path):
    old = [
        row("a", task, repeat, repeat < 2, task_hash=task)
        for task in ("edited", "same", "unrun")
        for repeat in range(4)
    ]
    new = [row("a", task, r, r < 3, task_hash=task.replace("ed", "")) for task in ("edited", "same") for r in range(4)]
    async with viewing(browser, stored_run(tmp_path / "old", old), stored_run(tmp_path / "new", new)) as (page, url):
        await page.goto(f"{url}/tasks?arm=old/a&arm=new/a&sort=task")
        assert await column(page, "td.verdict") == ["-", "+0.25", "-"]
        await page.goto(f"{url}/tasks")
        assert await column(page, "tbody tr > :nth-child(4)") == ["0.25", "-", "-"]


async def test_twelve_long_names_can_be_told_apart_and_stay_in_view_on_a_phone(browser, tmp_path):
    models = [f"organisation/a-very-long-model-name-instruct-2027-{size}" for size in ("small", "large")]
    arms = [f"{model},temperature={heat}" for model in models for heat in range(3)]
    rows = [trial for arm in arms for trial in rows_of(arm, [2, 1], 2)]
    runs = [stored_run(tmp_path / f"a-long-name-for-the-ablation-of-{month}", rows) for month in ("may", "june")]
    async with viewing(browser, *runs, viewport={"width": 390, "height": 1400}) as (page, url):
        for address in ("/", "/compare", "/task?task=1", "/tasks"):
            await page.goto(url + address)
            assert await page.evaluate("document.documentElement.scrollWidth") == 390
            await page.locator(".scroll").first.evaluate("box => box.scrollLeft = box.scrollWidth")
            await expect(page.locator("tbody th").first).to_be_in_viewport(ratio=0.95)
        assert await column(page, ".levels span") == [
            run.location.rpartition("/")[2] for run in runs
        ] + models * 2 + list("012" * 4)
        cut = "parts => parts.filter(part => part.scrollWidth > part.clientWidth).length"
        assert await page.locator(".levels span").evaluate_all(cut) == 0


async def test_the_baseline_is_chosen_on_the_page_and_stays_in_the_address(browser, tmp_path):
    async with viewing(browser, two_arms(tmp_path)) as (page, _):
        assert await column(page, ".scores tbody th") == ["1 strong baseline best so far", "2 weak"]
        await page.select_option("select[name=baseline]", "weak")
        await follow(page, page.get_by_role("button", name="Compare").click())
        await follow(page, page.locator(".scores").get_by_role("link", name="pass@1").click())
        await follow(page, page.locator(".scores").get_by_role("link", name="pass@1").click())
        assert await column(page, ".scores tbody th") == ["2 weak baseline", "1 strong best so far"]
        for name in ("better", "0/4", "Overview"):
            await follow(page, page.get_by_role("link", name=name).first.click())
            assert "baseline=weak" in page.url
        assert await page.inner_text(".differences h2") == "Differences from weak"
