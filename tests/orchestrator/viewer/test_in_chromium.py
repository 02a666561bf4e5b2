from contextlib import asynccontextmanager

import pytest
import pytest_asyncio

from rollmill.reducer.html.rendering import link
from rollmill.store.shards import publish_shard, row_groups
from rollmill.viewer.data.snapshot import SnapshotCache
from rollmill.viewer.server import serve
from tests.support.browser import CHROMIUM, launch
from tests.support.synthetic_runs import row, stored_run
from tests.support.viewed_runs import SCRIPT, two_arms

playwright = pytest.importorskip("playwright.async_api", reason="needs playwright")
pytestmark = [
    pytest.mark.skipif(not CHROMIUM, reason="needs chromium on PATH"),
    pytest.mark.asyncio(loop_scope="module"),
]


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def browser():
    async with playwright.async_playwright() as driver:
        yield await launch(driver)


@asynccontextmanager
async def watched(browser, url, **options):
    """A page that must log nothing, and ask for nothing but what is under `url`."""
    page, complaints, requests = await browser.new_page(**options), [], []
    page.on("console", lambda message: complaints.append(message.text))
    page.on("pageerror", lambda error: complaints.append(error.message))
    page.on("request", lambda request: requests.append(request.url))
    await page.goto(url)
    yield page
    await page.close()
    assert complaints == []
    assert [request for request in requests if not request.startswith(url)] == []


@asynccontextmanager
async def viewing(browser, run, **options):
    async with serve(SnapshotCache([run.location]), 0) as url, watched(browser, url, **options) as page:
        yield page, url


async def test_from_the_overview_to_a_state_difference_within_three_clicks(browser, tmp_path):
    async with viewing(browser, two_arms(tmp_path)) as (page, _):
        await page.get_by_role("link", name="worse").click()
        await page.get_by_role("link", name="0/4").click()
        wrong = page.locator("#state tr.wrong")
        await playwright.expect(wrong).to_be_in_viewport(timeout=30_000)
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

        async def enter():
            async with page.expect_navigation():
                await page.keyboard.press("Enter")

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
        assert await page.evaluate("document.activeElement.textContent") == "First divergence"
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
        assert await page.locator("figure .lit").count()


async def test_progress_moves_without_a_reload(browser, tmp_path):
    run = stored_run(tmp_path, [row("a", 0, 0, True)], tasks=2)
    async with viewing(browser, run) as (page, _):
        await page.get_by_role("link", name="Progress").click()
        await page.get_by_text("1 of 2").wait_for()
        publish_shard(run.folder, "trials", 2, row_groups([row("a", 1, 0, True)], "trials"))
        await playwright.expect(page.locator("h1")).to_contain_text("complete", timeout=30_000)
