"""The pages of runs that were really played."""

import html
import json
import re
from itertools import permutations
from pathlib import Path
from random import Random
from urllib.parse import urlencode

import pytest

import rollmill
from rollmill import Feed, Suite, Task
from rollmill.cli import show
from rollmill.viewer.data import snapshot
from rollmill.viewer.evidence.alignment import line_up
from rollmill.viewer.evidence.conversation import turns_of
from tests.support.api_streams import body_of
from tests.support.counter import serving, wait_until
from tests.support.function_model import rows
from tests.support.scripted_http import serving as scripted
from tests.support.scripted_http import stream
from tests.support.site import Site
from tests.support.synthetic_runs import row, stored_run
from tests.support.token_server import TokenServer, sweep_for


@pytest.fixture(scope="module")
def site(played):
    return Site(*played.values())


def in_order(text, *parts):
    return re.search(".*".join(map(re.escape, parts)), text)


def test_whatever_the_agents_the_marked_call_is_the_first_different_one(played):
    shop = [one for one in rows(rollmill.open(played["old"])) if one["suite"] == "shop"]
    for one, other in permutations(shop, 2):
        marked = [line.different_call for line in line_up([turns_of(one), turns_of(other)]) if line.different_call]
        assert marked == [2] * (one["passed"] != other["passed"]), (one["arm"], other["arm"])


@pytest.mark.parametrize("arm", ["weak", "react-weak", "act-weak", "own"])
def test_show_gives_a_tools_result_to_the_tool(played, arm, capsys):
    (one,) = (one for one in rows(rollmill.open(played["old"])) if (one["arm"], one["task_id"]) == (arm, "refund"))
    show.command(played["old"], one["trial_id"])
    headings = re.findall(r"^(?:user|assistant|tool).*", capsys.readouterr().out, re.MULTILINE)
    memo = ["user, sent only to the model"] * (arm == "own")
    assert headings == ["user", *memo, "assistant", "tool search", "assistant", "tool set_status", "assistant"]


async def test_show_has_the_reply_that_crashed_the_agent_and_counts_other_side_calls(tmp_path, capsys):
    async def agent(trial):
        await trial.model.chat([{"role": "user", "content": "Plan."}])
        json.loads((await trial.model.chat(trial.messages))["content"])

    async with scripted(*(stream(body_of("openai-chat", text=text)) for text in ("A plan.", "No JSON."))) as server:
        sweep = {"suites": [{"use": Suite("s", tasks=[Task("t", "Go.", says=["Yes"])])}], "run": {"workers": 0}}
        sweep |= {"endpoints": {"e": {"base_url": f"{server.url}/v1"}}, "agent": {"model": "m", "strategy": agent}}
        (one,) = rows(await rollmill.run_async(sweep, out=tmp_path, quiet=True))
    show.command(str(tmp_path), one["trial_id"])
    shown = " ".join(capsys.readouterr().out.split())
    assert in_order(shown, "never acted on", "No JSON.", "Left out: 1 side call", "JSONDecodeError")
    assert "A plan." not in shown


def test_an_own_agent_has_its_side_calls_and_other_models_in_their_places(site):
    text = site.text("/trial?task=refund&arm=old/own")
    plan = "side call step 1", "Make a plan for the morning.", "First search, then act."
    review = "side call to critic", "Review turn 4 harshly.", "Looks sound to me."
    assert in_order(text, *plan, "agent step 2", "search call 1", *review, "billing guide", "agent step 3")
    assert text.count("side call") == 3
    (found,) = site.trials("arm=old/own&task=refund")
    stored = json.loads(site.get(found.replace("/trial", "/trial.json")))
    assert [one["model"] for one in stored["side_calls"]] == [None, "critic", "critic"]


def test_what_an_agent_adds_to_its_main_calls_is_shown_once_and_found(site):
    memo, own = "Private memo: First search, then act.", site.trials("scope=all&arm=old/own")
    assert site.count("q=private+memo&run=old") == len(own) == 4
    for address in own:
        assert in_order(site.text(address), "agent step 2", f"1 message that the model was also sent user {memo}")
        (sent,) = json.loads(site.get(address.replace("/trial", "/trial.json")))["also_sent"]
        assert (sent["step"], [one["text"] for one in sent["messages"]]) == (2, [memo])
    for arm in ("old/strong", "old/react-weak", "old/act-weak", "new/program"):
        for address in site.trials(f"scope=all&arm={arm}"):
            assert json.loads(site.get(address.replace("/trial", "/trial.json")))["also_sent"] == [], arm


