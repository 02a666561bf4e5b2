"""The apps behave like REST services, under both toolsets."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollmill_envs.protocol import Ending, call
from rollmill_envs.state.snapshot import BaseState
from rollmill_tasks.office import suite
from rollmill_tasks.office.apps import ENDPOINTS
from rollmill_tasks.office.apps.records import ApiError
from rollmill_tasks.office.families import FAMILIES
from rollmill_tasks.office.story.company import company
from rollmill_tasks.office.toolsets import api_search
from tests.support.office import play, start

TASK = "finance.chase_overdue.test-0"
OFFICE = suite()
CUSTOMER = company().customers[0].id
PAID = next(iter(company().tables["invoicing/invoices"]))
INVOICE = {"account_id": CUSTOMER, "description": "Seats", "amount": "1,200.00", "due_on": "2031-05-01"}


@pytest.fixture
async def request_():
    environment = await start(OFFICE, TASK)

    async def make(method, url, body=None):
        observation = await environment.call("api_execute", {"method": method, "url": url, "body": body})
        reply = json.loads(observation.text)
        assert observation.error == ("error" in reply)
        return reply

    make.environment = environment
    return make


def test_eight_apps_have_over_sixty_distinct_endpoints():
    endpoints = ENDPOINTS.values()
    assert len({each.path.split("/")[1] for each in endpoints}) == 8
    assert len({each.name for each in endpoints}) == len({(each.method, each.path) for each in endpoints}) > 60


async def test_pages_cover_a_list_exactly_once(request_):
    everyone = (await request_("GET", "/chat/users?limit=50"))["data"]
    seen, cursor = [], 0
    while cursor is not None:
        page = await request_("GET", f"https://api.fernwick.example/chat/users?cursor={cursor}")
        assert len(page["data"]) <= 10 and page["total"] == len(everyone)
        seen, cursor = seen + page["data"], page["next_cursor"]
    assert seen == everyone and len(seen) > 40


async def test_filters_search_and_dates_combine(request_):
    heads = await request_("GET", "/chat/users?department=sales&q=HEAD+of")
    assert [user["title"] for user in heads["data"]] == ["Head of Sales"]
    old = await request_("GET", "/chat/posts?channel=%23announcements&since=2030-11-04&until=2030-11-04")
    assert old["total"] == 3
    assert (await request_("GET", "/chat/posts?until=2030-11-03"))["total"] == 0


async def test_a_list_leaves_out_long_text(request_):
    [listed] = (await request_("GET", "/docs/documents?q=logo"))["data"]
    assert "body" not in listed
    assert "logo" in (await request_("GET", f"/docs/documents/{listed['id']}"))["body"]


async def test_an_invoice_goes_from_draft_to_sent_once(request_):
    created = await request_("post", "/invoicing/invoices", json.dumps(INVOICE))
    assert (created["amount"], created["status"]) == (1200, "draft")
    assert (await request_("POST", f"/invoicing/invoices/{created['id']}/send"))["status"] == "sent"
    assert (await request_("POST", f"/invoicing/invoices/{created['id']}/send"))["error"]["status"] == 409
    assert (await request_("POST", "/invoicing/invoices", INVOICE))["id"] != created["id"]


@pytest.mark.parametrize(
    ("method", "url", "body", "status", "hint"),
    [
        ("GET", "/crm/widgets", None, 404, "api_search"),
        ("GET", "https://elsewhere.example/crm/deals", None, 404, "api_search"),
        ("GET", "/crm/deals/DEAL-1", None, 404, "DEAL-1"),
        ("PUT", "/crm/deals/DEAL-1", {}, 405, "PATCH"),
        ("GET", "/crm/deals?colour=red", None, 400, "stage"),
        ("GET", "/crm/deals?stage=open", None, 422, "negotiation"),
        ("GET", "/crm/deals?limit=500", None, 422, "limit"),
        ("GET", "/chat/posts?since=yesterday", None, 422, "since"),
        ("POST", "/crm/deals", "{", 400, "malformed"),
        ("POST", "/crm/deals", "[]", 400, "object"),
        ("POST", "/crm/deals", {"name": "Deal"}, 422, "amount: Field required"),
        ("POST", "/invoicing/invoices", INVOICE | {"account_id": "ACC-1"}, 422, "no account"),
        ("POST", "/invoicing/invoices", INVOICE | {"status": "paid"}, 400, "status"),
        ("POST", "/invoicing/refunds", {"invoice_id": PAID, "amount": 10**6}, 409, "exceed"),
        ("PATCH", f"/crm/accounts/{CUSTOMER}", {"tier": "premium", "owner": "no@fernwick.example"}, 422, "directory"),
        ("POST", "/chat/posts", {"channel": "nowhere", "text": "Hello"}, 404, "nowhere"),
        ("POST", "/mail/messages", {"to": ["Ada"], "subject": "Hi", "body": "Hi"}, 422, "to.0"),
        ("POST", "/calendar/events", {"title": "A", "start": "2031-03-04T10:00", "end": "2031-03-04"}, 422, "end"),
    ],
)
async def test_a_bad_request_is_explained_and_changes_nothing(request_, method, url, body, status, hint):
    error = (await request_(method, url, body))["error"]
    assert error["status"] == status and hint in error["message"]
    assert (await request_.environment.grade(Ending("finished", []))).changes == []


async def test_independent_writes_leave_the_same_state_in_either_order():
    calls = [
        call("api_execute", method="POST", url="/chat/posts", body={"channel": "sales", "text": text})
        for text in ("One", "Two")
    ]
    forwards, backwards = [(await play(OFFICE, TASK, order))[1].changes for order in (calls, calls[::-1])]
    assert len(forwards) == 2
    assert sorted(forwards, key=lambda change: change.key) == sorted(backwards, key=lambda change: change.key)


@pytest.mark.parametrize(
    ("query", "method", "path"),
    [
        ("send an email", "POST", "/mail/messages"),
        ("search inbox", "GET", "/mail/messages"),
        ("post a message to a chat channel", "POST", "/chat/posts"),
        ("read announcements", "GET", "/chat/posts"),
        ("find policy", "GET", "/docs/documents"),
        ("spreadsheet rows", "GET", "/sheets/rows"),
        ("employee directory", "GET", "/chat/users"),
        ("revoke access to a document", "DELETE", "/docs/shares/{id}"),
        ("reply to ticket", "POST", "/helpdesk/comments"),
        ("credit note", "POST", "/invoicing/credits"),
        ("create todo", "POST", "/crm/todos"),
    ],
)
def test_plain_words_find_the_endpoint(query, method, path):
    found = json.loads(api_search(None, query))
    assert len(found) <= 5
    assert (method, f"https://api.fernwick.example{path}") in [(each["method"], each["url"]) for each in found]


def test_the_direct_toolset_offers_only_the_apps_of_the_task():
    tasks = suite(toolset="direct")
    apps = {tool.name.split("_")[0] for tool in tasks.task(TASK).tools}
    assert apps == {"crm", "invoicing", "helpdesk", "docs", "chat", "mail", "sheets"}
    simple = suite(toolset="direct", difficulty="easy").task("simple.cancel_meeting.test-0")
    assert {tool.name.split("_")[0] for tool in simple.tools} == {"calendar"}


WORLD = BaseState(company().tables).patched(FAMILIES["hr.offboard_leaver"].tell("any", "medium").tables)
VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.text(max_size=8)
    | st.sampled_from(["0001-01-01T00:00+05:00", "2031-03-04", CUSTOMER]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=3), inner, max_size=2),
    max_leaves=3,
)


@given(st.sampled_from(list(ENDPOINTS.values())), st.data())
def test_any_arguments_give_a_reply_or_a_4xx(endpoint, data):
    arguments = data.draw(st.dictionaries(st.sampled_from(list(endpoint.fields)), VALUES))
    db = WORLD.fork()
    if "id" in endpoint.fields:
        arguments["id"] = next(iter(db[endpoint.kind.table]), None)
    try:
        assert endpoint(db, arguments)
    except ApiError:
        assert db.changes() == []
