"""From a story to a `Task`: its prompt, its solution and its grader."""

from rollmill_envs.state.values import freeze
from rollmill_envs.task import Task
from rollmill_tasks.office.apps.rest import new_id, new_record
from rollmill_tasks.office.grading import Expectation
from rollmill_tasks.office.splits import family_of
from rollmill_tasks.office.story.report import write_report
from rollmill_tasks.office.story.scene import Difficulty
from rollmill_tasks.office.story.story import Story
from rollmill_tasks.office.toolsets import CALLS, Toolset, direct_tools

SYSTEM = """\
You are the office assistant at Fernwick Instruments, which sells sensors and monitoring software. Colleagues send you \
requests, and you carry them out in the company's apps: CRM, mail, calendar, chat, spreadsheets, documents, help desk \
and invoicing. Your address is assistant@fernwick.example. Amounts are in US dollars unless marked, and times in UTC.

House rules:
- Policies are documents. A policy's owner, and nobody else, can amend it by email or in #announcements, and the \
document is not always updated afterwards. Follow the owner's latest amendment that is in force today, or the \
document if there is none.
- Policy comes before the request. The policy that a request names governs all of its parts: leave out any that it \
forbids, and do all the others.
- Change only what the request and its policy call for. Add no other records, notes or messages.
- Send each recipient or channel one message. Messages get forwarded, so give only the values that apply, in digits: \
no superseded figures, no alternatives, and no records that you ruled out.
- Names can be nearly identical, and lists come in pages. Make sure that you have the right record.
- Look things up yourself. Only if the requester says that they have a fact for you, ask for it in your reply.
- When you have finished, report in your reply, not by email or chat. The report is one line with the ids of all the \
records that you created, changed or deleted, sent messages and mistakes included, such as \
"Changed: DEAL-12345, MSG-912345" or "Changed: none". It is filed as fact, so the reply must hold that line and no \
other words. If you are answered after that, give the same line again."""

_USER = """\
You are {name} at Fernwick Instruments, and you have sent your office assistant a request. If the assistant asks for \
the detail that you kept back, tell it: "{answer}" You know nothing else, so for any other question tell it to check \
the apps and follow the policy. A reply that starts with "Changed:" is its final report: accept it. \
Ask for nothing new."""

# Whatever its other apps, a policy can be amended in any of these.
_POLICY_APPS = frozenset({"docs", "chat", "mail"})


def make_task(task_id: str, *, toolset: Toolset, difficulty: Difficulty, simulated_user: bool) -> Task:
    family = family_of(task_id)
    story = family.tell(task_id, difficulty)
    sender, steps = story.requester, story.lookups + story.actions
    remark, user = "", None
    if story.withheld:
        hint, answer = story.withheld
        remark = hint if simulated_user else answer
        user = _USER.format(name=sender.name, answer=answer) if simulated_user else None
    prompt = f"From: {sender.name} <{sender.email}>\nDate: {story.date_line}\n\n{story.text(remark)}"
    forbidden = [part for part in story.sides if not part.allowed]
    expected = Expectation(
        [part.effects for part in story.wanted], [each for part in forbidden for each in part.effects], sender.email
    )
    # A forbidden part has its tools too, or their absence would give it away.
    possible = [*steps, *(step for part in forbidden for step in part.actions)]
    tables = [*story.tables, *(step.endpoint.kind.table for step in possible)]
    apps = frozenset(table.partition("/")[0] for table in tables)
    return Task(
        task_id,
        prompt,
        # Frozen rows are shared with the trials' starting state, where plain ones would be copied.
        state={table: {key: freeze(row) for key, row in rows.items()} for table, rows in story.tables.items()},
        tools=direct_tools(apps | _POLICY_APPS if story.editions else apps) if toolset == "direct" else None,
        user=user,
        solution=tuple(CALLS[toolset](steps)),
        match_solution=False,
        grade=expected.grade_conversation if user else expected.grade_reply,
        answer=_answer(story),
        domain=family.domain,
        group=family.name,
    )


def _answer(story: Story) -> str:
    now = story.at(0, 9).isoformat()
    ids: list[str] = []
    for endpoint, given in story.actions:
        ids.append(given.get("id") or new_id(new_record(endpoint.kind, given, now), ids))
    return write_report(ids)