async def test_a_repeated_side_call_has_its_prompt_and_a_crash_says_what_happened(tmp_path):
    def pay(db) -> str:
        """Pay."""
        db["bills"]["b"] = {"paid": True}
        return "Paid in full"

    async def agent(trial):
        vet = [{"role": "user", "content": "Vet this."}]
        await trial.model.chat(vet)
        await trial.call({"name": "pay", "arguments": {}})
        reply = await trial.model.chat(trial.messages)
        await trial.model.chat(vet)
        await trial.respond(reply["content"])
        raise KeyError("late")

    def answer(request):
        return stream(body_of("anthropic", text="Fine." if "Vet this" in str(request.body) else "Yes."))

    suite = Suite("s", state={"bills": {}}, tools=[pay], tasks=[Task("t", "Pay.", user="Chat.", says=["Yes"])])
    async with scripted(answer) as server:
        sweep = {"suites": [{"use": suite}], "endpoints": {"e": {"base_url": f"{server.url}/v1", "api": "anthropic"}}}
        sweep |= {"agent": {"model": "m", "strategy": agent}, "user": {"model": "m"}, "run": {"workers": 0}}
        await rollmill.run_async(sweep, out=tmp_path, quiet=True)
    site = Site(tmp_path)
    (listing,) = re.findall(r'scored 0\. <a href="\./trials\?([^"]*)">List them', site.get("/"))
    (address,) = site.trials(html.unescape(listing))
    text = site.text(address)
    assert in_order(text, "unfinished (agent_error)", "The agent crashed") and "imported" not in text
    assert in_order(text, "Vet this.", "Paid in full", "agent step 2", "side call step 3", "Vet this.", "user Yes.")
    assert (site.count("q=agent_error"), site.count("stop=finished")) == (1, 0)
    assert '<option value="agent_error">' in site.get("/trials") and "rollmill show" not in site.text("/")


def test_after_an_edit_to_the_suite_a_verdict_leads_to_the_tasks_that_changed(site):
    def grid(query):
        return site.text(f"/tasks?suite=shop&{query}")

    (query,) = {*re.findall(r'href="\./tasks\?([^"]*old%2Fweak&amp;arm=new[^"]*)"', site.get("/compare"))}
    text = grid(html.unescape(query))
    assert (
        "the suite's code changed" in text and "refund edited 0/1 1/1 +1.00" in text and "phone 0/1 1/1 +1.00" in text
    )
    assert "phone 0/1 1/1 - " in grid("arm=old/weak&arm=new/weak")
    assert "phone 1/1 0/1 1/1 -1.00" in grid("arm=old/strong&arm=old/weak&arm=new/weak")
    assert site.tasks("show=disputed&sort=task") == ["phone", "refund"]
    assert site.tasks("show=disputed&arm=old/weak&arm=new/weak") == []
    assert "Old and new compares each arm" in site.text("/")


def test_a_program_has_its_output_and_its_side_calls(site):
    text = site.text("/trial?task=refund&arm=new/program")
    assert "The program's output stdout: Your order is refunded." in text
    assert in_order(text, "agent step 1", "side call step 2", "Give a title to 4", "agent step 3", "agent step 5")
    assert text.count("side call") == 2


def test_the_users_instructions_and_tools_and_the_judges_reasons_are_shown(site):
    text = site.text("/trial?task=phone&arm=old/strong")
    assert in_order(text, "user's instructions", "You lost your signal in Oslo.", "own tool calls", "Three bars")
    assert "Judge Was the agent polite? It greeted them warmly." in site.text("/trial?task=refund&arm=old/strong")


def test_a_trial_leads_to_its_forks_and_they_lead_back(site, played):
    page, text = site.get("/trial?task=refund&arm=old/own"), site.text("/trial?task=refund&arm=old/own")
    assert "Reply 3 of 4 lost the trial" in text and "The trial was lost here: step 3 agent step 3" in text
    address = html.unescape(re.search(r'href="\./trials\?([^"]*at\+2)">(\d+)/\2<', page)[1])
    first, *_ = site.trials(address)
    assert in_order(site.text(first), "kept 2 of the 4 replies", "The fork goes on from here: step 3", "refunded")
    back = html.unescape(re.search(r'id="parent">.*?href="\.([^"]*)"', site.get(first), re.DOTALL)[1])
    assert site.text(back) == text
    assert "Forks" not in site.text("/trial?task=refund&arm=old/weak")
    assert played["old"] in Site(played["forks"]).text("/trial?task=refund")


def test_two_runs_are_old_and_new(site, played):
    comparison = rollmill.open(played["old"]).compare(rollmill.open(played["new"]))
    text = site.text("/compare")
    assert "Differences of new from old" in text and "the prompt of 1 task (refund)" in text
    for found in comparison.comparisons:
        assert f"{found.arm} {found.baseline_rate:.3f} {found.arm_rate:.3f} {found.delta:+.3f}" in text
    assert comparison.gate_failures[0] in text
    links = {html.unescape(one) for one in re.findall(r'<a [^>]*href="\.(/t[^"]*)"', site.get("/compare"))}
    assert "/tasks?suite=shop&arm=old%2Fweak&arm=new%2Fweak&sort=gained&pair=id" in links and all(map(site.get, links))
    assert "Differences of old from new" in site.text("/compare?old=new")
    assert "two different runs" in site.text("/compare?old=new&new=new")


def test_the_labels_of_a_trial_find_it(site):
    for phrase, same in [
        ("GOLD", "metadata.tier=gold"),
        ("wrong value", "difference=wrong_value"),
        ("orders.status", "field=orders.status"),
        ("orders › o1 status", "task="),
    ]:
        scope = "scope=suite&suite=shop&"
        assert site.count(scope + urlencode({"q": phrase})) == site.count(scope + same) > 0, phrase


def test_any_stretch_of_a_trials_own_text_finds_it_and_is_marked(site):
    random = Random(0)
    for arm, task in [
        ("old/own", "refund"),
        ("old/react-weak", "phone"),
        ("new/program", "refund"),
        ("old/act-weak", "photo"),
    ]:
        (address,) = site.trials(scope := urlencode({"arm": arm, "task": task, "scope": "all"}))
        for section in site.get(address).split("<section")[1:]:
            text = " ".join(map(html.unescape, re.findall(r'<span data-of="0">([^<]*)', section)))
            text = re.sub(r"(Lorem ipsum\. ){9,}.*?\]", "\0", text, flags=re.S)
            for part in filter(str.strip, text.split("\0")):
                start = random.randrange(max(1, len(part) - 20))
                phrase = " ".join(part[start : start + random.randint(20, 200)].split())
                (found,) = site.trials(f"{scope}&{urlencode({'q': phrase.swapcase()})}")
                assert "<mark>" in site.get(found), phrase


async def test_reasoning_and_calls_that_came_as_anthropics_blocks(tmp_path):
    def pay(db, amount: int) -> str:
        """Pay."""
        return f"Paid {amount}"

    def answer(request):
        calls = [("pay", '{"amount": 1}'), ("pay", '{"amount": 2}')] * (len(request.body["messages"]) == 1)
        return stream(body_of("anthropic", text="Paying.", thought="Weigh the sums first.", calls=calls))

    suite = Suite("s", tools=[pay], tasks=[Task("t", "Pay.", says=["Paying"])])
    async with scripted(answer) as server:
        sweep = {"suites": [{"use": suite}], "endpoints": {"e": {"base_url": f"{server.url}/v1", "api": "anthropic"}}}
        await rollmill.run_async(sweep | {"agent": {"model": "m"}, "run": {"workers": 0}}, out=tmp_path, quiet=True)
    site = Site(tmp_path)
    text = site.text(*site.trials("q=weigh+the+sums"))
    assert in_order(text, "reasoning Weigh the sums first. Paying. pay call 1", "Paid 1", "pay call 2", "Paid 2")
    assert "sealed" not in text and "opaque" not in text and "side call" not in text


def test_a_transcript_that_is_stored_as_anthropics_blocks(tmp_path):
    def trial(repeat, amount):
        thought = [{"type": "thinking", "thinking": "Hmm.", "signature": "sealed"}, {"type": "redacted_thinking"}]
        use = {"type": "tool_use", "id": "u", "name": "pay", "input": {"amount": amount}}
        result = {"type": "tool_result", "tool_use_id": "u", "content": [{"type": "text", "text": "No funds"}]}
        messages = [
            {"role": "user", "content": [{"type": "text", "text": "Pay."}]},
            {"role": "assistant", "content": [*thought, {"type": "text", "text": "Paying."}, use]},
            {"role": "user", "content": [result | {"is_error": True}]},
        ]
        return row("a", 0, repeat, repeat, messages=json.dumps(messages).encode())

    site = Site(stored_run(tmp_path, [trial(0, 5), trial(1, 6)], kind="import").location)
    text = site.text("/trial?task=0")
    assert in_order(
        text, "tool call: call 1", "reasoning Hmm. (withheld) Paying. pay call 1 ≠ amount 5 ! tool error No f"
    )
    assert "tool_use" not in text and "sealed" not in text and text.count(" user ") == 1
    assert (site.count("q=no+funds"), site.count("q=tool_result")) == (2, 0)


def test_the_progress_of_a_live_feed(tmp_path, monkeypatch):
    monkeypatch.setattr(snapshot, "_REST", 0)
    with serving(TokenServer()) as server, Feed(sweep_for(server), out=tmp_path, group_size=4) as feed:
        next(iter(feed))
        site = Site(tmp_path)
        live = r"● running feed It is running as .* scored [1-9].* Reward by policy version.* live trials"
        wait_until(lambda: re.search(live, site.text("/progress")))
        assert "time left" not in site.text("/progress")
    wait_until(lambda: not site.snapshots.current().activities()[tmp_path.name].holder and not site.snapshots.behind)
    page, stored = site.get("/progress"), rows(rollmill.open(tmp_path))
    assert re.search(f"stopped feed .*No process is on this feed. scored {len(stored)} ", site.text("/progress"))
    for query, count in re.findall(r'href="\./trials\?([^"]*dropped[^"]*)">[^<]*: (\d+)<', page):
        assert f" {count} trial" in site.text(f"/trials?{html.unescape(query)}")


def test_every_trial_of_a_released_run_is_shown():
    site = Site(Path(__file__).parents[2] / "fixtures" / "format-1" / "interrupted")
    pages = [site.text(address) for address in site.trials("scope=all")]
    assert any(" call 1 " in page for page in pages) and site.get("/progress")
